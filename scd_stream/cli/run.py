import sys
from pathlib import Path
from typing import Annotated

import typer

from scd_stream.cli.options import FromOffset, FromTime, ListenAddress, LogFormatOption, parse_time_option


def run_daemon(
    config_paths: Annotated[list[Path], typer.Argument(metavar="CONFIG...", help="One TOML file for each dimension.")],
    drain: Annotated[bool, typer.Option("--drain", help="Exit when the lag is zero.")] = False,
    workers: Annotated[int, typer.Option(min=1, help="The number of worker processes.")] = 1,
    from_offset: FromOffset = None,
    from_time: FromTime = None,
    skip_lost: Annotated[bool, typer.Option("--skip-lost", help="Skip unread offsets that Kafka has deleted.")] = False,
    listen: ListenAddress = None,
    log_format: LogFormatOption = None,
    index: Annotated[int, typer.Option(hidden=True)] = 0,
    parent: Annotated[int | None, typer.Option(hidden=True)] = None,
    listen_fd: Annotated[int | None, typer.Option(hidden=True)] = None,
) -> None:
    """Run the workers that consume change events from Kafka.

    Workers on any number of machines share the partitions. A new dimension starts at the beginning of its source
    topics, or at --from-offset or --from-time. A dimension that halts or fails does not stop the others. On SIGTERM
    the process exits within 30 seconds.

    Example: scd-stream run customer.toml product.toml --workers 4 --listen 9464
    """
    import socket

    from scd_stream.backends.topic_client import OffsetBound
    from scd_stream.config import load_config
    from scd_stream.daemon.dimension import WorkerOptions
    from scd_stream.daemon.endpoints import open_listener
    from scd_stream.daemon.logs import configure_logging
    from scd_stream.daemon.supervisor import supervise_workers
    from scd_stream.daemon.worker import run_worker

    configs = [load_config(path) for path in config_paths]
    start = OffsetBound(from_offset or [], parse_time_option(from_time, "--from-time", configs[0]))
    with configure_logging(log_format, None if parent is None else index):
        listener = socket.socket(fileno=listen_fd) if listen_fd else open_listener(listen) if listen else None
        if workers > 1 and parent is None:
            exit_code = supervise_workers(sys.argv[1:], workers, listener)
        else:
            exit_code = run_worker(configs, WorkerOptions(drain, start, skip_lost, index), parent, listener)
    raise typer.Exit(exit_code)
