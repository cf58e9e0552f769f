"""Seeded generator of customer rows and their change events."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from itertools import accumulate
from random import Random
from typing import Any, NamedTuple

from benchmarks.table import Column, format_timestamp

START = 1_704_067_200_000_000  # 2024-01-01, in microseconds
DAY = 86_400_000_000
_SYLLABLES = [consonant + vowel for consonant in "bcdfghklmnprstvz" for vowel in "aeiou"]
_COUNTRIES = ("BR", "CA", "DE", "ES", "FR", "GB", "IN", "JP", "NG", "US")


class Change(NamedTuple):
    time: int
    op: str
    values: tuple[Any, ...]


@dataclass(frozen=True)
class Workload:
    columns: tuple[Column, ...]
    events: int
    members: int
    seed: int = 1
    late: float = 0
    zipf: float = 0
    deletes: float = 0
    versions_only: bool = False
    mean_interval: int = 2000  # mean microseconds between events


class RowGenerator:
    """Generates values in the format of scd-stream's outputs."""

    def __init__(self, columns: Sequence[Column], random: Random) -> None:
        self._columns = columns
        self._random = random
        self._words = ["".join(random.choices(_SYLLABLES, k=random.randint(2, 4))) for _ in range(5000)]
        self._indexes_by_scd = {scd: [n for n, each in enumerate(columns) if each.scd == scd] for scd in (0, 1, 2)}

    def create_row(self, key: int) -> tuple[Any, ...]:
        return (key, *[self._generate_value(column) for column in self._columns[1:]])

    def change_row(self, values: tuple[Any, ...], scd: int) -> tuple[Any, ...]:
        """Return `values` with a different value in one column of type `scd`."""
        index = self._random.choice(self._indexes_by_scd[scd])
        while (value := self._generate_value(self._columns[index])) == values[index]:
            pass
        return (*values[:index], value, *values[index + 1 :])

    def _generate_value(self, column: Column) -> Any:
        choice, randrange, words = self._random.choice, self._random.randrange, self._words
        match column.name, column.type:
            case "name", _:
                return f"{choice(words)} {choice(words)}{'' if randrange(20) else 'é'}".title()
            case "email", _:
                return f"{choice(words)}.{choice(words)}@example.com"
            case "phone", _:
                return f"+{randrange(10**10, 10**11)}" if randrange(5) else None
            case "country", _:
                return choice(_COUNTRIES)
            case _, "int":
                return randrange(20)
            case _, "decimal":
                return f"{randrange(100_000)}.{randrange(100):02}"
            case _, "bool":
                return randrange(4) > 0
            case _, "float":
                return randrange(100_000) / 1000
            case _, "date":
                return str(date(2010, 1, 1) + timedelta(randrange(5000)))
            case _, "timestamp":
                return format_timestamp(START - randrange(10**14)) if randrange(10) else None
            case "city", _:
                return choice(words)
            case _:
                return f"{choice(words)} {choice(words)}"


def generate_changes(workload: Workload, first_key: int = 1, start: int = START) -> Iterator[Change]:
    """An insert for each member, then updates: half of type 2, 30% of type 1 and 20% that change nothing."""
    random = Random(f"{workload.seed}/{first_key}")
    customers = RowGenerator(workload.columns, random)
    rows = [customers.create_row(first_key + n) for n in range(workload.members)]
    deleted: set[int] = set()
    now = start

    def make_change(op: str, values: tuple[Any, ...]) -> Change:
        nonlocal now
        now += random.randrange(workload.mean_interval // 2, workload.mean_interval * 3 // 2)
        return Change(now, op, values)

    def make_update(member: int, op: str = "u") -> Change:
        draw = 0 if workload.versions_only else random.random()
        if draw < 0.8:
            rows[member] = customers.change_row(rows[member], 2 if draw < 0.5 else 1)
        elif draw < 0.81:  # changes nothing for an implementation that supports type 0
            rows[member] = customers.change_row(rows[member], 0)
        return make_change(op, rows[member])

    yield from (make_change("c", row) for row in rows)
    remaining = workload.events - workload.members
    ranked = random.sample(range(workload.members), workload.members)
    weights = list(accumulate((rank + 1) ** -workload.zipf for rank in range(workload.members)))
    for member in random.choices(ranked, cum_weights=weights, k=remaining):
        if member in deleted:
            deleted.remove(member)
            changes = [make_update(member, "c")]
        elif random.random() < workload.deletes:
            deleted.add(member)
            changes = [make_change("d", rows[member])]
        elif remaining > 1 and random.random() < workload.late / (1 - workload.late):
            # An event is late only relative to a newer event of the same member.
            changes = [make_update(member), make_update(member)][::-1]
        else:
            changes = [make_update(member)]
        yield from changes
        remaining -= len(changes)
        if not remaining:
            return
