"""Applies the types that the user states, with `--type` or in answer to a question."""

import re
from typing import get_args

from scd_stream.config.base import suggest_name
from scd_stream.config.columns import ColumnType
from scd_stream.config.files import Files
from scd_stream.errors import UsageError
from scd_stream.inference.column_types import InferredField, infer_field
from scd_stream.inference.encoded_types import build_encoding_question
from scd_stream.inference.questions import Prompt
from scd_stream.inference.samples import Sample
from scd_stream.inference.text_types import InferredSettings, try_convert_cells


def infer_fields(sample: Sample, files: Files, type_options: list[str], prompt: Prompt) -> dict[str, InferredField]:
    """Return every field of `sample`. Each of `type_options` is `COLUMN=TYPE`."""
    fields = {name: infer_field(sample, name, files) for name in sample.field_names}
    requested_types = {name: text for name, _, text in (option.rpartition("=") for option in type_options)}
    if unknown_names := [name for name in requested_types if name not in fields]:
        suggestion = suggest_name(unknown_names[0], list(fields))
        raise UsageError(f"--type: expected COLUMN=TYPE, but there is no column {unknown_names[0]!r}. {suggestion}")
    questions = {
        name: question
        for name, field in fields.items()
        if sample.has_encoded_values
        and name not in requested_types
        and (name not in sample.sql_types or (sample.sql_types[name].endswith("money") and field.type == "string"))
        and (question := build_encoding_question(name, field.options, sample.get_values(name)))
    }
    if questions:
        requested_types |= dict(zip(questions, prompt(list(questions.values())), strict=True))
    for name, text in requested_types.items():
        options = _parse_type(name, text)
        values = try_convert_cells([record.get(name) for record in sample.records], options, sample, files, name)
        if values is None:
            raise UsageError(f"--type {name}={text}: a value in the sample is not of this type. Choose another.")
        fields[name] = InferredField(name, options, values)
    return fields


def _parse_type(name: str, text: str) -> InferredSettings:
    if text in get_args(ColumnType):
        return {"type": text}
    if match := re.fullmatch(r"decimal:([0-9]{1,3})", text):
        return {"type": "decimal", "scale": int(match[1])}
    if match := re.fullmatch(r"(timestamp|time):(s|ms|us|ns)", text):
        return {"type": "string" if match[1] == "time" else match[1], "unit": match[2]}
    raise UsageError(
        f"--type {name}={text}: expected one of {', '.join(get_args(ColumnType))}, "
        "or a type with its scale or unit, such as decimal:2, timestamp:ms or time:us."
    )
