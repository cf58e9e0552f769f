"""Collects the observations of a refold into new log pages."""

from scd_stream.history.fold import Fold
from scd_stream.history.member_history import MemberHistory
from scd_stream.history.repair.tie_search import extend_tie_summary
from scd_stream.model.log_entries import append_entry, clear_entries
from scd_stream.model.observation import Observation, Values
from scd_stream.model.pages import LogPage, TieSummary


class PageBuilder:
    """Builds the pages that replace the stored pages from index `first` on."""

    def __init__(self, member: MemberHistory, first: int, bound: int, tie_summary: TieSummary) -> None:
        self._member, self._tie_summary = member, tie_summary
        self.first = first
        self.pages: list[LogPage] = []
        self.access_masks: list[int] = []
        self.log: list[bytes] = []
        self.log_origin = ""
        self.log_values: Values = ()
        self.log_size = self.total_size = 0
        self.start_time = self.last_time = bound

    def append(self, observation: Observation) -> None:
        size_before = self.log_size
        append_entry(self, observation)
        self.total_size += self.log_size - size_before
        self.last_time = observation.time

    def get_tie_summary_at(self, time: int) -> TieSummary:
        if self.last_time < time:
            return TieSummary()
        return extend_tie_summary(
            self._tie_summary if self.start_time == time else TieSummary(),
            self._member.decode_entries_at(time, self),
        )

    def finish_page(self, fold: Fold, time: int) -> None:
        """Finish the current page, and start the next at `time`."""
        self._tie_summary = self.get_tie_summary_at(time)
        self.pages.append(
            LogPage(
                self.start_time,
                self._member.plans.latest_version,
                self.log,
                fold.create_checkpoint(),
                self._tie_summary,
                self.log_origin,
                self.log_values,
                self.log_size,
            )
        )
        self.access_masks.append(fold.take_access_mask())
        clear_entries(self)
        self.start_time = self.last_time = time
