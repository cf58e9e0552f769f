"""Decodes a sample of real input with a config, and summarizes the errors."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from msgspec import Struct

from scd_stream.backends.topic_client import TopicClient
from scd_stream.common.clock import get_current_micros
from scd_stream.config import Config, DimensionSchema
from scd_stream.jobs.snapshot import QUERY_ORIGIN
from scd_stream.model.observation import InvalidInput, Observation, Values
from scd_stream.sources.decoder import Decoded, EventDecoder
from scd_stream.sources.fact_rows import build_fact_decoder
from scd_stream.sources.masking import build_redactor
from scd_stream.sources.readers import read_events, read_snapshot_records

_MAX_ERROR_GROUPS = 20
_MAX_SAMPLED_CHARACTERS = 32 << 20


class SampleReport(Struct):
    read: int
    invalid: int
    reasons: list[str]
    """One line for each reason and column, with the count and the first error. May contain row values."""
    rows: list[Values]
    """The values of the valid rows, up to _MAX_SAMPLED_CHARACTERS."""


def validate_file_sample(config: Config, schema: DimensionSchema, path: Path, sample_size: int) -> SampleReport:
    as_of = None if schema.source.time else get_current_micros()  # `load` would ask for --as-of.
    with read_events(config, schema, path, as_of=as_of, keep_raw=False) as events:
        return _summarize_errors(config, islice(events, sample_size))


def validate_topic_sample(
    config: Config, topics: TopicClient, schema: DimensionSchema, topic: str, sample_size: int
) -> SampleReport:
    """`schema` is that of the table which reads `topic`."""
    fact = next((name for name, fact in config.facts.items() if fact.topic == topic), None)
    decode = build_fact_decoder(config, schema, fact) if fact else EventDecoder(config, schema, from_log=True).decode

    def decode_messages() -> Iterator[Decoded]:
        for origin, messages in topics.read_newest_messages(topic, sample_size).items():
            yield from (decode(message, origin) for message in messages)

    return _summarize_errors(config, decode_messages())


def validate_query_sample(config: Config, schema: DimensionSchema, query: str, sample_size: int) -> SampleReport:
    from scd_stream.sources.database import read_query

    assert config.snapshot.url
    with read_query(config.snapshot.url, query) as result:
        rows = islice(result.rows, sample_size)
        return _summarize_errors(
            config, read_snapshot_records(config, schema, QUERY_ORIGIN, result.columns, rows, result.time)
        )


def _summarize_errors(config: Config, items: Iterable[object]) -> SampleReport:
    error_groups: defaultdict[tuple[str, str | None], list[InvalidInput]] = defaultdict(list)
    rows: list[Values] = []
    read_count = character_count = 0
    redact = build_redactor(config)
    for item in map(redact, items) if redact else items:
        read_count += 1
        for part in item if isinstance(item, tuple) else [item]:
            if isinstance(part, InvalidInput):
                part.raw = None
                error_groups[part.reason, part.column].append(part)
            elif isinstance(part, Observation) and character_count < _MAX_SAMPLED_CHARACTERS:
                rows.append(part.values)
                character_count += sum(len(str(value)) for value in part.values)
    reasons = [
        f"{len(group):,} {group[0].reason}, first at {group[0].origin}:{group[0].offset}: {group[0].message}"
        for group in sorted(error_groups.values(), key=len, reverse=True)[:_MAX_ERROR_GROUPS]
    ]
    return SampleReport(read_count, sum(map(len, error_groups.values())), reasons, rows)
