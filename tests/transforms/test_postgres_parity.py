"""Evaluates seeded random expressions here and on Postgres. EXPRESSION_DRAWS sets the number of expressions."""

import os
import random
import re
from datetime import datetime
from decimal import Decimal

import psycopg

from scd_stream.transforms import EvaluationError, ExpressionError, compile_expression

# Field name: column type, Postgres type, canonical values.
FIELDS = {
    "s": ("string", "text", ["", "a", " ab c ", "a,b,,c", "Hello wORLD", "12", "-1.50", "a%_b", "t", "2024-02-29"]),
    "i": ("int", "int8", [0, 1, -1, 2, -7, 10, 12345, 2**63 - 1, -(2**63)]),
    "n": ("decimal", "numeric", ["0", "0.5", "-2.5", "1.005", "9999", "10000", "0.00001", "12345678901234567890.123"]),
    "f": ("float", "float8", [0.0, 0.5, -2.5, 0.1, 1e15, 1e-5, 1e300, "NaN", "Infinity", "-Infinity"]),
    "b": ("bool", "bool", [True, False]),
    "d": ("date", "date", ["2024-02-29", "2021-01-03", "1969-12-31", "2000-12-31"]),
    "t": ("timestamp", "timestamptz", ["2024-03-31T02:30:00Z", "2024-10-27T02:30:00Z", "1969-12-31T23:59:59.120000Z"]),
    "j": ("json", "jsonb", ['{"a":{"a":"x","b":null},"b":[1,"y"]}', '[1.5,"z",[true]]', '{"a":2,"0":"k"}']),
}
# In a template, <x> is a subexpression of the type of field x. <k> is a small int and <v> is an interval.
LEAVES = {
    "s": "s; s; s; 'a'::text; ','::text; 'b c'::text; null::text",
    "i": "i; i; 3::int8; (-2)::int8; 0::int8",
    "k": "0; 1; 2; 3; 7; -1; -2",
    "n": "n; n; n; 1.50; 3.0; 0.07; 1e3",
    "f": "f; f; 1.5::float8",
    "b": "b; b; true; false; null::bool",
    "d": "d; d; date '2023-01-31'",
    "t": "t; t; timestamptz '2023-01-31 10:00:00.5+02'",
    "v": "interval '1 month'; interval '1.5 days'; interval '-1 year 2 hours'; interval '3' day; interval '01:30:05'",
    "j": "j",
}
TEMPLATES = {
    "s": """lower(<s>); upper(<s>); initcap(<s>); trim(<s>); trim(leading 'a ' from <s>); rtrim(<s>, <s>); md5(<s>);
        trim(<s>, 'a'); substring(<s> from <k> for <k>); substring(<s> for <k>); substr(<s>, <k>); left(<s>, <k>);
        right(<s>, <k>); replace(<s>, <s>, <s>); split_part(<s>, <s>, <k>); lpad(<s>, <k>, <s>); rpad(<s>, <k>);
        repeat(<s>, <k>); reverse(<s>); translate(<s>, <s>, <s>); <s> || <s>; <s> || <n>; <b> || <s>; <i> || 'x';
        concat(<s>, <b>, <n>, <d>); concat_ws(<s>, <s>, <i>, <t>); <n>::text; 'f' || f; <t>::varchar(13);
        to_char(<t>, 'YYYY-MM-DD"T"HH24:MI:SS.US'); to_char(<d>, 'FMMonth FMDD, Day Dy MON yy Q IYYY IW ID D DDD WW');
        to_char(<t>, 'HH12 am MS'); <j> -> 'a' ->> 'a'; <j> -> 'b' ->> <k>; j ->> '0'; <j> -> 2 ->> 0""",
    "i": """<i> + <i>; <i> - <i> * <i>; <i> / <i>; <i> % <i>; - <i>; abs(<i>); length(<s>)::int8; <n>::int8; <f>::int8;
        position(<s> in <s>)::int8; <s>::int8; (<d> - <d>)::int8; <i> + '2'; mod(<i>, <k>); ascii(<s>)::int8""",
    "n": """<n> + <n>; <n> - <i>; <n> * <n>; <n> / <n>; <i> / <n>; <n> / <k>; <n> % <n>; round(<n>); round(<n>, <k>);
        trunc(<n>, <k>); floor(<n>); ceil(<n>); abs(<n>); sign(<n>); - <n>; div(<n>, <n>); <n>::numeric(6, 2);
        <s>::numeric; cast(<i> as decimal); extract(epoch from <t>); extract(week from <d>); extract(second from <t>);
        extract(dow from <t>); extract(epoch from <v>); extract(day from <v>); extract(hour from <v>);
        extract(minute from <v>); extract(month from <v>); coalesce(<i>, <n>); round(sqrt(abs(n)), 3);
        round(power(n % 1000, 2), 6)""",
    "f": """<f> + <f>; <f> - <n>; <f> * <i>; <f> / <f>; round(<f>); round(<i>); ceil(<f>); trunc(<f>); sign(<f>);
        sqrt(<f>); ln(<f>); exp(<f>); power(<f>, <k>); <i> ^ 2; <s>::float8; date_part('doy', <d>);
        date_part('second', <t>)""",
    "b": """<b> and <b>; <b> or <b> and not <b>; not <b>; <b> is true; <b> is not false; <s> is null; <i> is not null;
        <s> < <s>; <i> = <n>; <n> >= <n>; <f> > <f>; <f> = <n>; <d> <= <t>; <t> > '2024-03-31'; <v> < <v>; <b> <> <b>;
        <i> in (1, 2, null); <n> not in (0.5, <i>); <f> in ('NaN', 0.5); <n> between <i> and <n>; <s>::bool;
        <i> not between symmetric 5 and -1; <s> like <s>; <s> like '%a%_'; <s> not ilike 'h_l%O%'; b = <b> is null;
        <s> like 'a!%%' escape '!'; <s> not like '%!_b' escape '!'; <f> is distinct from <f>; not <i> > <i>;
        <s> is not distinct from <s>; <j> -> 'a' is null; starts_with(<s>, <s>); <s> || 'a' like 'a%' = <b>""",
    "d": """<d> + <k>; <d> - <k>; <t>::date; date(<t>); to_date(to_char(<d>, 'DD Mon YYYY'), 'DD Mon YYYY');
        to_date(to_char(<d>, 'YYMMDD'), 'YYMMDD'); make_date(2024, <k>, <k>); (<t> at time zone 'Asia/Tokyo')::date""",
    "t": """<t> + <v>; <t> - <v>; (<d> + <v>)::timestamptz; date_trunc('week', <t>); date_trunc('quarter', <d>);
        date_trunc('hour', <t>); <t>::timestamp at time zone 'Europe/Oslo'; <t>::text::timestamptz;
        (<t> at time zone 'America/New_York')::timestamptz; t + '1 day'; to_timestamp(<k> * 1.25)""",
    "v": "<t> - <t>; <v> + <v>; <v> * <k>; 0.3 * <v>; - <v>",
}
POLYMORPHIC_TEMPLATES = """coalesce(<x>, <x>); nullif(<x>, <x>); greatest(<x>, <x>); least(<x>, null, <x>);
    case when <b> then <x> when <b> then <x> end; case <i> when 1 then <x> else <x> end"""
FAILED = "failed"


def draw_expression(generator, field, depth):
    if depth == 0 or field not in TEMPLATES or generator.random() < 0.1:
        return generator.choice(LEAVES[field].split(";")).strip()
    templates = POLYMORPHIC_TEMPLATES.replace("<x>", f"<{field}>") if generator.random() < 0.15 else TEMPLATES[field]
    template = generator.choice(templates.split(";")).strip()
    return re.sub(r"<(\w)>", lambda match: f"({draw_expression(generator, match[1], depth - 1)})", template)


def normalize_result(result_type, value):
    if value is None or result_type not in ("decimal", "float", "timestamp"):
        return value if value is None or result_type != "date" else str(value)
    if result_type == "float":
        return repr(float(value) + 0.0)
    if result_type == "decimal":
        return Decimal(value)
    return datetime.fromisoformat(value) if isinstance(value, str) else value


def test_random_expressions_match_postgres(postgres):
    generator = random.Random(int(os.environ.get("EXPRESSION_SEED", "1")))
    field_types = {name: field[0] for name, field in FIELDS.items()}
    columns = ", ".join(f"{name} {field[1]}" for name, field in FIELDS.items())
    rows = [{name: generator.choice([*field[2], None]) for name, field in FIELDS.items()} for _ in range(200)]
    draw_count, value_count, mismatches = int(os.environ.get("EXPRESSION_DRAWS", "1000")), 0, []
    with psycopg.connect(postgres.url(), autocommit=True, prepare_threshold=None) as connection:
        connection.execute(f"create temporary table operands (id int, {columns})")
        with connection.cursor().copy("copy operands from stdin") as copy:
            for index, row in enumerate(rows):
                copy.write_row([index, *row.values()])
        for _ in range(draw_count):
            field = generator.choice("ssiinnnfbbbdt")
            text, result_type = draw_expression(generator, field, generator.randint(1, 3)), field_types[field]
            try:
                expression = compile_expression(text, field_types)
            except ExpressionError as error:
                assert "constant arguments" in str(error), text
                continue
            assert expression.result_type == result_type, text
            for index in generator.sample(range(len(rows)), 4):
                try:
                    result = connection.execute(f"select {text} from operands where id = {index}").fetchone()[0]
                    expected = normalize_result(result_type, result)
                except psycopg.DataError:
                    expected = FAILED
                operands = tuple(rows[index][name] for name in expression.fields)
                try:
                    actual = normalize_result(result_type, expression.evaluate(operands))
                except EvaluationError:
                    actual = FAILED
                value_count += expected not in (None, FAILED)
                if actual != expected:
                    mismatches.append(f"{text} on {operands}: expected {expected!r}, got {actual!r}")
    assert not mismatches, "\n".join([f"{len(mismatches)} mismatches", *sorted(mismatches, key=len)[:25]])
    assert value_count > 2 * draw_count
