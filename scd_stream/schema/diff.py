"""Compares two schema versions, and describes the effect of each difference on an existing dimension."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from scd_stream.config import Column, DimensionSchema
from scd_stream.config.applicability import find_column_settings, find_section_settings
from scd_stream.config.base import Section
from scd_stream.config.joins import rename_table_setting
from scd_stream.history.type_promotion import TYPE_PROMOTIONS

_COMPARISON_OPTIONS = ("type", "ignore_case", "trim", "empty_is_null")
_FUTURE_OBSERVATIONS_EFFECT = (
    "It applies to observations that arrive from now on. Run `replay` to apply it to earlier ones."
)
_ENCODING_OPTIONS = ("scale", "unit", "format", "decimals", "time_unit", "timezone")
_ENCODING_EFFECT = (
    "It applies to input that is read from now on. Events that were written in the old encoding would be misread "
    "under it, so do not read them again. A `snapshot` corrects the current rows."
)
_REPUBLISH_EFFECT = "Every row is published again on `corrected`, under its key."
_ROUTING_EFFECTS = {
    "business_key": "It cannot change, since it decides each member's shard.",
    "shards": "It cannot change in an existing dimension. `scd-stream restore` accepts any number for a backup.",
}
_NO_EFFECT = "It had no effect."
_ROW_FORMAT_SETTINGS = ("first_start", "open_end", "end")


class SchemaChange(NamedTuple):
    compatibility: Literal["free", "migration", "refused"]
    """Any command records a `free` change. A `migration` needs `migrate`."""
    setting: str
    change: str
    effect: str

    def __str__(self) -> str:
        return f"{self.setting}: {self.change}. {self.effect}"


def diff_schemas(old: DimensionSchema, new: DimensionSchema) -> list[SchemaChange]:
    schema_changes = [
        SchemaChange("refused", name, _format_change(before, after), effect)
        for name, effect in _ROUTING_EFFECTS.items()
        if (before := getattr(old, name)) != (after := getattr(new, name))
    ]
    schema_changes += _diff_columns(old, new)
    schema_changes += _diff_transform_inputs(old, new)
    schema_changes += _diff_joins(old, new)
    for section in ("source", "history", "table", "keys"):
        for name, before, after in _diff_settings(getattr(old, section), getattr(new, section)):
            schema_changes.append(
                SchemaChange(
                    "migration",
                    f"{section}.{name}",
                    _format_change(before, after),
                    _describe_effect(section, name, new),
                )
            )
    if old.margin != new.margin:
        schema_changes.append(
            SchemaChange(
                "free", "snapshot.margin", _format_change(old.margin, new.margin), "It applies to new snapshots."
            )
        )
    droppable = _find_droppable_settings(old, new)
    schema_changes = [
        change._replace(compatibility="free", effect=_NO_EFFECT) if change.setting in droppable else change
        for change in schema_changes
    ]
    return schema_changes + list(_diff_special_members(old, new))


def _find_droppable_settings(old: DimensionSchema, new: DimensionSchema) -> set[str]:
    """Return the settings that have no effect in `old`, and have their default or no effect in `new`."""
    # A schema does not record [facts], so a setting that facts could use counts as effective.
    sections = find_section_settings(old.source, old.history, old.table, has_facts=True)
    settings = {name for name in sections if _is_default(getattr(new, name.split(".")[0]), name.split(".")[1])}
    for before, after in zip(old.columns, new.columns, strict=False):
        is_key = before.name in old.business_key
        remaining = find_column_settings(after.source_column, new.source, is_key=is_key)
        for option in find_column_settings(before.source_column, old.source, is_key=is_key):
            if option in remaining or _is_default(after.column, option):
                settings.add(f"columns.{before.name}.{option}")
    return settings


def _is_default(section: Section, name: str) -> bool:
    return bool(getattr(section, name) == type(section).model_fields[name].default)


def changes_rows(old: DimensionSchema, new: DimensionSchema) -> bool:
    """Whether the change alters the published form of existing rows."""
    changes_format = any(getattr(old.history, name) != getattr(new.history, name) for name in _ROW_FORMAT_SETTINGS)
    changes_inclusive_end = new.history.end == "inclusive" and (
        (old.history.granularity, old.history.timezone) != (new.history.granularity, new.history.timezone)
    )
    changes_types = any(a.column.type != b.column.type for a, b in zip(old.columns, new.columns, strict=False))
    return changes_format or changes_inclusive_end or changes_types or old.table != new.table


def _describe_effect(section: str, name: str, new: DimensionSchema) -> str:
    if section == "table" or name in _ROW_FORMAT_SETTINGS:
        return _REPUBLISH_EFFECT
    if section == "keys":
        return "Keys that were issued stay. New ones are never lower than those."
    if name == "repair_window" and new.history.repair_window:
        return "Older events that changed nothing will be discarded, and late arrivals from then will be invalid."
    return _ENCODING_EFFECT if section == "source" and name in _ENCODING_OPTIONS else _FUTURE_OBSERVATIONS_EFFECT


def _diff_columns(old: DimensionSchema, new: DimensionSchema) -> Iterator[SchemaChange]:
    for before, after in zip(old.columns, new.columns, strict=False):
        if after.dropped and not before.dropped:
            yield SchemaChange(
                "migration", f"columns.{after.name}", "removed", "It is no longer published. Its rows stay."
            )
        elif not after.dropped or (before.is_join_key and after.is_join_key):
            for option, old_value, new_value in _diff_settings(before.source_column, after.source_column):
                compatibility, effect = _classify_option_change(
                    option, before.source_column, after.source_column, after.name in old.business_key
                )
                yield SchemaChange(
                    compatibility, f"columns.{after.name}.{option}", _format_change(old_value, new_value), effect
                )
    for schema_column in (column for column in new.columns[len(old.columns) :] if not column.dropped):
        effect = "It is filled into the current row when first seen, with no new version. `replay` gives it a history."
        yield SchemaChange("migration", f"columns.{schema_column.name}", "added", effect)


def _diff_joins(old: DimensionSchema, new: DimensionSchema) -> Iterator[SchemaChange]:
    for name, after in new.joins.items():
        before = old.joins.get(name)
        if (before is None or before.dropped) and not after.dropped:
            effect = f"Give it its rows with `replay --join {name}`, then `replay` the source for the foreign keys."
            yield SchemaChange("migration", f"joins.{name}", "added", effect)
        if before is None:
            continue
        if after.dropped and not before.dropped:
            yield SchemaChange("migration", f"joins.{name}", "removed", "It is no longer read. Its rows stay.")
        shapes = [(join.parent, join.key_indexes, join.is_child, join.table.business_key) for join in (before, after)]
        table_changes = [] if shapes[0] != shapes[1] else diff_schemas(before.table, after.table)
        key_settings = tuple(f"columns.{column}." for column in after.table.business_key)
        if shapes[0] != shapes[1] or any(
            change.compatibility == "refused" and change.setting.startswith(key_settings) for change in table_changes
        ):
            effect = "Stored rows are indexed by their keys and its types. Add a join with another name instead."
            yield SchemaChange("refused", f"joins.{name}.on", "another key, type or parent", effect)
            continue
        for change in table_changes:
            if (setting := rename_table_setting(name, change.setting)) != change.setting:
                yield change._replace(setting=setting)


def _diff_transform_inputs(old: DimensionSchema, new: DimensionSchema) -> Iterator[SchemaChange]:
    if len({old.hash_key_fingerprint, new.hash_key_fingerprint} - {None}) > 1:
        effect = "Every masked value would get another hash, and so every member a new version."
        yield SchemaChange("refused", "source.hash_key", "not the recorded key", effect)
    for name in old.fields | new.fields:
        is_ordering_field = name in (new.source.time, *new.source.sequence_fields)
        if (name in old.fields and name in new.fields) or is_ordering_field:  # Otherwise an expression differs.
            default = Column.model_validate({"from": name})
            for option, before, after in _diff_settings(old.fields.get(name, default), new.fields.get(name, default)):
                effect = _ENCODING_EFFECT if option in _ENCODING_OPTIONS else _FUTURE_OBSERVATIONS_EFFECT
                yield SchemaChange("migration", f"fields.{name}.{option}", _format_change(before, after), effect)


def _classify_option_change(
    option: str, old: Column, new: Column, is_key: bool
) -> tuple[Literal["free", "migration", "refused"], str]:
    if is_key and option in _COMPARISON_OPTIONS:
        return "refused", "The business key's comparison cannot change, since it decides each member's shard."
    if option == "join":
        return "refused", "Its history is that of another table. Add a column with another name."
    if option == "mask":
        if is_key or new.mask:
            return "refused", "Stored rows would keep their clear values." if new.mask else "Its members would change."
        if new.type != "string":
            return "refused", "Stored hashes are strings. Add a column with `from`, and replay."
    if option == "type" and new.mask:
        return "migration", _FUTURE_OBSERVATIONS_EFFECT
    if option == "type":
        if (old.type, new.type) in TYPE_PROMOTIONS:
            return "migration", f"Stored values are converted. {_REPUBLISH_EFFECT} Alter the target's column first."
        return "refused", "Stored values may not fit. Add a column of the new type with `from`, and replay."
    if option == "precision" and new.precision:
        return "migration", "Parquet exports and lakehouse targets get the new type. Alter a SQL target's column."
    if option == "precision":
        return "migration", "Parquet exports get text, and lakehouse targets their default decimal type."
    if option == "inferred":
        return "free", "It applies to new inferred rows."
    if option == "scd" and old.scd == 2:
        return "migration", "Changes stop making versions. Rows that are closed keep their values."
    return "migration", _ENCODING_EFFECT if option in _ENCODING_OPTIONS else _FUTURE_OBSERVATIONS_EFFECT


def _diff_special_members(old: DimensionSchema, new: DimensionSchema) -> Iterator[SchemaChange]:
    key_indexes = [old.column_indexes[name] for name in old.business_key]
    for key, values in new.special.items():
        before = old.special.get(key)
        if before is None:
            yield SchemaChange("free", f"special {key}", "added", "It is published on `new`.")
        elif any(before[column_index] != values[column_index] for column_index in key_indexes):
            yield SchemaChange(
                "refused",
                f"special {key}",
                "another business key",
                "A published key identifies one member permanently.",
            )
        elif before + [None] * (len(values) - len(before)) != values:
            yield SchemaChange("free", f"special {key}", "other values", "Its row is overwritten.")


def _diff_settings(old: Section, new: Section) -> Iterator[tuple[str, Any, Any]]:
    before, after = old.model_dump(mode="json", by_alias=True), new.model_dump(mode="json", by_alias=True)
    return ((name, before[name], after[name]) for name in after if before[name] != after[name])


def _format_change(before: Any, after: Any) -> str:
    return " to ".join("unset" if value is None else repr(value) for value in (before, after))
