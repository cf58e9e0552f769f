"""`decode_all` maps runs of Debezium's upserts as batches, and gives the results of `decode`."""

from random import Random

import pytest

from scd_stream.sources.decoder import EventDecoder
from tests.sources.builders import MILLIS, UNAVAILABLE, make_decoder, make_envelope, make_message, with_schema

COLUMNS = {"city": "string", "price": "decimal", "score": "float", "day": "date", "tags": "json"}
ROW = {"id": 1, "city": "A", "price": "1.50", "score": -0.0, "day": 19_000, "tags": '{"a": 1}'}
SCHEMA = {"id": {"type": "int32"}, "day": {"type": "int32", "name": "io.debezium.time.Date"}}
SOURCES = {
    "postgres": lambda position: {"lsn": position, "ts_us": MILLIS * 1000 + position},
    "mysql": lambda position: {"file": "binlog.000001", "pos": position, "row": 0},
    "sqlserver": lambda position: {"commit_lsn": f"{position:08x}", "command_id": 1},
    "no position": lambda position: {"db": "shop"},
}
UNUSUAL_FIELDS = [
    {"city": UNAVAILABLE},
    {"tags": [UNAVAILABLE]},
    {"city": None, "score": None, "day": None},
    {"city": "x" * 200_000},
    {"price": "not a number"},
    {"tags": "null"},
    {"day": "0000-00-00"},
    {"id": None},
]


def generate_envelopes(random, build_source):
    position, op = 1, random.choice("uur")
    for _ in range(300):
        position += 1
        row = ROW | {"id": random.randrange(5), "city": random.choice("AB")}
        envelope = make_envelope(op if op == "r" else random.choice("cu"), row, **build_source(position))
        if envelope["op"] == "u" and random.random() < 0.3:
            envelope["before"] = row | {"score": random.choice([0.0, 1.5])}
        match random.randrange(400):
            case 0 | 1 | 2:
                row |= random.choice(UNUSUAL_FIELDS)
            case 3:
                del row[random.choice(list(row))]
            case 4:
                envelope["before"] = row | {"id": 9}
            case 5:
                position -= random.choice([1, 5]) * (position > 5)
            case 6:
                envelope["source"] |= {"ts_ms": random.choice([0, None, MILLIS * 3]), "ts_us": None}
            case 7:
                op = "r" if op == "u" else "u"
            case 8 | 9:
                envelope = random.choice([None, envelope | {"op": "d", "before": row, "after": None}])
        yield envelope


@pytest.mark.parametrize("source_name", SOURCES)
@pytest.mark.parametrize("has_schema", [False, True])
def test_decode_all_with_unusual_events_matches_decode(source_name, has_schema):
    for seed in range(12):
        random = Random(seed)
        columns = dict(random.sample(sorted(COLUMNS.items()), random.randint(1, len(COLUMNS))))
        messages = [
            make_message(with_schema(envelope, **SCHEMA) if envelope and has_schema else envelope, {"id": 1}, offset)
            for offset, envelope in enumerate(generate_envelopes(random, SOURCES[source_name]))
        ]
        single_decoder, batch_decoder = (make_decoder(columns, format="debezium", decimals="text") for _ in range(2))
        expected = [single_decoder.decode(message, "t") for message in messages]
        batches = (messages[start : start + 50] for start in range(0, len(messages), 50))
        assert repr([item for batch in batches for item in batch_decoder.decode_all(batch, "t")]) == repr(expected)


@pytest.mark.parametrize("has_schema", [False, True])
def test_decode_all_with_ordinary_upserts_decodes_no_single_message(has_schema, monkeypatch):
    envelopes = [make_envelope("u", ROW, lsn=position) for position in range(1, 22)]
    messages = [make_message(with_schema(envelope, **SCHEMA) if has_schema else envelope) for envelope in envelopes]
    decoder = make_decoder(COLUMNS, format="debezium", decimals="text")
    decoder.decode(messages[0], "t")
    monkeypatch.delattr(EventDecoder, "decode")
    values = [observation.values for observation in decoder.decode_all(messages[1:], "t")]
    assert values == [(1, "A", "1.5", 0.0, "2022-01-08", '{"a":1}')] * 20
