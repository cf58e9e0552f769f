import pytest

from tests.sources.builders import make_decoder, make_message


def test_short_message_that_expands_past_row_limit_is_invalid():
    decoder = make_decoder({f"copy{index}": {"expr": "repeat(seed, 1000000)"} for index in range(7)})
    assert decoder.decode(make_message({"id": 1, "seed": "x"}), "topic").reason == "too_large"


@pytest.mark.parametrize(
    ("column_type", "text", "expected"),
    [
        ("date", "4-Mar-2024", "2024-03-04"),
        ("date", "2024/3/4", "2024-03-04"),
        ("timestamp", "March 4, 2024 1:05 PM", "2024-03-04T13:05:00Z"),
    ],
)
def test_unambiguous_date_in_topic_needs_no_format(column_type, text, expected):
    message = make_message({"id": 1, "joined": text})
    assert make_decoder({"joined": column_type}).decode(message, "topic").values == (1, expected)


@pytest.mark.parametrize("text", ["03/04/2024", "15/03/2024", "31-Feb-2024"])
def test_ambiguous_or_impossible_date_in_topic_is_invalid(text):
    message = make_message({"id": 1, "joined": text})
    assert make_decoder({"joined": "date"}).decode(message, "topic").reason == "wrong_type"
