"""`backup`: writes a consistent state of all shards to an archive."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path

from scd_stream.backends.base import Backend
from scd_stream.backends.control_store import ControlRecords
from scd_stream.backup.archive import Chunk, Manifest, write_archive
from scd_stream.common.clock import get_current_micros
from scd_stream.engine.joins.tables import BROADCAST_TABLE_PREFIX, get_table_root
from scd_stream.engine.shard_metadata import read_metadata
from scd_stream.engine.state_reader import StateReader
from scd_stream.errors import GuardError
from scd_stream.history.member_history import MemberHistory
from scd_stream.jobs.job import RUNNING, ProgressCallback, ignore_progress
from scd_stream.model.format_version import FORMAT_VERSION
from scd_stream.model.member_codec import expand_rows, unpack_collapsed_state
from scd_stream.model.member_state import INFERRED_FLAG
from scd_stream.state.prefixes import PREFIX_SCOPES, Scope
from scd_stream.state.shard_store import MEMBER_PREFIX, PrefixedStore, ShardStore

_CHUNK_RECORDS = 2000


def create_backup(backend: Backend, path: Path, progress: ProgressCallback = ignore_progress) -> Manifest:
    """Change nothing in the dimension. Raises GuardError if a shard is halted, or an import is unfinished."""
    time = get_current_micros()
    with backend.open_consistent_state(lambda fraction: progress("reading the state", 0, fraction)) as state:
        control = ControlRecords(state.control_records)
        if any(record.state == RUNNING for record in control.list_jobs("import")):
            raise GuardError("An import is unfinished, so the backup would lack rows. Let it end, or run it again.")
        state_reader = StateReader(state.database, control.get_schemas())
        shards = list(state_reader.shard_metadata.values())
        manifest = Manifest(
            name=backend.config.name,
            time=time,
            format=FORMAT_VERSION,
            control_records=state.control_records,
            sequences=state_reader.get_sequences(),
            next_key=max(shard.totals.next_key for shard in shards),
            cutover=shards[0].cutover,
            member_count=sum(shard.totals.member_count for shard in shards),
            row_count=sum(shard.totals.row_count for shard in shards),
            table_next_key=max(
                (read_metadata(store).totals.next_key for _, root, store in _iter_stores(state_reader) if root),
                default=0,
            ),
        )

        def iter_chunks_with_progress() -> Iterator[Chunk]:
            row_count = 0
            for chunk in _iter_chunks(state_reader):
                yield chunk
                row_count += sum([totals[0] for totals in chunk.member_totals])
                progress("backup", row_count, row_count / max(manifest.row_count, 1))

        write_archive(path, manifest, iter_chunks_with_progress())
    return manifest


def _iter_stores(state_reader: StateReader) -> Iterator[tuple[int, bytes, ShardStore]]:
    """Yield the shard id, the root and the store of the dimension and of each joined table."""
    roots = [b"", *(get_table_root(state_reader.schema, name) for name in state_reader.schema.joins)]
    for shard_id, root in product(state_reader.shard_metadata, roots):
        yield shard_id, root, ShardStore(state_reader.database, shard_id, root)


def _iter_chunks(state_reader: StateReader) -> Iterator[Chunk]:
    for shard_id, root, store in _iter_stores(state_reader):
        for prefix, scope in PREFIX_SCOPES.items():
            is_replicated = scope is Scope.REPLICATED or root.startswith(BROADCAST_TABLE_PREFIX)
            if scope in (Scope.MEMBER, Scope.REFERENCES, Scope.REPLICATED) and (shard_id == 0 or not is_replicated):
                after = b""
                while entries := store.open_prefix(prefix).scan(after, _CHUNK_RECORDS):
                    chunk = Chunk(prefix, [key for key, _ in entries], [value for _, value in entries], root=root)
                    if prefix == MEMBER_PREFIX and not root:
                        chunk.member_totals = [_count_rows(state_reader, store.pages, *entry) for entry in entries]
                    yield chunk
                    after = chunk.keys[-1] or b"\0"


def _count_rows(
    state_reader: StateReader, pages: PrefixedStore, business_key: bytes, stored: bytes
) -> tuple[int, int, int]:
    """Return an element of `Chunk.member_totals`."""
    member_state = unpack_collapsed_state(stored)
    rows = member_state.fold_state.rows
    if member_state.row_header:
        expand_rows(member_state)
        row_count = sum(1 for _ in MemberHistory(business_key, member_state, pages, state_reader.plans).iter_rows())
    else:
        row_count = len(member_state.packed_rows) + len(member_state.older_rows) + len(rows)
    if rows and rows[-1].end is None:
        return row_count, 1, 1 if rows[-1].flags & INFERRED_FLAG else 0
    return row_count, 0, 0
