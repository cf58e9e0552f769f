import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from scd_stream.cli.options import ConfigPath, DryRunFlag, YesFlag
from scd_stream.errors import ScdError, UsageError

if TYPE_CHECKING:
    from scd_stream.backends.base import Backend
    from scd_stream.jobs.erase import ErasureRequest
    from scd_stream.jobs.job import JobSummary


def erase_members(
    config_path: ConfigPath,
    key: Annotated[
        list[str] | None, typer.Argument(metavar="KEY...", help="Business keys: values, or column=value.")
    ] = None,
    file: Annotated[Path | None, typer.Option(metavar="KEYS", help="A CSV file with one key on each line.")] = None,
    columns: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="The columns to erase. Default: all but the business key.")
    ] = None,
    undo: Annotated[bool, typer.Option("--undo", help="Accept new values for these members again.")] = False,
    verify: Annotated[bool, typer.Option("--verify", help="List where erased values still are.")] = False,
    yes: YesFlag = False,
    dry_run: DryRunFlag = False,
) -> None:
    """Erase members' values from all their versions, permanently.

    Rows keep their surrogate keys and intervals, and later input cannot bring the values back.

    Examples: scd-stream erase customer.toml 42 --columns email,phone; scd-stream erase customer.toml 42 --verify
    """
    from scd_stream.cli.display import print_status, require_confirmation
    from scd_stream.config import load_config
    from scd_stream.inspection.erasure_preview import list_erased_columns, read_business_keys
    from scd_stream.jobs.erase import build_request, run_erasure
    from scd_stream.jobs.session import open_dimension

    if verify and (undo or columns or dry_run):
        raise UsageError("--verify checks the recorded erasure. Omit --undo, --columns and --dry-run.")
    # Unknown options arrive as keys, so that a negative number can be one.
    if option := next((text for text in key or () if text.startswith("-") and not text[1:2].isdigit()), None):
        raise UsageError(f"No such option: {option}. If it is a key, write it as COLUMN={option}.")
    config = load_config(config_path)
    with open_dimension(config) as backend:
        schema = backend.get_schemas()[-1]
        business_keys = read_business_keys(config, schema, key or [], file)
        if verify:
            _verify_erasure(backend, business_keys)
            return
        names = [name.strip() for option in columns for name in option.split(",")] if columns else None
        request = build_request(schema, business_keys, names, is_undo=undo)
        print_status(f"columns: {', '.join(list_erased_columns(backend.get_schemas(), request)) or 'none'}")
        if dry_run or not yes:  # On Kafka, the counts need a restore of the members' shards.
            _print_preview(backend, request)
    if dry_run:
        print_status("This was a dry run. Nothing was changed.")
        return
    require_confirmation("Accept new values again?" if undo else "Erase them? The values cannot be restored.", yes)
    with open_dimension(config, write=True) as backend:
        if summary := run_erasure(backend, request):
            _print_result(summary, is_undo=undo)
        elif backend.has_workers():
            print_status("A worker has finished the job. Its result is on `audit`.")
        else:
            print_status("The request is recorded, but NOT yet applied. The first worker to start applies it.")
        if not undo:
            _print_remaining_copies(backend)


def _print_preview(backend: Backend, request: ErasureRequest) -> None:
    from scd_stream.cli.display import print_status
    from scd_stream.inspection.erasure_preview import preview_erasure

    preview, key_count = preview_erasure(backend, request), len(request.business_keys)
    print_status(
        f"keys: {key_count:,}   members: {preview.member_count:,}   rows: {preview.row_count:,}   "
        f"already erased: {preview.erased_count:,}"
    )


def _print_result(summary: JobSummary, *, is_undo: bool) -> None:
    from scd_stream.cli.display import print_status

    outcomes, row_count = summary.counters.outcomes, summary.counters.outputs["corrected"]
    if is_undo:
        print_status(f"Keys that accept new values again: {outcomes['undone']:,}.")
        return
    print_status(
        f"Erased by the job {summary.audit.id}. members: {outcomes['corrected']:,}   rows: {row_count:,}   "
        f"already erased: {outcomes['unchanged']:,}"
    )
    if outcomes["unknown"]:
        print_status(
            f"warning: keys that match no member: {outcomes['unknown']:,}. Their invalid and later input is erased "
            "too, unless you pass them to --undo."
        )


def _print_remaining_copies(backend: Backend) -> None:
    from datetime import UTC, datetime, timedelta

    from scd_stream.cli.display import print_status

    if backend.topics:
        retentions = backend.topics.describe_retention()
        if unbounded := [each.topic for each in retentions if each.lifetime_seconds is None]:
            print_status(
                f"warning: these topics keep the old values with no deadline: {', '.join(unbounded)}. "
                "`scd-stream retention` sets one."
            )
        lifetime = timedelta(seconds=max((each.lifetime_seconds or 0 for each in retentions), default=0) + 1)
        deadline = f"{datetime.now(UTC) + lifetime:%Y-%m-%dT%H:%M:%SZ}"
        print_status(f"The deadline for the old values in {'the other' if unbounded else 'its'} topics is {deadline}.")
    if target := backend.config.target:
        print_status("`scd-stream apply` carries the erasure to the target table.")
        if target.format != "sql":
            hours = math.ceil(target.erasure_delay_seconds / 3600)
            print_status(f"While it runs, it deletes the table's files with the old values within {hours} hours.")
    print_status("The source, and any backup or export from before now, still hold the values.")


def _verify_erasure(backend: Backend, business_keys: list[bytes]) -> None:
    from scd_stream.cli.display import escape_control_characters
    from scd_stream.inspection.erasure_check import find_remnants

    remnants = find_remnants(backend, business_keys)
    for remnant in remnants:
        print(escape_control_characters(f"{remnant.location}: {remnant.count:,} {remnant.description}."))
    if remnants:
        raise ScdError("The erasure is not complete. See 'An erasure is not complete' in docs/troubleshooting.md.")
    locations = "the state, the outputs or the target" if backend.config.target else "the state or the outputs"
    print(f"No erased value is left in {locations}.")
