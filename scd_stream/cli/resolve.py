import sys
from pathlib import Path
from typing import Annotated

import typer

from scd_stream.cli.options import ConfigPath


def resolve_fact_file(
    config_path: ConfigPath,
    name: Annotated[str, typer.Argument(help="The NAME of the config's [facts.NAME] table.")],
    file: Annotated[Path, typer.Argument(help="The facts. - is standard input.")],
) -> None:
    """Add to each fact the surrogate key valid at its time.

    Prints the facts as JSON Lines. Unknown members get an inferred row. To write them to a fact
    table instead, use `apply --facts`.

    Example: scd-stream resolve customer.toml orders orders.csv > keyed.jsonl
    """
    from scd_stream.cli.display import open_progress_bar, print_summary
    from scd_stream.config import load_config
    from scd_stream.jobs.failures import record_failure
    from scd_stream.jobs.resolve import resolve_facts
    from scd_stream.jobs.session import open_dimension

    config = load_config(config_path)
    with (
        record_failure(config, "resolve", [file.name]),
        open_dimension(config, write=True) as backend,
        open_progress_bar() as progress,
    ):
        summary = resolve_facts(backend, name, file, sys.stdout.buffer, progress)
    print_summary(summary)
