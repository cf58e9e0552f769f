"""Decides whether an observation may be applied. These are the only rules that depend on arrival order."""

from typing import Literal, NamedTuple

from scd_stream.common.timestamps import format_timestamp
from scd_stream.config import Config
from scd_stream.history.equivalence import resolve_ambiguous_values
from scd_stream.history.plan import ROLE_FIXED
from scd_stream.history.processor import HistoryProcessor
from scd_stream.history.repair.log_ordering import find_stored_log_event
from scd_stream.history.repair.ordering import is_duplicate
from scd_stream.history.repair.redelivery import has_compatible_values, read_run
from scd_stream.history.repair.refold import RefoldRange
from scd_stream.history.table_events import find_first_index_from
from scd_stream.model.member_state import INFERRED_FLAG, SPECIAL_FLAG, MemberState
from scd_stream.model.observation import DELETE_KINDS, LOG_KINDS, MIN_TIME, POSITIONED, TABLE_EVENT_KINDS, Observation

_ACTIONS_BY_SEVERITY = ("report", "reject", "halt")


class Violation(NamedTuple):
    action: Literal["report", "reject", "halt"]
    reason: str
    column: str | None
    message: str


def can_reject_events(config: Config) -> bool:
    """Whether a shard can reject an event, and so needs its original bytes."""
    has_type_0_checks = any(column.scd == 0 and column.on_change != "ignore" for column in config.columns.values())
    return has_type_0_checks or bool(config.special or config.history.repair_window)


def is_special(member_state: MemberState) -> bool:
    return bool(member_state.fold_state.rows and member_state.fold_state.rows[-1].flags & SPECIAL_FLAG)


class ObservationValidator:
    """Reads `on_change` from the running config, not the stored schema, so that an edit can release a halted shard."""

    def __init__(self, processor: HistoryProcessor, config: Config) -> None:
        self.processor = processor
        self._plan = plan = processor.plans.latest
        self._type_0_checks = [
            (column_index, name, action)
            for name, column_index in plan.schema.column_indexes.items()
            if name in config.columns
            and plan.roles[column_index] == ROLE_FIXED
            and column_index not in plan.key_indexes
            if (action := config.columns[name].on_change) != "ignore"
        ]
        self._type_0_checks.sort(key=lambda check: -_ACTIONS_BY_SEVERITY.index(check[2]))
        self.has_checks = bool(self._type_0_checks or plan.schema.special or processor.plans.repair_window)

    def find_violation(
        self, member_state: MemberState, observation: Observation, *, replaying: bool = False
    ) -> Violation | None:
        if is_special(member_state):
            message = (
                f"This business key belongs to the special member "
                f"{member_state.fold_state.rows[-1].surrogate_key}. Edit [[special]]."
            )
            return Violation("reject", "special_member", None, message)
        if violation := self._check_lateness(member_state, observation):
            return None if self._is_stored(member_state, observation, exact=True, replaying=replaying) else violation
        violation = self._check_type_0_columns(member_state, observation)
        return None if violation is None or self._is_stored(member_state, observation) else violation

    def accepts_values(self, member_state: MemberState, observation: Observation) -> bool:
        """Whether these values are valid in an observation that is new and not late."""
        return not self.has_checks or not (
            is_special(member_state) or self._check_type_0_columns(member_state, observation)
        )

    def is_beyond_repair(self, member_state: MemberState, time: int) -> bool:
        repair_window = self.processor.plans.repair_window
        return time < max(
            member_state.compacted_until,
            self._get_newest_time(member_state) - repair_window if repair_window else MIN_TIME,
        )

    def _get_newest_time(self, member_state: MemberState) -> int:
        """Return the time of the member's newest observation, which a table event may only imply."""
        return max(
            [
                member_state.last_time,
                *(table_event.time for table_event in self.processor.table_event_index.finished[-1:]),
            ]
        )

    def _check_lateness(self, member_state: MemberState, observation: Observation) -> Violation | None:
        if not self.is_beyond_repair(member_state, observation.time):
            return None
        message = (
            f"Its time, {format_timestamp(observation.time)}, lies before history.repair_window, "
            f"which reaches back from the member's newest observation at "
            f"{format_timestamp(self._get_newest_time(member_state))}."
        )
        return Violation("reject", "too_late", None, message)

    def _check_type_0_columns(self, member_state: MemberState, observation: Observation) -> Violation | None:
        rows, plan = member_state.fold_state.rows, self._plan
        if not rows or rows[-1].flags & INFERRED_FLAG or not observation.values:
            return None
        values = resolve_ambiguous_values(member_state.fold_state, observation, plan) if self._type_0_checks else ()
        for column_index, name, action in self._type_0_checks:
            stored_value, new_value = rows[-1].values[column_index], values[column_index]
            if (
                observation.unchanged_mask >> column_index & 1
                or plan.is_null(column_index, stored_value)
                or plan.are_equal(column_index, stored_value, new_value)
            ):
                continue
            if observation.time >= member_state.last_time or not plan.is_null(column_index, new_value):
                message = (
                    f"The type 0 column {name} holds {stored_value!r:.100}, but the input has {new_value!r:.100}. "
                    f"Correct the source, or change columns.{name}.on_change."
                )
                return Violation(action, "type_0_changed", name, message)
        return None

    def _is_stored(
        self, member_state: MemberState, observation: Observation, *, exact: bool = False, replaying: bool = False
    ) -> bool:
        """With `exact`, `observation` must also add no value, so that the result does not depend on compaction."""
        member = self.processor.open_history(observation.business_key, member_state)
        table_events, time = (
            self.processor.table_event_index.get_events_for_member(member_state.ordinal),
            observation.time,
        )
        if observation.flags & POSITIONED:
            copies = [
                other
                for other in read_run(member, observation, observation.legacy)
                if has_compatible_values(other, observation)
            ]
            return any(not exact or is_duplicate(other, observation, replaying) for other in copies)
        if observation.kind in LOG_KINDS:
            original = find_stored_log_event(member, observation)
            return original is not None and (not exact or is_duplicate(original, observation, replaying))
        if time > member_state.last_time and find_first_index_from(table_events, time) == len(table_events):
            return False
        content = time, observation.kind in DELETE_KINDS, observation.values
        stored = RefoldRange(member, table_events, time, time).observations
        matches = [other for other in stored if (other.time, other.kind in DELETE_KINDS, other.values) == content]
        if exact and observation.kind not in TABLE_EVENT_KINDS:
            return any(is_duplicate(other, observation, replaying) for other in matches)
        return bool(matches)
