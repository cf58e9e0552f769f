"""Random transactions on a source table, and the row events that each of Debezium's connectors sends for them."""

from dataclasses import dataclass

from tests.history.test_log_order import millis, on

CONNECTORS = ("postgres", "mysql", "compressed mysql", "oracle", "oracle without txSeq", "sql server")
KEYS = range(4)


@dataclass
class Transaction:
    hour: int
    statements: list
    """Each is a list of (before, after) row images."""
    table: dict
    """By business key, the fields after the commit."""


def draw_statement(rng, table):
    """Applies a statement to `table`, and returns its (before, after) images in any order."""
    free_keys, keys = [key for key in KEYS if key not in table], sorted(table)
    operation = (
        rng.choice(["insert", "update", "update", "delete", "permute", "permute", "shift"]) if keys else "insert"
    )
    if operation == "insert" and free_keys:
        changes = [(None, {"id": rng.choice(free_keys), "serial": rng.randrange(1, 10**9), "city": rng.choice("ABC")})]
    elif operation == "delete":
        changes = [(table[rng.choice(keys)], None)]
    elif operation in ("permute", "shift"):
        step = rng.choice([-1, 1])
        targets = rng.sample(keys, len(keys)) if operation == "permute" else [(k + step) % len(KEYS) for k in keys]
        changes = [
            (table[k], table[k] | {"id": target}) for k, target in zip(keys, targets, strict=True) if k != target
        ]
    else:
        changes = [(table[k], table[k] | {"city": rng.choice("ABC")}) for k in rng.sample(keys, min(len(keys), 2))]
    for before, _ in changes:
        if before:
            del table[before["id"]]
    table.update({after["id"]: after for _, after in changes if after})
    return rng.sample(changes, len(changes))


def draw_transactions(rng, transaction_count):
    table, transactions = {}, []
    for index in range(transaction_count):
        statements = [draw_statement(rng, table) for _ in range(rng.choice([1, 1, 3, 8]))]
        transactions.append(
            Transaction(10 * index + 10, statements, {k: {"city": r["city"]} for k, r in table.items()})
        )
    return transactions


def build_source(connector, hour, statement_index=0, row_index=0, event_index=0):
    source = {"ts_ms": millis(hour)}
    match connector:
        case "postgres":
            return source | {"lsn": hour * 1000 + event_index}
        case "mysql":
            return source | {"file": "bin.01", "pos": hour * 1000 + statement_index, "row": row_index}
        case "compressed mysql":
            return source | {"file": "bin.01", "pos": hour * 1000, "row": row_index}
        case "oracle":
            order = {"txSeq": event_index + 1, "rs_id": f"0x01.{event_index:08x}.0010", "ssn": 0}
            return order | {
                "ts_ms": millis(hour - 1),
                "commit_ts_ms": millis(hour),
                "scn": str(hour),
                "commit_scn": str(hour + 1),
            }
        case "oracle without txSeq":
            return source | {"scn": str(hour), "commit_scn": str(hour + 1)}
    # The change LSN falls here, since only `command_id` is in order.
    order = {"command_id": event_index + 1, "change_lsn": f"00000001:{999 - row_index:08x}:0001", "event_serial_no": 1}
    return source | order | {"commit_lsn": f"00000001:{hour:08x}:0001"}


def build_event(before, after, source):
    return {
        "op": "u" if before and after else "c" if after else "d",
        "before": before,
        "after": after,
        "source": source,
    }


def build_events(transaction, connector, splits_key_changes, time_lag=None):
    """With `time_lag`, a row's `at` is that many hours before the commit."""
    events = []
    for statement_index, statement in enumerate(transaction.statements):
        for row_index, (before, image) in enumerate(statement):
            after = image if time_lag is None or not image else image | {"at": millis(transaction.hour - time_lag)}
            if before and time_lag is not None:  # As its `at` would, this tells the row's versions apart.
                before = before | {"statement": statement_index + 1}
            if after and time_lag is not None:
                after = after | {"statement": statement_index + 1}
            is_split = splits_key_changes and before and after and before["id"] != after["id"]
            for images in [(before, None), (None, after)] if is_split else [(before, after)]:
                source = build_source(connector, transaction.hour, statement_index, row_index, len(events))
                events.append(build_event(*images, source))
    return events


def add_tombstones(events):
    """As Kafka messages of one partition, keyed by the business key."""
    messages = []
    for event in events:
        key = (event["after"] or event["before"])["id"]
        messages.append(on(0, event, id=key))
        if event["op"] == "d":
            messages.append(on(0, None, hour=999, id=key))
    return messages
