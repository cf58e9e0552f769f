"""Adds the joined tables to a schema version, with the unpublished columns that hold their foreign keys."""

from collections.abc import Callable

from scd_stream.config import Column, Config, DimensionSchema
from scd_stream.config.dimension_schema import JoinedTable, JoinSchema, SchemaColumn
from scd_stream.config.joins import (
    build_reference_column,
    build_table_config,
    find_published_column,
    get_field_column_name,
    is_child_table,
    list_key_fields,
    sort_joins,
)


class JoinSchemaBuilder:
    """`build_schema` builds a table's own schema, and `build_column` the stored form of a named column."""

    def __init__(
        self,
        config: Config,
        build_schema: Callable[[Config, DimensionSchema | None], DimensionSchema],
        build_column: Callable[[str, Column], SchemaColumn],
    ) -> None:
        self._config, self._build_schema, self._build_column = config, build_schema, build_column

    def add_joins(self, schema: DimensionSchema, previous: dict[str, JoinSchema], now: int | None) -> DimensionSchema:
        """A join that the config no longer has is kept, because earlier observations are folded with its rows."""
        columns = [column.model_copy(update={"is_join_key": False}) for column in schema.columns]
        joins = {
            name: join.model_copy(
                update={"dropped": True, "table": join.table.model_copy(update={"version": schema.version})}
            )
            for name, join in previous.items()
        }
        for name in sort_joins(self._config):
            settings, earlier = self._config.joins[name], previous.get(name)
            table = self._build_table(name, schema.version, earlier)
            references = [settings.on[field] for field in list_key_fields(self._config, name)]
            if settings.parent:
                parent_indexes = joins[settings.parent].table.column_indexes
                key_indexes = [parent_indexes[get_field_column_name(settings.parent, field)] for field in references]
            else:
                pinned = dict(enumerate(earlier.key_indexes if earlier and not earlier.parent else []))
                key_indexes = [
                    self._assign_key_column(columns, field, pinned.get(position), now)
                    for position, field in enumerate(references)
                ]
            value_indexes = {
                index: table.column_indexes[column.name]
                for index, column in enumerate(columns)
                if column.column.join == name and not column.dropped
            }
            joins[name] = JoinSchema(
                table=table,
                parent=settings.parent,
                key_indexes=key_indexes,
                value_indexes=(earlier.value_indexes if earlier else {}) | value_indexes,
            )
        return schema.model_copy(update={"columns": columns, "joins": joins})

    def _build_table(self, name: str, version: int, earlier: JoinSchema | None) -> DimensionSchema:
        settings = self._config.joins[name]
        table = self._build_schema(build_table_config(self._config, name), earlier.table if earlier else None)
        joined_table = JoinedTable(
            name=name,
            has_unique_key=settings.on.keys() >= set(settings.primary_key),
            is_child=is_child_table(self._config, name),
        )
        return table.model_copy(update={"version": version, "shards": 1, "joined_table": joined_table})

    def _assign_key_column(self, columns: list[SchemaColumn], field: str, pinned: int | None, now: int | None) -> int:
        """Return the index of the column that holds `field`. `pinned` is its index in the previous version."""
        column = build_reference_column(self._config, None, field)
        hidden = self._build_column(field, column).model_copy(update={"dropped": True, "is_join_key": True})
        if pinned is not None and columns[pinned].dropped:
            columns[pinned] = hidden.model_copy(
                update={"name": columns[pinned].name, "added_at": columns[pinned].added_at}
            )
            return pinned
        name = find_published_column(self._config, field)
        for index, existing in enumerate(columns):
            if (existing.name, existing.dropped, existing.is_join_key) in ((name, False, False), (field, True, True)):
                return index
        columns.append(hidden.model_copy(update={"added_at": now}))
        return len(columns) - 1
