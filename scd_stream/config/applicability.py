"""Finds the settings that cannot take effect, given the rest of the config.

Only a config file is rejected for them. A stored schema version may contain any, and removing one needs no
migration.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from scd_stream.config.base import Section
from scd_stream.config.columns import Column, Table
from scd_stream.config.history import History, Source
from scd_stream.config.source_formats import FORMAT_TRAITS

if TYPE_CHECKING:
    from scd_stream.config.model import Config

UnmetConditions = dict[str, str]
"""Maps each ineffective setting to the condition under which it would take effect."""
_DEBEZIUM = 'source.format = "debezium"'


def find_column_settings(column: Column, source: Source, *, is_key: bool) -> UnmetConditions:
    column_type, non_key_column = column.type, "a column outside the business key"
    is_temporal = column_type in ("date", "timestamp")
    # A fact may be a Debezium event under any source.format, and its key is read by the key columns.
    # A joined table may have another format than the source.
    reads_debezium = FORMAT_TRAITS[source.format].has_encoded_values or is_key or column.join is not None
    is_read = column.expr is None, "a column without `expr`"
    decodes_scale = is_read[0] and column_type in ("decimal", "int", "float") and reads_debezium
    return _select_unmet(column, unit=is_read, format=is_read) | _select_unmet(
        column,
        scd=(not is_key or column.scd == 0, non_key_column),
        overwrite=(not is_key and column.scd in (1, 3), f"scd = 1 or 3 on {non_key_column}"),
        on_change=(not (is_key or column.join) and column.scd == 0, f"scd = 0 on {non_key_column}, without `join`"),
        on_null=(not is_key or column.on_null == "invalid", non_key_column),
        on_missing=(not is_key, non_key_column),
        inferred=(not is_key, non_key_column),
        ignore_case=(column_type == "string", 'type = "string"'),
        trim=(column_type == "string" or column.empty_is_null, 'type = "string", or empty_is_null'),
        unit=(
            is_temporal or (column_type == "string" and reads_debezium),
            f'type = "timestamp" or "date", or "string" under {_DEBEZIUM}',
        ),
        precision=(column_type == "decimal" and not column.mask, 'type = "decimal", without `mask`'),
        scale=(
            decodes_scale or (column_type == "decimal" and bool(column.precision)),
            f"a decimal with `precision`, or a numeric column without `expr` under {_DEBEZIUM}",
        ),
        format=(is_temporal, 'type = "timestamp" or "date"'),
    )


def find_section_settings(source: Source, history: History, table: Table, *, has_facts: bool) -> UnmetConditions:
    has_end = bool(table.valid_to), "the column table.valid_to"
    sections = {
        "source": _select_unmet(
            source,
            tables=(FORMAT_TRAITS[source.format].mixes_tables, 'source.format = "maxwell", "canal", "ogg" or "dms"'),
            time_unit=(bool(source.time) or has_facts, "source.time"),
            sequence_as_text=(bool(source.sequence), "source.sequence"),
            decimals=(FORMAT_TRAITS[source.format].has_encoded_values or has_facts, _DEBEZIUM),
            delete_when=(
                isinstance(source.delete_when, str) or [] not in source.delete_when.values(),
                "at least one value in each list",
            ),
            truncate_when=(
                not FORMAT_TRAITS[source.format].has_envelope and [] not in source.truncate_when.values(),
                'source.format = "rows", and at least one value in each list',
            ),
        ),
        "history": _select_unmet(
            history,
            first_start=(bool(table.valid_from), "the column table.valid_from"),
            open_end=has_end,
            end=has_end,
        ),
        "table": _select_unmet(
            table,
            current_values=(bool(table.is_current), "the column table.is_current"),
            inferred_values=(bool(table.is_inferred), "the column table.is_inferred"),
        ),
    }
    return dict(pair for name, unmet in sections.items() for pair in _add_prefix(name, unmet))


def find_ineffective_settings(config: Config) -> UnmetConditions:
    unmet = find_section_settings(config.source, config.history, config.table, has_facts=bool(config.facts))
    return unmet | dict(_find_in_columns(config)) | dict(_find_in_unversioned_sections(config))


def _find_in_columns(config: Config) -> Iterator[tuple[str, str]]:
    """Report a value of `column_defaults` only if it is ineffective in every column that inherits it."""
    unmet_by_column = {
        name: find_column_settings(column, config.source, is_key=name in config.business_key)
        for name, column in config.columns.items()
    }
    for option in Column.model_fields:
        default = getattr(config.column_defaults, option)
        inheriting = {name for name, column in config.columns.items() if getattr(column, option) == default}
        is_default_unused = all(option in unmet_by_column[name] for name in inheriting)
        for name, unmet in unmet_by_column.items():
            if option in unmet and name not in inheriting:
                yield f"columns.{name}.{option}", unmet[option]
            elif option in unmet and is_default_unused:
                yield f"column_defaults.{option}", unmet[option]


def _find_in_unversioned_sections(config: Config) -> Iterator[tuple[str, str]]:
    has_daemon = config.kafka is not None, "[kafka], since only the daemon uses it"
    applies_deletes = config.history.on_delete != "ignore", 'history.on_delete = "expire" or "remove"'
    yield from _add_prefix("snapshot", _select_unmet(config.snapshot, every=has_daemon, max_deleted=applies_deletes))
    yield from _add_prefix("outputs", _select_unmet(config.outputs, interval=has_daemon))
    for output in ("invalid", "audit", "statistics"):
        unmet = _select_unmet(config.outputs[output], columns=(False, "an output of rows"))
        yield from _add_prefix(f"outputs.{output}", unmet)
    for name, fact in config.facts.items():
        has_topic, has_table = (bool(fact.topic), f"facts.{name}.topic"), (bool(fact.table), f"facts.{name}.table")
        unmet = _select_unmet(fact, output=has_topic, primary_key=has_table, columns=has_table)
        yield from _add_prefix(f"facts.{name}", unmet)
    for special in config.special:
        yield from _add_prefix("special", _select_unmet(special, values=(not special.file, "surrogate_key, not file")))


def _select_unmet(section: Section, **conditions: tuple[bool, str]) -> UnmetConditions:
    """Return the settings that differ from their defaults while their condition is false."""
    fields = type(section).model_fields
    return {
        name: condition
        for name, (is_met, condition) in conditions.items()
        if not is_met and getattr(section, name) != fields[name].default
    }


def _add_prefix(prefix: str, unmet: UnmetConditions) -> Iterator[tuple[str, str]]:
    return ((f"{prefix}.{name}", condition) for name, condition in unmet.items())
