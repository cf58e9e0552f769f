"""Infers the config of a new dimension from change events or source rows."""

from datetime import date
from typing import Any

from scd_stream.config.model import MESSAGE_FIELDS
from scd_stream.inference import name_patterns
from scd_stream.inference.business_key import infer_business_key, is_unique, validate_requested_key
from scd_stream.inference.change_markers import ChangeMarkers, extract_operation_field
from scd_stream.inference.column_types import InferredField
from scd_stream.inference.config_builder import ConfigBuilder
from scd_stream.inference.name_patterns import select_names
from scd_stream.inference.samples import Sample
from scd_stream.values.scalars import MAX_INT

_RESERVED_NAMES = ("surrogate_key", "valid_from", "valid_to", "is_current", "is_inferred", *MESSAGE_FIELDS)


def infer_new_dimension(
    builder: ConfigBuilder,
    sample: Sample,
    fields: dict[str, InferredField],
    markers: ChangeMarkers,
    requested_key: list[str],
) -> None:
    """Fill `builder`. `fields` has none of the fields that a replication tool added."""
    source, data_fields = builder.sections["source"], dict(fields)
    source["format"] = sample.format_name
    if sample.table_patterns:
        source["tables"] = sample.table_patterns
    builder.sections["history"]["first_start"] = date(1900, 1, 1)
    change_time_names = [
        name
        for name in select_names(name_patterns.CHANGED_AT, list(fields))
        if fields[name].type in ("date", "timestamp")
    ]
    if not sample.traits.has_envelope:
        if not (sample.is_table or markers.settings):
            extract_operation_field(markers, data_fields)
        source |= _extract_ordering_settings(markers, data_fields, change_time_names)
    source |= markers.settings
    builder.warnings += markers.warnings
    row_indexes = markers.row_indexes
    keys_may_repeat = not sample.is_table and (
        sample.is_topic or sample.traits.has_envelope or bool(source.keys() & {"time", "delete_when"})
    )
    declared_keys = (sample.primary_key, sample.kafka_key_fields)
    builder.business_key = (
        validate_requested_key(data_fields, requested_key)
        or next((list(key) for key in declared_keys if key and data_fields.keys() >= set(key)), [])
        or infer_business_key(
            builder,
            data_fields,
            row_indexes,
            lambda columns: is_unique(columns, row_indexes),
            keys_may_repeat=keys_may_repeat,
        )
    )
    for field in data_fields.values():
        if field.name in builder.business_key:
            if "" in field.values:
                field.options["empty_is_null"] = True
        elif not sample.omits_nulls and any(field.name not in sample.records[row] for row in row_indexes):
            field.options["on_missing"] = "keep"
        # As a type 2 column, a modification time would create a version for every event.
        builder.add_column(field, scd=1 if field.name in change_time_names else 2, reserved_names=_RESERVED_NAMES)


def _extract_ordering_settings(
    markers: ChangeMarkers, fields: dict[str, InferredField], change_time_names: list[str]
) -> dict[str, Any]:
    """Return the time and sequence settings of `[source]`, and remove their fields from `fields`."""
    settings: dict[str, Any] = {}
    own_times = (
        fields[name] for name in change_time_names if all(fields[name].values[row] for row in markers.row_indexes)
    )
    sequence = markers.sequence
    if time_field := markers.time or next(own_times, markers.extraction_time):
        fields.pop(time_field.name, None)
        settings["time"] = time_field.name
        if unit := time_field.options.get("unit"):
            settings["time_unit"] = unit
        sequence = sequence or [fields.pop(name) for name in select_names(name_patterns.SEQUENCE, list(fields))[:1]]
    if sequence:
        settings["sequence"] = [field.name for field in sequence] if len(sequence) > 1 else sequence[0].name
        if any(str(value).isdecimal() and len(str(value)) > len(str(MAX_INT)) for value in sequence[0].values):
            settings["sequence_as_text"] = True
    return settings
