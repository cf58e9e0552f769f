"""The traits of each `source.format` that the layers below `sources` depend on."""

from typing import Final, NamedTuple


class FormatTraits(NamedTuple):
    has_envelope: bool = False
    """Messages wrap their rows, and carry their own operation, time and log position.

    Otherwise a position is a Kafka offset, which is comparable only within one partition.
    """
    has_encoded_values: bool = False
    """Schemaless values need the settings `unit`, `scale` and `source.decimals` to be decoded."""
    has_binlog_values: bool = False
    """Values may be those of MySQL's binlog, which represents `FLOAT` and zero dates differently from a query."""
    mixes_tables: bool = False
    """The producer sends all tables to one topic by default, so `source.tables` selects among them."""
    mixes_members: bool = False
    """A message may have the rows of several members."""


FORMAT_TRAITS: Final = {
    "debezium": FormatTraits(has_envelope=True, has_encoded_values=True, has_binlog_values=True),
    "maxwell": FormatTraits(has_envelope=True, has_binlog_values=True, mixes_tables=True),
    "canal": FormatTraits(has_envelope=True, has_binlog_values=True, mixes_tables=True, mixes_members=True),
    "ogg": FormatTraits(has_envelope=True, mixes_tables=True),
    "dms": FormatTraits(has_envelope=True, mixes_tables=True),
    "rows": FormatTraits(),
}
