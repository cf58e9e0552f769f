import hmac
import json

import pytest

from scd_stream.errors import UsageError
from scd_stream.simulate import Simulation
from scd_stream.sources.masking import build_redactor
from tests.sources.builders import make_decoder, make_dimension, make_envelope, make_message
from tests.sources.files.builders import FileDimension
from tests.support import DEFAULTS, make_row, make_timestamp

KEY, EMAIL = "the-hash-key", "ada@example.com"
SOURCE = DEFAULTS["source"] | {"hash_key": KEY}


def compute_hash(text):
    return hmac.new(KEY.encode(), text.encode(), "sha256").hexdigest()


@pytest.mark.parametrize(
    ("column", "value", "text"),
    [
        ({"type": "int"}, "007", "7"),
        ({"type": "decimal"}, "1.50", "1.5"),
        ({"type": "bool"}, 1, "true"),
        ({"type": "date", "format": "%d.%m.%Y"}, "02.01.1990", "1990-01-02"),
        ({"ignore_case": True, "trim": True}, " Ada ", "ada"),
        ({"expr": "secret || '!'"}, "a", "a!"),
    ],
)
def test_mask_hashes_canonical_text(column, value, text):
    decoder = make_decoder({"secret": column | {"mask": "hash"}}, hash_key=KEY)
    assert decoder.decode(make_message({"id": 1, "secret": value}), "topic").values == (1, compute_hash(text))
    assert decoder.decode(make_message({"id": 1, "secret": None}), "topic").values == (1, None)


@pytest.mark.parametrize(
    ("columns", "source", "expected"),
    [
        ({}, {}, "needs source.hash_key"),
        ({"copy": {"from": "user.email"}}, {"hash_key": KEY}, "columns.copy reads"),
        ({"user": "json"}, {"hash_key": KEY}, "columns.user reads"),
        ({}, {"hash_key": KEY, "sequence": "user.email"}, "source.sequence reads"),
    ],
)
def test_config_that_would_store_clear_value_is_refused(columns, source, expected):
    with pytest.raises(UsageError, match=expected):
        make_dimension({"email": {"from": "user.email", "mask": "hash"}} | columns, source=source)


def test_migration_to_another_key_or_to_a_mask_is_refused():
    columns = DEFAULTS["columns"] | {"email": {"mask": "hash"}}
    settings = DEFAULTS | {"name": "dim", "columns": columns, "source": SOURCE}
    with Simulation(settings) as dimension:
        dimension.load([make_row(1, "A", 10, email=EMAIL)])
        with pytest.raises(UsageError, match="hash_key: not the recorded key"):
            dimension.migrate(settings | {"source": SOURCE | {"hash_key": "other"}})
        with pytest.raises(UsageError, match="would keep their clear values"):
            dimension.migrate(settings | {"columns": columns | {"city": {"mask": "hash"}}})


def test_redactor_keys_fingerprint_of_row_images():
    columns, source = {"email": {"mask": "hash"}}, {"format": "debezium", "hash_key": KEY}
    envelope = make_envelope("d", before={"id": 1, "email": EMAIL}, file="binlog.1", pos=4)
    event = make_decoder(columns, **source).decode(make_message(envelope), "topic")
    unkeyed_fingerprint = event.fingerprint
    redact = build_redactor(make_dimension(columns, source=source)[0])
    assert redact(event).fingerprint not in (None, unkeyed_fingerprint)


def test_redactor_withholds_error_that_quotes_parent_of_masked_field():
    columns = {"email": {"from": "user.email", "mask": "hash"}, "has_user": {"expr": '"user" is not null'}}
    invalid = make_decoder(columns, hash_key=KEY).decode(make_message({"id": 1, "user": {"email": EMAIL}}), "topic")
    assert EMAIL in invalid.message
    assert EMAIL not in repr(build_redactor(make_dimension(columns, source={"hash_key": KEY})[0])(invalid))


def test_masked_key_in_every_command_leaves_no_clear_value(make_project, command):
    columns = {
        "id": {"mask": "hash"},
        "city": {"scd": 0, "on_change": "reject"},
        "pin": {"type": "int", "mask": "hash"},
    }
    settings = {"columns": columns, "source": SOURCE, "facts": {"orders": {"key": {"id": "buyer.email"}}}}
    project = make_project(**settings)
    events = [make_row(EMAIL, city, hour, pin=pin) for city, hour, pin in [("A", 1, 1), ("B", 2, 1), ("A", 3, EMAIL)]]
    lines = "".join(json.dumps(event) + "\n" for event in events) + f'"{EMAIL}"\n{{"id": "{EMAIL}\n'
    snapshot = f"id,city,pin\n{EMAIL},A,1\nx{EMAIL},A,{EMAIL}\ny{EMAIL},A,1,{EMAIL}\n"
    inputs = project.directory.parent
    for name, text in {"e.jsonl": lines, "s.csv": snapshot, "f.jsonl": json.dumps({"buyer": {"email": EMAIL}})}.items():
        (inputs / name).write_text(text)
    results = [
        command("load", project.path, inputs / "e.jsonl"),
        command("snapshot", project.path, inputs / "s.csv", "--as-of", make_timestamp(9), "--force"),
        command("replay", project.path, "--invalid"),
        command("explain", project.path, EMAIL, "--json"),
        command("resolve", project.path, "orders", inputs / "f.jsonl"),
        command("export", project.path),
    ]
    (row,) = map(json.loads, results[-1].stdout.splitlines())
    assert (row["id"], row["pin"], row["is_current"]) == (compute_hash(EMAIL), compute_hash("1"), True)
    assert json.loads(results[-2].stdout) == {"buyer": {"email": row["id"]}, "surrogate_key": row["surrogate_key"]}
    assert row["pin"] in results[-3].stdout
    assert results[-3].stdout == command("explain", project.path, row["id"], "--json").stdout
    assert len(project.messages("invalid")) == 6
    stored = [path.read_bytes() for path in project.directory.rglob("*") if path.is_file() and path != project.path]
    for content in [*stored, *(result.output.encode() for result in results)]:
        assert EMAIL.encode() not in content and KEY.encode() not in content

    copy = make_project(**settings | {"source": SOURCE | {"filter": "country = 'NO'"}})
    command("import", copy.path, copy.write_input([row]))
    assert json.loads(command("export", copy.path).stdout) == row


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.csv", "id,born\n1,03/04/1984\n"),
        ("t.csv", "id,born\n1,13/04/1984\n2,04/13/1984\n"),
        ("t.csv", "id,born\n1,19840\n"),
        ("t.csv", "1,1984-04-03\n"),
        ("t.jsonl", '{"id":1,"born":"03/04/1984"}\n'),
    ],
)
def test_file_error_with_masked_column_quotes_no_cell(tmp_path, name, text):
    dimension = FileDimension(tmp_path, {"born": {"type": "date", "mask": "hash"}}, source={"hash_key": KEY})
    with pytest.raises(UsageError, match="<withheld>") as error:
        dimension.open_snapshot(text, name)
    assert "1984" not in str(error.value).replace(str(tmp_path), "")
