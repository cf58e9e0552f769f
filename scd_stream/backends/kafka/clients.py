"""librdkafka clients: the defaults, overridden by the user's settings, overridden by the required settings."""

import logging
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any
from weakref import WeakMethod, WeakValueDictionary

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer
from confluent_kafka.admin import AdminClient

from scd_stream.backends.kafka import msk_iam
from scd_stream.common.os_resources import find_remedy, require_free_descriptors
from scd_stream.config import Config
from scd_stream.errors import ScdError, UsageError

MAX_MESSAGE_BYTES = 8 << 20
log = logging.getLogger("scd_stream.librdkafka")
# One table of settings serves every client, so each would warn about the other clients' settings.
log.addFilter(lambda record: "CONFWARN" not in record.getMessage())
_last_logged_at: dict[str, float] = {}


def _is_new_failure(record: logging.LogRecord) -> bool:
    """In an outage every client reports the same refused connection many times a second."""
    text = record.getMessage()
    if record.levelno < logging.WARNING or not text.startswith("FAIL "):
        return True
    failure_key = re.sub(r"\[.*?\]|\(after .*", "", text)
    if is_new := record.created - _last_logged_at.get(failure_key, 0) > 30:
        _last_logged_at[failure_key] = record.created
    return is_new


log.addFilter(_is_new_failure)

_COMMON_DEFAULTS = {
    "client.id": "scd-stream",
    "retry.backoff.ms": 10,
    "reconnect.backoff.max.ms": 2000,
    "log_level": 4,
    "topic.metadata.refresh.interval.ms": 5000,  # For new partitions, and for a leader that has moved.
}
_CONSUMER_DEFAULTS = {
    "fetch.wait.max.ms": 100,
    "fetch.queue.backoff.ms": 10,
    "fetch.error.backoff.ms": 50,
    # These count compressed bytes, so they are low to bound memory.
    "fetch.max.bytes": 2 << 20,
    "max.partition.fetch.bytes": 512 << 10,
    "queued.max.messages.kbytes": 4 << 10,
    "session.timeout.ms": 15_000,
    "heartbeat.interval.ms": 500,
}
_PRODUCER_DEFAULTS = {
    "compression.type": "lz4",
    # Each partition's batch is a request, so this spans a whole transaction. A commit flushes at once.
    "linger.ms": 500,
    "message.max.bytes": MAX_MESSAGE_BYTES,
    "batch.size": 900_000,
    "queue.buffering.max.messages": 1_000_000,
    "queue.buffering.max.kbytes": 16 << 10,
    "transaction.timeout.ms": 30_000,
}
_REQUIRED_CONSUMER_SETTINGS = {
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "auto.offset.reset": "error",
    "isolation.level": "read_committed",
    "group.protocol": "classic",  # The "consumer" protocol rejects the assignor, session and heartbeat settings.
    "partition.assignment.strategy": "cooperative-sticky",
}
_REQUIRED_PRODUCER_SETTINGS = {
    "delivery.report.only.error": True,
    "enable.idempotence": True,
    "acks": "all",
    "allow.auto.create.topics": False,  # Otherwise a deleted changelog would silently be recreated empty.
}
_RESERVED_KEYS = {
    *_REQUIRED_CONSUMER_SETTINGS,
    *_REQUIRED_PRODUCER_SETTINGS,
    *("group.id", "group.instance.id", "transactional.id", "enable.partition.eof"),
}
_AUTHORIZATION_ERROR_CODES = {
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.GROUP_AUTHORIZATION_FAILED,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
    KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
    KafkaError._AUTHENTICATION,
}
# A retry cannot clear these.
_NON_RETRIABLE_ERROR_CODES = {
    KafkaError.POLICY_VIOLATION,
    KafkaError.INVALID_CONFIG,
    KafkaError.INVALID_PARTITIONS,
    KafkaError.TOPIC_EXCEPTION,
    KafkaError.INVALID_RECORD,
    KafkaError.INVALID_TIMESTAMP,
    KafkaError.INVALID_SESSION_TIMEOUT,
    KafkaError.INVALID_TRANSACTION_TIMEOUT,
    KafkaError.INCONSISTENT_GROUP_PROTOCOL,
    KafkaError.UNSUPPORTED_COMPRESSION_TYPE,
    KafkaError.UNSUPPORTED_FOR_MESSAGE_FORMAT,
    KafkaError.UNSUPPORTED_VERSION,
}


class _ErrorListeners:
    """Passes a shared client's errors to each of its users, without keeping them alive."""

    def __init__(self) -> None:
        self.callbacks: set[WeakMethod[Callable[[KafkaError], None]]] = set()
        self.has_login_failed = False

    def __call__(self, error: KafkaError) -> None:
        self.has_login_failed |= error.code() == KafkaError._AUTHENTICATION
        for reference in self.callbacks.copy():
            if callback := reference():
                callback(error)


class _SharedAdminClient(AdminClient):
    listeners: _ErrorListeners


_admin_clients: WeakValueDictionary[frozenset[tuple[str, object]], _SharedAdminClient] = WeakValueDictionary()
_admin_clients_lock = threading.Lock()


def create_consumer(config: Config, group: str, **overrides: Any) -> Consumer:
    settings = (
        _merge_settings(config, _CONSUMER_DEFAULTS) | _REQUIRED_CONSUMER_SETTINGS | {"group.id": group} | overrides
    )
    settings.pop("message.max.bytes", None)  # A consumer would need fetches at least this large.
    return _create_client(Consumer, settings)


def create_reader(config: Config, defaults: dict[str, int] | None = None) -> Consumer:
    """Create a consumer that joins no group and reports the end of a partition. [kafka] overrides `defaults`."""
    overrides = {name: value for name, value in (defaults or {}).items() if name not in (config.kafka or {})}
    return create_consumer(config, f"{config.name}.reader", **overrides, **{"enable.partition.eof": True})


def create_producer(config: Config, name: str) -> Producer:
    transactional_id = {"transactional.id": f"{config.name}.{name}"}
    return _create_client(
        Producer, _merge_settings(config, _PRODUCER_DEFAULTS) | _REQUIRED_PRODUCER_SETTINGS | transactional_id
    )


def create_admin_client(config: Config, error_cb: Callable[[KafkaError], None]) -> AdminClient:
    """Configs with equal [kafka] tables share one client, as it fences nothing. `error_cb` is a bound method."""
    key = frozenset((config.kafka or {}).items())
    with _admin_clients_lock:
        client = _admin_clients.get(key)
        # librdkafka suppresses a repeated error, so a later user would miss the authentication failure.
        if client is None or client.listeners.has_login_failed:
            listeners = _ErrorListeners()
            settings = _merge_settings(config, {"allow.auto.create.topics": False}) | {"error_cb": listeners}
            client = _admin_clients[key] = _create_client(_SharedAdminClient, settings)
            client.listeners = listeners
        client.listeners.callbacks.add(WeakMethod(error_cb, client.listeners.callbacks.discard))
    return client


def run_in_background[T](call: Callable[[], T]) -> Future[T]:
    """Run a blocking `call` in a daemon thread, which unlike an executor's does not delay the process's exit."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def raise_if_unauthorized(error: KafkaError) -> None:
    """Raise ScdError if a retry cannot clear `error`."""
    if error.code() in _NON_RETRIABLE_ERROR_CODES:
        raise ScdError(
            f"Kafka refused a request ({error.name()}): {error.str().rstrip('.')}. "
            "Change the setting that it objects to, in [kafka], on the topic or on the brokers."
        )
    if error.code() in _AUTHORIZATION_ERROR_CODES:
        raise ScdError(
            f"Kafka refused access: {error.str()}. Check the credentials in [kafka], "
            "and grant the ACLs that docs/operations.md lists."
        )


def _merge_settings(config: Config, defaults: dict[str, Any]) -> dict[str, Any]:
    user_settings = config.kafka or {}
    if reserved := sorted(_RESERVED_KEYS & user_settings.keys()):
        raise UsageError(f"kafka.{reserved[0]}: scd-stream sets this itself, as exactly-once depends on it. Remove it.")
    if not {"bootstrap.servers", "metadata.broker.list"} & user_settings.keys():
        raise UsageError('kafka: "bootstrap.servers" is missing. Add it, or remove [kafka] for embedded mode.')
    return _COMMON_DEFAULTS | defaults | msk_iam.translate_settings(user_settings) | {"logger": log}


def _create_client[Client: (Consumer, Producer, _SharedAdminClient)](
    client_class: type[Client], settings: dict[str, Any]
) -> Client:
    require_free_descriptors()
    try:
        return client_class(settings)
    except KafkaException as error:
        if remedy := find_remedy(error):
            raise ScdError(f"Cannot create a Kafka client: {error.args[0].str()}. {remedy}") from None
        raise UsageError(f"kafka: {error.args[0].str()}. Fix the setting in [kafka].") from None
