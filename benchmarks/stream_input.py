"""The events of the stream benchmark, and the rows that they must produce."""

import pickle
from collections import Counter
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from benchmarks import debezium, model, table
from benchmarks.cache import ensure_input
from benchmarks.generator import Workload, generate_changes


class StreamInput:
    """The warm-up is `warm_up_count` events on other members, or with None the inserts of the workload's members."""

    def __init__(self, workload: Workload, warm_up_count: int | None) -> None:
        self.workload = workload
        self._warm_up = None
        self.member_count, self.timed_count = workload.members, workload.events - workload.members
        if warm_up_count:
            self._warm_up = replace(workload, events=warm_up_count, members=max(warm_up_count // 4, 1), zipf=0)
            self.member_count, self.timed_count = workload.members + self._warm_up.members, workload.events
        self.event_count = workload.events + (warm_up_count or 0)
        self._directory = ensure_input("stream", (workload, warm_up_count), self._generate)
        self.warm_up_file, self.timed_file = self._directory / "warm-up.tsv", self._directory / "timed.tsv"

    @cached_property
    def repaired_rows(self) -> Counter[table.Row]:
        return pickle.loads((self._directory / "repaired.pickle").read_bytes())

    @cached_property
    def unrepaired_rows(self) -> Counter[table.Row]:
        """The rows of an implementation that drops late events."""
        path = self._directory / "unrepaired.pickle"
        return pickle.loads(path.read_bytes()) if self.workload.late else self.repaired_rows

    def _generate(self, directory: Path) -> None:
        workload, columns = self.workload, self.workload.columns
        if self._warm_up:
            changes = list(generate_changes(self._warm_up, first_key=workload.members + 1))
            changes += generate_changes(workload, start=max(changes).time)
        else:
            changes = list(generate_changes(workload))
        debezium.write_records(directory / "warm-up.tsv", columns, changes[: -self.timed_count])
        debezium.write_records(directory / "timed.tsv", columns, changes[-self.timed_count :])
        (directory / "repaired.pickle").write_bytes(pickle.dumps(model.compute_rows(columns, changes)))
        if workload.late:
            rows = model.compute_rows(columns, changes, repairs=False)
            (directory / "unrepaired.pickle").write_bytes(pickle.dumps(rows))
