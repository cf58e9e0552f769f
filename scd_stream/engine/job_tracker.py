"""A shard's counts for each job and for the live stream, and the control records that report them."""

import msgspec

from scd_stream.common.clock import get_current_micros
from scd_stream.config import Config
from scd_stream.config.base import parse_duration
from scd_stream.engine.invalid_causes import add_causes
from scd_stream.engine.output_collector import OutputCollector
from scd_stream.engine.reports import build_statistics_record
from scd_stream.model.control_records import build_response_key, invalid_key
from scd_stream.model.counters import Counts, ProcessingCounters
from scd_stream.model.shard_metadata import DeferralState, ShardMetadata
from scd_stream.model.shard_records import JobPhase, ShardResponse

_LIVE_STREAM = ""
"""The job id of the records that come from the source topics."""


class JobTracker:
    def __init__(self, config: Config, shard_id: int, metadata: ShardMetadata, output: OutputCollector) -> None:
        self._config, self._shard_id, self._metadata, self._output = config, shard_id, metadata, output
        self._counters = {job_id: ProcessingCounters.from_counts(counts) for job_id, counts in metadata.counts.items()}
        self._uncommitted_counters = ProcessingCounters()
        self._control_records: dict[str, bytes | None] = {}

    def get_input_count(self, job_id: str) -> int:
        return self._get_counters(job_id).input_count

    def add_counters(self, job_id: str, counters: ProcessingCounters) -> None:
        self._get_counters(job_id).add(counters)
        self._uncommitted_counters.add(counters)
        if counters.causes and job_id == _LIVE_STREAM:
            causes = add_causes(self._metadata.invalid_causes, counters.causes, get_current_micros())
            self._metadata.invalid_causes = causes
            self.write_control_record(invalid_key(self._shard_id), msgspec.json.encode(causes))

    def send_response(
        self, job_id: str, phase: JobPhase, *, is_complete: bool = True, deferral: DeferralState | None = None
    ) -> None:
        """Report the job's counts. The phase `ended` also discards them."""
        response = self._build_response(job_id, is_complete=is_complete)
        if deferral := deferral or self._metadata.deferrals.get(job_id):
            response.deferred_member_count, response.changes = deferral.member_count, deferral.changes
        self.write_control_record(build_response_key(job_id, phase, self._shard_id), msgspec.json.encode(response))
        if phase == "ended":
            del self._counters[job_id]

    def send_cache_hits(self, job_id: str, phase: JobPhase, cache_hits: bytes | None) -> None:
        response = ShardResponse({}, 0, 0, cache_hits=cache_hits)
        self.write_control_record(build_response_key(job_id, phase, self._shard_id), msgspec.json.encode(response))

    def emit_stream_statistics(self, now: int, *, closing: bool) -> bool:
        """Start or end the statistics interval if that is due. Return whether the shard's state changed."""
        counters, start = self._counters.get(_LIVE_STREAM), self._metadata.counting_since
        if counters is None or not (counters.input_count or counters.outputs):
            return False
        if is_first := start is None:
            self._metadata.counting_since = now
        start = now if start is None else start
        if not closing and now - start < parse_duration(self._config.outputs.interval):
            return is_first
        responses = [self._build_response(_LIVE_STREAM)]
        record = build_statistics_record("interval", _LIVE_STREAM, start, now, responses, self._shard_id)
        self._output.emit_statistics(record)
        del self._counters[_LIVE_STREAM]
        self._metadata.counting_since = None
        return True

    def write_control_record(self, key: str, value: bytes | None) -> None:
        self._control_records[key] = value

    def take_uncommitted(self) -> tuple[dict[str, bytes | None], ProcessingCounters]:
        """Remove and return the control records and the counts since the last call."""
        uncommitted = self._control_records, self._uncommitted_counters
        self._control_records, self._uncommitted_counters = {}, ProcessingCounters()
        return uncommitted

    def to_counts(self) -> dict[str, Counts]:
        return {job_id: counters.to_counts() for job_id, counters in self._counters.items()}

    def _get_counters(self, job_id: str) -> ProcessingCounters:
        return self._counters.setdefault(job_id, ProcessingCounters())

    def _build_response(self, job_id: str, *, is_complete: bool = True) -> ShardResponse:
        totals = self._metadata.totals
        counts = self._get_counters(job_id).to_counts()
        return ShardResponse(counts, totals.row_count, totals.current_count, is_complete)
