"""Applies several dimensions and their fact tables in one process."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from functools import partial
from operator import methodcaller
from threading import Event
from typing import TYPE_CHECKING

from scd_stream.backends.factory import is_embedded
from scd_stream.config import Column, Config
from scd_stream.config.facts import KeyColumnNames
from scd_stream.errors import UsageError
from scd_stream.sinks.fact_base import DimensionReference, FactTable
from scd_stream.sinks.registry import require_target
from scd_stream.sinks.runner import SinkMetrics, retry_on_outage, run_sink

if TYPE_CHECKING:
    from scd_stream.sinks.fact_runner import FactTableRunner

StarMetrics = dict[str, SinkMetrics]
"""By the name of a dimension or of a fact table."""


def plan_fact_tables(configs: list[Config]) -> list[FactTable]:
    """Combine the `[facts]` sections that name one table. Raises UsageError if they contradict each other."""
    for name, count in Counter(config.name for config in configs).items():
        if count > 1:
            raise UsageError(f"Two configs have the name {name!r}. Pass each dimension once.")
    references: defaultdict[tuple[str, str], list[DimensionReference]] = defaultdict(list)
    for config in configs:
        url = require_target(config).url.get_secret_value()
        for name, fact in config.facts.items():
            if fact.table:
                references[url, fact.table].append(DimensionReference(config, name))
    return [_combine_references(table, group) for (_, table), group in references.items()]


def _describe_reference(reference: DimensionReference) -> str:
    return f"facts.{reference.name} of {reference.config.name}"


def _combine_references(table: str, references: list[DimensionReference]) -> FactTable:
    references = list(_sort_by_topic(table, references))
    first, columns = references[0], dict[str, Column]()
    for reference in references:
        fact, section = reference.fact, _describe_reference(reference)
        if fact.primary_key != first.fact.primary_key:
            raise UsageError(
                f"{table}: {section} has the primary key {fact.primary_key}, and {_describe_reference(first)} has "
                f"{first.fact.primary_key}. Give both the same."
            )
        for name, column in fact.get_columns(reference.config.source.time_unit).items():
            if columns.setdefault(name, column) != column:
                raise UsageError(f"{table}: {section} defines the column {name!r} differently. Use the same settings.")
    key_names = [name for reference in references for name in KeyColumnNames.from_key(reference.column)]
    for name, count in Counter(name.lower() for name in (*columns, *key_names)).items():
        if count > 1:
            raise UsageError(f"{table}: {name!r} names two columns. Give each dimension's facts their own `column`.")
    topic = None if is_embedded(first.config) else first.fact.topic
    return FactTable(table, first.fact.primary_key, columns, topic, references)


def _sort_by_topic(table: str, references: list[DimensionReference]) -> Iterator[DimensionReference]:
    """Yield the readers of the fact topic, and then each reader of an earlier one's keyed topic."""
    keyed_topics = {reference.config.get_keyed_topic(reference.name) for reference in references}
    roots = [reference for reference in references if reference.fact.topic not in keyed_topics] or references
    topics, remaining = {roots[0].fact.topic}, list(references)
    while remaining:
        reference = next((reference for reference in remaining if reference.fact.topic in topics), None)
        if not reference or is_embedded(reference.config) != is_embedded(roots[0].config):
            raise UsageError(
                f"{table}: {_describe_reference(reference or remaining[0])} and {_describe_reference(roots[0])} read "
                "different facts. Give both the same `topic` and [kafka]."
            )
        remaining.remove(reference)
        topics.add(reference.config.get_keyed_topic(reference.name))
        yield reference


def run_star(configs: list[Config], tables: list[FactTable], stop_event: Event, metrics: StarMetrics) -> None:
    """Run each dimension and each fact topic in a thread, until `stop_event` is set or one of them fails."""

    tasks: list[Callable[[], object]] = [
        *(partial(run_sink, config, False, stop_event, metrics[config.name]) for config in configs),
        *(
            partial(_run_facts, table, methodcaller("run"), False, stop_event, metrics)
            for table in tables
            if table.topic
        ),
    ]
    with ThreadPoolExecutor(len(tasks)) as executor:
        futures = [executor.submit(task) for task in tasks]
        wait(futures, return_when=FIRST_EXCEPTION)
        stop_event.set()
    for future in futures:
        future.result()


def drain_star(configs: list[Config], tables: list[FactTable], stop_event: Event, metrics: StarMetrics) -> None:
    """Apply the dimensions' changes, and the facts that the workers of all their dimensions have processed."""
    tables = [table for table in tables if table.topic]
    end_offsets = [_run_facts(table, methodcaller("find_keyed_offsets"), True, stop_event, metrics) for table in tables]
    for config in configs:
        run_sink(config, True, stop_event, metrics[config.name])
    for table, offsets in zip(tables, end_offsets, strict=True):
        _run_facts(table, methodcaller("run", offsets), True, stop_event, metrics)


def _run_facts[T](
    table: FactTable, operation: Callable[[FactTableRunner], T], drain: bool, stop_event: Event, metrics: StarMetrics
) -> T | None:
    from scd_stream.sinks.fact_runner import open_fact_runner

    def run_operation() -> T:
        with open_fact_runner(table, stop_event, metrics[table.name]) as runner:
            return operation(runner)

    return retry_on_outage(run_operation, drain, stop_event, metrics[table.name])
