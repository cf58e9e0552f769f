"""Infers each field's type. A type is chosen only if its converter accepts every sampled value."""

import re
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

from scd_stream.config.files import Files
from scd_stream.inference import name_patterns
from scd_stream.inference.encoded_types import get_encoding_options, infer_encoded_type, infer_epoch_unit
from scd_stream.inference.name_patterns import matches_name
from scd_stream.inference.samples import Sample
from scd_stream.inference.text_types import (
    DATE_PATTERN,
    InferredSettings,
    explain_string_type,
    infer_column_text_type,
    try_convert_cells,
)

_TYPE_BY_CLASSES: list[tuple[set[type], str]] = [
    ({bool}, "bool"),
    ({int}, "int"),
    ({int, Decimal}, "decimal"),
    ({int, Decimal, float}, "float"),
    ({date}, "date"),
    ({date, datetime}, "timestamp"),
    ({UUID}, "uuid"),
    ({bytes, memoryview}, "bytes"),
]
_TYPE_BY_SQL_TYPE = {
    r"json.*|.*\[\]": "json",
    r"bool.*|bit": "bool",
    r"(tiny|small|medium|big)?int(eger)?\b.*": "int",
    r"numeric.*|decimal.*|.*money": "decimal",
    r"real|float.*|double.*": "float",
    r"date": "date",
    r"timestamp.*|.*datetime.*": "timestamp",
    r"uuid|uniqueidentifier": "uuid",
    r"bytea|.*blob|.*binary.*": "bytes",
    r".*char.*|.*text": "string",
}


@dataclass(eq=False)
class InferredField:
    name: str
    options: InferredSettings
    values: list[Any]
    """The canonical value in each record of the sample."""
    comment: str = ""
    """Written to the config, so it must not contain a sampled value."""
    warning: str | None = None
    """Only printed, so it may quote a sampled value."""

    @property
    def type(self) -> str:
        return str(self.options["type"])


def infer_field(sample: Sample, name: str, files: Files) -> InferredField:
    values, comment = sample.get_values(name), ""
    cells = [record.get(name) for record in sample.records]
    for options in _list_candidate_types(sample, name, values, files):
        if (canonical_values := try_convert_cells(cells, options, sample, files, name)) is not None:
            break
    else:
        options, canonical_values = {"type": "json"}, [None if cell is None else repr(cell) for cell in cells]
    if not values and name not in sample.sql_types:
        comment = "always null in the sample, so check the type"
    elif options["type"] == "string" and sample.separator and _look_like_dates(values):
        comment = "if these are dates, set the type and `format`"
    elif options["type"] in ("date", "timestamp") and name not in sample.sql_types and type(values[0]) is int:
        comment = "inferred from the name and the magnitude of the values"
    field = InferredField(name, options, canonical_values, comment)
    field.warning = _build_type_warning(field, sample, files) if values and name not in sample.sql_types else None
    return field


def _look_like_dates(texts: list[str]) -> bool:
    return any(map(str.strip, texts)) and all(re.match(DATE_PATTERN, text.strip()) for text in texts if text.strip())


def _build_type_warning(field: InferredField, sample: Sample, files: Files) -> str | None:
    """Return a warning if the inferred type may not be the intended one."""
    if field.type == "string":
        texts = list(map(str, sample.get_values(field.name)))
        explanation = explain_string_type(texts, sample, files) if sample.separator else None
        if not explanation and _look_like_dates(texts):
            explanation = "If it holds dates, set its type and `format`."
        return explanation and f"{field.name} is inferred as a string. {explanation}"
    has_date_name = field.type in ("int", "decimal") and matches_name(
        f"{name_patterns.DATE_COLUMN}|{name_patterns.TIMESTAMP_COLUMN}", field.name
    )
    if (
        sample.separator
        and has_date_name
        and all(re.fullmatch(r"[2-5][0-9]{4}(\.[0-9]+)?", str(value)) for value in field.values if value is not None)
    ):
        return f"{field.name} looks like a spreadsheet's serial date. Format the cells as dates, and save again."
    return None


def _list_candidate_types(sample: Sample, name: str, values: list[Any], files: Files) -> list[InferredSettings]:
    sql_type = sample.sql_types.get(name, "")
    type_names = [type_name for pattern, type_name in _TYPE_BY_SQL_TYPE.items() if re.fullmatch(pattern, sql_type)][:1]
    # MySQL's BOOLEAN is TINYINT(1) and holds any byte, so only a delete, current or inferred flag becomes a bool.
    if sql_type == "tinyint(1)" and matches_name(
        f"{name_patterns.DELETED}|{name_patterns.CURRENT}|{name_patterns.INFERRED}", name
    ):
        type_names.insert(0, "bool")
    if sample.has_encoded_values and sql_type and not type_names and sql_type.startswith("time"):
        type_names.append("string")
    candidates = [
        {"type": type_name} | (get_encoding_options(type_name, sql_type, values) if sample.has_encoded_values else {})
        for type_name in type_names
    ]
    if sample.has_encoded_values and (encoded_type := infer_encoded_type(name, values)):
        candidates.append(encoded_type)
    if (
        set(map(type, values)) == {int}
        and matches_name(name_patterns.TIMESTAMP_COLUMN, name)
        and (unit := infer_epoch_unit(max(values)))
    ):
        candidates.append({"type": "timestamp", "unit": unit})
    value_types = _list_value_types(sample, name, values, files)
    return candidates + [{"type": type_name} for type_name in (*value_types, "string", "json")]


def _list_value_types(sample: Sample, name: str, values: list[Any], files: Files) -> list[str]:
    """Return the types that hold `values` without loss."""
    classes = set(map(type, values))
    if classes == {str}:
        return [infer_column_text_type(name, set(values), sample, files)]
    if classes == {int}:
        return ["int"]  # An integer over 64 bits is an identifier, and stays text.
    type_names = [type_name for allowed, type_name in _TYPE_BY_CLASSES if classes and classes <= allowed]
    if "float" in type_names and not all(map(_is_exact_float, values)):
        return ["decimal"]
    # Debezium writes only floats as JSON numbers.
    return ["float"] if sample.has_encoded_values and "float" in type_names else type_names


def _is_exact_float(number: float | Decimal) -> bool:
    exact = Decimal(number)
    return type(number) is float or not exact.is_finite() or Decimal(repr(float(exact))) == exact
