"""Runs a dimension in process, to test a config without a broker.

    with Simulation("customer.toml") as dimension:
        dimension.load([{"id": 1, "city": "Oslo", "at": "2024-01-01T00:00:00Z"}])
        assert dimension.rows()[0]["city"] == "Oslo"

It runs the same code as the commands, in a temporary directory, and writes to no topic, directory or database that
the config names.
"""

import io
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, Self

import msgspec

from scd_stream.backends.embedded.backend import EmbeddedBackend
from scd_stream.backends.embedded.outbox import MemoryOutbox
from scd_stream.common.timestamps import to_micros
from scd_stream.config import Config, load_config, parse_config
from scd_stream.errors import GuardError
from scd_stream.inspection.erasure_preview import read_business_keys
from scd_stream.jobs.erase import build_request, run_erasure
from scd_stream.jobs.job import JobSummary
from scd_stream.jobs.load import load_files
from scd_stream.jobs.migrate import migrate_schema
from scd_stream.jobs.resolve import resolve_facts
from scd_stream.jobs.session import ensure_schema
from scd_stream.jobs.snapshot import snapshot_file
from scd_stream.outputs.row_encoder import RowEncoder
from scd_stream.state.rocksdb_store import RocksDBStore
from scd_stream.values.temporal import build_timestamp_parser

Record = dict[str, Any]
Records = Iterable[Mapping[str, Any]]
ConfigSource = Config | dict[str, Any] | Path | str


class Simulation:
    """A temporary embedded dimension.

    Each method blocks until its input is fully applied. `load`, `replay`, `snapshot` and `migrate` return the row
    messages that they produced, in the order of the `changes` output. They raise UsageError where the command would
    exit with code 2, and GuardError where it would exit with code 3. With `join`, they feed that joined table.
    """

    def __init__(self, config: ConfigSource) -> None:
        """Create an empty dimension from the path of a TOML file, or from its settings as a dict."""
        self.config = _resolve_config(config)
        self._directory = tempfile.TemporaryDirectory(prefix="scd-stream-")
        self._store = RocksDBStore(Path(self._directory.name), cache_mb=8)
        self._outbox = MemoryOutbox(keep=True)
        self._returned_count = 0
        self._open_backend()

    def load(self, events: Records, as_of: datetime | str | None = None, *, join: str | None = None) -> list[Record]:
        """Apply change events. `as_of` is the `--as-of` time of `scd-stream load`."""
        return self._take_new_changes(
            load_files(self._open_backend(), [self._write_input_file(events)], as_of=self._parse_time(as_of), join=join)
        )

    def replay(self, events: Records, *, join: str | None = None) -> list[Record]:
        """Apply change events that may have been applied before, as `scd-stream replay` does."""
        return self._take_new_changes(
            load_files(self._open_backend(), [self._write_input_file(events)], replaying=True, join=join)
        )

    def snapshot(
        self, rows: Records, as_of: datetime | str, *, force: bool = False, join: str | None = None
    ) -> list[Record]:
        """Reconcile with all source rows as of `as_of`. `force` overrides the snapshot's thresholds."""
        return self._take_new_changes(
            snapshot_file(
                self._open_backend(), self._write_input_file(rows), self._parse_time(as_of) or 0, force=force, join=join
            )
        )

    def migrate(self, config: ConfigSource) -> list[Record]:
        """Switch to `config`, as `scd-stream migrate` does."""
        self.config = _resolve_config(config)
        migrate_schema(self._open_backend(migrating=True))
        return self._take_new_changes(None)

    def erase(self, *keys: Any, columns: Sequence[str] | None = None, undo: bool = False) -> list[Record]:
        """Erase members, as `scd-stream erase` does. Pass a composite key as one argument for each of its columns."""
        backend = self._open_backend()
        schema = backend.get_schemas()[-1]
        business_keys = read_business_keys(self.config, schema, list(map(str, keys)), None)
        return self._take_new_changes(run_erasure(backend, build_request(schema, business_keys, columns, is_undo=undo)))

    def resolve(self, name: str, facts: Records) -> list[Record]:
        """Return `facts` with their surrogate keys, under the settings in `[facts.<name>]`."""
        output = io.BytesIO()
        _raise_if_stopped(resolve_facts(self._open_backend(), name, self._write_input_file(facts), output))
        return [msgspec.json.decode(line) for line in output.getvalue().splitlines()]

    def rows(self) -> list[Record]:
        """Return all rows of the dimension, as `scd-stream export` writes them."""
        with self._open_backend().open_state_reader() as state_reader:
            encoder = RowEncoder(state_reader.schema)
            return [msgspec.json.decode(encoder.to_json(row)) for row in state_reader.iter_rows()]

    def messages(self, output: str) -> list[Record]:
        """Return all messages in the topic of `output`."""
        return [msgspec.json.decode(line) for line in self._outbox.lines[self.config.get_output_topic(output)]]

    def close(self) -> None:
        """Close the state store and delete the temporary directory."""
        self._store.close()
        self._directory.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open_backend(self, *, migrating: bool = False) -> EmbeddedBackend:
        backend = EmbeddedBackend(self.config, self._store, self._outbox)
        ensure_schema(backend, write=True, migrating=migrating)
        return backend

    def _write_input_file(self, records: Records) -> Path:
        path = Path(self._directory.name, "input.jsonl")
        path.write_bytes(msgspec.json.Encoder().encode_lines(records))
        return path

    def _parse_time(self, time: datetime | str | None) -> int | None:
        return None if time is None else to_micros(build_timestamp_parser(self.config.source.timezone)(time))

    def _take_new_changes(self, summary: JobSummary | None) -> list[Record]:
        lines = self._outbox.lines[self.config.get_output_topic("changes")]
        new_lines, self._returned_count = lines[self._returned_count :], len(lines)
        _raise_if_stopped(summary)
        return [msgspec.json.decode(line) for line in new_lines]


def _raise_if_stopped(summary: JobSummary | None) -> None:
    if summary and summary.stop_reason:
        raise GuardError(summary.stop_reason)


def _resolve_config(config: ConfigSource) -> Config:
    if isinstance(config, dict):
        config = parse_config(config)
    return (config if isinstance(config, Config) else load_config(config)).with_json_outputs()
