"""The top-level config model, its remaining sections, and the validation across sections."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from scd_stream.config.applicability import find_ineffective_settings
from scd_stream.config.base import (
    ColumnName,
    Duration,
    LocalPath,
    OneOrMany,
    PositiveDuration,
    Section,
    Topic,
    suggest_name,
)
from scd_stream.config.columns import MAX_COLUMNS, Column, SourceField, Table
from scd_stream.config.expressions import check_expressions, check_masks, list_column_fields
from scd_stream.config.facts import Fact, check_facts
from scd_stream.config.files import Files
from scd_stream.config.history import History, Keys, Source, Special
from scd_stream.config.joins import MAX_JOINS, Join, check_joins
from scd_stream.config.outputs import OUTPUTS, Outputs
from scd_stream.config.retention import Retention
from scd_stream.config.target import DatabaseUrl, Target

MESSAGE_FIELDS = (
    "_output", "_reason", "_changed", "_shard", "_seq", "_last", "_previous_from", "_previous_to", "_removed",
)  # fmt: skip
_TRACKED_SETTINGS = (
    "expr", "mask", "type", "ignore_case", "trim", "empty_is_null", "unit", "precision", "scale", "format",
)  # fmt: skip
"""What a type 3 column inherits from the derived, masked or joined column that it tracks."""
ClientSettings = dict[str, str | bool | int | float]


class Snapshot(Section):
    """How the dimension is reconciled with a snapshot, which is a full copy of the source table."""

    url: DatabaseUrl | None = None
    """The URL of the source database, in the same form as `target.url`."""
    query: str | None = None
    """A SQL query that returns every source row, such as `"SELECT * FROM customers"`."""
    every: PositiveDuration | None = None
    """How often `run` executes the query, such as `"1d"`. By default it never does."""
    margin: Duration = "60s"
    """How stale a snapshot may be. A snapshot skips each member that had a change event within this duration before
    it. With `"60s"`, a snapshot at 12:00:00 does not undo an event at 11:59:30."""
    max_deleted: float = Field(default=0.2, ge=0, le=1)
    """The fraction of the members that one snapshot may delete. Above it, the deletes need `--force`."""
    max_changed: float = Field(default=0.2, ge=0, le=1)
    """The fraction of the members in which one snapshot may change the same column without `--force`. It applies
    only to a dimension that also receives change events. 1 disables the check."""


class State(Section):
    """The local RocksDB state store."""

    dir: LocalPath = Field(default=Path("state"), validate_default=True)
    """The state directory. With Kafka it is only a cache. In embedded mode it holds the only copy of the dimension's
    state, so back it up."""
    cache_mb: int = Field(default=64, ge=1)
    """The size of RocksDB's block cache, in megabytes."""


class Config(Section):
    """The settings of one dimension."""

    name: Topic
    """The name of the dimension. It is also the prefix of its topic names."""
    business_key: Annotated[list[str], OneOrMany, Field(min_length=1)]
    """The columns that identify a member in the source, such as `["customer_id"]`."""
    shards: int = Field(default=12, ge=1, le=1024)
    """The number of shards that the members are partitioned into, which is also the maximum number of active
    workers. To change it, restore a backup."""
    columns: dict[ColumnName, Column] = Field(max_length=MAX_COLUMNS)
    """The dimension's columns, by name. Source fields that no column reads are ignored."""
    column_defaults: Column = Column()
    """Default settings for all columns. A column's own settings take precedence."""
    fields: dict[str, SourceField] = Field(default={}, max_length=MAX_COLUMNS)
    """The types of the source fields that expressions read and that no column publishes unchanged, by name."""
    source: Source = Source()
    joins: dict[Topic, Join] = Field(default={}, max_length=MAX_JOINS)
    history: History = History()
    keys: Keys = Keys()
    table: Table = Table()
    special: list[Special] = []
    facts: dict[Topic, Fact] = {}
    snapshot: Snapshot = Snapshot()
    outputs: Outputs = Field(default={}, validate_default=True)
    retention: Retention = Retention()
    files: Files = Files()
    state: State = Field(default={}, validate_default=True)
    target: Target | None = None
    kafka: ClientSettings | None = Field(default=None, repr=False)
    """Kafka client properties, by their librdkafka names, such as `"bootstrap.servers" = "localhost:9092"`. Without
    `[kafka]`, the dimension runs in embedded mode and reads files."""
    registry: ClientSettings | None = Field(default=None, repr=False)
    """Properties of Confluent's Schema Registry client, such as `url` and `basic.auth.user.info`."""
    _inherited_masked_columns: dict[str, Column] = {}

    @model_validator(mode="before")
    @classmethod
    def _apply_column_defaults(cls, settings: Any) -> Any:
        if not isinstance(settings, dict):
            return settings
        columns, defaults = settings.get("columns"), settings.get("column_defaults", {})
        if not isinstance(columns, dict) or not isinstance(defaults, dict):
            return settings
        merged_columns = {
            name: {"from": name} | defaults | column if isinstance(column, dict) else column
            for name, column in columns.items()
        }
        for name, column in merged_columns.items():
            if not isinstance(column, dict):
                continue
            if "expr" in column and column["from"] not in (name, [name]):
                raise ValueError(f"columns.{name}: `expr` and `from` exclude each other. Name the field in `expr`")
            tracked_name = column["from"] if str(column.get("scd")) == "3" else None
            tracked = merged_columns.get(tracked_name) if isinstance(tracked_name, str) else None
            if not isinstance(tracked, dict) or column.get("join", tracked.get("join")) != tracked.get("join"):
                continue
            if tracked.keys() & {"expr", "mask", "join"}:
                column |= {key: tracked[key] for key in _TRACKED_SETTINGS if key in tracked and key not in column}
            if "join" in tracked:
                column |= {"join": tracked["join"], "from": tracked["from"]}
        return settings | {"columns": merged_columns}

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        self._require_columns("business_key", self.business_key)
        if len(set(self.business_key)) < len(self.business_key):
            raise ValueError(f"business_key: {self.business_key} names a column twice. List each once")
        names = [*self.columns, *self.table.get_column_names().values(), *MESSAGE_FIELDS]
        for name, count in Counter(name.lower() for name in names).items():
            if count > 1:
                raise ValueError(
                    f"{name!r} names two columns, counting [table] and the message fields. "
                    "Rename one; `from` keeps a column's source field"
                )
        return self

    @model_validator(mode="after")
    def _check_transforms(self) -> Self:
        self.columns.update(check_expressions(self))
        check_masks(self)
        self.columns.update(check_joins(self))
        return self

    @model_validator(mode="after")
    def _check_special_members_facts_and_snapshot(self) -> Self:
        for special in self.special:
            if (special.file is None) == (special.surrogate_key is None):
                raise ValueError("special: give either surrogate_key and values, or file")
            self._require_columns("special.values", list(special.values))
        check_facts(self)
        if self.snapshot.every and not (self.snapshot.url and self.get_snapshot_queries()):
            raise ValueError("snapshot.every: a scheduled snapshot needs snapshot.url and snapshot.query")
        return self

    @model_validator(mode="after")
    def _check_outputs(self) -> Self:
        changes = self.outputs.changes
        if not changes.enabled or changes.columns is not None:
            raise ValueError("outputs.changes: `apply` needs it enabled, with all columns. Set only its topic")
        if self.outputs.format == "avro" and not (self.registry and self.kafka):
            raise ValueError("outputs.format: 'avro' needs [kafka], and [registry] with a url")
        for output in OUTPUTS:
            projected_columns = self.outputs[output].columns or []
            self._require_columns(
                f"outputs.{output}.columns", projected_columns, *self.table.get_column_names().values()
            )
        shareable_topics = {self.get_output_topic(output) for output in OUTPUTS if output != "changes"}
        shareable_topics |= {self.get_keyed_topic(name) for name in self.facts}
        exclusive_topics = [
            self.get_output_topic("changes"),
            *map(self.get_internal_topic, ("shards", "state", "control", "lookups")),
        ]
        exclusive_topics += self.input_topics
        for topic in exclusive_topics:
            if topic in shareable_topics or exclusive_topics.count(topic) > 1:
                raise ValueError(
                    f"topic {topic!r} has two uses. Inputs, `changes` and internal topics cannot be shared"
                )
        return self

    @model_validator(mode="after")
    def _reject_ineffective_settings(self) -> Self:
        if unmet := find_ineffective_settings(self):
            lines = (
                f"{setting} has no effect: it needs {condition}. Remove it" for setting, condition in unmet.items()
            )
            raise ValueError(".\n".join(lines))
        return self

    def _require_columns(self, setting: str, names: list[str], *other_names: str) -> None:
        known_names = [*self.columns, *other_names]
        for name in names:
            if name not in known_names:
                raise ValueError(f"{setting}: {name!r} is not in [columns]. {suggest_name(name, known_names)}")

    def list_fact_inputs(self, fact: Fact, key_column: str) -> list[str]:
        """Return the inputs of `key_column` if it is derived and `fact.key` maps them all, and else its name."""
        column = self.columns[key_column]
        inputs = list_column_fields(column)
        return inputs if column.expr is not None and fact.key.keys() >= set(inputs) else [key_column]

    @property
    def masked_columns(self) -> dict[str, Column]:
        """A joined table's config includes the dimension's, because its input may be the same messages."""
        return self._inherited_masked_columns | {name: column for name, column in self.columns.items() if column.mask}

    def derive_table_config(self, settings: dict[str, Any]) -> Self:
        """Return the config of a joined table, in which `settings` replace the dimension's."""
        table_config = self.model_copy(update=settings)
        table_config._inherited_masked_columns = self.masked_columns
        return table_config

    @property
    def fact_topics(self) -> list[str]:
        return list(dict.fromkeys(fact.topic for fact in self.facts.values() if fact.topic))

    @property
    def source_columns(self) -> dict[str, Column]:
        """The columns that read the source row, and no joined table."""
        return {name: column for name, column in self.columns.items() if column.join is None}

    @property
    def joined_topics(self) -> list[str]:
        """The topics of the joined tables, except those that the source reads too."""
        topics = dict.fromkeys(topic for join in self.joins.values() for topic in join.topics)
        return [topic for topic in topics if topic not in self.source.topics]

    @property
    def event_topics(self) -> list[str]:
        return [*self.source.topics, *self.joined_topics]

    @property
    def input_topics(self) -> list[str]:
        return [*self.event_topics, *self.fact_topics]

    def with_json_outputs(self) -> Self:
        """Return the config for a copy that publishes nothing, since Avro outputs would register schemas."""
        return self.model_copy(update={"outputs": self.outputs.model_copy(update={"format": "json"})})

    def get_snapshot_queries(self) -> dict[str | None, str]:
        """Return the query of each joined table that has one, and last that of the source under None."""
        queries = [*((name, join.query) for name, join in self.joins.items()), (None, self.snapshot.query)]
        return {name: query for name, query in queries if query}

    def get_output_topic(self, output: str) -> str:
        topic = self.outputs[output].topic or output
        if topic in OUTPUTS:
            topic = self.outputs[topic].topic or topic
        return f"{self.name}.{topic}" if topic in OUTPUTS else topic

    def get_fact_column(self, fact: str) -> str:
        return self.facts[fact].column or self.table.surrogate_key

    def get_keyed_topic(self, fact: str) -> str:
        return self.facts[fact].output or f"{self.name}.keyed.{fact}"

    def get_internal_topic(self, kind: str) -> str:
        return f"{self.name}.{kind}"

    def get_output_file(self, topic: str) -> Path:
        """Return the file that holds the messages of `topic` in embedded mode."""
        return self.outputs.dir / f"{topic.removeprefix(f'{self.name}.')}.jsonl"
