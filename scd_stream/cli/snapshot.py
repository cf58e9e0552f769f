from pathlib import Path
from typing import Annotated

import typer

from scd_stream.cli.options import ConfigPath, DryRunFlag, JoinName, JsonFlag, parse_time_option
from scd_stream.errors import UsageError


def reconcile_snapshot(
    config_path: ConfigPath,
    file: Annotated[Path | None, typer.Argument(help="A full copy of the source. Default: snapshot.query.")] = None,
    as_of: Annotated[str | None, typer.Option(metavar="TIME", help="The time at which the file was extracted.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Override the limits on deletes and changed rows.")] = False,
    join: JoinName = None,
    dry_run: DryRunFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Reconcile the dimension with a full copy of the source.

    Example: scd-stream snapshot customer.toml customers.csv --as-of 2024-03-01T02:00:00Z
    """
    from scd_stream.cli.display import open_progress_bar, print_summary
    from scd_stream.config import load_config
    from scd_stream.jobs.failures import record_failure
    from scd_stream.jobs.session import open_dimension
    from scd_stream.jobs.snapshot import QUERY_ORIGIN, snapshot_file, snapshot_query

    config = load_config(config_path)
    as_of_micros = parse_time_option(as_of, "--as-of", config)
    if file and as_of_micros is None:
        raise UsageError(f"Give the time when {file.name} was extracted, as in --as-of 2024-03-01T02:00:00Z.")
    if not file and as_of_micros is not None:
        raise UsageError("--as-of applies only to a file. A query uses its database's clock, so omit it.")
    with (
        record_failure(config, "snapshot", [file.name if file else QUERY_ORIGIN], as_of_micros, dry_run=dry_run),
        open_dimension(config, write=True, dry_run=dry_run) as backend,
        open_progress_bar() as progress,
    ):
        if file and as_of_micros is not None:
            summary = snapshot_file(backend, file, as_of_micros, force=force, join=join, progress=progress)
        else:
            summary = snapshot_query(backend, force=force, join=join, progress=progress)
    print_summary(summary, dry_run=dry_run, as_json=as_json)
