from pathlib import Path
from typing import Annotated

import typer

from scd_stream.cli.options import ConfigPath, DryRunFlag, JoinName, JsonFlag, RowsAsOf, parse_time_option


def load_events(
    config_path: ConfigPath,
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Change events. - is standard input.")],
    as_of: RowsAsOf = None,
    join: JoinName = None,
    dry_run: DryRunFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Apply change events from files.

    If it is interrupted, run it again to resume from the last commit.

    Example: scd-stream load customer.toml events.jsonl
    """
    from scd_stream.cli.display import open_progress_bar, print_summary
    from scd_stream.config import load_config
    from scd_stream.jobs.failures import record_failure
    from scd_stream.jobs.load import load_files
    from scd_stream.jobs.session import open_dimension

    config = load_config(config_path)
    as_of_micros = parse_time_option(as_of, "--as-of", config)
    with (
        record_failure(config, "load", [file.name for file in files], as_of_micros, dry_run=dry_run),
        open_dimension(config, write=True, dry_run=dry_run) as backend,
        open_progress_bar() as progress,
    ):
        summary = load_files(backend, files, as_of=as_of_micros, join=join, progress=progress)
    print_summary(summary, dry_run=dry_run, as_json=as_json)
