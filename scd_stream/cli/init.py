import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from scd_stream.errors import UsageError

if TYPE_CHECKING:
    from scd_stream.inference.questions import Question


class DateOrder(StrEnum):
    dmy = "dmy"
    mdy = "mdy"


def _is_interactive() -> bool:
    return bool(sys.stdin) and sys.stdin.isatty() and sys.stderr.isatty()


def _prompt_user(questions: list[Question]) -> list[str]:
    texts = (f"{question.problem}\n{question.option} ({', '.join(question.choices):.500})" for question in questions)
    return [typer.prompt(text, err=True).strip() for text in texts]


def generate_config(
    config_path: Annotated[Path, typer.Argument(metavar="CONFIG", help="The TOML file to write.")],
    file: Annotated[Path | None, typer.Argument(help="A sample: events, source rows or a dimension.")] = None,
    topic: Annotated[str | None, typer.Option(help="Sample this topic's newest messages.")] = None,
    kafka: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="The bootstrap servers.")] = None,
    registry: Annotated[str | None, typer.Option(metavar="URL", help="The schema registry, for Avro.")] = None,
    table: Annotated[str | None, typer.Option(help="Sample this table, or type a file or topic by it.")] = None,
    url: Annotated[str | None, typer.Option(envvar="SCD_IMPORT_URL", help="The database URL of --table.")] = None,
    name: Annotated[str | None, typer.Option(help="The dimension's name. Default: CONFIG's file name.")] = None,
    key: Annotated[list[str] | None, typer.Option(help="A business key column. May be repeated.")] = None,
    types: Annotated[
        list[str] | None,
        typer.Option("--type", metavar="COLUMN=TYPE", help="Such as born=date or price=decimal:2. May be repeated."),
    ] = None,
    source_table: Annotated[
        list[str] | None, typer.Option(help="source.tables, for a sample with several tables. May be repeated.")
    ] = None,
    existing: Annotated[
        bool | None, typer.Option("--existing/--new", help="Whether the sample is a dimension. Default: detected.")
    ] = None,
    encoding: Annotated[str | None, typer.Option(help="files.encoding, for a CSV file that is not UTF-8.")] = None,
    date_order: Annotated[
        DateOrder | None, typer.Option(help="files.date_order, for ambiguous dates in a file.")
    ] = None,
    decimal_mark: Annotated[str | None, typer.Option(help="files.decimal_mark, if no cell determines it.")] = None,
    null: Annotated[list[str] | None, typer.Option(help="A value of files.null, or `none`. May be repeated.")] = None,
    sheet: Annotated[str | None, typer.Option(help="files.sheet, for a workbook with several sheets.")] = None,
    rows: Annotated[int, typer.Option(min=1, help="The number of rows or messages to sample.")] = 50_000,
) -> None:
    """Generate a commented config from a file, topic or table.

    Infers the column types, the business key and a dimension's metadata columns, and validates the sample
    against them. Asks on a terminal what the sample leaves open, and otherwise fails with the option to pass.
    Never overwrites a file or writes a password. Pass Kafka's credentials in environment variables
    such as SCD_STREAM_KAFKA__SASL_PASSWORD.

    \b
    Examples:
      scd-stream init customer.toml customers.csv
      scd-stream init customer.toml --topic shop.public.customers --kafka localhost:9092
      scd-stream init customer.toml --table dim_customer --url postgresql://localhost/warehouse
    """
    import shlex

    from pydantic import SecretStr

    from scd_stream.cli.display import print_status
    from scd_stream.config.source_formats import FORMAT_TRAITS
    from scd_stream.inference.generate import InitRequest, write_config

    if (file and topic) or not (file or topic or table):
        raise UsageError("Give one sample: a file, or --topic with --kafka, or --table with --url.")
    if table and not url:
        raise UsageError("--table needs its database. Add --url, or set SCD_IMPORT_URL.")
    if topic and existing:
        raise UsageError("--existing is for a file or a table, which `import` reads. Leave it out.")
    if file and (str(file) == "-" or file.is_fifo()):
        raise UsageError("The sample is read twice, so it cannot be a pipe. Save it to a file.")
    if registry and "@" in registry:
        raise UsageError("--registry: leave the password out, and set SCD_STREAM_REGISTRY__BASIC_AUTH_USER_INFO.")
    overrides: dict[str, dict[str, object]] = {
        "kafka": {"bootstrap.servers": kafka},
        "registry": {"url": registry},
        "files": {
            "encoding": encoding,
            "date_order": date_order and date_order.value,
            "decimal_mark": decimal_mark,
            "null": null,
            "sheet": sheet,
        },
    }
    sections = {
        section: {setting: value for setting, value in settings.items() if value}
        for section, settings in overrides.items()
    }
    database = SecretStr(url) if table and url else None
    request = InitRequest(
        config_path, name or config_path.stem, file, topic, table, database, rows, key or [], existing, sections
    )
    request.types, request.source_tables = types or [], source_table or []
    if _is_interactive():
        request.prompt = _prompt_user
    result = write_config(request)
    config, kind = result.config, "an existing dimension" if result.is_existing else "a source"
    print_status(f"Wrote {config_path} from {result.row_count:,} rows of {kind}.")
    print_status(f"It has {len(config.columns)} columns, keyed by {', '.join(config.business_key)}.")
    for warning in result.warnings:
        print_status(f"warning: {warning}")
    has_event_time = config.source.time or FORMAT_TRAITS[config.source.format].has_envelope
    has_events = file and (has_event_time or config.source.delete_when)
    next_command = "import" if result.is_existing else "run" if topic else "load" if has_events else "snapshot"
    time_arguments = ["--as-of", "TIME"] if file and not (result.is_existing or has_event_time) else []
    command = shlex.join(
        ["scd-stream", next_command, str(config_path), *([str(file)] if file else []), *time_arguments]
    )
    print_status(f"Check the key, and each column's type and scd. Then: {command}")
