"""The steps that all handlers share when they change a member: validate, emit, and split a large change."""

import msgspec

from scd_stream.config import Config
from scd_stream.engine.erasures import Erasures, InputEraser
from scd_stream.engine.member_cache import MemberCache
from scd_stream.engine.output_collector import OutputCollector
from scd_stream.history.processor import HistoryProcessor
from scd_stream.history.row_limit import Apply, RowLimit
from scd_stream.history.validation import ObservationValidator, Violation
from scd_stream.model.member_state import MemberState
from scd_stream.model.observation import SNAPSHOT_ROW, InvalidInput, Observation
from scd_stream.model.shard_metadata import PendingChange, ShardMetadata
from scd_stream.state.shard_store import ShardStore


class MemberUpdater:
    """Bound to one list of schema versions. A migration replaces it."""

    def __init__(
        self,
        config: Config,
        store: ShardStore,
        metadata: ShardMetadata,
        processor: HistoryProcessor,
        members: MemberCache,
        output: OutputCollector,
        erasures: Erasures,
        input_eraser: InputEraser,
    ) -> None:
        self.processor, self.plans, self.members = processor, processor.plans, members
        self.validator = ObservationValidator(processor, config)
        self.row_limit = RowLimit(processor, store.pages)
        self.erasures, self.input_eraser = erasures, input_eraser
        self._metadata, self._output = metadata, output

    def emit_changes(self) -> str | None:
        """Emit the processor's row changes. Return the output of the last one, or None if there are none."""
        changes = self.processor.changes
        if not changes:
            return None
        output = self._output.emit_changes(changes)
        changes.clear()
        return output

    def validate(
        self, member_state: MemberState, observation: Observation, *, replaying: bool = False
    ) -> Violation | None:
        """Return the violation that prevents applying `observation`. Unless it halts, it is emitted to `invalid`."""
        violation = self.validator.find_violation(member_state, observation, replaying=replaying)
        if violation is None or violation.action == "halt":
            return violation
        self.emit_invalid(observation, violation.reason, violation.message, violation.column)
        return None if violation.action == "report" else violation

    def validate_size(self, member_state: MemberState, observation: Observation, apply: Apply) -> bool:
        """Return False, and emit to `invalid`, if `apply` would make a row too large for one message."""
        message = self.row_limit.check_observation(member_state, observation, apply)
        if message:
            self.emit_invalid(observation, "too_large", message)
        return message is None

    def emit_invalid(self, observation: Observation, reason: str, message: str, column: str | None = None) -> None:
        raw = observation.raw
        if raw is None and observation.values:
            column_indexes = self.plans.latest.schema.column_indexes
            raw = msgspec.json.encode({name: observation.values[index] for name, index in column_indexes.items()})
        invalid = InvalidInput(reason, message, column, observation.origin, observation.offset, raw)
        invalid.business_key = observation.business_key
        self.input_eraser.erase_invalid_input(invalid)
        self._output.emit_invalid(invalid, "snapshot" if observation.kind == SNAPSHOT_ROW else "event")

    def suspend_change(self, *, input_count: int | None, is_drift: bool) -> None:
        """Emit the first step of the processor's unfinished change, and store the rest for `resume_change`."""
        rewrite = self.processor.rewriter.take_pending()
        assert rewrite is not None
        self._metadata.pending_change = PendingChange(rewrite, input_count, is_drift, self.emit_changes())

    def resume_change(self, change: PendingChange) -> None:
        """Run the next step of `change`, and count its outcome after the last step."""
        processor, output, rewrite = self.processor, self._output, change.rewrite
        member_state = self.members.load_for_update([rewrite.member])[rewrite.member]
        is_done = processor.rewriter.resume(processor.open_history(rewrite.member, member_state), rewrite)
        if (outcome := self.emit_changes()) and not rewrite.overwritten_slots:
            change.outcome = outcome
        if not is_done:
            return
        self._metadata.pending_change = None
        if change.is_drift and change.outcome:
            output.counters.members["drifted"] += 1
        if change.input_count is not None:
            output.counters.outcomes[change.outcome or "unchanged"] += change.input_count
            if output.emits_unchanged and not change.outcome:
                output.emit_unchanged(member_state)
