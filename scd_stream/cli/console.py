from pathlib import Path
from typing import Annotated

import typer


def run_console(
    config_paths: Annotated[list[Path], typer.Argument(metavar="CONFIG...", help="One TOML file for each dimension.")],
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port on 127.0.0.1. 0 selects a free port.")] = 8470,
) -> None:
    """Serve the read-only web console.

    Finds members and shows their timelines, with throughput, lag, jobs and invalid events.

    Example: scd-stream console customer.toml product.toml
    """
    from scd_stream.config import load_config
    from scd_stream.console.server import serve_console
    from scd_stream.daemon.signals import stop_on_signals

    configs, stop_event = [load_config(path) for path in config_paths], stop_on_signals()
    serve_console(configs, port, stop_event, lambda url: print(f"The console is at {url} until Ctrl-C.", flush=True))
