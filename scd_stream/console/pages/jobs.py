"""The list of jobs, and the page of one job."""

import shlex

from scd_stream.common.timestamps import format_timestamp, to_micros
from scd_stream.console.job_history import JobEntry, find_superseding_snapshot
from scd_stream.console.job_members import JobEffectFinder, count_effects
from scd_stream.console.pages.member_scan import scan_members
from scd_stream.console.pages.rendering import Context
from scd_stream.console.pages.request import PAGE_SIZE, NotFoundError, PageRequest
from scd_stream.jobs.snapshot import get_query_setting


def build_list_context(request: PageRequest) -> Context:
    jobs = request.monitor.list_jobs()
    page_number = request.parse_page_number(len(jobs))
    page_jobs = jobs[(page_number - 1) * PAGE_SIZE :][:PAGE_SIZE]
    return {"jobs": page_jobs, "job_count": len(jobs), "page_number": page_number, "page_size": PAGE_SIZE}


def build_job_context(request: PageRequest) -> Context:
    jobs, job_id = request.monitor.list_jobs(), request.get_text("id")
    if (job := next((job for job in jobs if job.id == job_id), None)) is None:
        raise NotFoundError(f"There is no job {job_id!r:.100} among the latest jobs.")
    superseding = find_superseding_snapshot(job, jobs) if job.result == "held" else None
    effect_counts = count_effects(job)
    effect_name = name if (name := request.get_text("members")) in effect_counts else next(iter(effect_counts), None)
    context = {
        "job": job,
        "superseding": superseding,
        "force_command": _format_force_command(job) if job.result == "held" else None,
        "effect_counts": effect_counts,
        "effect_name": effect_name,
    }
    if effect_name is None:
        return context
    with request.monitor.state.open_state_reader() as state_reader:
        step = scan_members(request, state_reader, JobEffectFinder(state_reader, job, effect_name).find_effect)
        return context | {"step": step, "column_indexes": state_reader.schema.column_indexes}


def _format_force_command(job: JobEntry) -> str:
    arguments = [name for name in job.inputs if name != get_query_setting(job.join)]
    if arguments and job.as_of:
        arguments += ["--as-of", format_timestamp(to_micros(job.as_of))]
    arguments += ["--join", job.join] if job.join else []
    return shlex.join(["scd-stream", "snapshot", "CONFIG", *arguments, "--force"])
