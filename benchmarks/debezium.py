"""Changes as Debezium 3 writes them for Postgres: the default replica identity, and decimals as strings."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import date
from pathlib import Path
from typing import Any

from msgspec.json import encode

from benchmarks.generator import START, Change
from benchmarks.table import EPOCH, Column

#: The table of scd-stream's config that reads these events.
SOURCE = '[source]\nformat = "debezium"\ndecimals = "text"\n'
ROW_SCHEMA = "shop.public.customers.Value"
_TYPES: dict[str, dict[str, Any]] = {
    "int": {"type": "int32"},
    "string": {"type": "string"},
    "decimal": {"type": "string"},
    "bool": {"type": "boolean"},
    "float": {"type": "double"},
    "date": {"type": "int32", "name": "io.debezium.time.Date", "version": 1},
    "timestamp": {"type": "string", "name": "io.debezium.time.ZonedTimestamp", "version": 1},
}
_SNAPSHOT = {
    "name": "io.debezium.data.Enum",
    "version": 1,
    "parameters": {"allowed": "true,first,first_in_data_collection,last_in_data_collection,last,false,incremental"},
    "default": "false",
}


def encode_records(columns: Sequence[Column], changes: Iterable[Change]) -> Iterator[tuple[bytes, bytes | None]]:
    names = [column.name for column in columns]
    dates = [column.name for column in columns if column.type == "date"]
    for change in changes:
        key = {names[0]: change.values[0]}
        if change.op == "d":
            yield encode(key), _encode_envelope(change, dict.fromkeys(names) | key, None)
            yield encode(key), None
            continue
        row = dict(zip(names, change.values, strict=True))
        for name in dates:
            row[name] = (date.fromisoformat(row[name]) - EPOCH.date()).days
        yield encode(key), _encode_envelope(change, None, row)


def write_records(path: Path, columns: Sequence[Column], changes: Iterable[Change]) -> None:
    """One line per Kafka record: the key, a tab and the value. Schemas would make the file five times larger."""
    with path.open("wb") as file:
        file.writelines(b"%b\t%b\n" % (key, value or b"") for key, value in encode_records(columns, changes))


def write_json_lines(path: Path, columns: Sequence[Column], changes: Iterable[Change]) -> None:
    """Write the input of `load`: the values without keys or tombstones."""
    with path.open("wb") as file:
        file.writelines(value + b"\n" for _, value in encode_records(columns, changes) if value)


def read_records(path: Path, columns: Sequence[Column], schemas: bool) -> Iterator[tuple[bytes, bytes | None]]:
    key_schema, value_schema = (b'{"schema":%b,"payload":' % encode(each) for each in build_connect_schemas(columns))
    with path.open("rb") as file:
        for line in file:
            key, value = line[:-1].split(b"\t")
            if schemas:
                key, value = key_schema + key + b"}", value and value_schema + value + b"}"
            yield key, value or None


def _encode_envelope(change: Change, before: dict[str, Any] | None, after: dict[str, Any] | None) -> bytes:
    lsn = 22_000_000 + (change.time - START) // 8
    emitted_at = change.time + 20_000
    source = {
        "version": "3.7.1.Final",
        "connector": "postgresql",
        "name": "shop",
        "ts_ms": change.time // 1000,
        "snapshot": None,
        "db": "postgres",
        "sequence": f'["{lsn - 48}","{lsn}"]',
        "ts_us": change.time,
        "ts_ns": change.time * 1000,
        "schema": "public",
        "table": "customers",
        "txId": 700 + (change.time - START) // 1000,
        "lsn": lsn,
        "xmin": None,
        "origin": None,
        "origin_lsn": None,
    }
    times = {"ts_ms": emitted_at // 1000, "ts_us": emitted_at, "ts_ns": emitted_at * 1000}
    return encode({"before": before, "after": after, "source": source, "transaction": None, "op": change.op} | times)


def build_connect_schemas(columns: Sequence[Column]) -> tuple[dict[str, Any], dict[str, Any]]:
    def build_fields(type_name: str, names: str, optional: bool = False, **properties: Any) -> list[dict[str, Any]]:
        return [{"type": type_name, "optional": optional, **properties, "field": name} for name in names.split()]

    def build_struct(
        name: str, members: list[dict[str, Any]], optional: bool = False, **properties: Any
    ) -> dict[str, Any]:
        return {"type": "struct", "fields": members, "optional": optional, "name": name, **properties}

    row = [{**_TYPES[each.type], "optional": each.scd is not None, "field": each.name} for each in columns]
    source = [
        *build_fields("string", "version connector name"),
        *build_fields("int64", "ts_ms"),
        *build_fields("string", "snapshot", True, **_SNAPSHOT),
        *build_fields("string", "db"),
        *build_fields("string", "sequence", True),
        *build_fields("int64", "ts_us ts_ns", True),
        *build_fields("string", "schema table"),
        *build_fields("int64", "txId lsn xmin", True),
        *build_fields("string", "origin", True),
        *build_fields("int64", "origin_lsn", True),
    ]
    transaction = build_fields("string", "id") + build_fields("int64", "total_order data_collection_order")
    envelope = [
        build_struct(ROW_SCHEMA, row, True, field="before"),
        build_struct(ROW_SCHEMA, row, True, field="after"),
        build_struct("io.debezium.connector.postgresql.Source", source, version=1, field="source"),
        build_struct("event.block", transaction, True, version=1, field="transaction"),
        *build_fields("string", "op"),
        *build_fields("int64", "ts_ms ts_us ts_ns", True),
    ]
    return build_struct("shop.public.customers.Key", row[:1]), build_struct(
        "shop.public.customers.Envelope", envelope, version=2
    )
