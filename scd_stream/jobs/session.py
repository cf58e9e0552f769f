"""Opens a dimension: creates it if it is new, and validates the config against its latest schema version."""

import threading
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from functools import partial

from msgspec.structs import replace

from scd_stream.backends import factory
from scd_stream.backends.base import Backend, JobTransaction
from scd_stream.backends.epochs import list_expired_epochs
from scd_stream.common.clock import get_current_micros
from scd_stream.config import Config, DimensionSchema
from scd_stream.errors import UsageError
from scd_stream.history.comparison import build_key_encoder
from scd_stream.jobs.fencing import run_fenced_transaction
from scd_stream.jobs.job import recover_orphaned_jobs
from scd_stream.jobs.source_topics import compare_source_topics, has_unrecorded_topics, record_source_topics
from scd_stream.model.control_records import DimensionMetadata
from scd_stream.model.format_version import FORMAT_VERSION
from scd_stream.model.shard_records import RegisterSchema
from scd_stream.schema.diff import SchemaChange, diff_schemas
from scd_stream.schema.versions import build_schema
from scd_stream.state.rocksdb_store import StoreLockedError


class DimensionNotFoundError(UsageError):
    def __init__(self, name: str) -> None:
        super().__init__(f"The dimension {name} does not exist yet. `run`, `load`, `snapshot` or `import` creates it.")


@contextmanager
def open_dimension(
    config: Config,
    write: bool = False,
    *,
    dry_run: bool = False,
    migrating: bool = False,
    stopping: threading.Event | None = None,
) -> Iterator[Backend]:
    """Open the backend and call `ensure_schema`. With `dry_run`, open a temporary copy that publishes nothing.

    With neither `write` nor `dry_run`, the backend is read-only, and takes no lock.
    """
    opener: AbstractContextManager[Backend | None]
    if write or dry_run:
        _require_creatable(config)
        opener = factory.open_dry_run_copy(config) if dry_run else closing(factory.open_backend(config, stopping))
    else:
        opener = factory.open_read_only(config, stopping)
    with opener as backend:
        if backend is None:
            raise DimensionNotFoundError(config.name)
        ensure_schema(backend, write=write or dry_run, migrating=migrating)
        yield backend


def finish_pending_work(config: Config) -> None:
    """Recover an embedded dimension's interrupted jobs, and record its config, unless a writer is doing so.

    A writer that starts meanwhile waits for this work, which it would otherwise have to do itself.
    """
    if factory.is_embedded(config):
        _require_creatable(config)
        with suppress(StoreLockedError), closing(factory.open_backend(config, writers_wait=True)) as backend:
            ensure_schema(backend, write=True)


def _require_creatable(config: Config) -> None:
    if not factory.may_exist(config):
        factory.require_no_other_mode(config)


def ensure_schema(backend: Backend, *, write: bool, migrating: bool = False) -> None:
    """Validate the config. With `write`, also create the dimension, record compatible changes and recover jobs.

    Raises:
        DimensionNotFoundError: The dimension does not exist, and `write` is False.
        UsageError: The config has a change that is refused, or that needs a migration and `migrating` is False.
    """
    dimension = backend.get_dimension()
    schema_changes = get_pending_changes(backend)[1] if dimension else []
    # A dry-run copy of a dimension on Kafka has local shards too, but must refuse what the original would.
    if schema_changes and write and backend.local_shards and not backend.topics:
        backend.local_shards.discard_if_empty()
        dimension = backend.get_dimension()
    if dimension is None:
        _require_no_restore(backend)
        if not write:
            raise DimensionNotFoundError(backend.config.name)
        _create_dimension(backend)
        ensure_schema(backend, write=True, migrating=migrating)  # Another process may have created it first.
        return
    require_compatible(schema_changes, migrating=migrating)
    if write:
        _prepare_for_writes(backend, dimension)
        if not migrating and (schema_changes or has_unrecorded_topics(backend)):
            run_fenced_transaction(
                backend, lambda transaction: register_schema_changes(backend, transaction, migrating=False)
            )


def get_pending_changes(backend: Backend) -> tuple[DimensionSchema, list[SchemaChange]]:
    """Return the schema that the config defines, and its differences from the latest recorded version."""
    recorded = backend.get_schemas()[-1]
    proposed = build_schema(backend.config, recorded, get_current_micros())
    return proposed, diff_schemas(recorded, proposed) + compare_source_topics(backend)


def require_compatible(schema_changes: list[SchemaChange], *, migrating: bool) -> None:
    if refused := [change for change in schema_changes if change.compatibility == "refused"]:
        raise UsageError("\n".join([*map(str, refused), "Set it back, or start a dimension with a new name."]))
    migrations = [change for change in schema_changes if change.compatibility == "migration"]
    if migrations and not migrating:
        settings = ", ".join(dict.fromkeys(change.setting for change in migrations))
        raise UsageError(
            f"The config differs from the recorded one in {settings}. "
            "`scd-stream migrate --dry-run` shows what that means, and `scd-stream migrate` accepts it."
        )


def register_schema_changes(
    backend: Backend, transaction: JobTransaction, *, migrating: bool, job_id: str = ""
) -> list[SchemaChange]:
    """Write the next schema version to `transaction`, if the config differs from the latest one."""
    proposed, schema_changes = get_pending_changes(backend)
    require_compatible(schema_changes, migrating=migrating)
    if schema_changes:
        _require_free_special_keys(backend, proposed)
        _register_schema(transaction, proposed, job_id)
    if backend.source_topics:
        record_source_topics(backend, transaction)
    return schema_changes


def _require_no_restore(backend: Backend) -> None:
    if backend.control.get_restore():
        raise UsageError(
            f"The restore of {backend.config.name} is unfinished. Let it end, or run `scd-stream restore` again."
        )


def _create_dimension(backend: Backend) -> None:
    if not backend.local_shards:  # An embedded dimension was checked before its directory was created.
        factory.require_no_other_mode(backend.config)
    schema, identity = build_schema(backend.config), uuid.uuid4().hex
    dimension = DimensionMetadata(FORMAT_VERSION, identity, backend.ensure_outputs(identity))

    def create_if_absent(transaction: JobTransaction) -> None:
        _require_no_restore(backend)
        if backend.get_dimension() is None:
            transaction.put_dimension(dimension)
            _register_schema(transaction, schema, "")
            record_source_topics(backend, transaction)

    run_fenced_transaction(backend, create_if_absent)


def _prepare_for_writes(backend: Backend, dimension: DimensionMetadata) -> None:
    backend.ensure_outputs(dimension.identity)
    if dimension.format < FORMAT_VERSION:  # The new version makes commands of an earlier release stop.
        upgraded = replace(dimension, format=FORMAT_VERSION)
        run_fenced_transaction(backend, lambda transaction: transaction.put_dimension(upgraded))
    if backend.local_shards and backend.local_shards.resume():
        recover_orphaned_jobs(backend)
        backend.purge_erased_values()
    if list_expired_epochs(backend.control):
        run_fenced_transaction(backend, partial(_delete_expired_epochs, backend))


def _delete_expired_epochs(backend: Backend, transaction: JobTransaction) -> None:
    for shard, first_sequence in list_expired_epochs(backend.control):
        transaction.delete_epoch(shard, first_sequence)


def _register_schema(transaction: JobTransaction, schema: DimensionSchema, job_id: str) -> None:
    transaction.put_schema(schema)
    transaction.broadcast(RegisterSchema(job_id, schema.to_json()))


def _require_free_special_keys(backend: Backend, proposed: DimensionSchema) -> None:
    added_keys = proposed.special.keys() - backend.get_schemas()[-1].special.keys()
    if not added_keys:
        return
    encode_key = build_key_encoder(proposed)
    with backend.open_state_reader() as state_reader:
        for row in state_reader.iter_rows():
            if row.surrogate_key in added_keys:
                raise UsageError(
                    f"special: a row has the surrogate key {row.surrogate_key} already. Choose a free one, such as -9."
                )
        for key in added_keys:
            member = state_reader.get_member(encode_key(tuple(proposed.special[key])))
            if member and (rows := member.read_rows()):
                raise UsageError(
                    f"special {key}: row {rows[0].surrogate_key} has its business key already. Choose another."
                )
