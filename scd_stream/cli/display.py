"""Terminal output of jobs: the progress bar and the final summary."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import msgspec
import typer

from scd_stream.errors import GuardError, UsageError
from scd_stream.jobs.job import JobSummary, ProgressCallback, ignore_progress


def escape_control_characters(text: str) -> str:
    """Escape non-printable characters, so that a row value cannot send terminal control sequences."""
    return "".join(
        character if character.isprintable() or character == "\n" else repr(character)[1:-1] for character in text
    )


def print_status(text: str) -> None:
    print(escape_control_characters(text), file=sys.stderr)


def require_confirmation(question: str, is_confirmed: bool) -> None:
    """Ask on the terminal, unless `is_confirmed`. Any answer but yes ends the command."""
    if is_confirmed:
        return
    if not sys.stdin.isatty():
        raise UsageError("Nothing was changed, because there is no terminal to ask on. To confirm, pass --yes.")
    typer.confirm(question, abort=True, err=True)


@contextmanager
def open_progress_bar() -> Iterator[ProgressCallback]:
    if not sys.stderr.isatty():
        yield ignore_progress
        return
    from rich import progress as rich_progress
    from rich.console import Console

    columns = (
        rich_progress.TextColumn("{task.description}", markup=False),
        rich_progress.BarColumn(),
        rich_progress.TextColumn("{task.fields[rows]:,} rows"),
        rich_progress.TimeElapsedColumn(),
    )
    with rich_progress.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("starting", total=None, rows=0)

        def update_progress(step: str, rows: int, fraction: float | None) -> None:
            bar.update(task, description=step, rows=rows, total=None if fraction is None else 1, completed=fraction)

        yield update_progress


def print_summary(summary: JobSummary, *, dry_run: bool = False, as_json: bool = False) -> None:
    """Print the job's counts, then raise GuardError if a safety check stopped it."""
    counts = summary.statistics
    if as_json:
        print(msgspec.json.encode({"dry_run": dry_run, "audit": summary.audit, "statistics": counts}).decode())
    else:
        seconds = (counts.end - counts.start).total_seconds()
        drift = "" if counts.drifted is None else f", {counts.drifted:,} drifted"
        print_status(f"{counts.kind}: {counts.source_rows:,} rows in {seconds:.1f} s{drift}")
        print_status(f"  outcomes:  {_format_counts(counts.outcomes)}")
        print_status(f"  messages:  {_format_counts(counts.outputs)}")
        print_status(f"  dimension: {counts.existing_rows:,} rows, {counts.existing_members:,} of them current")
    if counts.invalid:
        print_status(f"  invalid:   {_format_counts(counts.invalid)}")
        if first := summary.first_invalid:
            print_status(f"  the first: {first.origin}:{first.offset}: {first.message}")
    if summary.example:
        print_status(summary.example)
    if dry_run:
        print_status("This was a dry run. Nothing was changed.")
    if summary.stop_reason:
        raise GuardError(summary.stop_reason)


def _format_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in sorted(counts.items())) or "none"
