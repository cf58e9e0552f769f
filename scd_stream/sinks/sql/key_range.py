"""The largest surrogate key that a column of a given SQL type holds."""

import re

from scd_stream.sinks.base import MAX_SURROGATE_KEY

_VALUE_BITS = {
    "tinyint": 7,
    "utinyint": 8,
    "smallint": 15,
    "usmallint": 16,
    "mediumint": 23,
    "real": 24,
    "float": 24,
    "int": 31,
    "integer": 31,
    "uinteger": 32,
}
_SQL_TYPE = re.compile(r"([a-z ]*)(?:\((\d+)(?:, ?(\d+))?\))?")


def find_max_key(engine: str, sql_type: str) -> int:
    match = _SQL_TYPE.match(sql_type)
    assert match
    name, precision, scale = match.groups("")
    if engine == "sqlite":  # Its declared types set no limit.
        return MAX_SURROGATE_KEY
    if bits := _VALUE_BITS.get(name.partition(" ")[0]):
        return (1 << (bits + ("unsigned" in sql_type))) - 1
    if precision and (name in ("numeric", "decimal") or "char" in name):
        return min(int(10 ** (int(precision) - int(scale or 0))) - 1, MAX_SURROGATE_KEY)
    return MAX_SURROGATE_KEY
