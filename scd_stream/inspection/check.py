"""`check`: validates a config against every system that it names. Read-only."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Literal

from msgspec import Struct

from scd_stream.backends.base import Backend
from scd_stream.backends.factory import is_embedded, open_read_only, require_no_other_mode
from scd_stream.backends.topic_client import TopicClient
from scd_stream.config import Config, DimensionSchema
from scd_stream.engine.joins.messages import name_join_settings, read_table_input
from scd_stream.errors import ScdError
from scd_stream.inspection.check_target import check_target
from scd_stream.inspection.sample_validation import (
    SampleReport,
    validate_file_sample,
    validate_query_sample,
    validate_topic_sample,
)
from scd_stream.jobs.session import get_pending_changes, require_compatible
from scd_stream.model.observation import Values
from scd_stream.schema.versions import build_schema
from scd_stream.serializers.schema_registry import SchemaRegistry, UnknownSchemaError

CheckStatus = Literal["ok", "warning", "failed"]
CheckResult = tuple[CheckStatus, str]


class Finding(Struct):
    subject: str
    result: CheckStatus
    message: str


def run_checks(config: Config, files: list[Path], sample_size: int, join: str | None = None) -> Iterator[Finding]:
    """Yield each check's finding. A failure skips only dependent checks. `files` replace the topics as samples.

    The files hold events of the joined table `join`, or else of the source.
    """
    checker = _Checker(config, sample_size)
    yield Finding("config", "ok", f"{len(config.columns)} columns, keyed by {', '.join(config.business_key)}.")
    if config.registry:
        yield _run_check("registry", checker.check_registry)
    try:
        with open_read_only(config) as backend:
            yield from checker.check_dimension(backend, sample_topics=not files)
    except ScdError as error:
        yield _build_failure("state" if is_embedded(config) else "kafka", error)
    for path in files:
        yield _run_check(path.name, checker.check_file, path, join)
    queries = config.get_snapshot_queries()
    if config.snapshot.url and not queries:
        queries = {None: ""}
    for name, query in queries.items():
        yield _run_check(f"joins.{name}.query" if name else "snapshot", checker.check_snapshot, query, name)
    if config.target:
        yield _run_check("target", checker.check_target)


def _run_check(subject: str, check: Callable[..., CheckResult], *arguments: object) -> Finding:
    try:
        return Finding(subject, *check(*arguments))
    except ScdError as error:
        return _build_failure(subject, error)


def _build_failure(subject: str, error: ScdError) -> Finding:
    return Finding(subject, "failed", str(error).removeprefix(f"{subject}: "))


class _Checker:
    def __init__(self, config: Config, sample_size: int) -> None:
        self._config, self._sample_size = config, sample_size
        self._schemas: list[DimensionSchema] = [build_schema(config)]
        self._identity: str | None = None
        """Empty for a new dimension, and None if it could not be opened."""
        self._sampled_rows: list[Values] = []

    def check_registry(self) -> CheckResult:
        with suppress(UnknownSchemaError):
            SchemaRegistry(self._config).get_by_id(1)
        return "ok", "It answers."

    def check_dimension(self, backend: Backend | None, *, sample_topics: bool) -> Iterator[Finding]:
        dimension = backend.get_dimension() if backend else None
        self._identity = dimension.identity if dimension else ""
        topics = backend.topics if backend else None
        if topics:
            yield from (Finding(*diagnostic) for diagnostic in topics.run_diagnostics())
        if dimension:
            yield _run_check("definition", self._check_recorded_schema, backend)
        else:
            yield _run_check("definition", self._check_new_dimension)
        if topics and sample_topics:
            for topic in [*self._config.source.topics, *self._config.fact_topics]:
                yield _run_check(topic, self._check_topic, topics, topic, None)
            for name, join in self._config.joins.items():
                for topic in join.topics:
                    yield _run_check(f"{topic} (joins.{name})", self._check_topic, topics, topic, name)

    def _check_new_dimension(self) -> CheckResult:
        require_no_other_mode(self._config)
        return "ok", "The dimension is new. The first command that writes records it."

    def _check_recorded_schema(self, backend: Backend) -> CheckResult:
        recorded, (proposed, schema_changes) = backend.get_schemas(), get_pending_changes(backend)
        self._schemas = [*recorded, proposed] if schema_changes else recorded
        require_compatible(schema_changes, migrating=False)
        if self._config.target and backend.local_shards:  # With Kafka, this would restore the whole state.
            with backend.open_state_reader() as state_reader:
                self._sampled_rows += [row.values for row in islice(state_reader.iter_rows(), self._sample_size)]
        if halt_reasons := backend.control.get_halt_reasons():
            return "warning", "\n".join(halt_reasons.values())
        return "ok", f"The config agrees with the recorded number {recorded[-1].version}."

    def _check_topic(self, topics: TopicClient, topic: str, join: str | None) -> CheckResult:
        schema = self._schemas[-1].get_table_schema(join)
        return self._evaluate_sample(
            validate_topic_sample(self._config, topics, schema, topic, self._sample_size), "newest messages", join
        )

    def check_file(self, path: Path, join: str | None) -> CheckResult:
        with read_table_input(self._config, join):
            report = validate_file_sample(
                self._config, self._schemas[-1].get_table_schema(join), path, self._sample_size
            )
        return self._evaluate_sample(report, "first events", join)

    def check_snapshot(self, query: str, join: str | None) -> CheckResult:
        if not (self._config.snapshot.url and query):
            return "failed", "A query needs both snapshot.url and snapshot.query. Set the other too."
        schema = self._schemas[-1].get_table_schema(join)
        return self._evaluate_sample(
            validate_query_sample(self._config, schema, query, self._sample_size), "first rows", join
        )

    def _evaluate_sample(self, report: SampleReport, sample_name: str, join: str | None) -> CheckResult:
        self._sampled_rows += [] if join else report.rows
        if not report.read:
            return "warning", "It is empty, so the columns could not be validated."
        if not report.invalid:
            return "ok", f"The {report.read:,} {sample_name} are valid."
        exceeds_limit = report.invalid > report.read * self._config.source.max_invalid or report.invalid == report.read
        summary = f"Of the {report.read:,} {sample_name}, {report.invalid:,} would be invalid:"
        return "failed" if exceeds_limit else "warning", name_join_settings("\n".join([summary, *report.reasons]), join)

    def check_target(self) -> CheckResult:
        return check_target(self._config, self._schemas, self._identity, self._sampled_rows)
