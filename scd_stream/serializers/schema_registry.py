"""The schema registry, through Confluent's client. Its failures are outages, never bad input."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from scd_stream.config import Config
from scd_stream.errors import OutageError, ScdError, UsageError

if TYPE_CHECKING:
    from confluent_kafka.schema_registry import Schema


# Callers retry an outage themselves, and keep polling Kafka meanwhile.
_DEFAULT_SETTINGS = {"timeout": 10, "max.retries": 0}
_NUMERIC_SETTINGS = (
    *_DEFAULT_SETTINGS,
    "retries.wait.ms",
    "retries.max.wait.ms",
    "cache.capacity",
    "cache.latest.ttl.sec",
)
_SCHEMA_NOT_FOUND = 40403


class UnknownSchemaError(LookupError):
    """The registry answered, and has no such schema."""


class SchemaRegistry:
    def __init__(self, config: Config) -> None:
        try:
            from confluent_kafka.schema_registry import SchemaRegistryClient
        except ImportError:
            raise UsageError("[registry] needs more packages. Run: pip install 'scd-stream[registry]'") from None
        settings: dict[str, Any] = _DEFAULT_SETTINGS | (config.registry or {})
        try:
            self._client = SchemaRegistryClient(
                settings | {name: float(settings[name]) for name in _NUMERIC_SETTINGS if name in settings}
            )
        except (ValueError, TypeError, OSError) as error:
            # The client's message quotes an invalid URL, including its password.
            problem = "url must start with http:// or https://" if "Invalid url" in str(error) else error
            raise UsageError(f"registry: {problem}. Fix the [registry] table.") from None

    def get_by_id(self, schema_id: int) -> Schema:
        return self._send_request(lambda: self._client.get_schema(schema_id))

    def get_by_guid(self, guid: str) -> Schema:
        return self._send_request(lambda: self._client.get_schema_by_guid(guid))

    def get_by_version(self, subject: str, version: int) -> Schema:
        return self._send_request(lambda: self._client.get_version(subject, version).schema)

    def register(self, subject: str, schema: str) -> int:
        from confluent_kafka.schema_registry import Schema

        return self._send_request(lambda: self._client.register_schema(subject, Schema(schema, "AVRO")), subject)

    def _send_request[T](self, request: Callable[[], T], subject: str | None = None) -> T:
        from confluent_kafka.schema_registry.error import SchemaRegistryError

        try:
            return request()
        except SchemaRegistryError as error:
            status = error.http_status_code
            if error.error_code == _SCHEMA_NOT_FOUND:
                raise UnknownSchemaError from None
            if subject and status in (409, 422):
                raise ScdError(
                    f"The schema registry refuses the new schema of {subject} (HTTP {status}), as it will when a "
                    "column changes its type. Set that subject's compatibility to NONE, or use another topic."
                ) from None
            remedy = "the credentials in [registry]" if status in (401, 403) else "registry.url, and the registry"
            if status == 404:
                remedy = "registry.url. For Apicurio 3, it ends in /apis/ccompat/v7 or /apis/ccompat/v8"
            raise OutageError(f"The schema registry answers HTTP {status}. Check {remedy}.") from None
        except Exception as error:  # The HTTP and OAuth libraries under the client share no base class.
            raise OutageError(
                f"The schema registry cannot be reached ({type(error).__name__}). Check registry.url."
            ) from None
