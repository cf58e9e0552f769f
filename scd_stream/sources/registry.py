"""Maps `source.format` to its implementation, which is imported on first use."""

from collections.abc import Callable
from functools import cache
from typing import Final

from scd_stream.sources.base import SourceFormat, UnwrappedRecord
from scd_stream.sources.cells import Record

DEFAULT_FORMAT: Final = "rows"


def _load_debezium() -> SourceFormat:
    from scd_stream.sources.debezium.format import DebeziumFormat

    return DebeziumFormat()


def _load_maxwell() -> SourceFormat:
    from scd_stream.sources.maxwell import MaxwellFormat

    return MaxwellFormat()


def _load_canal() -> SourceFormat:
    from scd_stream.sources.canal import CanalFormat

    return CanalFormat()


def _load_ogg() -> SourceFormat:
    from scd_stream.sources.ogg import GoldenGateFormat

    return GoldenGateFormat()


def _load_dms() -> SourceFormat:
    from scd_stream.sources.dms import DmsFormat

    return DmsFormat()


def _load_rows() -> SourceFormat:
    from scd_stream.sources.rows import RowsFormat

    return RowsFormat()


SOURCE_FORMATS: Final[dict[str, Callable[[], SourceFormat]]] = {
    "debezium": _load_debezium,
    "maxwell": _load_maxwell,
    "canal": _load_canal,
    "ogg": _load_ogg,
    "dms": _load_dms,
    "rows": _load_rows,
}


@cache
def get_source_format(name: str) -> SourceFormat:
    return SOURCE_FORMATS[name]()


def detect_format(record: Record) -> tuple[SourceFormat, UnwrappedRecord]:
    """Return the first format that recognizes `record`, and its rows. Any other record is one plain row."""
    for name in SOURCE_FORMATS:
        source_format = get_source_format(name)
        if unwrapped := source_format.unwrap_record(record):
            return source_format, unwrapped
    return get_source_format(DEFAULT_FORMAT), UnwrappedRecord("flat", [record])
