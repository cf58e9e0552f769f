"""`status`: reports on a dimension from its control records and offsets. Field names are the `--json` keys."""

from datetime import datetime

from msgspec import Struct

from scd_stream.backends.base import Backend
from scd_stream.backends.factory import is_embedded, open_read_only
from scd_stream.backends.status import InputStatus, ShardStatus
from scd_stream.common.clock import get_current_micros
from scd_stream.common.timestamps import to_datetime
from scd_stream.config import Config
from scd_stream.engine.invalid_causes import merge_causes
from scd_stream.jobs.session import DimensionNotFoundError, get_pending_changes
from scd_stream.model.control_records import JobReport


class UnfinishedJob(Struct):
    id: str
    kind: str
    state: str
    rows: int
    start: datetime
    touched: datetime


class InvalidInputs(Struct):
    """The stream's invalid input of one reason and column."""

    cause: str
    count: int
    first: datetime
    last: datetime


class DimensionStatus(Struct):
    name: str
    embedded: bool
    config: int
    edits: list[str]
    """The settings in which the file differs from the recorded config."""
    shards: list[ShardStatus]
    inputs: list[InputStatus]
    jobs: list[UnfinishedJob]
    last_jobs: dict[str, JobReport]
    last_good_snapshot: JobReport | None
    invalid: list[InvalidInputs]
    """In descending order of `last`."""


def get_status(config: Config) -> DimensionStatus:
    with open_read_only(config) as backend:
        if backend is None or backend.get_dimension() is None:
            raise DimensionNotFoundError(config.name)
        schema, control = backend.get_schemas()[-1], backend.control
        shards, inputs = backend.get_progress()
        jobs = [
            UnfinishedJob(
                job.id,
                job.kind,
                job.state,
                sum(job.input_counts.values()),
                to_datetime(job.started_at),
                to_datetime(job.updated_at),
            )
            for job in control.list_jobs()
        ]
        reports, snapshot = control.get_last_reports(), control.get_last_good_snapshot()
        schema_changes = [change.setting for change in get_pending_changes(backend)[1]]
        invalid = _read_invalid_inputs(backend)
    return DimensionStatus(
        config.name,
        is_embedded(config),
        schema.version,
        schema_changes,
        shards,
        inputs,
        jobs,
        reports,
        snapshot,
        invalid,
    )


def _read_invalid_inputs(backend: Backend) -> list[InvalidInputs]:
    causes = merge_causes(backend.control.list_invalid_counts(), get_current_micros())
    inputs = [
        InvalidInputs(cause, total.count, to_datetime(total.first_time), to_datetime(total.last_time))
        for cause, total in causes.items()
    ]
    return sorted(inputs, key=lambda entry: entry.last, reverse=True)
