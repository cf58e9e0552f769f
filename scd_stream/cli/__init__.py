"""The `scd-stream` command. Each subcommand imports its dependencies when it runs, which keeps startup fast."""

import atexit
import gc
import logging
import os
import sys
from typing import Annotated

import typer

from scd_stream.cli import (
    apply,
    backup,
    check,
    console,
    drop,
    erase,
    explain,
    export,
    import_,
    init,
    load,
    migrate,
    replay,
    resolve,
    restore,
    retention,
    run,
    schema,
    snapshot,
    status,
    verify,
)
from scd_stream.common.os_resources import raise_descriptor_limit
from scd_stream.errors import ScdError

app = typer.Typer(
    help="Keep slowly changing dimensions up to date from change events.",
    epilog=(
        "Exit codes: 0 success; 1 failure; 2 invalid argument, config or file, with nothing changed; "
        "3 stopped by a safety check."
    ),
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command("init")(init.generate_config)
app.command("check")(check.check_config)
app.command("run")(run.run_daemon)
app.command("status")(status.show_status)
app.command("load")(load.load_events)
app.command("snapshot")(snapshot.reconcile_snapshot)
app.command("import")(import_.import_rows)
app.command("resolve")(resolve.resolve_fact_file)
app.command("replay")(replay.replay_events)
app.command("migrate")(migrate.migrate_config)
app.command("export")(export.export_rows)
app.command("backup")(backup.back_up_dimension)
app.command("restore")(restore.restore_dimension)
app.command("drop")(drop.drop_dimension)
app.command("apply")(apply.apply_changes)
app.command("verify")(verify.verify_target)
# A negative key looks like an option.
app.command("explain", context_settings={"ignore_unknown_options": True})(explain.explain_key)
app.command("erase", context_settings={"ignore_unknown_options": True})(erase.erase_members)
app.command("retention")(retention.set_retention)
app.command("console")(console.run_console)
app.command("schema")(schema.print_schemas)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"scd-stream {version('scd-stream')}")
        raise typer.Exit


@app.callback()
def _handle_global_options(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_show_version)] = False,
) -> None:
    # The umask also covers the files of RocksDB, SQLite and DuckDB. A config or a schema holds no row values.
    if context.invoked_subcommand not in ("init", "schema"):
        previous_umask = os.umask(0o077)
        context.call_on_close(lambda: os.umask(previous_umask))


def main() -> None:
    # Batches hold many short-lived objects and no cycles, so frequent collections only cost time.
    gc.set_threshold(200_000, 20, 100)
    atexit.register(gc.freeze)  # The interpreter's last collection would only free memory that the exit frees.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's threads spin on every core, and nothing uses them.
    raise_descriptor_limit()
    logging.basicConfig(format="%(message)s", level=logging.WARNING)
    try:
        _run_app()
    except SystemExit as exit_request:
        if "confluent_kafka" not in sys.modules or not isinstance(exit_request.code, int):
            raise
        # Destroying a Kafka client with a request in flight can block the interpreter's finalization indefinitely.
        try:
            sys.stdout.flush()
        except OSError:
            os._exit(exit_request.code or 1)
        os._exit(exit_request.code)


def _run_app() -> None:
    try:
        app(prog_name="scd-stream")
    except ScdError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Otherwise the flush at exit raises too.
        sys.exit(1)
