"""Finds what a job did to a member, from the observations that the member's history has stored."""

from scd_stream.common.timestamps import to_micros
from scd_stream.console.job_history import JobEntry
from scd_stream.engine.state_reader import StateReader
from scd_stream.history.member_history import MemberHistory
from scd_stream.inspection.descriptions import NO_OP_OUTCOMES
from scd_stream.inspection.history_trace import ObservationEffect
from scd_stream.inspection.join_causes import trace_member
from scd_stream.model.observation import (
    ABSENT,
    DELETE_KINDS,
    SNAPSHOT_KINDS,
    SNAPSHOT_ROW,
    SNAPSHOT_SKIPPED,
    Observation,
)


def count_effects(job: JobEntry) -> dict[str, int]:
    """Return the number of members in each list that the job has. A job of a joined table has no list."""
    if job.join:
        return {}
    counts = job.statistics
    deleted_count, is_snapshot = (counts and counts.deleted_members) or 0, job.kind == "snapshot" and job.as_of
    effect_counts = {
        "withheld": job.withheld_deletes or 0,
        "deleted": deleted_count if is_snapshot or job.kind == "load" else 0,
        "changed": (counts.drifted or 0) - deleted_count if counts and is_snapshot else 0,
    }
    return {name: count for name, count in effect_counts.items() if count > 0}


class JobEffectFinder:
    """A snapshot's observations are those at its as-of time. A load's are those from a file of the same name."""

    def __init__(self, state_reader: StateReader, job: JobEntry, effect_name: str) -> None:
        self._state_reader, self._job, self._effect_name = state_reader, job, effect_name
        self._time = to_micros(job.as_of) if job.kind == "snapshot" and job.as_of else None

    def find_effect(self, member: MemberHistory) -> ObservationEffect | None:
        # A snapshot that agreed with a member stored nothing for it, so few members need a trace.
        if (time := self._time) is None:
            stored = member.iter_observations()
        elif member.state.last_time >= time:
            stored = iter(member.read_observations_at(time, member.find_log_pages(time, time)))
        else:
            return None
        if not any(map(self._is_candidate, stored)):
            return None
        return next(filter(self._is_listed, trace_member(self._state_reader, member)), None)

    def _is_candidate(self, observation: Observation) -> bool:
        kind = observation.kind
        if self._time is None:
            return kind in DELETE_KINDS and kind not in SNAPSHOT_KINDS and observation.origin in self._job.inputs
        if observation.time != self._time:
            return False
        if self._effect_name == "withheld":
            return kind == SNAPSHOT_SKIPPED and not observation.offset  # With an offset, its row was invalid.
        return kind == (SNAPSHOT_ROW if self._effect_name == "changed" else ABSENT)

    def _is_listed(self, effect: ObservationEffect) -> bool:
        is_relevant = self._effect_name == "withheld" or effect.outcome not in NO_OP_OUTCOMES
        return is_relevant and effect.join is None and self._is_candidate(effect.observation)
