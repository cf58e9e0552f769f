import pytest

from scd_stream.errors import GuardError
from tests.support import make_row, make_timestamp, summarize_history


def make_members(*ids, city="A"):
    return [{"id": id, "city": city} for id in ids]


@pytest.mark.parametrize(
    ("initial_count", "listed_count", "is_withheld"),
    [(1, 0, True), (10, 1, False), (12, 1, True), (100, 80, False), (100, 79, True)],
)
def test_max_deleted_counts_over_all_shards(simulate, initial_count, listed_count, is_withheld):
    dimension = simulate()
    dimension.snapshot(make_members(*range(initial_count)), make_timestamp(10))
    for _ in range(2 if is_withheld else 0):
        with pytest.raises(GuardError, match=f"{initial_count - listed_count} of {initial_count} members"):
            dimension.snapshot(make_members(*range(listed_count), 1000), make_timestamp(20))
    assert dimension.messages("deleted") == []
    dimension.snapshot(make_members(*range(listed_count), 1000), make_timestamp(20), force=is_withheld)
    assert len(dimension.messages("deleted")) == initial_count - listed_count


def test_snapshot_with_withheld_deletes_applies_only_its_rows(simulate):
    dimension = simulate()
    dimension.snapshot(make_members(*range(20)), make_timestamp(10))
    with pytest.raises(GuardError):
        dimension.snapshot(make_members(0), make_timestamp(20))
    dimension.load([make_row(0, "B", 15), make_row(1, "B", 15), make_row(99, "B", 15)])
    assert [line for line in summarize_history(dimension.rows()) if line[2] > 10] == [
        (0, "B", 15, 20),
        (0, "A", 20, None),
        (1, "B", 15, None),
        (99, "B", 15, None),
    ]


def test_snapshot_with_invalid_or_duplicate_rows_deletes_no_member(simulate):
    dimension = simulate(columns={"id": {"type": "int"}, "size": {"type": "int"}})
    dimension.snapshot([{"id": id, "size": 1} for id in (1, 2, 3, 4)], make_timestamp(10))
    sizes = [(1, "big"), (2, 1), (2, 2), (3, 1), (3, 1), (4, 5), (4, 1)]
    dimension.snapshot([{"id": id, "size": size} for id, size in sizes], make_timestamp(20))
    assert {r["id"]: r["size"] for r in dimension.rows() if r["is_current"]} == {1: 1, 2: 1, 3: 1, 4: 5}
    assert sorted((m["offset"], m["_reason"]) for m in dimension.messages("invalid")) == [
        (1, "wrong_type"),
        (3, "repeated_key"),
        (7, "repeated_key"),
    ]
    outcomes = dimension.messages("statistics")[-1]["outcomes"]
    assert outcomes == {"invalid": 3, "unchanged": 2, "duplicate": 1, "new_scd2": 1}


def test_snapshot_with_same_time_replaces_earlier_run(simulate):
    dimension = simulate()
    dimension.snapshot(make_members(1, 2), make_timestamp(10))
    dimension.snapshot(make_members(1, city="X"), make_timestamp(20))
    dimension.snapshot(make_members(1, 2), make_timestamp(20))
    assert summarize_history(dimension.rows()) == [(1, "A", 10, None), (2, "A", 10, None)]


def test_snapshot_rerun_checks_max_deleted_and_skip_keeps_earlier_row(simulate):
    dimension = simulate()
    dimension.snapshot(make_members(1), make_timestamp(10))
    dimension.snapshot(make_members(*range(1, 31), city="B"), make_timestamp(20))
    rows = dimension.rows()
    for listed_count in (0, 5):
        with pytest.raises(GuardError, match=f"{30 - listed_count} of 30"):
            dimension.snapshot(make_members(*range(1, listed_count + 1), city="B"), make_timestamp(20))
    dimension.snapshot([*make_members(*range(1, 30), city="B"), {"id": 30}], make_timestamp(20))
    assert dimension.rows() == rows
    assert len(dimension.snapshot(make_members(*range(1, 29), city="B"), make_timestamp(20))) == 2


def test_snapshot_duplicate_of_invalid_row_is_not_first(simulate):
    dimension = simulate()
    dimension.snapshot(make_members(1, 2), make_timestamp(10))
    assert dimension.snapshot([{"id": 1}, *make_members(1, city="B"), *make_members(2)], make_timestamp(20)) == []
    assert {m["_reason"] for m in dimension.messages("invalid")} == {"missing_field", "repeated_key"}


def test_day_granularity_in_year_one_does_not_underflow(simulate):
    dimension = simulate(history={"granularity": "day", "timezone": "America/New_York", "end": "inclusive"})
    dimension.snapshot(make_members(1), "0001-01-01T00:00:00Z")
    dimension.snapshot(make_members(1, city="B"), "0001-01-01T01:00:00Z")
    assert [r["valid_from"] for r in dimension.rows()] == ["0001-01-01T00:00:00Z", "0001-01-01T01:00:00Z"]
