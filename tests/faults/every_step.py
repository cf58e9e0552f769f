"""Kills an embedded `load` after its first commit step, then after its second, and so on, and runs each again.

Each has a numbered copy of the directory, and copy 0 is never killed. Forking spares the time to start.
"""

import gc
import os
import shutil
import sys
from itertools import count
from pathlib import Path

import fault_injector

from scd_stream import cli
from scd_stream.cli import display  # noqa: F401
from scd_stream.jobs import (
    batching,
    load,  # noqa: F401
    session,  # noqa: F401
)


def run(directory, *arguments):
    if (child := os.fork()) == 0:
        os.chdir(directory)
        os.dup2(os.open("printed", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
        sys.argv[1:] = arguments
        try:
            cli.main()
        except SystemExit as end:
            sys.stdout.flush()
            os._exit(end.code or 0)  # Taking the interpreter down would cost more than the command.
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


batching.MAX_BATCH_ITEMS, batching.SIZE_SAMPLE_INTERVAL = 20, 5
fault_injector.commit_jobs_every(20)
fault_injector.wrap_commit_steps()
gc.freeze()
template = Path(sys.argv[1])
for step in count():
    copy = shutil.copytree(template, template.with_name(str(step)))
    if step:
        fault_injector.FAILPOINT_FILE.write_text(f"job.any {step} 9")
        if run(copy, "load", "dim.toml", "events.jsonl") == 0:
            shutil.rmtree(copy)
            break
    assert run(copy, "load", "dim.toml", "events.jsonl") == run(copy, "export", "dim.toml") == 0
