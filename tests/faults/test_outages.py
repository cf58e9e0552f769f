"""The broker goes away and comes back."""

import socket
import threading
import time
from contextlib import suppress

import pytest
from confluent_kafka import TopicPartition

from scd_stream.backends.change_reader import ChangeOffset
from scd_stream.backends.kafka import change_reader, clients
from scd_stream.backends.kafka.admin import KafkaAdmin
from scd_stream.backends.kafka.producer import TransactionalProducer
from scd_stream.config import load_config
from scd_stream.errors import OutageError
from scd_stream.inspection.status import get_status
from tests.faults import fault_helpers
from tests.support import make_row, summarize_history, wait_until


class IdleClients:
    """Left idle through a restart, librdkafka's own clients may never reach the group's coordinator again."""

    def __init__(self, project):
        self._config, self._partition = load_config(project.path), (project.source_topic, 0)
        self._admin, self._producer = KafkaAdmin(self._config), None
        self._group = clients.create_consumer(self._config, project.name)

    def commit(self, offset):
        with suppress(OutageError):
            if not self._producer or self._producer.needs_reinitialization:
                self._producer = TransactionalProducer(self._config, "idle", threading.Event())
            offsets = [TopicPartition(*self._partition, offset)]
            self._producer.send_offsets(offsets, self._group.consumer_group_metadata())
            self._producer.commit()
            return True

    def committed(self):
        with suppress(OutageError):
            return self._admin.get_committed_offsets(self._config.name, [self._partition], stable=True)[0].offset


def test_worker_after_broker_restart_continues(make_project, kafka, monkeypatch):
    project = make_project(kafka, shards=1)
    worker, idle = project.start("run"), IdleClients(project)
    project.produce([make_row(1, "A", 1)])
    wait_until(lambda: idle.commit(1) and idle.committed() == 1 and project.messages("new"))
    config, group = load_config(project.path), f"{project.name}.shards"
    subscriber, admin = change_reader.KafkaChangeReader(config, "subscriber"), KafkaAdmin(config)
    subscriber.commit(ChangeOffset("d", [1], [1]))
    kafka.stop(kill=True)
    with monkeypatch.context() as patch:
        patch.setattr(change_reader, "COORDINATOR_TIMEOUT_SECONDS", 0.3)
        for ask in (
            lambda: subscriber.commit(ChangeOffset("d", [2], [2])),
            subscriber.get_committed,
            lambda: admin.with_timeout(0.3).get_assignments([group]),
        ):
            with pytest.raises(OutageError):
                ask()
    kafka.start()
    project.produce([make_row(1, "B", 2)])
    wait_until(lambda: project.messages("new_scd2"), 120)
    time.sleep(2)  # The idle clients have reconnected, and nothing wakes a waiting request any more.
    threading.Thread(target=wait_until, args=[lambda: idle.commit(2)], daemon=True).start()
    wait_until(lambda: idle.committed() == 2)
    subscriber.commit(ChangeOffset("d", [3], [3], ["e"]))
    assert subscriber.get_committed() == ChangeOffset("d", [3], [3], ["e"])
    subscriber.close()
    [shard] = get_status(config).shards
    assert shard.owner.startswith(socket.gethostname())
    fault_helpers.stop_gracefully(worker)
    assert 0 < worker.log.read_text().count("Connection refused") < 20
    assert summarize_history(project.export_checked_rows()) == [(1, "A", 1, 2), (1, "B", 2, None)]
