from collections.abc import Iterator
from typing import TYPE_CHECKING

import typer

from scd_stream.cli.options import ConfigPath, JsonFlag

if TYPE_CHECKING:
    from scd_stream.inspection.status import DimensionStatus
    from scd_stream.model.control_records import JobReport

_TIME_FORMAT = "%Y-%m-%d %H:%M:%SZ"


def show_status(config_path: ConfigPath, as_json: JsonFlag = False) -> None:
    """Show shard owners, lag, jobs, invalid input and halts.

    Reads no member state, so it is fast at any size, and needs no running worker. Exits 1 if an input
    partition has lost unread offsets.

    Example: scd-stream status customer.toml --json
    """
    import msgspec

    from scd_stream.cli.display import escape_control_characters
    from scd_stream.config import load_config
    from scd_stream.inspection.status import get_status

    status = get_status(load_config(config_path))
    print(
        msgspec.json.encode(status).decode()
        if as_json
        else escape_control_characters("\n".join(_format_status(status)))
    )
    raise typer.Exit(int(any(source.lost for source in status.inputs)))


def _format_status(status: DimensionStatus) -> Iterator[str]:
    workers = {shard.owner for shard in status.shards if shard.owner}
    mode = "embedded" if status.embedded else f"workers: {len(workers) or 'none'}"
    yield f"{status.name}: config number {status.config}, {len(status.shards)} shards, {mode}\n"
    if status.embedded:
        counts = [(shard.shard, shard.rows, shard.current, shard.inferred) for shard in status.shards]
        yield from _format_table(("shard", "rows", "current", "inferred"), *counts)
    else:
        shards = [(shard.shard, shard.owner, shard.lag_records, shard.lag_seconds) for shard in status.shards]
        yield from _format_table(("shard", "owner", "records behind", "seconds"), *shards)
    if inputs := [
        (f"{row.topic}/{row.partition}", row.owner, row.lag_events, row.lag_seconds) for row in status.inputs
    ]:
        yield from _format_table(("input", "owner", "events behind", "seconds"), *inputs)
    for job in status.jobs:
        yield f"Unfinished: {job.id} is {job.state}, with {job.rows:,} rows, updated at {job.touched:{_TIME_FORMAT}}."
    for kind, report in status.last_jobs.items():
        if report != status.last_good_snapshot:
            yield f"Last {kind}: {_format_job_report(report)}."
    snapshot = status.last_good_snapshot
    yield f"Last good snapshot: {_format_job_report(snapshot) if snapshot else 'none'}."
    if status.edits:
        yield f"The file differs from the recorded config in {', '.join(status.edits)}. See `migrate --dry-run`."
    for cause in status.invalid:
        period = f"from {cause.first:{_TIME_FORMAT}} to {cause.last:{_TIME_FORMAT}}"
        yield f"INVALID: {cause.count:,} {cause.cause}, {period}."
    for source in status.inputs:
        if source.lost:
            partition = f"{source.topic}/{source.partition}"
            yield f"LOST: {partition}: {source.lost_reason}. See 'Lost offsets' in docs/troubleshooting.md."
    yield from [f"HALTED: {shard.halted}" for shard in status.shards if shard.halted] or ["Nothing is halted."]


def _format_job_report(job: JobReport) -> str:
    drift = "" if job.statistics.drifted is None else f", {job.statistics.drifted:,} drifted"
    invalid = "".join(f", {count:,} invalid ({reason})" for reason, count in job.statistics.invalid.items())
    return f"{job.audit.result} at {job.audit.end:{_TIME_FORMAT}}, {job.statistics.source_rows:,} rows{drift}{invalid}"


def _format_table(*rows: tuple[object, ...]) -> Iterator[str]:
    texts = [
        ["-" if cell is None else f"{cell:,.0f}" if isinstance(cell, int | float) else str(cell) for cell in row]
        for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    for row in texts:
        yield "  ".join(map(str.ljust, row, widths, strict=True)).rstrip()
    yield ""
