import logging
import sys
import threading
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from scd_stream.cli.options import ListenAddress, LogFormatOption
from scd_stream.errors import ScdError


def apply_changes(
    config_paths: Annotated[
        list[Path], typer.Argument(metavar="CONFIG...", help="The TOML file of each dimension.", show_default=False)
    ],
    drain: Annotated[
        bool, typer.Option("--drain", help="Exit when the lag is zero. Implied in embedded mode.")
    ] = False,
    facts: Annotated[
        tuple[str, Path] | None,
        typer.Option(metavar="NAME FILE", help="Also write the facts in FILE to the table of [facts.NAME], and exit."),
    ] = None,
    listen: ListenAddress = None,
    log_format: LogFormatOption = None,
) -> None:
    """Write dimensions and facts to their target tables.

    Creates the tables, or uses existing ones. With Kafka, it runs until SIGTERM.

    Example: scd-stream apply customer.toml product.toml
    """
    from scd_stream.backends.factory import is_embedded
    from scd_stream.cli.display import print_summary
    from scd_stream.config import load_config
    from scd_stream.daemon.apply_monitor import ApplyMonitor
    from scd_stream.daemon.endpoints import open_listener, serve_endpoints
    from scd_stream.daemon.logs import configure_logging
    from scd_stream.daemon.signals import stop_on_signals
    from scd_stream.sinks.runner import SinkMetrics
    from scd_stream.sinks.star import drain_star, plan_fact_tables, run_star

    configs = list(map(load_config, config_paths))
    tables, fact_file = plan_fact_tables(configs), None
    metrics = {config.name: SinkMetrics() for config in configs}
    fact_metrics = {table.name: SinkMetrics() for table in tables if table.topic}
    if facts:
        from scd_stream.sinks.fact_files import FactFile

        fact_file = FactFile(tables, *facts)
    is_foreground = bool(facts) or all(map(is_embedded, configs))
    drain, stop_event = drain or is_foreground, threading.Event() if is_foreground else stop_on_signals()
    uses_logging, fact_count = bool(log_format) or not drain, 0
    with (
        configure_logging(log_format) if uses_logging else nullcontext(),
        serve_endpoints(open_listener(listen) if listen else None, ApplyMonitor(metrics | fact_metrics)),
    ):
        if fact_file:
            fact_file.infer_members(print_summary)
        (drain_star if drain else run_star)(configs, tables, stop_event, metrics | fact_metrics)
        if fact_file:
            fact_count = fact_file.write_facts()
        if drain and stop_event.is_set():
            raise ScdError("Stopped before the table had caught up. Run the command again to resume.")
    message_count = sum(entry.messages for entry in metrics.values())
    row_count = sum(entry.reloaded_rows for entry in metrics.values())
    summary = f"Applied {message_count:,} messages, and {row_count:,} rows from the state."
    if fact_file or fact_metrics:
        summary += f" Applied {fact_count + sum(entry.messages for entry in fact_metrics.values()):,} facts."
    if uses_logging:
        logging.getLogger(__name__).info("%s", summary)
    else:
        print(summary, file=sys.stderr)
