"""A small dimension whose input files are in a temporary directory."""

from datetime import UTC, datetime
from pathlib import Path

from scd_stream.common.timestamps import to_micros
from scd_stream.config import parse_config
from scd_stream.model.observation import InvalidInput
from scd_stream.schema.versions import build_schema
from scd_stream.sources.readers import read_snapshot


def parse_micros(text):
    return to_micros(datetime.fromisoformat(text).replace(tzinfo=UTC))


NOW = parse_micros("2024-06-01")


class FileDimension:
    """`columns` maps each name to a type, or to all its settings. The business key is the int `id`."""

    def __init__(self, directory: Path, columns=None, **settings):
        all_columns = {"id": "int"} | (columns or {"city": "string"})
        columns = {
            name: {"type": definition} if isinstance(definition, str) else definition
            for name, definition in all_columns.items()
        }
        self.directory = directory
        self.config = parse_config({"name": "dim", "business_key": "id", "columns": columns} | settings, directory)
        self.schema = build_schema(self.config)

    def write_file(self, content, name="t.csv"):
        path = self.directory / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def open_snapshot(self, content, name="t.csv", as_of=NOW):
        return read_snapshot(self.config, self.schema, self.write_file(content, name), as_of)

    def read_rows(self, content, name="t.csv"):
        return summarize_rows(self.open_snapshot(content, name))


def summarize_rows(items):
    """Return the values of each row, or "reason@line" for an invalid one."""
    return [f"{item.reason}@{item.offset}" if isinstance(item, InvalidInput) else item.values for item in items]
