"""Random inputs for a source and its joined tables, and their brute-force left join at every time."""

from dataclasses import dataclass, field
from operator import itemgetter

from tests.joins.builders import make_envelope
from tests.support import make_timestamp

LAST_HOUR = 40
KEYS = [1, 2, 3]
JOINS = {
    "subcategory": {"on": {"id": "subcategory_id"}, "fields": {"category_id": {"type": "int"}}},
    "category": {"on": {"id": "category_id"}, "parent": "subcategory"},
    "address": {"on": {"customer_id": "id"}, "fields": {"country_id": {"type": "int"}}},
    "country": {"on": {"id": "country_id"}, "parent": "address"},
    "price": {"on": {"id": "subcategory_id", "region": "region"}},
}
REFERENCES = {None: "subcategory_id", "subcategory": "category_id", "address": "country_id"}
MARKERS = {"delete_when": {"op": "D"}, "truncate_when": {"op": "T"}}


@dataclass
class Table:
    """`events` has an hour, a key and a row, or None for a delete. A snapshot's row may have its own hour."""

    key_fields: list
    is_debezium: bool
    events: list = field(default_factory=list)
    truncates: list = field(default_factory=list)
    snapshots: list = field(default_factory=list)
    reads: dict = field(default_factory=dict)
    """By key, the hour and the row of the event that is sent as a snapshot read. It is the first observation."""

    def list_changes(self, key):
        """Return the hours from which `key` has another row, with that row."""
        observations = [(hour, 0, row, None) for hour, other, row in self.events if other == key]
        event_hours = {hour for hour, *_ in observations}
        observations += [(hour, 0, None, None) for hour in self.truncates]
        for hour, rows in self.snapshots:
            if hour not in event_hours:  # Otherwise the event is within snapshot.margin.
                observations.append((hour, 1, *rows.get(key, (None, None))))
        changes, previous_hour = [], -1
        for hour, _, row, row_hour in sorted(observations, key=lambda observation: observation[:2]):
            changes.append((row_hour if row_hour is not None and previous_hour < row_hour <= hour else hour, row))
            previous_hour = hour
        return changes

    def find_row(self, key, hour):
        if key in self.reads and hour < self.reads[key][0]:
            return self.reads[key][1]
        return next((row for start, row in reversed(self.list_changes(key)) if start <= hour), None)

    def encode_row(self, key, row, hour):
        time = {} if hour is None else {"at": make_timestamp(hour)}
        return dict(zip(self.key_fields, key, strict=True)) | ({"op": "D"} if row is None else row) | time

    def encode_event(self, hour, key, row):
        """A truncate has no key."""
        if not self.is_debezium:
            return self.encode_row(key, row, hour) if key else {"op": "T", "at": make_timestamp(hour)}
        image, lsn = key and self.encode_row(key, row or {}, None), int(hour * 2)
        if row is None:
            return make_envelope("d" if key else "t", hour, lsn, before=image)
        return make_envelope("r" if self.reads.get(key) == (hour, row) else "u", hour, lsn, image)

    def list_commands(self, rng, is_ordered):
        """Return loads, the snapshots, and a replay or a redelivery of some events, each after its latest hour."""
        changes = sorted([*self.events, *((hour, None, None) for hour in self.truncates)], key=itemgetter(0))
        if not is_ordered and rng.random() < 0.5:
            rng.shuffle(changes)
        commands = []
        while changes:
            batch = changes[: 1 if is_ordered else rng.choice([1, 3, 10])]
            commands.append((batch[-1][0], "load", [self.encode_event(*change) for change in batch]))
            del changes[: len(batch)]
        repeated = [self.encode_event(*event) for event in rng.sample(self.events, len(self.events) // 2)]
        others = [(LAST_HOUR, rng.choice(["load", "replay"]), repeated)]
        for hour, rows in self.snapshots:
            records = [self.encode_row(key, row, row_hour) for key, (row, row_hour) in rows.items()]
            others.append((hour, "snapshot", records, make_timestamp(hour)))
        for command in others:
            commands.insert(rng.randint(0, len(commands)), command)
        return sorted(commands, key=itemgetter(0)) if is_ordered else commands


def draw_table(rng, name):
    table = Table(list(JOINS[name]["on"]) if name else ["id"], is_debezium=rng.random() < 0.4)
    keys = [(key, region) for key in KEYS[:2] for region in "EW"] if name == "price" else [(key,) for key in KEYS]

    def draw_row():
        row = {"name": rng.choice(["A", "B", "C", None])}
        if name in REFERENCES:
            row[REFERENCES[name]] = rng.choice([*KEYS, 1, None])
        return row if name else row | {"region": rng.choice(["E", "E", "W", None])}

    for key in keys:
        hours = rng.sample(range(1, LAST_HOUR), rng.choice([0, 1, 3, 8]))
        table.events += [(hour, key, draw_row() if rng.random() < 0.85 else None) for hour in hours]
    table.truncates = [hour + 0.5 for hour in rng.sample(range(LAST_HOUR), rng.choice([0, 0, 1]))]
    for hour in sorted(rng.sample(range(1, LAST_HOUR), rng.choice([0, 1, 2]))):
        rows = {key: table.find_row(key, hour) if rng.random() < 0.6 else draw_row() for key in keys}
        dated_rows = {
            key: (row, None if table.is_debezium else rng.choice([None, max(hour - rng.randint(0, 9), 0)]))
            for key, row in rows.items()
        }
        table.snapshots.append((hour, {key: dated for key, dated in dated_rows.items() if dated[0]}))
    for key in keys if table.is_debezium and name else ():
        events = [(hour, row) for hour, other, row in table.events if other == key]
        hour, row = min(events, default=(0, None))
        is_first = all(other > hour or (other < hour and key not in rows) for other, rows in table.snapshots)
        if row and is_first and rng.random() < 0.5:
            table.reads[key] = hour, row
    return table


def get_source_settings(table):
    return {"format": "debezium"} if table.is_debezium else {"format": "rows", "time": "at"} | MARKERS


def compute_joined_events(tables, ignores_deletes):
    """Return an event for each half hour at which a member's row of the left join differs."""
    events = []
    for key in KEYS:
        previous, source = None, None
        for hour in (half_hours / 2 for half_hours in range(2 * LAST_HOUR + 1)):
            source = tables[None].find_row((key,), hour) or (source if ignores_deletes else None)
            rows = {None: source and source | {"id": key}}
            for name in filter(None, tables):
                parent = rows[JOINS[name].get("parent")]
                rows[name] = parent and tables[name].find_row(tuple(map(parent.get, JOINS[name]["on"].values())), hour)
            joined = source and rows[None] | {name: row and row["name"] for name, row in rows.items() if name}
            if joined != previous:
                events.append((joined or {"id": key, "op": "D"}) | {"at": make_timestamp(hour)})
            previous = joined
    return events
