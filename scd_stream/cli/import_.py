from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from scd_stream.cli.options import ConfigPath, DryRunFlag, parse_time_option
from scd_stream.errors import UsageError


def import_rows(
    config_path: ConfigPath,
    file: Annotated[Path | None, typer.Argument(help="The file to import. Default: a database table.")] = None,
    table: Annotated[str | None, typer.Option(help="The table to import. Default: target.table.")] = None,
    url: Annotated[
        str | None, typer.Option(envvar="SCD_IMPORT_URL", help="The database URL. Default: target.url.")
    ] = None,
    as_of: Annotated[
        str | None, typer.Option(metavar="TIME", help="Skip events up to TIME. Default: the rows' latest date.")
    ] = None,
    skip_invalid: Annotated[bool, typer.Option("--skip-invalid", help="Send invalid members to `invalid`.")] = False,
    null_rows_inferred: Annotated[
        bool, typer.Option("--null-rows-inferred", help="Treat rows with only a business key as inferred.")
    ] = False,
    dry_run: DryRunFlag = False,
) -> None:
    """Import an existing dimension, keeping its surrogate keys.

    Must run before the first event is processed. If it is interrupted, run it again.

    Example: scd-stream import customer.toml --table dbo.DimCustomer --dry-run
    """
    from pydantic import SecretStr

    from scd_stream.cli.display import open_progress_bar, print_status, print_summary
    from scd_stream.common.timestamps import format_timestamp
    from scd_stream.config import load_config
    from scd_stream.jobs.failures import record_failure
    from scd_stream.jobs.import_table import ImportSource, import_dimension
    from scd_stream.jobs.session import open_dimension
    from scd_stream.model.observation import MIN_TIME
    from scd_stream.sinks.target_reader import read_target

    config = load_config(config_path)
    as_of_micros, target = parse_time_option(as_of, "--as-of", config), config.target
    if target and target.format != "sql" and not (file or url):
        if table:
            raise UsageError(f'--table needs --url with target.format = "{target.format}". Omit it to read the target.')
        source = ImportSource(null_rows_inferred=null_rows_inferred, read_target=partial(read_target, config))
    else:
        database_url = SecretStr(url) if url else target.url if target else None
        source = ImportSource(file, database_url, table or (target.table if target else ""), null_rows_inferred)
    with (
        record_failure(config, "import", [file.name] if file else [], dry_run=dry_run),
        open_dimension(config, write=True, dry_run=dry_run) as backend,
        open_progress_bar() as progress,
    ):
        result = import_dimension(
            backend,
            source,
            print_status,
            as_of=as_of_micros,
            skip_invalid=skip_invalid,
            check_only=dry_run,
            progress=progress,
        )
    report = result.report
    print_status(f"Read {report.rows:,} rows. {report.members:,} members are valid.")
    if report.rows:
        print_status(f"New surrogate keys start above {report.highest_key}.")
    if result.cutover != MIN_TIME:
        print_status(f"Events up to {format_timestamp(result.cutover)} count as already applied.")
    if result.summary:
        print_summary(result.summary)
    else:
        print_status(
            "This was a dry run. Nothing was changed." if dry_run else "The first worker to start publishes the rows."
        )
