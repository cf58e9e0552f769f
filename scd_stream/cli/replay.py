from pathlib import Path
from typing import Annotated

import typer

from scd_stream.cli.options import (
    ConfigPath,
    DryRunFlag,
    FromOffset,
    FromTime,
    JoinName,
    JsonFlag,
    RowsAsOf,
    parse_time_option,
)
from scd_stream.errors import UsageError


def replay_events(
    config_path: ConfigPath,
    files: Annotated[list[Path] | None, typer.Argument(metavar="[FILE]...", help="Default: the source topics.")] = None,
    from_offset: FromOffset = None,
    to_offset: Annotated[list[str] | None, typer.Option(metavar="OFFSET", help="The last offset to read.")] = None,
    from_time: FromTime = None,
    to_time: Annotated[str | None, typer.Option(metavar="TIME", help="The last Kafka timestamp to read.")] = None,
    invalid: Annotated[bool, typer.Option("--invalid", help="Read the events in the `invalid` output.")] = False,
    as_of: RowsAsOf = None,
    join: JoinName = None,
    dry_run: DryRunFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Backfill history from a range of the source, or from files.

    Rows keep their surrogate keys, and workers can keep running. If it is interrupted, run it again to resume.

    Example: scd-stream replay customer.toml --from-time 2024-03-01 --to-time 2024-03-08
    """
    from scd_stream.backends.factory import is_embedded
    from scd_stream.backends.topic_client import OffsetBound
    from scd_stream.cli.display import open_progress_bar, print_summary
    from scd_stream.config import load_config
    from scd_stream.jobs.failures import record_failure
    from scd_stream.jobs.load import load_files, replay_invalid_file
    from scd_stream.jobs.replay import replay_topics
    from scd_stream.jobs.session import open_dimension

    config = load_config(config_path)
    has_range = bool(from_offset or to_offset or from_time or to_time)
    if files and (has_range or invalid):
        raise UsageError("Give files, or a range or --invalid, not both.")
    if is_embedded(config) and (has_range or not (files or invalid)):
        raise UsageError("Offsets and times need a [kafka] table. Without one, give files or --invalid.")
    as_of_micros = parse_time_option(as_of, "--as-of", config)
    with (
        record_failure(config, "replay", [file.name for file in files or ()], as_of_micros, dry_run=dry_run),
        open_dimension(config, write=True, dry_run=dry_run) as backend,
        open_progress_bar() as progress,
    ):
        if files:
            summary = load_files(backend, files, as_of=as_of_micros, replaying=True, join=join, progress=progress)
        elif backend.topics is None:
            summary = replay_invalid_file(backend, as_of_micros, progress, join)
        else:
            start_bound = OffsetBound(from_offset or [], parse_time_option(from_time, "--from-time", config))
            end_bound = OffsetBound(to_offset or [], parse_time_option(to_time, "--to-time", config))
            summary = replay_topics(backend, start_bound, end_bound, invalid=invalid, join=join, progress=progress)
    print_summary(summary, dry_run=dry_run, as_json=as_json)
