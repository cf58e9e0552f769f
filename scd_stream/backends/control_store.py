"""Typed access to the control records: the metadata that all processes of a dimension share.

A backend supplies the key-value storage. The keys, and the JSON of their values, are confined to this module and to
the shard processor, which commits its own records (responses, halts, epochs and invalid counts) with its state.
"""

from abc import ABC, abstractmethod

import msgspec

from scd_stream.backends.topic_client import Partition, format_partition, parse_partition
from scd_stream.config import DimensionSchema
from scd_stream.engine.epochs import EPOCH_PREFIX, build_epoch_key
from scd_stream.model import control_records as keys
from scd_stream.model.control_records import (
    DimensionMetadata,
    JobFailure,
    JobKind,
    JobRecord,
    JobReport,
    RestoreRecord,
    SourceOffset,
)
from scd_stream.model.shard_metadata import CauseCounts
from scd_stream.model.shard_records import JobPhase, ShardResponse

_DRY_RUN_PREFIXES = (
    keys.DIMENSION_KEY,
    keys.SCHEMA_PREFIX,
    keys.LAST_REPORT_PREFIX,
    keys.INPUT_STARTED_KEY,
    keys.SOURCE_TOPICS,
    keys.SOURCE_OFFSET_PREFIX,
)


def build_job_id_prefix(kind: JobKind, fingerprint: str = "") -> str:
    """A job's id starts with its kind and input fingerprint, so that a prefix scan finds the job to resume."""
    return f"{kind}-{fingerprint}-" if fingerprint else f"{kind}-"


def encode_source_offsets(offsets: dict[Partition, SourceOffset]) -> dict[str, bytes | None]:
    return {_build_source_offset_key(partition): msgspec.json.encode(offset) for partition, offset in offsets.items()}


def _build_source_offset_key(partition: Partition) -> str:
    return keys.SOURCE_OFFSET_PREFIX + format_partition(partition)


class ControlStore(ABC):
    """Reads committed control records. Unless a subclass is a cache, a read sees every commit that preceded it.

    A read may block, and raises OutageError if the storage is unavailable.
    """

    @abstractmethod
    def read_records(self, prefix: str) -> dict[str, bytes]:
        """Return the raw records whose key starts with `prefix`. Only backends and backups call this."""

    def get(self, key: str) -> bytes | None:
        """Return the raw value of `key`. Only backends call this."""
        return self.read_records(key).get(key)

    def _read_value[T](self, key: str, value_type: type[T]) -> T | None:
        value = self.get(key)
        return None if value is None else msgspec.json.decode(value, type=value_type, strict=False)

    def _read_values[T](self, prefix: str, value_type: type[T]) -> dict[str, T]:
        """Return the decoded values by the part of their key that follows `prefix`."""
        return {
            key.removeprefix(prefix): msgspec.json.decode(value, type=value_type, strict=False)
            for key, value in self.read_records(prefix).items()
        }

    def get_dimension(self) -> DimensionMetadata | None:
        return self._read_value(keys.DIMENSION_KEY, DimensionMetadata)

    def get_restore(self) -> RestoreRecord | None:
        """Return the progress of an unfinished restore."""
        return self._read_value(keys.RESTORE_KEY, RestoreRecord)

    def get_intake_pause(self) -> str | None:
        return self._read_value(keys.INTAKE_PAUSE_KEY, str)

    def get_schemas(self) -> list[DimensionSchema]:
        """Return every schema version, oldest first."""
        records = self.read_records(keys.SCHEMA_PREFIX)
        return [DimensionSchema.model_validate_json(value) for _, value in sorted(records.items())]

    def get_cutover(self) -> int | None:
        """Return the cutover time of the import, or None if there was no import."""
        return self._read_value(keys.CUTOVER, int)

    def has_input_started(self) -> bool:
        """Return whether the dimension may have had input, which rules out an import."""
        return self.get(keys.INPUT_STARTED_KEY) is not None

    def get_source_topics(self) -> list[str] | None:
        """Return the topics whose events the dimension accepts. Release 0.1.0 recorded none."""
        return self._read_value(keys.SOURCE_TOPICS, list[str])

    def get_source_offset(self, partition: Partition) -> SourceOffset | None:
        return self._read_value(_build_source_offset_key(partition), SourceOffset)

    def get_source_offsets(self) -> dict[Partition, SourceOffset]:
        offsets = self._read_values(keys.SOURCE_OFFSET_PREFIX, SourceOffset)
        return {parse_partition(name): offset for name, offset in offsets.items()}

    def get_job(self, job_id: str) -> JobRecord | None:
        """Return None once the job has been reported."""
        return self._read_value(keys.JOB_PREFIX + job_id, JobRecord)

    def list_jobs(self, kind: JobKind | None = None, fingerprint: str = "") -> list[JobRecord]:
        """Return the unreported jobs, optionally only those of one `kind` and input `fingerprint`."""
        id_prefix = build_job_id_prefix(kind, fingerprint) if kind else ""
        return list(self._read_values(keys.JOB_PREFIX + id_prefix, JobRecord).values())

    def count_responses(self, job_id: str, phase: JobPhase) -> int:
        return len(self.read_records(keys.build_response_key(job_id, phase)))

    def list_responses(self, job_id: str, phase: JobPhase) -> list[ShardResponse]:
        """Return the responses in shard order."""
        responses = self._read_values(keys.build_response_key(job_id, phase), ShardResponse)
        return [responses[shard] for shard in sorted(responses, key=int)]

    def get_last_reports(self) -> dict[str, JobReport]:
        """Return the latest report of each job kind."""
        return self._read_values(keys.LAST_REPORT_PREFIX, JobReport)

    def get_last_good_snapshot(self) -> JobReport | None:
        return self._read_value(keys.LAST_GOOD_SNAPSHOT_KEY, JobReport)

    def list_failures(self) -> list[JobFailure]:
        """Return the latest failed jobs, oldest first."""
        return self._read_value(keys.FAILURES_KEY, list[JobFailure]) or []

    def find_unacknowledged_report(self, kind: JobKind, fingerprint: str) -> JobReport | None:
        """Return the report of a job on this input whose command exited before it could return the report."""
        prefix = keys.UNACKNOWLEDGED_REPORT_PREFIX + build_job_id_prefix(kind, fingerprint)
        return next(iter(self._read_values(prefix, JobReport).values()), None)

    def get_snapshot_schedule_time(self) -> int | None:
        """Return the time from which `snapshot.every` counts."""
        return self._read_value(keys.SCHEDULE_KEY, int)

    def get_last_erasure(self) -> str | None:
        """Return the id of the latest `erase` job."""
        return self._read_value(keys.LAST_ERASURE_KEY, str)

    def get_applied_erasure(self, shard_count: int) -> str | None:
        """Return the id of the latest `erase` job, once every shard has applied it."""
        job_id = self.get_last_erasure()
        is_pending = job_id and self.count_responses(job_id, "ended") < shard_count and self.get_job(job_id)
        return None if is_pending else job_id

    def get_purged_erasure(self, shard: int) -> str | None:
        return self._read_value(keys.build_purge_key(shard), str)

    def count_unpurged_shards(self, shard_count: int) -> int:
        """Count the shards whose files may hold the values of the latest erasure."""
        if job_id := self.get_last_erasure():
            return shard_count - list(self._read_values(keys.PURGE_PREFIX, str).values()).count(job_id)
        return 0

    def get_halt_reasons(self) -> dict[int, str]:
        return {int(shard): reason for shard, reason in self._read_values(keys.HALT_PREFIX, str).items()}

    def list_invalid_counts(self) -> list[CauseCounts]:
        """Return each shard's counts of invalid stream input."""
        return list(self._read_values(keys.INVALID, CauseCounts).values())

    def get_epochs(self) -> dict[int, list[tuple[int, str]]]:
        """Return each shard's epochs as `(first _seq, id)`, in ascending order."""
        epochs: dict[int, list[tuple[int, str]]] = {}
        for name, epoch_id in sorted(self._read_values(EPOCH_PREFIX, str).items()):
            shard, first_sequence = map(int, name.split("/"))
            epochs.setdefault(shard, []).append((first_sequence, epoch_id))
        return epochs

    def copy_for_dry_run(self, writer: ControlWriter) -> None:
        """Copy the records that describe the dimension, without unfinished jobs."""
        for key, value in self.read_records("").items():
            if key.startswith(_DRY_RUN_PREFIXES):
                writer.write_control_record(key, value)


class ControlRecords(ControlStore):
    """A fixed set of records, as in a backup."""

    def __init__(self, records: dict[str, bytes]) -> None:
        self._records = records

    def read_records(self, prefix: str) -> dict[str, bytes]:
        return {key: value for key, value in self._records.items() if key.startswith(prefix)}


class ControlWriter(ABC):
    """Buffers writes of control records in a transaction. No method blocks."""

    @abstractmethod
    def write_control_record(self, key: str, value: bytes | None) -> None:
        """Buffer a raw record. None deletes `key`. Only backends and a restore call this."""

    def _write_value(self, key: str, value: object) -> None:
        self.write_control_record(key, None if value is None else msgspec.json.encode(value))

    def put_dimension(self, dimension: DimensionMetadata) -> None:
        self._write_value(keys.DIMENSION_KEY, dimension)

    def put_restore(self, record: RestoreRecord | None) -> None:
        self._write_value(keys.RESTORE_KEY, record)

    def put_intake_pause(self, request_id: str | None) -> None:
        self._write_value(keys.INTAKE_PAUSE_KEY, request_id)

    def put_schema(self, schema: DimensionSchema) -> None:
        self.write_control_record(keys.build_schema_key(schema.version), schema.to_json().encode())

    def put_cutover(self, time: int) -> None:
        self._write_value(keys.CUTOVER, time)

    def mark_input_started(self) -> None:
        self._write_value(keys.INPUT_STARTED_KEY, True)

    def put_source_topics(self, topics: set[str]) -> None:
        self._write_value(keys.SOURCE_TOPICS, sorted(topics))

    def put_source_offset(self, partition: Partition, offset: SourceOffset | None) -> None:
        self._write_value(_build_source_offset_key(partition), offset)

    def put_job(self, job: JobRecord) -> None:
        self._write_value(keys.JOB_PREFIX + job.id, job)

    def delete_job(self, job_id: str, control: ControlStore) -> None:
        """Delete the job's record, and the shards' responses that `control` holds for it."""
        for key in [keys.JOB_PREFIX + job_id, *control.read_records(f"{keys.RESPONSE_PREFIX}{job_id}/")]:
            self.write_control_record(key, None)

    def delete_responses(self, job_id: str, phase: JobPhase, shard_count: int) -> None:
        for shard in range(shard_count):
            self.write_control_record(keys.build_response_key(job_id, phase, shard), None)

    def put_last_report(self, report: JobReport) -> None:
        self._write_value(keys.LAST_REPORT_PREFIX + report.audit.kind, report)

    def put_last_good_snapshot(self, report: JobReport) -> None:
        self._write_value(keys.LAST_GOOD_SNAPSHOT_KEY, report)

    def put_failures(self, failures: list[JobFailure]) -> None:
        self._write_value(keys.FAILURES_KEY, failures)

    def put_unacknowledged_report(self, report: JobReport) -> None:
        self._write_value(keys.UNACKNOWLEDGED_REPORT_PREFIX + report.audit.id, report)

    def acknowledge_report(self, job_id: str) -> None:
        self.write_control_record(keys.UNACKNOWLEDGED_REPORT_PREFIX + job_id, None)

    def put_snapshot_schedule_time(self, time: int) -> None:
        self._write_value(keys.SCHEDULE_KEY, time)

    def put_last_erasure(self, job_id: str) -> None:
        self._write_value(keys.LAST_ERASURE_KEY, job_id)

    def put_purged_erasure(self, shard: int, job_id: str) -> None:
        self._write_value(keys.build_purge_key(shard), job_id)

    def delete_epoch(self, shard: int, first_sequence: int) -> None:
        self.write_control_record(build_epoch_key(shard, first_sequence), None)
