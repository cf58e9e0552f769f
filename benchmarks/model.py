"""Reference model: the dimension that a list of changes must produce."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from benchmarks.generator import Change
from benchmarks.table import Column, Row, format_timestamp, normalize_rows


def compute_rows(
    columns: Sequence[Column], changes: Iterable[Change], repairs: bool = True, granularity: int = 1
) -> Counter[Row]:
    """A late event is inserted by its time with `repairs`, or else dropped. `granularity` is in microseconds."""
    members: dict[int, list[Change]] = defaultdict(list)
    for change in changes:
        history = members[change.values[0]]
        if repairs or not history or history[-1].time < change.time:
            history.append(change)
    return normalize_rows(
        columns, (row for history in members.values() for row in _fold_member(columns, sorted(history), granularity))
    )


def _fold_member(columns: Sequence[Column], history: list[Change], granularity: int) -> Iterator[dict[str, Any]]:
    upserts = [change.values for change in history if change.op != "d"]
    shared = {}
    for index, column in enumerate(columns):
        if column.scd == 0:
            shared[column.name] = next((each[index] for each in upserts if each[index] is not None), None)
        elif column.scd != 2:
            shared[column.name] = upserts[-1][index]
    tracked = [(index, column.name) for index, column in enumerate(columns) if column.scd == 2]
    current, start = None, ""
    for time, change in {each.time - each.time % granularity: each for each in history}.items():
        version = None if change.op == "d" else {name: change.values[index] for index, name in tracked}
        if version != current:
            now = format_timestamp(time)
            if current:
                yield shared | current | {"valid_from": start, "valid_to": now, "is_current": False}
            current, start = version, now
    if current:
        yield shared | current | {"valid_from": start, "valid_to": None, "is_current": True}
