"""The charts, the latest jobs and the invalid events by reason."""

from scd_stream.console.activity import TIME_RANGES
from scd_stream.console.bar_chart import build_lag_charts, build_throughput_chart
from scd_stream.console.invalid_events import InvalidFilter
from scd_stream.console.job_history import find_superseding_snapshot
from scd_stream.console.pages.rendering import Context
from scd_stream.console.pages.request import PageRequest

_JOB_COUNT = 8


def build_context(request: PageRequest) -> Context:
    monitor = request.monitor
    range_name = span if (span := request.get_text("span")) in TIME_RANGES else "day"
    activity, time_range, jobs = monitor.activity, TIME_RANGES[range_name], monitor.list_jobs()
    latest_held = {job.join: job for job in reversed(jobs) if job.result == "held"}.values()
    return {
        "range_names": list(TIME_RANGES),
        "range_name": range_name,
        "time_range": time_range,
        "activity": activity,
        "throughput_chart": build_throughput_chart(activity.inputs, time_range),
        "lag_charts": build_lag_charts(activity.lags, time_range),
        "jobs": jobs[:_JOB_COUNT],
        "held_snapshots": [job for job in latest_held if not find_superseding_snapshot(job, jobs)],
        "reasons": [
            (reason, count, monitor.invalid_events.list_events(InvalidFilter(reason), 0, 1))
            for reason, count in monitor.invalid_events.reason_counts.most_common()
        ],
    }
