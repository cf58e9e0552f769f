"""Hashes a snapshot's rows before they are parsed, and passes them through a `SnapshotFilter`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from hashlib import blake2b
from itertools import chain, repeat

from xxhash import xxh3_64_intdigest, xxh3_128_digest

from scd_stream.common.serde import pack
from scd_stream.config import Config, DimensionSchema
from scd_stream.sources.files.columnar_mapper import ColumnarRowMapper
from scd_stream.sources.files.field_reader import FieldReader
from scd_stream.sources.files.row_texts import iter_typed_chunks
from scd_stream.sources.files.tabular_file import UnparsedRows
from scd_stream.sources.masking import compute_hmac
from scd_stream.sources.snapshot_filter import (
    CacheHits,
    FilteredInput,
    HashedRows,
    ReadParts,
    SnapshotChunk,
    SnapshotFilter,
    SnapshotInput,
)

_BLOCKS_AT_ONCE = 32


def filter_table(
    snapshot_filter: SnapshotFilter,
    config: Config,
    schema: DimensionSchema,
    fields: FieldReader,
    columnar_mapper: ColumnarRowMapper,
    read_parts: ReadParts,
) -> Iterator[FilteredInput]:
    """Filter by the unparsed cells of the columns that `fields` reads."""
    if snapshot_filter.reads_keys and not columnar_mapper.key_fields:
        return read_parts(chain(fields.sampled_parts, fields.table.parts))
    table, hash_texts = fields.table, _build_text_hasher(config, schema, fields)

    def select_rows(rows: UnparsedRows, positions: Sequence[int]) -> list[SnapshotInput] | None:
        parts = rows.parse_rows(positions)
        return None if parts is None else list(read_parts(parts))

    def read_keys(rows: UnparsedRows) -> list[bytes] | None:
        key_cells = fields.read_fields(rows, columnar_mapper.key_fields)
        keys = key_cells and columnar_mapper.read_keys(key_cells)
        if keys and not all(keys):
            for row in select_rows(rows, [position for position, key in enumerate(keys) if not key]) or ():
                keys[row.offset - rows.lines.start] = row.business_key or b""
        return keys

    def hash_rows(rows: UnparsedRows) -> HashedRows:
        hashes = hash_texts(rows.texts)
        return HashedRows(rows.lines, hashes, partial(select_rows, rows), partial(read_keys, rows), rows.size_bytes)

    read_chunk, used_indexes = table.read_chunk, tuple(fields.column_indexes.values())
    raw_chunks = iter(partial(read_chunk, _BLOCKS_AT_ONCE), None) if read_chunk else iter_typed_chunks(table)
    chunks = (SnapshotChunk(raw_chunk, used_indexes, hash_rows, read_parts) for raw_chunk in raw_chunks)
    groups = chain([read_parts(fields.sampled_parts)], snapshot_filter.filter_chunks(chunks))
    return chain.from_iterable(chain(group, [CacheHits()]) for group in groups)


def _build_text_hasher(
    config: Config, schema: DimensionSchema, fields: FieldReader
) -> Callable[[Iterable[bytes]], list[bytes]]:
    """The hashes also cover everything that determines how a text is parsed."""
    table = fields.table
    layout = table.header, table.separator, table.padded, table.conventions
    settings = pack([schema.to_json(), config.files.model_dump(), layout])
    if schema.hash_key_fingerprint and config.source.hash_key:
        # An unkeyed hash would confirm a guess of a masked cell.
        key = compute_hmac(config.source.hash_key, b"\xff" + settings)
        return lambda texts: [blake2b(text, digest_size=16, key=key).digest() for text in texts]
    seed = xxh3_64_intdigest(settings)
    return lambda texts: list(map(xxh3_128_digest, texts, repeat(seed)))
