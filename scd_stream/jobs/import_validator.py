"""Sorts an existing table by member on disk, and validates every member before anything is imported."""

import hashlib
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import batched, groupby
from operator import itemgetter
from pathlib import Path

import msgspec

from scd_stream.common.serde import build_unpacker, pack
from scd_stream.common.spill_file import SpillFile
from scd_stream.config import DimensionSchema
from scd_stream.history.comparison import build_key_encoder
from scd_stream.history.import_validation import ImportCandidate, normalize_intervals
from scd_stream.jobs.job import ProgressCallback
from scd_stream.model.member_state import Row
from scd_stream.model.observation import MIN_TIME, InvalidInput
from scd_stream.model.shard_records import ImportedRow
from scd_stream.outputs.row_encoder import RowEncoder
from scd_stream.sources.import_reader import ImportRow
from scd_stream.sources.readers import RecordStream

_unpack_row = build_unpacker(Row)
_NO_FLAG = -1
_FIND_DUPLICATE_KEYS_SQL = """
    INSERT INTO problems SELECT member, 'the surrogate key ' || key || ' is on more than one row'
    FROM rows WHERE key IN (SELECT key FROM rows GROUP BY key HAVING count(*) > 1) GROUP BY member, key"""
_SELECT_BY_MEMBER_SQL = """
    SELECT member, row, current, line FROM rows
    UNION ALL SELECT member, NULL, problem, 0 FROM problems ORDER BY 1"""


@dataclass
class ImportReport:
    rows: int = 0
    members: int = 0
    problems: int = 0
    highest_key: int = MIN_TIME
    latest_date: int = MIN_TIME
    digest: str = ""
    """A hash of the rows that does not depend on their order in the input."""


class ImportValidator:
    """Fills `spill_file` with the rows to import, grouped by member, and an `InvalidInput` for each invalid row."""

    def __init__(
        self,
        schema: DimensionSchema,
        spill_file: SpillFile[tuple[ImportedRow | None, InvalidInput | None]],
        on_error: Callable[[str], None],
    ) -> None:
        self._schema, self._spill_file, self._on_error = schema, spill_file, on_error
        self._encoder = RowEncoder(schema)
        encode_key = build_key_encoder(schema)
        self._special_keys = {encode_key(tuple(values)): key for key, values in schema.special.items()}
        self._digest = hashlib.sha256()
        self.report = ImportReport()

    def run(
        self,
        source: RecordStream[ImportRow | InvalidInput],
        sort_database_path: Path,
        now: int,
        progress: ProgressCallback,
    ) -> ImportReport:
        with closing(sqlite3.connect(sort_database_path, isolation_level=None)) as self._connection:
            self._connection.executescript(
                "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -65536; BEGIN;"
                "CREATE TABLE rows (member, key, row, current, line); CREATE TABLE problems (member, problem)"
            )
            for batch in batched(self._iter_sql_rows(source), 10_000, strict=False):
                self._connection.executemany("INSERT INTO rows VALUES (?, ?, ?, ?, ?)", batch)
                progress(f"reading {source.name}", self.report.rows, source.get_read_fraction())
            self._connection.execute(_FIND_DUPLICATE_KEYS_SQL)
            for member, group in groupby(self._connection.execute(_SELECT_BY_MEMBER_SQL), key=itemgetter(0)):
                self._check_member(member, list(group), source.name, now)
                if self.report.members % 10_000 == 1:
                    progress("checking", self._spill_file.count, self._spill_file.count / self.report.rows)
        self.report.digest = self._digest.hexdigest()
        return self.report

    def _iter_sql_rows(
        self, source: RecordStream[ImportRow | InvalidInput]
    ) -> Iterator[tuple[bytearray, int, bytearray, int, int]]:
        report, special = self.report, self._schema.special
        for item in source:
            key = getattr(item, "key", None) if isinstance(item, InvalidInput) else item.row.surrogate_key
            if key in special and (item.business_key is None or self._special_keys.get(item.business_key) == key):
                continue  # The config defines this special member.
            report.rows += 1
            if key is not None and key > report.highest_key:
                report.highest_key = key
            if isinstance(item, InvalidInput):
                self._report_problem(f"{item.origin}, line {item.offset}: {item.message}")
                self._spill_file.add(
                    (None, InvalidInput(*msgspec.structs.astuple(item)[: len(InvalidInput.__struct_fields__)]))
                )
                self._record_member_error(item.business_key, f"its row on line {item.offset} cannot be read")
                continue
            if key in special or item.business_key in self._special_keys:
                self._record_member_error(
                    item.business_key, f"row {key} has a special member's surrogate key or business key, not both"
                )
            # sqlite3 binds these types directly, and looks for an adapter for bytes, bool and None.
            flag = _NO_FLAG if item.current is None else int(item.current)
            yield bytearray(item.business_key), item.row.surrogate_key, bytearray(pack(item.row)), flag, item.line

    def _record_member_error(self, business_key: bytes | None, problem: str) -> None:
        if business_key is not None:
            self._connection.execute("INSERT INTO problems VALUES (?, ?)", (business_key, problem))

    def _check_member(
        self, business_key: bytes, group: list[tuple[bytes, bytes, int, int]], origin: str, now: int
    ) -> None:
        candidates = [
            ImportCandidate(_unpack_row(row), None if flag == _NO_FLAG else bool(flag), line)
            for _, row, flag, line in group
            if row
        ]
        report, table = self.report, self._schema.table
        problems = [str(problem) for _, row, problem, _ in group if not row] + normalize_intervals(candidates, table)
        if problems and candidates:
            values = self._encoder.to_dict(candidates[0].row)
            name = ", ".join(f"{column} = {values[column]!r}" for column in self._schema.business_key)
            message = f"The member with {name}: {'; '.join(problems)}."
            self._report_problem(f"{origin}, line {candidates[0].line}: {message}")
            for candidate in candidates:
                raw = self._encoder.to_json(candidate.row).rstrip()
                invalid = InvalidInput(
                    "bad_history", message, None, origin, candidate.line, raw, business_key=business_key
                )
                self._spill_file.add((None, invalid))
            return
        report.members += bool(candidates)
        for candidate in candidates:
            row = candidate.row
            packed = pack(row)
            self._digest.update(packed)
            self._spill_file.add((ImportedRow(business_key, packed, candidate.line), None))
            for date in (table.valid_from and row.start, table.valid_to and row.end):
                if date and report.latest_date < date <= now:
                    report.latest_date = date

    def _report_problem(self, text: str) -> None:
        self.report.problems += 1
        self._on_error(text)
