from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from scd_stream.cli.options import ConfigPath, JsonFlag

if TYPE_CHECKING:
    from scd_stream.sinks.verify import VerificationReport

_DIFFERENCE_DESCRIPTIONS = {
    "missing": "is missing from the table",
    "extra": "is in the table, and not in the state",
    "repeated": "is in the table more than once",
    "overlap": "overlaps an earlier row of its member",
}


def verify_target(
    config_path: ConfigPath,
    mend: Annotated[bool, typer.Option("--mend", help="Rewrite the rows that differ from the state.")] = False,
    as_json: JsonFlag = False,
    limit: Annotated[int, typer.Option(min=0, help="The maximum number of differences to list. All are counted.")] = 20,
    wait: Annotated[
        float | None,
        typer.Option(
            min=0, help="Seconds to wait for `apply` to advance a lagging table. Default: 5, plus two commit intervals."
        ),
    ] = None,
) -> None:
    """Compare the [target] table with the dimension's state.

    Also checks the table's validity intervals, and the keys in its fact tables. Workers and `apply` can keep running.
    Exits 1 if it finds differences, unless --mend is given.

    Example: scd-stream verify customer.toml --mend
    """
    import msgspec

    from scd_stream.config import load_config
    from scd_stream.sinks.verify import verify_sink

    report = verify_sink(load_config(config_path), mend, limit, wait)
    print(msgspec.json.encode(report).decode() if as_json else "\n".join(_format_report(report)))
    raise typer.Exit(0 if report.is_consistent or mend else 1)


def _format_report(report: VerificationReport) -> Iterator[str]:
    yield f"{report.table} has {report.table_rows:,} rows, and the state has {report.state_rows:,}."
    if report.applying:
        yield f"`apply` had {report.behind:,} messages to go. Their rows were not compared."
    elif report.behind:
        yield f"The table is {report.behind:,} messages behind, and no `apply` is writing to it."
    yield from report.problems
    for diff in report.differences:
        if diff.kind == "two_current":
            yield f"  rows {diff.key} and {diff.other_key} are both current for one member"
        elif diff.kind == "fact_key":
            for name, keys in diff.columns.items():
                yield f"  {name} of the fact {', '.join(diff.key)} is {keys['table']}, and should be {keys['state']}"
        elif diff.kind == "different":
            for name, values in diff.columns.items():
                yield f"  row {diff.key}: {name} is {values['table']!r:.80}, and should be {values['state']!r:.80}"
        else:
            yield f"  row {diff.key} {_DIFFERENCE_DESCRIPTIONS[diff.kind]}"
    if report.counts:
        yield f"Differences: {', '.join(f'{count:,} {kind}' for kind, count in report.counts.items())}."
    if report.is_consistent:
        yield "They agree."
    elif report.mended is None:
        yield "`scd-stream verify --mend` makes the table equal to the state."
    else:
        yield f"Repaired: {report.mended:,} rows written or deleted."
