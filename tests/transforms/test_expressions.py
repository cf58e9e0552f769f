"""The compiler's API, errors and limits, and the deliberate differences from Postgres."""

import subprocess
import sys

import pytest

from scd_stream.transforms import EvaluationError, ExpressionError, compile_expression

TYPES = {
    "i": "int", "n": "decimal", "f": "float", "b": "bool", "d": "date", "t": "timestamp", "u": "uuid", "y": "bytes",
    "j": "json",
}  # fmt: skip
UUID = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"


def test_fields_keep_case_and_paths_in_order_of_first_use():
    expression = compile_expression('show || "Last Name" || Address.city || a.b.c.d.e || show || "end" || date', {})
    assert expression.fields == ("show", "Last Name", "Address.city", "a.b.c.d.e", "end", "date")
    assert (expression.result_type, expression.evaluate(tuple("uvwxyz"))) == ("string", "uvwxuyz")


@pytest.mark.parametrize("field", ["comment", "desc", "order_id", "key", "left", "text", "timestamp", "user", "if"])
def test_keyword_like_field_name_is_a_field(field):
    assert compile_expression(f"{field} || 'x'", {}).fields == (field,)


@pytest.mark.parametrize(
    ("text", "row", "result_type", "expected"),
    [
        ("case when n < 10 then 'low' else 'high' end", ("9.99",), "string", "low"),
        ("n * 1.50", ("2",), "decimal", "3"),
        ("n / 3", ("1",), "decimal", "0.33333333333333333333"),
        ("round(n)", ("-2.5",), "decimal", "-3"),
        ("power(n, 2)", ("1.5",), "decimal", "2.25"),
        ("log(2, n)", ("8",), "decimal", "3"),
        ("i / 2", (-7,), "int", -3),
        ("i::int + 2147483647", (2**40,), "int", 2**40 + 2147483647),
        ("1 + i * 2 ^ 2 || 'x'", (2,), "string", "9x"),
        ("-f", ("Infinity",), "float", "-Infinity"),
        ("d + interval '1 month'", ("2024-01-31",), "timestamp", "2024-02-29T00:00:00Z"),
        ("t + interval '500 ms'", ("2024-01-01T00:00:00Z",), "timestamp", "2024-01-01T00:00:00.500000Z"),
        ("to_timestamp(s, 'DD.MM.YYYY HH24:MI')", ("1.3.2024 9:05",), "timestamp", "2024-03-01T09:05:00Z"),
        (f"u = '{UUID.upper()}'", (UUID,), "bool", True),
        ("coalesce(y, '\\x00ff')", (None,), "bytes", "AP8="),
        ("y::text", ("AP8=",), "string", "\\x00ff"),
        ("j -> 'a'", ('{"a":{"b":0.10000000000000000001}}',), "json", '{"b":0.10000000000000000001}'),
        ("j -> 'a'", ('{"a":null}',), "json", None),
        ("(j ->> 'a.b')::int", ('{"a.b":4}',), "int", 4),
        ("j ->> '*'", ('{"*":4}',), "string", "4"),
        ("s::jsonb", ('{"b": 1.0, "a": 2}',), "json", '{"a":2,"b":1}'),
        ("upper(s) || lower(s)", ("Straße Σ",), "string", "STRAßE Σstraße \u03c3"),
        ("s < 'a'", ("Z",), "bool", True),
        ("i <> 0 and 1 / i > 0", (0,), "bool", False),
        ("null", (), "string", None),
        ("nullif(null::int, 1 / i)", (0,), "int", None),
    ],
)
def test_expression_returns_canonical_value(text, row, result_type, expected):
    expression = compile_expression(text, TYPES)
    actual = expression.evaluate(row)
    assert (expression.result_type, actual, type(actual)) == (result_type, expected, type(expected))


def test_result_is_cast_to_declared_type():
    assert compile_expression("n * 2", TYPES, "int").evaluate(("1.25",)) == 3
    assert compile_expression("'2024-03-01'", TYPES, "date").evaluate(()) == "2024-03-01"
    with pytest.raises(ExpressionError, match=r"date cannot be cast to int.*`d`"):
        compile_expression("d", TYPES, "int")


def test_condition_that_is_not_bool_is_refused():
    assert compile_expression("not b", TYPES, is_condition=True).evaluate((False,)) is True
    with pytest.raises(ExpressionError, match=r"must be a bool, not string.*`city`"):
        compile_expression("city", TYPES, is_condition=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("city + 1", r"`\+` does not accept \(string, int\).*`city` \(string\)"),
        ("city = 1", "cannot combine string and int.*`city`"),
        ("not is_test", "expects bool, not string.*`is_test`"),
        ("i = 'abc'", "'abc' cannot be cast to int.*`i`"),
        ("t < now()", "`now` can read the clock"),
        ("age(t)", "`age` can read the clock.*`t`"),
        ("random()", "`random`"),
        ("d < current_date", "CURRENT_DATE"),
        ("t < 'now'", "'now' cannot be cast"),
        ("lowr(s)", "`lowr` is not supported.*`lower`.*`s`"),
        ("s ~ 'a+'", "s ~ 'a\\+'"),
        ("substring(s from '[0-9]+')", "regular expression"),
        ("i in (select 1)", "not supported"),
        ("i::real", "not supported"),
        ("s other", "Syntax error near `other`"),
        ("s; s", "exactly one"),
        ("'open", "unterminated"),
        (" ", "empty"),
        ("nullif(s)", "expects 2 arguments"),
        ("t - t", "interval is not a column type"),
        ("date_trunc('fortnight', t)", "unit is not one of.*`t`"),
        ("to_char(t, 'YYYY TZ')", "template"),
        ("t at time zone 'localtime'", "IANA"),
        ("1 / 0", "division by zero"),
        pytest.param("s" + " " * 70_000, "limit is 65536", id="length"),
        pytest.param("lower(" * 21 + "s" + ")" * 21, "20 levels", id="nesting"),
        pytest.param("i" + " + 1" * 200, "100 operations deep", id="depth"),
        pytest.param("date(" * 20 + "t" + ")" * 20, "parser steps", id="backtracking"),
        pytest.param("not " * 3000 + "b", "100 operations deep", id="prefix depth"),
        pytest.param("(" * 19 + "b" + " between b and b)" * 19, "10000 operations", id="expansion"),
        pytest.param(f"s like '{'_' * 1001}'", "1000 characters", id="pattern"),
    ],
)
def test_invalid_expression_is_refused_at_compile_time(text, message):
    with pytest.raises(ExpressionError, match=message):
        compile_expression(text, TYPES)


def test_expression_at_the_limits_compiles():
    assert compile_expression("lower(" * 20 + "s" + ")" * 20, {}).evaluate(("A",)) == "a"
    assert compile_expression("i" + " + 1" * 100, TYPES).evaluate((0,)) == 100
    assert compile_expression(" or ".join(f"i = {value}" for value in range(500)), TYPES).evaluate((499,)) is True


@pytest.mark.parametrize(
    ("text", "operand", "message"),
    [
        ("i / 0", 4711, "division by zero"),
        ("n % 0", "4711", "division by zero"),
        ("i * 9223372036854775807", 4711, "64 bits"),
        ("s::int", "x4711", "cannot be cast to int"),
        ("s::json", "x4711", "cannot be cast to json"),
        ("make_date(2024, i, 1)", 4711, "out of range"),
        ("t + interval '9000 years'", "4711-01-01T00:00:00Z", "out of range"),
        ("timestamptz '2024-01-01' at time zone s", "../4711", "IANA"),
        ("repeat('x', i)", 4711 * 10**12, "exceeds"),
        ("lpad('x', i)", 4711 * 10**12, "exceeds"),
        ("power(9.9, i)", 4711 * 10**12, "out of range"),
        ("n * n", "4711" * 200, "out of range"),
        pytest.param("replace(s, '1', s)", "4711" * 200_000, "exceeds", id="replace"),
        pytest.param("s || s", "4711" * 200_000, "exceeds", id="concatenation"),
        pytest.param("concat(s, s)", "4711" * 200_000, "exceeds", id="concat"),
    ],
)
def test_row_failure_raises_error_without_operand(text, operand, message):
    expression = compile_expression(text, TYPES)
    with pytest.raises(EvaluationError, match=message) as caught:
        expression.evaluate((operand,))
    assert "4711" not in str(caught.value)
    assert caught.value.__context__ is None


def test_like_with_many_wildcards_does_not_backtrack():
    expression = compile_expression(f"s like '{'%a_' * 300}%b'", {})
    assert expression.evaluate(("a" * 100_000,)) is False
    assert expression.evaluate(("a" * 100_000 + "b",)) is True


def test_importing_the_package_does_not_import_sqlglot():
    script = "import sys, scd_stream.transforms; sys.exit('sqlglot' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
