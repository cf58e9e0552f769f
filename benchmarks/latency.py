"""From a commit in Postgres to the row in the table, through Debezium, Kafka, a worker and `apply`.

Every event makes a version, so each has a row to wait for. Nothing polls: both ends are Postgres's own commit
times, and Debezium's part ends when the broker appends the event.
"""

import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import count, islice
from pathlib import Path
from random import Random
from statistics import quantiles
from typing import Any

import msgspec
import psycopg

from benchmarks import model, stream, table, warehouse
from benchmarks.broker import Broker
from benchmarks.generator import Change, RowGenerator
from benchmarks.options import add_count
from benchmarks.programs import find_scd_stream
from benchmarks.stream_implementations import Job, build_scd_stream_command, write_config
from benchmarks.table import CUSTOMER
from benchmarks.usage import Usage
from testbed import Debezium, Postgres
from testbed.process import Process

_SQL_TYPES = {"string": "text", "decimal": "numeric(12,2)", "timestamp": "timestamptz"}
_NAMES = [column.name for column in CUSTOMER]
_UPSERT = (
    "insert into customers select * from json_populate_recordset(null::customers, %s::json) on conflict (id) do update "
    f"set {', '.join(f'{name} = excluded.{name}' for name in _NAMES[1:])}"
)
_ARRIVALS_QUERY = """select (extract(epoch from valid_from) * 1e6)::bigint,
    (extract(epoch from pg_xact_commit_timestamp(added_by::xid)) * 1e6)::bigint from dim_customer"""


def add_options(parser: ArgumentParser, names: list[str]) -> None:
    add_count(parser, "--rate", 2000, "events a second")
    add_count(parser, "--seconds", 30)
    add_count(parser, "--warm-up", 20, "untimed seconds")
    add_count(parser, "--members", 20_000)
    add_count(parser, "--transaction", 10, "events in a source transaction")
    add_count(parser, "--poll", 10, "the connector's poll.interval.ms, whose default in Debezium is 500")
    add_count(parser, "--idle", 10, "seconds for which the idle worker is sampled")


def run(options: Namespace, directory: Path) -> None:
    if not options.transaction <= min(options.members, options.rate // 2):
        raise ArgumentTypeError("--transaction cannot exceed --members, or half of --rate")
    warm_up_count = options.transaction + options.rate * options.warm_up // options.transaction * options.transaction
    rows = list(islice(_generate_versions(options.members), warm_up_count + options.rate * options.seconds))
    with ExitStack() as stack:
        postgres = stack.enter_context(Postgres(directory))
        database = stack.enter_context(_create_source_table(postgres))
        kafka = stack.enter_context(stream.start_kafka(directory))
        broker, settings = Broker(kafka.client_settings), warehouse.format_target(postgres, "dim_customer")
        connector_settings = {"poll.interval.ms": options.poll, "decimal.handling.mode": "string"}
        connector = Debezium(directory, kafka, postgres, ["customers"], settings=connector_settings)
        job = Job(
            "customer", kafka.bootstrap, connector.topics[0], stream.PARTITIONS, 1, False, CUSTOMER, directory, settings
        )
        broker.create_topics([job.source], 1)
        commands = {
            "worker": build_scd_stream_command(job),
            "apply": [find_scd_stream(), "apply", write_config(job)],
        }
        stack.enter_context(connector)
        worker, applier = (
            Process(command, directory / f"{name}.log", cwd=directory) for name, command in commands.items()
        )
        for process in (worker, applier):
            stack.callback(process.stop, kill=True)

        def write_and_wait(start: int, stop: int) -> float:
            seconds = _write_rows(database, rows[start:stop], options.rate, options.transaction)
            applier.wait_until(lambda: database.execute("select count(*) from dim_customer").fetchone() == (stop,))
            return seconds

        applier.wait_until(lambda: database.execute("select to_regclass('dim_customer')").fetchone() != (None,))
        write_and_wait(0, options.transaction)
        database.execute("alter table dim_customer add added_by xid8 default pg_current_xact_id()")
        seconds = write_and_wait(options.transaction, len(rows))

        sent = [
            (_get_commit_time(each.value()), each.timestamp()[1] * 1000) for each in broker.read_messages(job.source)
        ]
        table.require_equal("Debezium's events", len(sent), len(rows))
        changes = [Change(committed, "u", row) for (committed, _), row in zip(sent, rows, strict=True)]
        warehouse.check_table(postgres, "dim_customer", CUSTOMER, model.compute_rows(CUSTOMER, changes))
        print(
            f"{len(rows) - warm_up_count:,} events timed, "
            f"at {(len(rows) - options.transaction) / seconds:,.0f} a second"
        )
        _print_percentiles(sent[warm_up_count:], database.execute(_ARRIVALS_QUERY).fetchall())
        _measure_idle({"worker": worker, "apply": applier}, options.idle)


def _generate_versions(members: int) -> Iterator[tuple[Any, ...]]:
    """Update the members round-robin, since two changes in one transaction would make one version."""
    customers, rows = RowGenerator(CUSTOMER, Random(1)), {}
    for number in count():
        key = number % members + 1
        rows[key] = customers.change_row(rows[key], 2) if key in rows else customers.create_row(key)
        yield rows[key]


def _create_source_table(postgres: Postgres) -> psycopg.Connection:
    columns = ", ".join(f"{column.name} {_SQL_TYPES.get(column.type, column.type)}" for column in CUSTOMER)
    with psycopg.connect(postgres.url(), autocommit=True) as database:
        database.execute(f"create table customers ({columns}, primary key (id))")
        database.execute("alter system set track_commit_timestamp = on")
    postgres.restart()
    return psycopg.connect(postgres.url(), autocommit=True)


def _write_rows(database: psycopg.Connection, rows: list[tuple[Any, ...]], rate: int, size: int) -> float:
    """Write at a fixed rate, so that a stall does not lower the load. Return the elapsed seconds."""
    start = time.monotonic()
    for offset in range(0, len(rows), size):
        batch = msgspec.json.encode([dict(zip(_NAMES, row, strict=True)) for row in rows[offset : offset + size]])
        time.sleep(max(start + (offset + size) / rate - time.monotonic(), 0))
        database.execute(_UPSERT, [batch.decode()])
    return time.monotonic() - start


def _get_commit_time(event: bytes) -> int:
    return msgspec.json.decode(event)["source"]["ts_us"]


def _print_percentiles(sent: list[tuple[int, int]], arrivals: list[tuple[int, int]]) -> None:
    """Each tuple is (source commit time, later time). A transaction arrives when its last row does."""
    arrived = dict(sorted(arrivals))
    for label, latencies in {
        "commit to Kafka (Debezium)": [appended - committed for committed, appended in sent],
        "Kafka to table (scd-stream)": [arrived[committed] - appended for committed, appended in sent],
        "commit to table": [arrived[committed] - committed for committed, _ in sent],
    }.items():
        percentiles = quantiles(latencies, n=100, method="inclusive")
        summary = {"p50": percentiles[49], "p99": percentiles[98], "max": max(latencies)}
        print(f"{label:30}" + "   ".join(f"{name} {latency / 1000:6,.0f} ms" for name, latency in summary.items()))


def _measure_idle(processes: dict[str, Process], seconds: int) -> None:
    time.sleep(1)  # for the last commits to end
    usages = {name: Usage([process.pid]) for name, process in processes.items()}
    before = {}
    for name, usage in usages.items():
        usage.sample()
        before[name] = usage.cpu_seconds
    time.sleep(seconds)
    for name, usage in usages.items():
        table.require_equal(f"the exit code of {name}", processes[name].exit_code(), None)
        usage.sample()
        share = (usage.cpu_seconds - before[name]) / seconds
        print(f"idle {name:25}{share:.1%} of a core, {usage.resident_megabytes:,.0f} MB resident")
