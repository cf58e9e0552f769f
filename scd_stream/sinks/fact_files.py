"""`apply --facts`: writes the facts in a file to their table."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from scd_stream.common.clock import get_current_micros
from scd_stream.config import DimensionSchema
from scd_stream.config.base import suggest_name
from scd_stream.errors import UsageError
from scd_stream.history.row_size import batch_rows
from scd_stream.jobs.job import JobSummary
from scd_stream.jobs.resolve import infer_members
from scd_stream.jobs.session import open_dimension
from scd_stream.model.observation import InvalidInput, Observation
from scd_stream.sinks.fact_base import FactTable
from scd_stream.sinks.fact_runner import build_table_decoder
from scd_stream.sinks.registry import open_fact_sink
from scd_stream.sources.fact_files import read_fact_file
from scd_stream.sources.fact_rows import FactChange
from scd_stream.sources.readers import RecordStream

_BATCH_FACTS = 20_000


class FactFile:
    """Call `infer_members`, apply the dimensions, and then call `write_facts`. Each of the three can be repeated."""

    def __init__(self, tables: list[FactTable], name: str, path: Path) -> None:
        tables_by_name = {reference.name: table for table in tables for reference in table.references}
        if name not in tables_by_name:
            advice = suggest_name(name, list(tables_by_name)) if tables else f"Set facts.{name}.table."
            raise UsageError(f"--facts: no facts named {name!r} have a table. {advice}")
        if str(path) == "-" or (path.exists() and not path.is_file()):
            raise UsageError(f"--facts: {path} is read once for each dimension, so it must be a regular file.")
        self.table, self._path, self._default_time = tables_by_name[name], path, get_current_micros()
        self._schemas: list[list[DimensionSchema]] = []

    def infer_members(self, report: Callable[[JobSummary], None]) -> None:
        """Give each dimension a row for every member that the file names, and let it publish the invalid facts."""
        self._schemas = []
        for reference in self.table.references:
            with open_dimension(reference.config, write=True) as backend:
                self._schemas.append(backend.get_schemas())
        # Nothing changes until both the file and the table have been accepted.
        with self._read_changes(), open_fact_sink(self.table) as sink:
            sink.ensure_schema(self._schemas)
        dimension_names = [reference.config.name for reference in self.table.references]
        for index, reference in enumerate(self.table.references):
            is_first_role = dimension_names.index(reference.config.name) == index
            with open_dimension(reference.config, write=True) as backend, self._read_changes() as changes:
                inputs = _select_references(changes, index, includes_invalid=is_first_role)
                facts = RecordStream(changes.name, inputs, changes.get_read_fraction)
                report(infer_members(backend, reference.name, facts))

    def write_facts(self) -> int:
        """Return the number of facts written or deleted."""
        count = 0
        with open_fact_sink(self.table) as sink, self._read_changes() as stream:
            sink.ensure_schema(self._schemas)
            changes = (change for decoded in stream if isinstance(decoded, list) for change in decoded)
            for batch in batch_rows(changes, _BATCH_FACTS, lambda change: change.row.values):
                sink.write_changes(batch, None)
                count += len(batch)
        return count

    def _read_changes(self) -> AbstractContextManager[RecordStream[list[FactChange] | InvalidInput]]:
        decoder = build_table_decoder(self.table, [schemas[-1] for schemas in self._schemas], self._default_time)
        return read_fact_file(self.table.references[0].config, decoder, self._path, self._default_time)


def _select_references(
    stream: RecordStream[list[FactChange] | InvalidInput], index: int, *, includes_invalid: bool
) -> Iterator[Observation | InvalidInput]:
    for decoded in stream:
        if isinstance(decoded, InvalidInput):
            if includes_invalid:
                yield decoded
            continue
        for change in decoded:
            if change.references:
                change.references[index].raw = None
                yield change.references[index]
