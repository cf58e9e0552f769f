"""Membership of a consumer group, which assigns the partitions and fences a worker that has lost one.

It reads nothing itself. Ownership changes only inside `poll`, which a task calls between transactions.
"""

import logging

from confluent_kafka import OFFSET_END, Consumer, KafkaError, TopicPartition

from scd_stream.backends.kafka import clients
from scd_stream.backends.kafka.admin import Partition
from scd_stream.backends.kafka.producer import TransactionAbortedError
from scd_stream.config import Config
from scd_stream.errors import ScdError

log = logging.getLogger(__name__)


class GroupMembership:
    def __init__(self, config: Config, group: str, topics: list[str], worker: str) -> None:
        self.assignment: set[Partition] = set()
        self.has_joined = False
        self._revoked: set[Partition] = set()
        self._member_id: str | None = None
        self._consumer = clients.create_consumer(config, group, **{"client.id": worker})
        self._consumer.subscribe(topics, on_assign=self._on_assign, on_revoke=self._on_revoke, on_lost=self._on_revoke)

    def poll(self) -> set[Partition]:
        """Return the partitions that were revoked since the last call, even if they were assigned again."""
        while (message := self._consumer.poll(0)) is not None:
            if error := message.error():
                clients.raise_if_unauthorized(error)
                if error.fatal():
                    raise ScdError(f"The consumer group failed: {error.str()}. Start the worker again.")
                if error.code() == KafkaError.UNKNOWN_TOPIC_OR_PART:
                    self.has_joined = True
                    log.warning("Waiting for the topic %s to be created.", message.topic())
                else:
                    log.warning("Consumer group: %s", error.str())
        revoked, self._revoked = self._revoked, set()
        return revoked

    def get_group_metadata(self) -> object:
        """Return the metadata that the group checks when a transaction sends offsets."""
        metadata = self._consumer.consumer_group_metadata()
        # The client rejoins by itself, under a new id. In between it has none, which the broker does not check.
        if not self._member_id or self._consumer.memberid() != self._member_id:
            raise TransactionAbortedError("A transaction was aborted: this worker is no longer a member of the group")
        return metadata

    def close(self) -> None:
        self._consumer.close()

    def _on_assign(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        paused = [TopicPartition(partition.topic, partition.partition, OFFSET_END) for partition in partitions]
        consumer.incremental_assign(paused)
        consumer.pause(paused)
        if (member_id := consumer.memberid()) != self._member_id:
            self._member_id = member_id
            self._revoked |= self.assignment  # Another worker may have owned them in between.
        self.assignment |= {(partition.topic, partition.partition) for partition in partitions}
        self.has_joined = True

    def _on_revoke(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        revoked = {(partition.topic, partition.partition) for partition in partitions}
        self.assignment -= revoked
        self._revoked |= revoked
