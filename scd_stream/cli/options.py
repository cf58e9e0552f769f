"""Arguments that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from scd_stream.errors import UsageError

if TYPE_CHECKING:
    from scd_stream.config import Config
    from scd_stream.inspection.row_filter import RowQuery

ConfigPath = Annotated[Path, typer.Argument(metavar="CONFIG", help="The dimension's TOML file.", show_default=False)]
DryRunFlag = Annotated[bool, typer.Option("--dry-run", help="Show what would happen, and change nothing.")]
YesFlag = Annotated[bool, typer.Option("--yes", help="Do not ask for confirmation.")]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
RowsAsOf = Annotated[str | None, typer.Option(metavar="TIME", help="The event time of rows without a time column.")]
JoinName = Annotated[str | None, typer.Option("--join", metavar="NAME", help="Feed this joined table, not the source.")]
FromOffset = Annotated[
    list[str] | None,
    typer.Option(
        metavar="OFFSET", help="The first offset to read: N, PARTITION=N or TOPIC/PARTITION=N. May be repeated."
    ),
]
FromTime = Annotated[str | None, typer.Option(metavar="TIME", help="The first Kafka timestamp to read.")]
WhereOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="COLUMN=VALUE", help="Select rows by a value, or with COLUMN~TEXT by a part of it. May be repeated."
    ),
]
SurrogateKeyOption = Annotated[int | None, typer.Option(metavar="N", help="Select the row with this surrogate key.")]
ValidAtOption = Annotated[str | None, typer.Option(metavar="TIME", help="Select the rows that were valid at TIME.")]


class LogFormat(StrEnum):
    text = "text"
    json = "json"


# The prefix SCD_STREAM_ is reserved for config overrides.
ListenAddress = Annotated[
    str | None,
    typer.Option(
        metavar="[HOST:]PORT",
        envvar="SCD_LISTEN",
        help="Serve /health, /ready and /metrics. A port alone means loopback. Default: no listener.",
    ),
]
LogFormatOption = Annotated[
    LogFormat | None, typer.Option(envvar="SCD_LOG_FORMAT", help="Default: text at a terminal, otherwise json.")
]


def parse_row_query(
    config: Config, key: list[str] | None, where: list[str] | None, surrogate_key: int | None, as_of: str | None
) -> RowQuery:
    from scd_stream.inspection.key_parser import parse_key_arguments
    from scd_stream.inspection.row_filter import Condition, RowQuery, parse_condition

    key_texts = parse_key_arguments(config.business_key, key) if key else {}
    conditions = [Condition(column, text) for column, text in key_texts.items()]
    conditions += [parse_condition(list(config.columns), argument) for argument in where or ()]
    return RowQuery(conditions, surrogate_key, parse_time_option(as_of, "--as-of", config))


def parse_time_option(text: str | None, option: str, config: Config) -> int | None:
    """Return epoch microseconds. A time without a UTC offset is read in `source.timezone`."""
    from scd_stream.common.timestamps import to_micros
    from scd_stream.values.converters import ConversionError
    from scd_stream.values.temporal import build_timestamp_parser

    try:
        return None if text is None else to_micros(build_timestamp_parser(config.source.timezone)(text))
    except ConversionError:
        raise UsageError(f"{option}: {text!r} is not a time. Write one such as 2024-03-01T09:00:00Z.") from None
