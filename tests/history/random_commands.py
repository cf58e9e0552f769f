"""Draws a random config and a random sequence of commands on one member."""

import msgspec

from scd_stream.model.reports import InvalidRecord
from tests.history.test_any_order import AUDIT
from tests.support import make_timestamp


def draw_column(rng):
    column = {"scd": rng.choice([2, 2, 2, 1, 1, 0, 3]), "from": rng.choice("pqr"), "on_missing": "keep"}
    options = {"overwrite": "current" if column["scd"] in (1, 3) else "all", "on_null": "keep", "ignore_case": True}
    return column | {option: value for option, value in options.items() if rng.random() < 0.2}


def draw_source(rng):
    """Draw long runs of unchanged values and of ties, which the other tests rarely generate."""
    rates = {field: rng.choice([0, 0.02, 0.02, 0.4]) for field in "pqr"}
    delete_rate, tie_rate, omit_rate = rng.choice([0, 0.03]), rng.choice([0, 0.3, 0.95]), rng.choice([0, 0, 0.3])
    fields, hour, is_deleted, source = dict.fromkeys("pqr", "A"), 0, False, []
    for number in range(rng.choice([30, 90])):
        hour += rng.random() >= tie_rate
        is_deleted ^= rng.random() < delete_rate * (1 + 3 * is_deleted)
        fields |= {field: rng.choice(["A", "B", "b", None]) for field in fields if rng.random() < rates[field]}
        event_fields = {field: value for field, value in fields.items() if rng.random() >= omit_rate}
        source.append((number + 1, hour, None if is_deleted else event_fields, fields.copy()))
    return source


def make_event(source_format, number, hour, event_fields):
    if source_format == "debezium":
        source = {"connector": "postgresql", "ts_ms": 1_704_067_200_000 + hour * 3_600_000, "lsn": number}
        if event_fields is None:
            return {"op": "d", "source": source, "before": {"id": 1}, "after": None}
        return {"op": "u", "source": source, "before": None, "after": {"id": 1} | event_fields}
    return {"id": 1, "at": make_timestamp(hour), "n": number // 2} | (
        {"op": "D"} if event_fields is None else event_fields
    )


def make_tombstone(hour, offset):
    """A file can represent a null message only as a record of the `invalid` output."""
    millis = 1_704_067_200_000 + hour * 3_600_000
    record = InvalidRecord("unreadable", None, "", "source:0", offset, millis, None, None, b'{"id":1}', None)
    return {"_output": "invalid"} | msgspec.to_builtins(record)


def draw_events(rng, source_format, part):
    """With a few reads, clocks that step back, tombstones, and rows that contradict the source."""
    for number, hour, event_fields, _ in part:
        event = make_event(source_format, number, hour, event_fields)
        if source_format == "debezium":
            if event_fields is not None and rng.random() < 0.03:
                event["op"] = "r"
            if rng.random() < 0.03:
                event["source"]["ts_ms"] -= 3_600_000 * rng.randrange(4)
        elif rng.random() < 0.03:
            event |= rng.choice([{"op": "D"}, {"p": "Z"}, {"at": make_timestamp(rng.randrange(40) + 0.5)}])
        yield event
        if rng.random() < (0.5 if event_fields is None else 0.02):
            yield make_tombstone(hour + rng.choice([0, 0, 2]), number)


def draw_tie(rng, source_format, hour):
    """A command that lands on an instant that has events."""
    fields, n = {field: rng.choice("AB") for field in "pqr"}, rng.randrange(-3, 45)
    if source_format == "debezium" or rng.random() < 0.25:
        return "snapshot", [[{"id": 2} | fields, {"id": 1} | fields][: rng.randint(1, 2)], make_timestamp(hour)]
    return "load", [
        [{"at": make_timestamp(hour), "n": n} | rng.choice([{"op": "T"}, {"id": 1, "op": "D"}, {"id": 1} | fields])]
    ]


def draw_imported(rng, columns):
    """Rows with gaps, repeated values and empty intervals."""
    rows, start = [], rng.choice([-20, 0, 3])
    for key in range(1, rng.randint(2, 9)):
        end = start + rng.choice([0, 1, 1, 4])
        dates = {"valid_from": make_timestamp(start), "valid_to": make_timestamp(end), "is_current": False}
        rows.append({name: rng.choice("AAB") for name in columns} | {"id": 1, "surrogate_key": key} | dates)
        start = end + rng.choice([0, 0, 2])
    rows[-1] |= rng.choice([{}, {"valid_to": None, "is_current": True}])
    return rows


def draw_commands(rng):
    """A config, and the commands to run on it."""
    source_format = rng.choice(["rows", "sequenced", "debezium"])
    rows = {"time": "at", "delete_when": {"op": "D"}, "truncate_when": {"op": "T"}}
    sources = {"rows": rows, "sequenced": rows | {"sequence": "n"}, "debezium": {"format": "debezium"}}
    columns = {"id": {"type": "int"}} | {name: draw_column(rng) for name in "abc"[: rng.randint(1, 3)]}
    config = {
        "name": "dim",
        "business_key": ["id"],
        "shards": 1,
        "columns": columns,
        "source": sources[source_format],
        "history": {
            "granularity": rng.choice(["microsecond", "microsecond", "4h"]),
            "on_delete": rng.choice(["expire"] * 3 + ["remove", "ignore"]),
        }
        | rng.choice([{}, {}, {"repair_window": "3h"}, {"repair_window": "20h"}]),
        "snapshot": {"margin": rng.choice(["1s", "90m", "5h"])},
        "facts": {"orders": {"key": {"id": "id"}, "time": "at"}},
        "table": rng.choice([{}, AUDIT]),
    }
    source, commands = draw_source(rng), []
    if rng.random() < 0.25:
        config["table"] = {}
        commands.append(("import", [draw_imported(rng, columns)]))
    if rng.random() < 0.4:
        commands.append(("resolve", ["orders", [{"id": 1, "at": make_timestamp(rng.choice([0, 3, 20, 300]))}]]))
    for _ in range(rng.randint(4, 12)):
        command = rng.choice(["load", "load", "load", "replay", "replay", "snapshot", "migrate", "truncate", "resolve"])
        _, hour, event_fields, fields = rng.choice(source)
        if command == "migrate":
            name = rng.choice("adde")
            retyped = name in columns and columns[name]["scd"] in (1, 2)
            edited = columns[name] | {"scd": 3 - columns[name]["scd"]} if retyped else draw_column(rng)
            if edited["scd"] == 2:
                edited.pop("overwrite", None)
            columns = columns | {name: edited} if retyped else {name: edited} | columns
            edits = {"columns": columns, "table": rng.choice([config["table"], AUDIT])}
            if rng.random() < 0.3:
                edits["history"] = config["history"] | {
                    "granularity": rng.choice(["microsecond", "4h"]),
                    "on_delete": rng.choice(["expire", "ignore", "remove"]),
                }
            commands.append((command, [config | edits]))
        elif command == "resolve":
            commands.append((command, ["orders", [{"id": 1, "at": make_timestamp(hour)}]]))
        elif command == "snapshot":
            snapshot_rows = [{"id": 2} | fields, *([] if event_fields is None else [{"id": 1} | fields])]
            if source_format != "debezium" and rng.random() < 0.5:
                snapshot_rows[-1]["at"] = make_timestamp(rng.randrange(60) + 0.25)
            commands.append((command, [snapshot_rows, make_timestamp(hour + rng.choice([0, 0.5, 0.5, 200]))]))
        elif command == "truncate" and source_format != "debezium":
            commands.append(("load", [[{"op": "T", "at": make_timestamp(hour), "n": rng.randrange(45)}]]))
        elif command != "truncate":
            part = source[rng.choice([0, rng.randrange(len(source))]) :][: rng.choice([1, 10, 90, 90])]
            part = rng.choice([part, part, part[::2], part[::-1], rng.sample(part, len(part))])
            commands.append((command, [list(draw_events(rng, source_format, part))]))
        if rng.random() < 0.25:
            commands.append(draw_tie(rng, source_format, rng.choice(source)[1]))
    return config, commands
