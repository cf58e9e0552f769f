from pathlib import Path
from typing import Annotated

import typer

from scd_stream.cli.options import ConfigPath


def restore_dimension(
    config_path: ConfigPath,
    file: Annotated[Path, typer.Argument(help="The archive to read.", show_default=False)],
    next_key: Annotated[
        int | None,
        typer.Option(
            metavar="KEY",
            help="The first new surrogate key, which must be above every published one. Default: a safe one.",
        ),
    ] = None,
) -> None:
    """Create the dimension from a backup.

    CONFIG may have another name, shard count, cluster or mode. If it is interrupted, run it again.

    Example: scd-stream restore customer.toml customer.backup
    """
    from scd_stream.backup.restore import restore_backup
    from scd_stream.cli.display import open_progress_bar, print_status
    from scd_stream.common.timestamps import format_timestamp
    from scd_stream.config import load_config

    config = load_config(config_path)
    with open_progress_bar() as progress:
        result = restore_backup(config, file, next_key=next_key, progress=progress)
    manifest = result.manifest
    print_status(
        f"Restored {manifest.row_count:,} rows of {manifest.member_count:,} members to {config.shards} shards, "
        f"from the backup of {manifest.name} at {format_timestamp(manifest.time)}."
    )
    print_status(f"New surrogate keys start at {result.next_key}.")
    for notice in result.notices:
        print_status(notice)
