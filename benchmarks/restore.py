"""Restores a finished stream's state from its changelog into an empty directory."""

import shutil
from collections import Counter

from msgspec import to_builtins

from benchmarks import debezium
from benchmarks.generator import DAY, START, Change
from benchmarks.stream import StreamBenchmark
from benchmarks.stream_implementations import Job
from benchmarks.usage import Result
from benchmarks.workers import start_workers

_SAMPLE_STRIDE = 10
_NAME = "Restored"
_CHANGE_TIME = START + 730 * DAY  # after the snapshot of `reconcile`, which would otherwise overwrite the change


def measure_restore(benchmark: StreamBenchmark, job: Job) -> Result:
    """Time the workers from their start until every shard runs, and check the job's whole output.

    The check is independent of the stored format. A type 1 change to the second column of every tenth member
    makes the workers publish all its versions again, from the restored state.
    """
    rows = benchmark.input.repaired_rows
    sample = {row[0]: row for row in rows if row[-1] and row[0] % _SAMPLE_STRIDE == 1}
    changes = [Change(_CHANGE_TIME, "u", (key, _NAME, *to_builtins(row[2:-3]))) for key, row in sample.items()]
    shutil.rmtree(job.directory / "state")
    with start_workers(benchmark.broker, job) as workers:
        result = workers.measure_since_start()
        benchmark.process_records(job, workers, debezium.encode_records(job.columns, changes))
    benchmark.check(job, Counter((row[0], _NAME, *row[2:]) if row[0] in sample else row for row in rows.elements()))
    return result
