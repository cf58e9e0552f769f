from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from scd_stream.cli.options import ConfigPath, JsonFlag, SurrogateKeyOption, ValidAtOption, WhereOption, parse_row_query
from scd_stream.errors import UsageError

if TYPE_CHECKING:
    from scd_stream.inspection.explain import Explanation, ObservationEntry


def explain_key(
    config_path: ConfigPath,
    key: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY]...", help="The business key: values, or column=value.")
    ] = None,
    where: WhereOption = None,
    surrogate_key: SurrogateKeyOption = None,
    as_of: ValidAtOption = None,
    last: Annotated[int, typer.Option(min=1, help="The maximum number of rows, and of observations per row.")] = 20,
    show_all: Annotated[bool, typer.Option("--all", help="Show the whole history.")] = False,
    max_members: Annotated[int, typer.Option(min=1, help="The maximum number of members that --where shows.")] = 10,
    as_json: JsonFlag = False,
) -> None:
    """Show a member's rows with the events and rules behind them.

    Examples: scd-stream explain customer.toml 42 --as-of 2024-03-01; scd-stream explain stock.toml shop=7 sku=A-100;
    scd-stream explain customer.toml --surrogate-key 28; scd-stream explain customer.toml --where city=Oslo
    """
    import json

    import msgspec

    from scd_stream.cli.display import escape_control_characters, print_status
    from scd_stream.config import load_config
    from scd_stream.inspection.member_search import explain_matches
    from scd_stream.jobs.session import open_dimension

    if not (key or where) and surrogate_key is None:
        raise UsageError("Give a business key, --surrogate-key or --where.")
    config = load_config(config_path)
    query = parse_row_query(config, key, where, surrogate_key, as_of)
    with open_dimension(config) as backend:
        explanations = explain_matches(backend, query, None if show_all else last, max_members + 1)
    for index, explanation in enumerate(explanations[:max_members]):
        if as_json:
            print(json.dumps(msgspec.to_builtins(explanation)))  # ASCII only, which escapes terminal control sequences.
        else:
            print(escape_control_characters("\n" * bool(index) + "\n".join(_format_explanation(explanation))))
    if len(explanations) > max_members:
        print_status(f"More than {max_members:,} members match. See --max-members, or `export` with these options.")


def _format_explanation(member: Explanation) -> Iterator[str]:
    from scd_stream.inspection.explain import format_values

    yield f"{member.dimension}: {format_values(member.business_key)}"
    yield f"rows: {member.row_count:,}   observations: {member.observation_count:,}   shard: {member.shard}"
    if member.newer_rows_left_out:
        yield f"Newer rows omitted: {member.newer_rows_left_out:,}. See --last and --all."
    if older_count := member.row_count - member.newer_rows_left_out - len(member.rows):
        yield f"Older rows omitted: {older_count:,}. See --last and --all."
    if erasure := member.erasure:
        yield f"Erased at {erasure.time}, by the job {erasure.job}: {', '.join(erasure.columns)}."
    if member.forgotten_until:
        yield f"Events up to {member.forgotten_until} that changed nothing were discarded (history.repair_window)."
    if member.without_row:
        yield "\nwithout a row"
        yield from _format_observations(member.without_row, member.without_row_left_out)
    for row in member.rows:
        yield f"\nsurrogate key {row.surrogate_key}   {row.start} to {row.end or 'now'}   {row.state}"
        yield f"  {format_values(row.values)}"
        if row.note:
            yield f"  {row.note}"
        yield from _format_observations(row.observations, row.observations_left_out)


def _format_observations(entries: list[ObservationEntry], omitted_count: int) -> Iterator[str]:
    from scd_stream.inspection.explain import format_literal

    for entry in entries:
        kind = f"{entry.kind} in {entry.join}" if entry.join else entry.kind
        yield f"  {'*' if entry.is_cause else '-'} {entry.time}  {kind}  {entry.location}"
        yield f"      {entry.outcome}: {entry.rule}"
        if entry.late:
            yield f"      arrived late: {entry.late}"
        if entry.moved_from:
            yield f"      moved from {entry.moved_from}: {entry.moved_because}"
        for change in entry.columns:
            before, after = format_literal(change.before), format_literal(change.after)
            description = f"{before} -> {after}" if change.applied else f"stays {before}, not {after}"
            yield f"      {change.column}: {description}  ({change.rule})"
    if omitted_count:
        yield f"  Earlier observations omitted: {omitted_count:,}. See --last and --all."
