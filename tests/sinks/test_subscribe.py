"""The Python API on an embedded dimension. test_kafka.py has it on a broker."""

from itertools import islice

import pytest

from scd_stream.errors import UsageError
from scd_stream.sinks import change_stream
from scd_stream.subscribe import PositionLost, subscribe
from tests.sinks.dimensions import make_event, make_random_events

pytestmark = pytest.mark.parametrize("database", ["sqlite"], indirect=True)


def test_subscribe_small_batches_yield_complete_typed_changes(dimension, monkeypatch):
    monkeypatch.setattr(change_stream, "BATCH_MESSAGES", 1)
    dimension.load([make_event(1, 0), make_event(1, 1, "b")])
    with subscribe(dimension.path, "s") as subscription:
        first, second = subscription
    assert [message.output for message in first.messages] == ["new"]
    expired, opened = second.messages
    assert (expired.output, opened.output, opened.changed) == ("expired_scd2", "new_scd2", ["city"])
    assert {message.surrogate_key: message.row for message in second.messages} == dimension.export_rows()


def test_subscribe_resumes_after_committed_change(dimension, monkeypatch):
    monkeypatch.setattr(change_stream, "BATCH_MESSAGES", 7)
    dimension.load(make_random_events(1, 60))
    with subscribe(dimension.config, "all") as subscription:
        expected = list(subscription)
    actual, position = [], None
    while len(actual) < len(expected):
        with subscribe(dimension.config, "own", position=position) as subscription:
            changes, position = list(islice(subscription, 5)), subscription.position
        with subscribe(dimension.config, "named") as subscription:
            assert list(islice(subscription, 5)) == changes != []
            subscription.commit()
            next(iter(subscription), None)  # Not committed, so it comes again.
        actual += changes
    assert actual == expected


def test_subscribe_lost_changes_raise_until_rows_are_read(dimension):
    dimension.load([make_event(1, 0), make_event(1, 1, "b")])
    dimension.config.get_output_file(dimension.config.get_output_topic("changes")).unlink()
    with subscribe(dimension.config, "s") as subscription:
        with pytest.raises(PositionLost, match=r"subscription\.rows"):
            list(subscription)
        assert [row["city"] for row in subscription.rows()] == ["a", "b"]
        subscription.commit()
    dimension.load([make_event(2, 2)])
    with subscribe(dimension.config, "s") as subscription:
        assert [change.messages[0].row["id"] for change in subscription] == [2]


def test_subscribe_invalid_name_or_position_raises_usage_error(dimension):
    with pytest.raises(UsageError, match="not a valid subscriber name"), subscribe(dimension.config, "../s"):
        pass
    with pytest.raises(UsageError, match="not a position"), subscribe(dimension.config, "s", position="7"):
        pass
