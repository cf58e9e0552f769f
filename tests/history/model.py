"""A brute-force model of the rules: it sorts all observations of a member and folds them from the start.

It shares no code with the product. Times are numbers in any one unit.
"""

from dataclasses import dataclass, field
from itertools import groupby

DELETED = None


@dataclass(frozen=True)
class Event:
    member: object
    """None for a truncate."""
    time: float
    fields: dict | None
    """None for a delete or a truncate."""
    sequence: int = 0


@dataclass(frozen=True)
class Snapshot:
    time: float
    rows: dict
    """By member, the row's fields."""
    dates: dict = field(default_factory=dict)
    """By member, the row's own time, where it has one."""


@dataclass
class Model:
    columns: dict
    """As in the config, without the business key."""
    unit: float | None = None
    on_delete: str = "expire"
    margin: float = 0

    def table(self, events, snapshots=()):
        """By member, its rows with a duration, as (start, end, values)."""
        events_by_member, truncates = {member: [] for snapshot in snapshots for member in snapshot.rows}, []
        for event in events:
            (truncates if event.member is None else events_by_member.setdefault(event.member, [])).append(event)
        tables = {
            member: self._build_rows(self._iter_instants(member, events_by_member[member], truncates, snapshots))
            for member in events_by_member
        }
        return {member: rows for member, rows in tables.items() if rows}

    def _iter_instants(self, member, events, truncates, snapshots):
        observations = [(event.time, 0, event.sequence, event.fields, None) for event in [*events, *truncates]]
        for snapshot in snapshots:
            if not any(snapshot.time - self.margin <= event.time <= snapshot.time for event in events):
                observations.append(
                    (snapshot.time, 1, 0, snapshot.rows.get(member, DELETED), snapshot.dates.get(member))
                )
        previous = float("-inf")
        for time, group in groupby(sorted(observations, key=lambda s: s[:3]), key=lambda s: s[0]):
            stated_values = DELETED
            for *_, fields, own_time in group:  # noqa: B007
                if fields is not DELETED:
                    stated_values = (stated_values or {}) | self._map_fields(fields)
                elif self.on_delete != "ignore":
                    stated_values = DELETED
            yield own_time if own_time is not None and previous < own_time <= time else time, stated_values
            previous = time

    def _map_fields(self, fields):
        stated_values = {}
        for name, column in self.columns.items():
            source = column.get("from", name)
            if source not in fields:
                if column.get("on_missing") == "null":
                    stated_values[name] = None
            elif fields[source] is not None or column.get("on_null") != "keep":
                stated_values[name] = fields[source]
        return stated_values

    def _get_columns_of_type(self, *types):
        return [name for name, column in self.columns.items() if column.get("scd", 2) in types]

    def _has_difference(self, names, one, other):
        def normalize(name, value):
            return value.lower() if value and self.columns[name].get("ignore_case") else value

        return any(normalize(name, one[name]) != normalize(name, other[name]) for name in names)

    def _build_rows(self, instants):
        versioned, spans = self._get_columns_of_type(2), []
        source = row_values = None
        for time, stated_values in instants:
            is_open = bool(spans) and spans[-1][1] is None
            if stated_values is DELETED:
                if is_open and self.on_delete == "remove":
                    spans, source, row_values = [], None, None
                elif is_open and self.on_delete == "expire":
                    spans[-1][1] = time
                continue
            before = source
            source = (
                dict.fromkeys(self.columns)
                | (source or {})
                | ({} if is_open else dict.fromkeys(versioned))
                | stated_values
            )
            row_values = self._get_unversioned_values(row_values, before, source)
            if spans and (not versioned or (is_open and not self._has_difference(versioned, spans[-1][2], source))):
                spans[-1][1:] = None, spans[-1][2] | row_values
            else:
                if is_open:
                    spans[-1][1] = time
                spans.append([time, None, {name: source[name] for name in versioned} | row_values])
        overwritten_values = {
            name: value for name, value in (row_values or {}).items() if self._reaches_all_versions(name)
        }
        return [(start, end, values | overwritten_values) for start, end, values in self._truncate_spans(spans)]

    def _reaches_all_versions(self, name):
        return self.columns[name]["scd"] == 0 or self.columns[name].get("overwrite", "all") == "all"

    def _get_unversioned_values(self, row_values, before, source):
        """The columns of types 0, 1 and 3 after this instant."""
        if row_values is None:
            return {name: source[name] for name in self._get_columns_of_type(0, 1)} | dict.fromkeys(
                self._get_columns_of_type(3)
            )
        return (
            row_values
            | {name: source[name] for name in self._get_columns_of_type(0) if row_values[name] is None}
            | {
                name: source[name]
                for name in self._get_columns_of_type(1)
                if self._has_difference([name], row_values, source)
            }
            | {
                name: before[name]
                for name in self._get_columns_of_type(3)
                if self._has_difference([name], before, source)
            }
        )

    def _truncate_spans(self, spans):
        versioned, rows = self._get_columns_of_type(2), []
        for start, end, values in spans:
            if self.unit:
                start, end = (None if time is None else time - time % self.unit for time in (start, end))
            if rows and rows[-1][1] == start and not self._has_difference(versioned, rows[-1][2], values):
                rows[-1] = rows[-1][0], end, values | {name: rows[-1][2][name] for name in versioned}
            elif start != end:
                rows.append((start, end, values))
        return rows


def diff_commits(commits):
    """Return the net events between consecutive states of a source table.

    `commits` holds (time, table) in commit order, and a table holds the fields of each member.
    """
    events, previous = [], {}
    for sequence, (time, table) in enumerate(commits):
        changed = [member for member in previous | table if previous.get(member) != table.get(member)]
        events += [Event(member, time, table.get(member, DELETED), sequence) for member in changed]
        previous = table
    return events
