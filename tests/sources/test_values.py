from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from ipaddress import ip_address
from uuid import UUID

import pytest

from scd_stream.config import Column
from scd_stream.values.converters import ConversionError, build_converter, build_python_converter

ID = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"
LONG = "123456789012345678901234567890123456789.000000000001"
PLUS_TWO = timezone(timedelta(hours=2))

REPRESENTATIONS = [
    ("string", "007", ["007"]),
    ("string", "7", [7, Decimal("7.0")]),
    ("string", "10:11:12.5", [time(10, 11, 12, 500_000), timedelta(seconds=36672.5)]),
    ("string", "-30:00:00", [timedelta(hours=-30)]),
    ("string", "23:00:00Z", [time(1, tzinfo=PLUS_TWO)]),
    ("string", "10.0.0.1", [ip_address("10.0.0.1")]),
    ("int", 515, [515, "515", " +0515 ", "515.0", 515.0, Decimal("515.00"), b"\x02\x03"]),
    ("int", 2**63 - 1, [str(2**63 - 1), Decimal(2**63 - 1)]),
    ("float", 0.1, [0.1, "0.10", "1e-1", Decimal("0.1")]),
    ("float", "NaN", [float("nan"), "nan", Decimal("NaN")]),
    ("float", "-Infinity", [float("-inf"), "-inf", "-Infinity"]),
    ("decimal", "1.5", ["1.50", 1.5, Decimal("15E-1"), "+01.5"]),
    ("decimal", "100", [100, "1e2", "100.00", Decimal("1E+2")]),
    ("decimal", "0", ["-0.00", 0, "0e5"]),
    ("decimal", LONG, [LONG, Decimal(LONG + "000")]),
    ("bool", True, [True, 1, "t", "TRUE", "Y", b"\x01", 2, "2", -128, "255", Decimal(2)]),
    ("bool", False, [False, 0, "0", "-0", b"\0"]),
    ("date", "2024-03-01", [date(2024, 3, 1), datetime(2024, 3, 1), "20240301", "2024-03-01 00:00:00"]),
    ("date", "9999-12-31", ["infinity", date.max]),
    ("date", None, ["0000-00-00", "2024-03-00", "2024-00-00"]),
    ("timestamp", None, ["0000-00-00 00:00:00", "2024-03-00 10:00:00.000000"]),
    (
        "timestamp",
        "2024-03-01T09:00:00Z",
        [
            "2024-03-01 18:00:00",
            "2024-03-01 11:00:00+02",
            "20240301T090000Z",
            datetime(2024, 3, 1, 18),
            datetime(2024, 3, 1, 9, tzinfo=UTC),
        ],
    ),
    ("timestamp", "2024-03-01T09:00:00.120000Z", ["2024-03-01T09:00:00.12Z", "2024-03-01T09:00:00.120000999Z"]),
    ("timestamp", "9999-12-31T23:59:59.999999Z", ["infinity", datetime.max, "9999-12-31T23:59:59-05:00"]),
    ("timestamp", "0001-01-01T00:00:00Z", ["-infinity", datetime.min, "0001-01-01 00:00:01"]),
    ("uuid", ID, [ID.upper(), UUID(ID), UUID(ID).bytes, "{" + ID + "}"]),
    ("bytes", "AP8=", [b"\0\xff", memoryview(b"\0\xff"), "\\x00ff"]),
    ("json", '{"a":[1000],"b":1.5}', ['{"b": 1.50, "a": [1e3]}', {"b": 1.5, "a": (Decimal("1000.0"),)}]),
    ("json", f"[{LONG},1e+50]", [f"[{LONG}, 1{'0' * 50}]", [Decimal(LONG), 1e50]]),
    ("json", '"word"', ['"word"', "word"]),
    ("json", None, ["null"]),
]


@pytest.mark.parametrize(("kind", "canonical", "representations"), REPRESENTATIONS)
def test_converter_every_representation_gives_canonical_value(kind, canonical, representations):
    convert = build_converter(Column(type=kind), "Asia/Tokyo")
    assert [repr(convert(value)) for value in representations] == [repr(canonical)] * len(representations)
    if canonical is not None:
        assert convert(canonical) == convert(build_python_converter(kind)(canonical)) == canonical


@pytest.mark.parametrize(
    ("kind", "value", "remedy"),
    [
        ("string", {"a": 1}, '"json"'),
        ("int", True, "`type`"),
        ("int", "1.23457E+15", "all its digits"),
        ("int", 1e17, "all its digits"),
        ("int", "1_000", "`type`"),
        ("int", 2**63, '"decimal"'),
        ("float", "1e400", '"decimal"'),
        ("decimal", "NaN", "finite"),
        ("decimal", "1e999999999", "1000 digits"),
        ("bool", 256, "true or false"),
        ("date", 19783, "`unit`"),
        ("date", "03/04/2024", "`format`"),
        ("date", "2024-03-01 09:00:00", '"timestamp"'),
        ("timestamp", 1_700_000_000, "`unit`"),
        ("timestamp", "1701011012345", "`unit`"),
        ("bytes", "not base64", "base64"),
        ("json", '{"a":', "not JSON"),
        ("json", "[" * 101 + "]" * 101, "100 deep"),
        ("uuid", "x" * 10_000, "UUID"),
    ],
    ids=lambda part: str(part)[:20],
)
def test_converter_ambiguous_value_error_names_remedy(kind, value, remedy):
    with pytest.raises(ConversionError) as error:
        build_converter(Column(type=kind), "UTC")(value)
    assert remedy in str(error.value)
    assert len(str(error.value)) < 300


def test_converter_applies_unit_and_format():
    millis = build_converter(Column(type="timestamp", unit="ms"), "Asia/Tokyo")
    assert millis(1500) == millis("1500") == "1970-01-01T00:00:01.500000Z"
    with pytest.raises(ConversionError, match="Check the unit"):
        millis(1_700_000_000_000_000)
    european = build_converter(Column(type="date", format="%d/%m/%Y"), "UTC")
    assert european("03/04/2024") == european("2024-04-03") == "2024-04-03"
    assert build_converter(Column(type="date", format="%Y%m%d"), "UTC")(20240403) == "2024-04-03"
    assert build_converter(Column(type="int", empty_is_null=True), "UTC")("") is None
