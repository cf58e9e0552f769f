"""Page boundaries, and the pages that a repair skips, change no row, key or message."""

import os
import random

import pytest

from scd_stream.history import pages, processor
from scd_stream.history.fold import Fold
from scd_stream.history.repair import refold
from scd_stream.history.repair.tie_search import extend_tie_summary
from scd_stream.history.table_events import get_table_event_key
from scd_stream.jobs.import_table import ImportSource, import_dimension
from scd_stream.model.member_state import FoldCheckpoint, FoldState
from scd_stream.model.observation import TABLE_EVENT_KINDS
from scd_stream.model.pages import TieSummary
from scd_stream.simulate import Simulation
from tests.history.random_commands import draw_commands, make_event, make_tombstone
from tests.history.test_any_order import SEEDS, check_outputs
from tests.support import DEFAULTS, make_row, make_timestamp, summarize_history


def check_pages(member, table_events):
    """Check each page's exit checkpoint against a single fold from the start of the log."""
    log, fold, folded = member.get_log_pages(), Fold(FoldCheckpoint(FoldState()), table_events, member.plans), []
    for position, end in enumerate([*log.start_times, log.header.tail_start_time][1:]):
        page = member.read_log_page(position)
        for observation in member.decode_entries(page):
            fold.add_observation(observation)
            folded.append(observation)
        fold.advance_to(end)
        assert page.exit_checkpoint == fold.create_checkpoint()
        assert page.tie_summary == extend_tie_summary(TieSummary(), [other for other in folded if other.time == end])
    event_fields = [
        get_table_event_key(observation)
        for observation in member.iter_observations()
        if observation.kind in TABLE_EVENT_KINDS
    ]
    assert len(event_fields) == len(set(event_fields))


def cut_pages_at(monkeypatch, max_entries):
    for module in (processor, pages, refold):
        monkeypatch.setattr(module, "is_page_full", lambda count, size, header: count >= max_entries)


def run(dimension, command, arguments):
    if command == "import":
        import_dimension(dimension._open_backend(), ImportSource(dimension._write_input_file(*arguments)), pytest.fail)
        return dimension._take_new_changes(None)
    return getattr(dimension, command)(*arguments, **({"force": True} if command == "snapshot" else {}))


def collect_results(config, commands):
    """The messages of each command, and the rows after it with their keys."""
    results = []
    with Simulation(config) as dimension:
        for command, arguments in commands:
            messages = run(dimension, command, arguments)
            results.append((messages, sorted(dimension.rows(), key=lambda row: row["surrogate_key"])))
            with dimension._open_backend().open_state_reader() as state_reader:
                for member in state_reader.iter_members():
                    check_pages(member, state_reader.read_table_events(0))
        if all(command != "migrate" for command, _ in commands) and "repair_window" not in config["history"]:
            check_outputs(dimension)
    return results


@pytest.mark.parametrize("seed", SEEDS if "SEEDS" in os.environ else SEEDS[:80])
def test_repair_with_small_pages_matches_single_page(seed, monkeypatch):
    rng = random.Random(seed)
    config, commands = draw_commands(rng)
    results = []
    for max_entries in (rng.choice([1, 2, 3, 5]), 10**9):
        cut_pages_at(monkeypatch, max_entries)
        results.append(collect_results(config, commands))
    assert results[0] == results[1]


def test_make_tombstone_deletes_member():
    config = {"name": "dim", "business_key": ["id"], "columns": {"id": {"type": "int"}, "p": {}}}
    with Simulation(config | {"source": {"format": "debezium"}}) as dimension:
        dimension.load([make_event("debezium", 1, 1, {"p": "A"}), make_tombstone(2, 2)])
        assert summarize_history(dimension.rows(), "p") == [(1, "A", 1, 2)]


def test_repair_before_implied_snapshot_row_does_not_skip_its_page(simulate):
    dimension = simulate()
    dimension.load([make_row(1, "A", hour) for hour in range(600)])
    dimension.migrate(DEFAULTS | {"name": "dim", "columns": DEFAULTS["columns"] | {"tier": {}}})
    dimension.replay([make_row(1, "A", 0, tier="lead")])
    dimension.snapshot([{"id": 1, "city": "A", "tier": "lead"}], make_timestamp(300.5))
    dimension.replay([make_row(1, "A", 1, tier="gold")])
    assert summarize_history(dimension.rows(), "tier") == [
        (1, "lead", 0, 1),
        (1, "gold", 1, 300.5),
        (1, "lead", 300.5, None),
    ]


@pytest.mark.parametrize("max_entries", [1, 2, 3, 10**9])
@pytest.mark.parametrize(
    ("hour", "expected"),
    [(15, [(1, "A", 10, 20), (1, "B", 30, None)]), (7, [(1, "X", 7, 10), (1, "A", 10, 20), (1, "B", 30, None)])],
)
def test_late_value_after_type_change_preserves_closed_rows(simulate, monkeypatch, max_entries, hour, expected):
    cut_pages_at(monkeypatch, max_entries)
    dimension = simulate()
    dimension.load(
        [make_row(1, None, 5, op="D"), make_row(1, "A", 10), make_row(1, None, 20, op="D"), make_row(1, "B", 30)]
    )
    dimension.migrate(DEFAULTS | {"name": "dim", "columns": DEFAULTS["columns"] | {"city": {"scd": 1}}})
    dimension.load([make_row(1, "X", hour)])
    assert summarize_history(dimension.rows()) == expected


def test_repair_converging_before_inferred_row_is_filled_keeps_later_rows(simulate):
    facts = {"orders": {"key": {"id": "id"}, "time": "at"}}
    dimension = simulate(source=DEFAULTS["source"] | {"sequence": "n"}, facts=facts)
    dimension.resolve("orders", [{"id": 1, "at": make_timestamp(50)}])
    dimension.load(
        [make_row(1, "A", 10, n=n) for n in range(1, 100)] + [make_row(1, "B", 20, n=100), make_row(1, "C", 30, n=101)]
    )
    for n in (0, -1):
        assert dimension.load([make_row(1, "X", 10, n=n)]) == []
    assert summarize_history(dimension.rows()) == [(1, "A", 10, 20), (1, "B", 20, 30), (1, "C", 30, None)]


@pytest.mark.parametrize("max_entries", [1, 2, 3, 10**9])
def test_truncate_stored_on_next_page_is_not_also_implied(simulate, monkeypatch, max_entries):
    cut_pages_at(monkeypatch, max_entries)
    settings = {"source": DEFAULTS["source"] | {"sequence": "n"}, "history": {"on_delete": "ignore"}}
    dimension = simulate(**settings)
    events = [make_row(1, "B", 2, n=1), make_row(1, "B", 3, n=2), make_row(1, "A", 4, n=3)]
    dimension.load(events)
    dimension.migrate(DEFAULTS | settings | {"name": "dim", "columns": DEFAULTS["columns"] | {"city": {"scd": 1}}})
    dimension.load([{"op": "T", "at": make_timestamp(4), "n": 4}])
    assert dimension.replay([events[1]]) == []
    assert summarize_history(dimension.rows()) == [(1, "B", 2, 4), (1, "A", 4, None)]


@pytest.mark.parametrize("max_entries", [1, 3, 10**9])
@pytest.mark.parametrize("source_format", ["rows", "debezium"])
@pytest.mark.parametrize(
    ("command", "event_fields"), [("replay", {"q": "X"}), ("replay", {"q": None}), ("load", {"p": "B"})]
)
def test_new_value_before_repair_window_is_rejected_though_event_is_stored(
    monkeypatch, max_entries, source_format, command, event_fields
):
    cut_pages_at(monkeypatch, max_entries)
    columns = {"id": {"type": "int"}, "p": {}}
    source = {"time": "at"} if source_format == "rows" else {"format": source_format}
    config = {"name": "dim", "business_key": ["id"], "source": source, "history": {"repair_window": "3h"}}
    with Simulation(config | {"columns": columns}) as dimension:
        dimension.load([make_event(source_format, hour + 1, hour, {"p": "A"}) for hour in range(12)])
        dimension.migrate(config | {"columns": columns | {"q": {"on_missing": "keep"}}})
        assert getattr(dimension, command)([make_event(source_format, 3, 2, {"p": "A"} | event_fields)]) == []
        assert [message["_reason"] for message in dimension.messages("invalid")] == ["too_late"]
        dimension.load([make_event(source_format, 13, 12, {"p": "A", "q": "Y"})])
        assert summarize_history(dimension.rows(), "q") == [(1, "Y", 0, None)]


@pytest.mark.parametrize("max_entries", [1, 2, 3, 10**9])
def test_fact_with_only_empty_rows_gets_lowest_key(monkeypatch, max_entries):
    cut_pages_at(monkeypatch, max_entries)
    settings = {"history": {"granularity": "4h"}, "facts": {"orders": {"key": {"id": "id"}, "time": "at"}}}
    imported = [
        {"id": 1, "city": "A", "surrogate_key": key, "valid_from": make_timestamp(0), "valid_to": make_timestamp(0)}
        for key in (1, 2)
    ]
    imported.append(imported[0] | {"surrogate_key": 3, "valid_to": None})
    with Simulation(DEFAULTS | settings | {"name": "dim"}) as dimension:
        run(dimension, "import", [[each | {"is_current": each["valid_to"] is None} for each in imported]])
        dimension.replay(
            [make_row(1, None, 1, op="D"), make_row(1, "A", 0), make_row(1, None, 0, op="D"), make_row(1, "A", 0)]
        )
        assert dimension.resolve("orders", [{"id": 1, "at": make_timestamp(3)}])[0]["surrogate_key"] == 1


@pytest.mark.parametrize("max_entries", [1, 2, 3, 10**9])
def test_late_removal_deletes_empty_row_at_any_page_size(simulate, monkeypatch, max_entries):
    cut_pages_at(monkeypatch, max_entries)
    dimension = simulate()
    dimension.load(
        [make_row(1, "B", 3), make_row(1, None, 7, op="D"), make_row(1, None, 3, op="D"), make_row(1, "B", 8)]
    )
    dimension.migrate(DEFAULTS | {"name": "dim", "history": {"on_delete": "remove"}})
    assert [message["_output"] for message in dimension.load([make_row(1, None, 5, op="D")])] == ["deleted"]
    assert [each["valid_to"] for each in dimension.rows()] == [None]
