from pathlib import Path
from typing import Annotated

import typer

from scd_stream.cli.options import ConfigPath


def back_up_dimension(
    config_path: ConfigPath, file: Annotated[Path, typer.Argument(help="The archive to write.", show_default=False)]
) -> None:
    """Write the dimension's whole state to one archive.

    Workers can keep running. FILE is replaced only by a complete archive.

    Example: scd-stream backup customer.toml customer.backup
    """
    from scd_stream.backup.create import create_backup
    from scd_stream.cli.display import open_progress_bar, print_status
    from scd_stream.config import load_config
    from scd_stream.jobs.session import open_dimension

    with open_dimension(load_config(config_path), migrating=True) as backend, open_progress_bar() as progress:
        manifest = create_backup(backend, file, progress)
    print_status(f"Wrote {manifest.row_count:,} rows of {manifest.member_count:,} members to {file}.")
