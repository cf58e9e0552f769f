"""Finds the files of an embedded dimension."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from glob import escape

from scd_stream.backends.embedded.backend import EmbeddedControlStore
from scd_stream.backends.embedded.outbox import OWNER_FILE
from scd_stream.backends.embedded.output_check import EPOCH_FILE
from scd_stream.backends.resources import DropPlan
from scd_stream.config import Config
from scd_stream.config.outputs import OUTPUTS
from scd_stream.state.rocksdb_store import RocksDBStore, StoreError, has_database


@contextmanager
def open_drop_plan(config: Config) -> Iterator[DropPlan]:
    """Hold the lock on the state while the plan is open. Raises UsageError if a command is writing."""
    plan, directory = DropPlan(), config.state.dir / config.name
    with ExitStack() as stack:
        identity = None
        if has_store := (directory / "lock").exists() or has_database(directory):
            database = stack.enter_context(closing(RocksDBStore(directory)))
            if has_database(directory):
                with suppress(StoreError):  # A corrupt state can be dropped too.
                    control = EmbeddedControlStore(database)
                    restore = control.get_restore()
                    dimension = restore.dimension if restore else control.get_dimension()
                    identity = dimension.identity if dimension else ""
        _add_outputs(plan, config, identity)
        if has_store:
            plan.add_step([], database.delete_all)
            plan.add_store(directory)
        yield plan


def _add_outputs(plan: DropPlan, config: Config, identity: str | None) -> None:
    """Without a readable state, `identity` is None, and the name alone identifies the outputs."""
    directory = config.outputs.dir
    owner_path = directory / OWNER_FILE
    if not owner_path.exists():
        return
    name, _, owner_identity = owner_path.read_text().partition(" ")
    if name != config.name or identity not in (None, owner_identity):
        plan.kept.append(f"directory {directory}, which holds the outputs of another dimension")
        return
    files = {config.get_output_file(config.get_output_topic(output)) for output in OUTPUTS}
    changes_stem = config.get_output_file(config.get_output_topic("changes")).stem
    paths = [*sorted(files), *directory.glob(f"{escape(changes_stem)}.*.position"), directory / EPOCH_FILE, owner_path]
    plan.add_directory(directory, [path for path in paths if path.exists()])
