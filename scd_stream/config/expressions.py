"""Compiles and type-checks the expressions of a config. sqlglot is imported only if there is one."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Final

from scd_stream.config.columns import Column, SourceField
from scd_stream.config.history import Source
from scd_stream.errors import UsageError

if TYPE_CHECKING:
    from scd_stream.config.model import Config
    from scd_stream.transforms import Expression

CONDITION: Final = "condition"
"""The `result_type` of an expression that must be a bool without a cast."""


def compile_setting(text: str, fields: Mapping[str, Column], result_type: str | None) -> Expression:
    """Compile `text` over the types of `fields`. Raises ExpressionError."""
    field_types = tuple((name, fields[name].type) for name in list_input_fields(text) if name in fields)
    return _compile_cached(text, field_types, result_type)


@lru_cache(maxsize=4096)
def list_input_fields(text: str) -> tuple[str, ...]:
    from scd_stream.transforms import list_expression_fields

    return list_expression_fields(text)


@lru_cache(maxsize=4096)
def _compile_cached(text: str, field_types: tuple[tuple[str, str], ...], result_type: str | None) -> Expression:
    from scd_stream.transforms import compile_expression

    is_condition = result_type == CONDITION
    return compile_expression(text, dict(field_types), None if is_condition else result_type, is_condition=is_condition)


def get_conditions(source: Source) -> dict[str, str]:
    """Return the text of each condition that is an expression, by the name of its setting."""
    conditions = {"skip_when": source.skip_when, "delete_when": source.delete_when, "filter": source.filter}
    return {f"source.{name}": text for name, text in conditions.items() if isinstance(text, str)}


def resolve_input_fields(config: Config) -> dict[str, Column]:
    """Return the read options of each field that an expression reads, or that `[fields]` types for the ordering."""
    texts = [*get_conditions(config.source).values(), *(column.expr for column in config.source_columns.values())]
    names = [name for text in texts if text is not None for name in list_input_fields(text)]
    names += [name for name in (config.source.time, *config.source.sequence_fields) if name in config.fields]
    return {name: _resolve_input_field(config, name) for name in names}


def _resolve_input_field(config: Config, name: str) -> Column:
    columns = [column for column in config.source_columns.values() if column.expr is None and name in column.fields]
    unmasked_columns = [column for column in columns if not column.mask]
    candidates = [*unmasked_columns, *([config.fields[name]] if name in config.fields else []), *columns]
    options = candidates[0].model_dump(include=set(SourceField.model_fields)) if candidates else {}
    return Column.model_validate(options | {"from": name})


def check_expressions(config: Config) -> dict[str, Column]:
    """Return the derived columns with their inferred types. Raises ValueError that names the invalid setting."""
    expressions: dict[str, tuple[str, str | None]] = {
        setting: (text, CONDITION) for setting, text in get_conditions(config.source).items()
    }
    derived_columns = {name: column for name, column in config.source_columns.items() if column.expr is not None}
    for name, column in derived_columns.items():
        result_type: str | None = column.type if "type" in column.model_fields_set else None
        expressions[f"columns.{name}.expr"] = column.expr or "", result_type
    result_types = {}
    for setting, (text, result_type) in expressions.items():
        try:
            fields = {name: _resolve_input_field(config, name) for name in list_input_fields(text)}
            result_types[setting] = compile_setting(text, fields, result_type).result_type
        except UsageError as error:
            raise ValueError(f"{setting}: {error}") from None
    if not any(list_column_fields(config.columns[name]) for name in config.business_key):
        raise ValueError("business_key: its expressions read no field, so all rows would be one member. Add a column")
    return {
        name: column.model_copy(update={"type": result_types[f"columns.{name}.expr"]})
        for name, column in derived_columns.items()
    }


def list_column_fields(column: Column) -> list[str]:
    return column.fields if column.expr is None else list(list_input_fields(column.expr))


def check_masks(config: Config) -> None:
    """Raise ValueError if a mask lacks its key, or if another setting would store the field's clear value."""
    for name, column in config.source_columns.items():
        if not column.mask:
            continue
        if config.source.hash_key is None:
            raise ValueError(f'columns.{name}.mask needs source.hash_key. Set it, as in {{ env = "HASH_KEY" }}')
        for setting, field in _list_stored_fields(config) if column.expr is None else ():
            if any(f"{masked_field}.".startswith(f"{field}.") for masked_field in column.fields):
                raise ValueError(
                    f"{setting} reads {field!r}, and would store the clear value that columns.{name} masks. "
                    "Mask both, or read another field"
                )


def _list_stored_fields(config: Config) -> Iterator[tuple[str, str]]:
    yield from (("source.time", field) for field in filter(None, [config.source.time]))
    yield from (("source.sequence", field) for field in config.source.sequence_fields)
    for name, column in config.source_columns.items():
        if not column.mask and column.expr is None:
            yield from ((f"columns.{name}", field) for field in column.fields)
