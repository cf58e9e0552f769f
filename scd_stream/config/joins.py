"""The `[joins.NAME]` sections, and the config under which each joined table is read as a dimension of its own."""

from typing import TYPE_CHECKING, Annotated, Any, Final, Literal

from pydantic import Field

from scd_stream.config.applicability import find_section_settings
from scd_stream.config.base import OneOrMany, Section, Topic, Zone, suggest_name
from scd_stream.config.columns import MAX_COLUMNS, Column, SourceField, Table, TimeUnit
from scd_stream.config.expressions import check_expressions, check_masks
from scd_stream.config.history import History, Keys, Source, SourceFormatName

if TYPE_CHECKING:
    from scd_stream.config.model import Config

MAX_JOINS: Final = 32
_INHERITED_SETTINGS: Final = {"format", "time", "time_unit", "sequence", "sequence_as_text", "timezone", "decimals"}
_READ_OPTIONS: Final = {"type", "mask", "ignore_case", "trim", "empty_is_null", "unit", "scale", "format"}
_ENCODING_OPTIONS: Final = {"unit", "scale", "format"}


class Join(Section):
    """A table that is left-joined to the source. A column reads it with `join = "NAME"`."""

    on: dict[str, str] = Field(min_length=1)
    """Each key field of the joined table, with the field of the source row that refers to it, such as
    `{ id = "category_id" }`. A table that is joined on the business key is a child table, and has no size limit."""
    parent: str | None = None
    """Another join, whose fields `on` reads instead of those of the source row."""
    topics: Annotated[list[Topic], OneOrMany] = []
    """The Kafka topics with the table's change events."""
    query: str | None = None
    """A SQL query that returns every row of the table from `snapshot.url`, such as `"SELECT * FROM categories"`."""
    primary_key: Annotated[list[str], OneOrMany, Field(min_length=1)] = ["id"]
    """The fields that identify a row of the table. They tell apart rows with the same `on` fields, such as a
    customer's addresses. A row may lack them."""
    fields: dict[str, SourceField] = Field(default={}, max_length=MAX_COLUMNS)
    """The types of the table's fields that expressions or other joins read, as in `[fields]`."""
    filter: str | None = None
    """A SQL condition that selects the rows to join, such as `"kind = 'home'"`."""
    skip_when: str | None = None
    """As `source.skip_when`, for this table."""
    delete_when: dict[str, Any] | str = {}
    """As `source.delete_when`, for this table."""
    truncate_when: dict[str, Any] = {}
    """As `source.truncate_when`, for this table."""
    tables: Annotated[list[str], OneOrMany] = []
    """As `source.tables`, for this table."""
    format: SourceFormatName | None = None
    """The default is `source.format`."""
    time: str | Literal[False] | None = None
    """The default is `source.time`. `false` uses no time field."""
    time_unit: TimeUnit | None = None
    """The default is `source.time_unit`."""
    sequence: str | list[str] | Literal[False] | None = None
    """The default is `source.sequence`. `false` uses no sequence field."""
    sequence_as_text: bool | None = None
    """The default is `source.sequence_as_text`."""
    timezone: Zone | None = None
    """The default is `source.timezone`."""
    decimals: Literal["base64", "text"] | None = None
    """The default is `source.decimals`."""


def sort_joins(config: Config) -> list[str]:
    """Return the names of the joins, each after its parent. Raises ValueError for an unknown parent or a cycle."""

    def get_depth(name: str) -> int:
        chain = [name]
        while (parent := config.joins[chain[-1]].parent) is not None:
            require_join(config, f"joins.{chain[-1]}.parent", parent)
            if parent in chain:
                cycle = " -> ".join([*chain, parent])
                raise ValueError(f"joins.{name}.parent: {cycle} is a cycle. One join must read the source row")
            chain.append(parent)
        return len(chain)

    return sorted(config.joins, key=get_depth)


def require_join(config: Config, setting: str, name: str) -> None:
    if name not in config.joins:
        remedy = suggest_name(name, list(config.joins)) if config.joins else f"Add [joins.{name}]."
        raise ValueError(f"{setting}: {name!r} is not in [joins]. {remedy}")


def find_published_column(config: Config, field: str) -> str | None:
    """Return the column that holds the source field `field`, or else the column with that name."""
    columns = {name: column for name, column in config.source_columns.items() if column.scd != 3}
    names = [name for name, column in columns.items() if column.expr is None and field in column.fields]
    if not names and field in columns and field not in config.fields:
        return field
    return min(names, key=lambda name: name not in config.business_key, default=None)


def build_reference_column(config: Config, parent: str | None, field: str) -> Column:
    """Return the column that reads the field `field` of the join `parent`, or of the source row."""
    if parent is None and (name := find_published_column(config, field)):
        return config.columns[name]
    if parent and field in config.joins[parent].on:
        return _build_key_column(config, parent, field)
    return _build_field_column(config, parent, field)


def is_child_table(config: Config, name: str) -> bool:
    join = config.joins[name]
    columns = [find_published_column(config, field) or "" for field in join.on.values()]
    return join.parent is None and sorted(columns) == sorted(config.business_key)


def list_key_fields(config: Config, name: str) -> list[str]:
    """Return the table's key fields. For a child table, their order makes its key equal the business key."""
    on = config.joins[name].on
    if not is_child_table(config, name):
        return sorted(on)
    return sorted(on, key=lambda field: config.business_key.index(find_published_column(config, on[field]) or ""))


def get_field_column_name(join: str, field: str) -> str:
    """Return the name of a joined table's unpublished column. No published name can contain a quote."""
    return f'{join}."{field}"'


def is_field_column_name(name: str) -> bool:
    return '"' in name


def build_table_config(config: Config, name: str) -> Config:
    """Return a config whose rows are the exact versions of the joined table. Column 0 identifies the source row."""
    join = config.joins[name]
    keys = {
        get_field_column_name(name, field): _build_key_column(config, name, field)
        for field in list_key_fields(config, name)
    }
    references = {
        get_field_column_name(name, field): build_reference_column(config, name, field)
        for other in config.joins.values()
        if other.parent == name
        for field in other.on.values()
    }
    published = {
        column_name: _build_value_column(column)
        for column_name, column in config.columns.items()
        if column.join == name
    }
    columns = keys | references | published
    settings = {
        "business_key": list(keys),
        "columns": {get_field_column_name(name, "(primary_key)"): _build_identity_column(join, columns)} | columns,
        "fields": join.fields,
        "source": _build_source(config.source, join),
        "shards": config.shards if is_child_table(config, name) else 1,
    }
    defaults = {"history": History(), "keys": Keys(), "table": Table(), "special": [], "facts": {}, "joins": {}}
    return config.derive_table_config(settings | defaults)


def check_joins(config: Config) -> dict[str, Column]:
    """Return the joined derived columns with their inferred types. Raises ValueError that names the setting."""
    for name, column in config.columns.items():
        if column.join is not None:
            require_join(config, f"columns.{name}.join", column.join)
            if name in config.business_key:
                raise ValueError(f"columns.{name}.join: the business key must come from the source row. Remove it")
    typed_columns = {}
    for name in sort_joins(config):
        table_config = build_table_config(config, name)
        try:
            for column_name, column in check_expressions(table_config).items():
                if column_name in config.columns:
                    typed_columns[column_name] = config.columns[column_name].model_copy(update={"type": column.type})
            check_masks(table_config)
        except ValueError as error:
            raise ValueError(rename_table_setting(name, str(error))) from None
        _check_join_settings(config, name, table_config.source)
    return typed_columns


def rename_table_setting(name: str, text: str) -> str:
    """Make the setting at the start of `text` name the join, instead of a section of its table's config."""
    prefixes = {"source.": "", "fields.": "fields.", f"columns.{name}.": "", "business_key": "on"}
    prefix = next((prefix for prefix in prefixes if text.startswith(prefix)), None)
    if prefix is None or (prefix.startswith("columns") and not text.startswith(f'{prefix}"')):
        return text
    return f"joins.{name}.{prefixes[prefix]}{text.removeprefix(prefix)}"


def _check_join_settings(config: Config, name: str, source: Source) -> None:
    join = config.joins[name]
    for setting, condition in find_section_settings(source, History(), Table(), has_facts=False).items():
        if setting.removeprefix("source.") in join.model_fields_set:
            problem = f"{setting} has no effect: it needs {condition}. Remove it"
            raise ValueError(problem.replace("source.", f"joins.{name}."))
    for field, reference in join.on.items():
        expected = build_reference_column(config, join.parent, reference).type
        options = join.fields.get(field, SourceField())
        if "type" in options.model_fields_set and options.type != expected:
            section = f"joins.{join.parent}.fields" if join.parent else "fields"
            raise ValueError(
                f"joins.{name}.fields.{field}.type is {options.type!r}, but {reference!r} in `on` is {expected!r}. "
                f"Set {section}.{reference}.type, which applies to both"
            )
    if join.query and not config.snapshot.url:
        raise ValueError(f"joins.{name}.query needs snapshot.url, the database in which it runs. Set it")


def _build_source(source: Source, join: Join) -> Source:
    settings = source.model_dump(include=_INHERITED_SETTINGS)
    settings |= join.model_dump(include=set(Source.model_fields), exclude_none=True)
    settings |= {name: None for name in ("time", "sequence") if settings[name] is False}
    return Source.model_validate(settings | {"max_invalid": source.max_invalid, "hash_key": source.hash_key})


def _build_field_column(config: Config, join: str | None, field: str) -> Column:
    """Give a field the options of the column that reads it unchanged, or else those in its table's `fields`."""
    fields = config.joins[join].fields if join else config.fields
    readers = (c for c in config.columns.values() if c.join == join and c.expr is None and field in c.fields)
    reader = next(readers, None) or fields.get(field) or Column()
    return Column.model_validate(reader.model_dump(include={*_READ_OPTIONS, "on_missing"}) | {"from": field})


def _build_value_column(column: Column) -> Column:
    """The table keeps every spelling, since a member's row may start at any time.

    A mask normalizes the value that it hashes, and with `empty_is_null`, `trim` decides which values are null.
    """
    comparison = {} if column.mask else {"ignore_case": False, "trim": column.trim and column.empty_is_null}
    return column.model_copy(update={"join": None, "scd": 2, "overwrite": "all", "inferred": None} | comparison)


def _build_key_column(config: Config, name: str, field: str) -> Column:
    """A key field is converted, compared and masked like the field that refers to it."""
    join = config.joins[name]
    options = build_reference_column(config, join.parent, join.on[field]).model_dump(include=_READ_OPTIONS)
    if field in join.fields:
        options |= join.fields[field].model_dump(include=_ENCODING_OPTIONS)
    return Column.model_validate(options | {"from": field})


def _build_identity_column(join: Join, columns: dict[str, Column]) -> Column:
    is_masked = any(column.mask and not set(column.fields).isdisjoint(join.primary_key) for column in columns.values())
    options = {"from": join.primary_key[0], "on_missing": "null", "mask": "hash" if is_masked else None}
    if len(join.primary_key) > 1:
        texts = [f"""cast("{field.replace('"', '""')}" as text)""" for field in join.primary_key]
        options["expr"] = " || ':' || ".join(f"cast(length({text}) as text) || ':' || {text}" for text in texts)
    return Column.model_validate(options)
