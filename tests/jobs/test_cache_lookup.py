"""A job whose shards are in other processes asks them which rows it must parse."""

import psycopg
import pytest

from scd_stream.errors import UsageError
from scd_stream.jobs.snapshot import snapshot_query
from scd_stream.model.observation import LOG_UPSERT, Observation
from scd_stream.model.shard_records import CacheLookup, EventBatch, encode_record
from scd_stream.sources.files import row_hashing
from tests.jobs import test_snapshot_cache
from tests.jobs.test_snapshot_cache import COLUMNS, format_csv, get_current_cities, make_micros, make_rows
from tests.support import DEFAULTS, make_row, make_timestamp, read_topic, summarize_history, wait_until

make_dimension, processed_lines = test_snapshot_cache.make_dimension, test_snapshot_cache.processed_lines


def intercept_records(dimension, on_record):
    """Call `on_record(send, shard, record)` instead of sending each record."""
    open_backend = dimension.open

    def open_intercepted():
        backend = open_backend()
        send = backend._transaction.send
        backend._transaction.send = lambda shard, record: on_record(send, shard, record)
        return backend

    dimension.open = open_intercepted


@pytest.mark.parametrize("lookups_before_event", range(0, 14, 2))
def test_lookup_with_concurrent_late_event_gives_same_history(make_dimension, lookups_before_event):
    dimension, text, lookups = make_dimension(mode="remote", shards=1), format_csv(make_rows(100)), []
    dimension.snapshot(10, text)
    event = Observation(bytes([50]), LOG_UPSERT, make_micros(15), (50, "B", "N", 1))

    def send_with_event(send, shard, record):
        if isinstance(record, CacheLookup):
            if len(lookups) == lookups_before_event:
                send(shard, EventBatch("", [event]))
            lookups.append(record)
        send(shard, record)

    intercept_records(dimension, send_with_event)
    assert dimension.snapshot(20, text)[0] == "done"
    [rows] = [rows for key, rows, _ in dimension.read_results()[0] if key == event.business_key]
    expected = [("A", make_micros(10)), ("B", make_micros(15)), ("A", make_micros(20))]
    assert [(row.values[1], row.start) for row in rows] == expected


@pytest.mark.parametrize("first_key", ["k60", " K60 ", '"K60"'])
@pytest.mark.parametrize("distance", [1, 10, 40])
def test_lookup_of_repeated_key_applies_first_row(make_dimension, first_key, distance):
    columns = {"city": {}, "id": {"trim": True, "ignore_case": True}}
    dimension, lines = make_dimension(mode="remote", columns=columns), [f"A,k{number}\n" for number in range(100)]
    dimension.snapshot(10, "city,id\n" + "".join(lines))
    lines.insert(61 - distance, f"B,{first_key}\n")
    assert dimension.snapshot(20, "city,id\n" + "".join(lines))[1]["outcomes"] == {
        "unchanged": 99,
        "new_scd2": 1,
        "invalid": 1,
    }


def test_lookup_hits_count_toward_max_invalid_window(make_dimension):
    dimension = make_dimension(mode="remote", source=DEFAULTS["source"] | {"max_invalid": 0.002})
    rows = [row | ({"born": "x"} if row["id"] % 600 == 50 else {}) for row in make_rows(1400)]
    assert [dimension.snapshot(hour, format_csv(rows))[0] for hour in (10, 20)] == ["done", "done"]
    rows[700]["born"] = "x"
    assert dimension.snapshot(30, format_csv(rows[:-5]))[0] == "stopped"
    assert 1399 in get_current_cities(dimension)


def test_lookup_with_masked_column_sends_only_keyed_hashes(make_dimension, processed_lines, monkeypatch):
    monkeypatch.setattr(row_hashing, "xxh3_128_digest", None)
    source = DEFAULTS["source"] | {"hash_key": "k" * 32}
    dimension = make_dimension(mode="remote", source=source, columns=COLUMNS | {"name": {"mask": "hash"}})
    rows, messages = [row | {"name": f"secret{row['id']}"} for row in make_rows(100)], []
    intercept_records(
        dimension, lambda send, shard, record: (messages.extend(encode_record(record)), send(shard, record))
    )
    dimension.snapshot(10, format_csv(rows))
    processed_lines.clear()
    rows[70]["name"] = "secret00"
    assert dimension.snapshot(20, format_csv(rows))[1]["outcomes"] == {"unchanged": 99, "new_scd2": 1}
    assert processed_lines == [72]
    assert b"secret" not in b"".join(messages)


def test_lookup_with_derived_key_is_left_to_the_shards(make_dimension, processed_lines):
    columns = COLUMNS | {"id": {"type": "int", "expr": "born + 1000"}}
    dimension = make_dimension(mode="remote", columns=columns)
    text = format_csv([row | {"born": row["id"]} for row in make_rows(100)])
    dimension.snapshot(10, text)
    processed_lines.clear()
    assert dimension.snapshot(20, text)[1]["outcomes"] == {"unchanged": 100}
    assert not processed_lines


@pytest.mark.parametrize("mode", ["embedded", "remote"])
def test_postgres_query_loads_only_changed_rows(make_dimension, processed_lines, postgres, mode):
    query = """SELECT clock_timestamp() unread, n id, CASE WHEN n <> {} THEN 'A' END city, 'N' AS name, {} born
        FROM generate_series(1, 500) n"""

    def run_snapshot(null_id, born="1"):
        dimension.settings["snapshot"] = {"url": postgres.url(), "query": query.format(null_id, born)}
        processed_lines.clear()
        return dimension.run_job(snapshot_query)[1]["outcomes"]

    dimension = make_dimension(mode=mode)
    assert run_snapshot(0) == {"new": 500}
    assert run_snapshot(350) == {"unchanged": 499, "new_scd2": 1}
    assert processed_lines == [350]
    assert get_current_cities(dimension) == dict.fromkeys(range(1, 501), "A") | {350: None}
    with pytest.raises(UsageError, match=psycopg.errors.DivisionByZero.__name__):
        run_snapshot(350, born="1 + 0 / (n - 400)")


def test_kafka_snapshot_sends_only_missed_rows_and_deletes_its_responses(make_project, kafka):
    project, member_count, padding = make_project(kafka), 1500, "x" * 1000
    worker = project.start("run")
    wait_until(lambda: "took over" in worker.log.read_text(), description="the worker")

    def run_snapshot(hour, cities):
        rows = [{"id": member, "city": city, "unread": padding} for member, city in cities.items()]
        file = project.write_input(format_csv(rows, ("id", "unread", "city")), "rows.csv")
        project.run("snapshot", file, "--as-of", make_timestamp(hour))

    cities = dict.fromkeys(range(member_count), "A")
    run_snapshot(10, cities)
    project.produce([make_row(1000, "B", 15)])
    del cities[1200]
    run_snapshot(20, cities | {1100: "C"})
    reports = [report for report in project.messages("statistics") if report["kind"] == "snapshot"]
    assert reports[-1]["outcomes"] == {"unchanged": member_count - 3, "new_scd2": 2}
    assert [row for row in summarize_history(project.export_checked_rows()) if row[1:] != ("A", 10, None)] == [
        (1000, "A", 10, 15),
        (1000, "B", 15, 20),
        (1000, "A", 20, None),
        (1100, "A", 10, 20),
        (1100, "C", 20, None),
        (1200, "A", 10, 20),
    ]
    control = read_topic(kafka, f"{project.name}.control")
    responses = {message.key(): message.value() for message in control if b"/lookup-" in message.key()}
    assert list(responses.values()) == [None] * 2 * DEFAULTS["shards"]
