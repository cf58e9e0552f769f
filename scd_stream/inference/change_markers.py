"""Recognizes the fields that mark a flat row's operation, time and order, including those of replication tools."""

import re
from dataclasses import dataclass, field
from typing import Any

from scd_stream.errors import UsageError
from scd_stream.inference import name_patterns
from scd_stream.inference.column_types import InferredField
from scd_stream.inference.name_patterns import matches_name, select_names

_DELETE_CODES, _TRUNCATE_CODES = {"d", "del", "delete", "deleted", "remove"}, {"t", "truncate"}
_UPSERT_CODES = {"c", "i", "r", "u", "create", "insert", "read", "update", "upsert"}
_OPERATION_CODES = _DELETE_CODES | _TRUNCATE_CODES | _UPSERT_CODES
_DMS_CODES = {"I", "U", "D"}
_TOOL_FIELD = re.compile(
    r"_(ab|airbyte|fivetran)_.*|_change_type|_commit_(version|timestamp)|ar_h_.*", re.IGNORECASE
).fullmatch
_DMS_FIELD = r"dms_.*|(transact|change|cdc)_(id|seq|ts|timestamp)"
"""DMS lets the user name the columns that it adds, so these are only the customary names."""
_TIME_FIELDS = (
    "_ab_cdc_updated_at",
    "_commit_timestamp",
    "_fivetran_synced",
    "ar_h_commit_timestamp",
    "ar_h_timestamp",
)
_EXTRACTION_TIME_FIELDS = ("_airbyte_extracted_at", "_airbyte_emitted_at")
_SEQUENCE_FIELDS = (
    ("_ab_cdc_lsn", "_ab_cdc_event_serial_no"),
    ("_ab_cdc_lsn",),
    ("_ab_cdc_log_file", "_ab_cdc_log_pos"),
    ("_ab_cdc_cursor",),
    ("_commit_version", "_change_type"),  # An overwrite deletes and inserts in one commit, and "delete" sorts first.
    ("_fivetran_start",),
    ("ar_h_change_seq",),
)


@dataclass
class ChangeMarkers:
    row_indexes: list[int]
    """The rows that are upserts."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Settings of `[source]`."""
    time: InferredField | None = None
    extraction_time: InferredField | None = None
    """When a tool copied the row. A time in the row itself is more exact."""
    sequence: list[InferredField] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def exclude_rows(self, marker: InferredField, values: set[Any]) -> None:
        self.row_indexes = [row for row in self.row_indexes if marker.values[row] not in values]


def extract_tool_markers(fields: dict[str, InferredField], row_count: int) -> ChangeMarkers:
    """Remove the fields that Airbyte, Fivetran, Delta's change data feed and AWS DMS add from `fields`."""
    markers = ChangeMarkers(list(range(row_count)))
    tool_fields = {name.lower(): fields.pop(name) for name in list(fields) if _TOOL_FIELD(name)}
    if not fields:
        raise UsageError(
            f"The sample has only a replication tool's fields: {', '.join(tool_fields):.500}. "
            "Enable the destination's flattening, so that each source column is a field."
        )
    _extract_dms_markers(markers, fields)
    markers.time = next(filter(None, map(tool_fields.get, _TIME_FIELDS)), markers.time)
    markers.extraction_time = next(filter(None, map(tool_fields.get, _EXTRACTION_TIME_FIELDS)), None)
    if names := next((names for names in _SEQUENCE_FIELDS if tool_fields.keys() >= set(names)), None):
        markers.sequence = [tool_fields[name] for name in names]
    if deleted_at := tool_fields.get("_ab_cdc_deleted_at"):
        identifier = _quote_identifier(deleted_at.name)
        markers.settings["delete_when"] = f"{identifier} is not null and {identifier} <> ''"
        markers.exclude_rows(deleted_at, set(filter(None, deleted_at.values)))
    elif change_type := tool_fields.get("_change_type"):
        markers.settings["delete_when"] = {change_type.name: "delete"}
        markers.settings["skip_when"] = f"{_quote_identifier(change_type.name)} = 'update_preimage'"
        markers.exclude_rows(change_type, {"delete", "update_preimage"})
    elif is_active := tool_fields.get("_fivetran_active"):
        markers.settings["delete_when"] = {is_active.name: False}
        markers.exclude_rows(is_active, {False})
        markers.warnings.append(
            "The sample is in Fivetran's history mode, and this config reads only its active rows. "
            "To keep the earlier versions, `import` them first."
        )
    elif is_deleted := tool_fields.get("_fivetran_deleted"):
        markers.settings["delete_when"] = {is_deleted.name: True}
        markers.exclude_rows(is_deleted, {True})
    return markers


def _quote_identifier(name: str) -> str:
    return name if name.islower() else f'"{name}"'


def _extract_dms_markers(markers: ChangeMarkers, fields: dict[str, InferredField]) -> None:
    """DMS writes `Op` first, and then its timestamp column, if one is configured."""
    operation, *others = fields.values()
    if not set(filter(None, operation.values)) <= _DMS_CODES:
        return
    if operation.name in _DMS_CODES:
        raise UsageError("The sample is an AWS DMS file without a header. Set the endpoint's AddColumnName to true.")
    if operation.name != "Op":
        return
    markers.settings["delete_when"] = {fields.pop("Op").name: "D"}
    markers.exclude_rows(operation, {"D"})
    for index, other in enumerate(others):
        if matches_name(_DMS_FIELD, other.name) or (index == 0 and other.type == "timestamp"):
            del fields[other.name]
            if other.type == "timestamp":
                markers.time = markers.time or other
            elif matches_name(r".*seq|transact_id", other.name):
                markers.sequence = [other]


def extract_operation_field(markers: ChangeMarkers, fields: dict[str, InferredField]) -> None:
    """Remove the application's own field that marks deletes from `fields`."""
    for name in select_names(name_patterns.OPERATION, list(fields)):
        code_by_value = {value: str(value).lower() for value in fields[name].values if value is not None}
        if code_by_value and set(code_by_value.values()) <= _OPERATION_CODES:
            operation = fields.pop(name)
            for setting, codes in (("delete_when", _DELETE_CODES), ("truncate_when", _TRUNCATE_CODES)):
                if values := [value for value, code in code_by_value.items() if code in codes]:
                    markers.settings[setting] = {name: values if len(values) > 1 else values[0]}
                    markers.exclude_rows(operation, set(values))
            if "delete_when" not in markers.settings:
                # Any spelling of a delete is listed, since one that is missed would be applied as an update.
                spellings = [spell(code) for code in sorted(_DELETE_CODES) for spell in (str, str.upper, str.title)]
                markers.settings["delete_when"] = {name: list(dict.fromkeys(spellings))}
                markers.warnings.append(
                    f"The sample has no delete. Check that source.delete_when has the value of {name!r} that marks one."
                )
            return
    for name in select_names(name_patterns.DELETED, list(fields)):
        if fields[name].type == "bool":
            markers.settings["delete_when"] = {name: True}
            markers.exclude_rows(fields.pop(name), {True})
            return
