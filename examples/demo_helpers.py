"""What both demos need: running the command, and printing a table."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

COMMAND = [sys.executable, "-m", "scd_stream"]


def run_scd_stream(directory: Path, *arguments: str) -> None:
    print(f"\n$ scd-stream {' '.join(arguments)}", flush=True)
    subprocess.run([*COMMAND, *arguments], cwd=directory, check=True)


def print_query(connection, query: str) -> None:
    cursor = connection.execute(query)
    names: Sequence[str] = [column[0] for column in cursor.description]
    table = Table(*names, box=box.SIMPLE_HEAD)
    for row in cursor.fetchall():
        table.add_row(*("" if value is None else str(value) for value in row))
    Console(width=120, markup=False).print(table)
