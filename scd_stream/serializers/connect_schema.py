"""The schema of a message, in Kafka Connect's form."""

from typing import Any, Final

from msgspec import Struct

CONNECT_PREFIX: Final = "org.apache.kafka.connect.data."
CONNECT_DECIMAL: Final = CONNECT_PREFIX + "Decimal"
CONNECT_TIMESTAMP: Final = CONNECT_PREFIX + "Timestamp"
# Names for the Avro types that have no Connect name.
AVRO_FLOAT: Final = "avro.float"
AVRO_TIME: Final = "avro.time"


class ConnectSchema(Struct, eq=False):
    """A schema as JsonConverter embeds it. Avro schemas are converted to this form. It hashes by identity."""

    type: str = ""
    name: str | None = None
    field: str = ""
    parameters: dict[str, Any] | None = None
    fields: list[ConnectSchema] | None = None
    items: ConnectSchema | None = None
    values: ConnectSchema | None = None
    optional: bool = True

    def get_field(self, name: str) -> ConnectSchema | None:
        """Return the field with exactly this name, or else the one at this path."""
        if exact_match := next((field for field in self.fields or () if field.field == name), None):
            return exact_match
        parent = next((field for field in self.fields or () if name.startswith(f"{field.field}.")), None)
        return parent.get_field(name[len(parent.field) + 1 :]) if parent else None
