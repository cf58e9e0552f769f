"""Infers the types of Debezium's values without a schema, where a date is an integer and a decimal is base64.

`migrate` cannot turn an `int` into a `date`, or a `string` into a `decimal`, so a doubtful type is a question.
"""

import re
from typing import Any

from scd_stream.inference import name_patterns
from scd_stream.inference.name_patterns import matches_name
from scd_stream.inference.questions import Question
from scd_stream.inference.text_types import InferredSettings
from scd_stream.values.scalars import is_number

_DAYS_1900_TO_2100 = range(-25_567, 47_482)
_SENTINEL_DAYS = {-719_162, 2_932_896}
"""0001-01-01 and 9999-12-31."""
_MAX_SMALL_COUNT = 1000
"""Days within this distance of 1970 are unlikely to be the only dates of a column."""
_is_short_base64 = re.compile(r"(?:[A-Za-z0-9+/]{4}){0,5}[A-Za-z0-9+/]{2}(?:[A-Za-z0-9+/][A-Za-z0-9+/=]|==)").fullmatch
_is_word_or_code = re.compile(r"(?:[A-Z]?[a-z]{2,})+[0-9]*|[A-Z0-9/]+|[a-z0-9/]+|\+[0-9]+").fullmatch


def infer_epoch_unit(epoch_value: int) -> str | None:
    """Return the unit in which `epoch_value` is a time between 1990 and 2100."""
    units = (
        unit for exponent, unit in enumerate(("s", "ms", "us", "ns")) if 6.3e8 < epoch_value / 1000**exponent < 4.1e9
    )
    return next(units, None)


def get_encoding_options(type_name: str, sql_type: str, values: list[Any]) -> InferredSettings:
    """Return the `scale` or `unit` with which Debezium encodes a column of `sql_type` by default."""
    arguments = [int(number) for number in re.findall(r"(?<=[(, ])[0-9]+(?=[,)])", sql_type)]
    if type_name == "decimal":
        if sql_type.endswith("money"):
            return {}  # The scale depends on the database and on the connector.
        return {"scale": (*arguments, 0)[1]} if arguments else {}
    is_time = bool(re.fullmatch(r"time(\([0-9]\))?( without time zone)?", sql_type))
    has_offset = "with time zone" in sql_type or "offset" in sql_type
    if not (is_time or type_name == "timestamp") or has_offset or any(type(value) is not int for value in values):
        return {}
    precision = arguments[0] if arguments else 3 if sql_type.endswith("datetime") else 6
    unit = "ms" if precision <= 3 else "us" if precision <= 6 else "ns"
    if is_time:  # MySQL's connector sends microseconds at every precision.
        return {"unit": "us" if unit == "ms" and max(values, default=0) > 86_400_000 else unit}
    return {"unit": infer_epoch_unit(max(values, default=0)) or unit}


def infer_encoded_type(name: str, values: list[Any]) -> InferredSettings | None:
    """Return the type that both the name and the values imply."""
    if values and all(type(value) is dict and value.keys() == {"scale", "value"} for value in values):
        return {"type": "decimal"}
    return {"type": "date"} if matches_name(name_patterns.DATE_COLUMN, name) and _are_day_counts(values) else None


def build_encoding_question(name: str, options: InferredSettings, values: list[Any]) -> Question | None:
    """Return a question if `values` may encode another type than the one in `options`."""
    if not (choices := _list_possible_types(name, options, values)):
        return None
    problem = (
        f"{name}: these Debezium events have no schema, so the type is unknown. "
        "--url and --table read it from the source database."
    )
    return Question(problem, "--type", choices, f"{name}=")


def _list_possible_types(name: str, options: InferredSettings, values: list[Any]) -> list[str]:
    has_time_name = matches_name(f"{name_patterns.DATE_COLUMN}|{name_patterns.TIMESTAMP_COLUMN}", name)
    has_measure_name = matches_name(name_patterns.MEASURE, name)
    if not values:
        time_types = ["date", "timestamp:ms", "timestamp:us", "string"]
        return time_types if has_time_name else ["decimal:SCALE", "float", "int"] if has_measure_name else []
    if options["type"] == "int" and not (has_measure_name or matches_name(name_patterns.INTEGER_COLUMN, name)):
        if _are_day_counts(values) or (has_time_name and max(map(abs, values)) <= _MAX_SMALL_COUNT):
            return ["date", "int"]
        if max(map(abs, values)) >= 2**31:
            return ["timestamp:ms", "timestamp:us", "timestamp:ns", "time:us", "int"]
    if options["type"] == "string" and all(type(value) is str for value in values):
        if are_decimal_texts(values):
            has_fraction = any("." in value for value in values)
            return ["decimal", "string"] if has_fraction or has_measure_name else []
        if all(map(_is_short_base64, values)) and (has_measure_name or not all(map(_is_word_or_code, values))):
            return ["decimal:SCALE", "bytes", "string"]
    return []


def are_decimal_texts(values: list[Any]) -> bool:
    """Return whether `values` are what `decimal.handling.mode=string` sends."""
    return bool(values) and all(type(value) is str and is_number(value) for value in values)


def _are_day_counts(values: list[Any]) -> bool:
    return (
        all(type(value) is int and (value in _DAYS_1900_TO_2100 or value in _SENTINEL_DAYS) for value in values)
        and max(map(abs, values), default=0) > _MAX_SMALL_COUNT
    )
