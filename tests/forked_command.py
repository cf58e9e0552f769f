"""Runs the command in a process forked from a server that has imported the package, which saves most of its CPU time.

The imports hide an import cycle or a missing lazy import, so `test_cold_start.py` covers those.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

# None of these imports pyarrow, whose threads would not survive the fork.
_PRELOADED_MODULES = [
    __name__,
    "scd_stream.cli",
    "scd_stream.cli.display",
    "scd_stream.backends.embedded.backend",
    "scd_stream.backends.kafka.backend",
    "scd_stream.inspection.explain",
    "scd_stream.inspection.status",
    "scd_stream.jobs.import_table",
    "scd_stream.jobs.load",
    "scd_stream.jobs.session",
    "scd_stream.jobs.snapshot",
    "scd_stream.outputs.export",
]
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(_PRELOADED_MODULES)


def run_forked_command(arguments, directory, timeout):
    """Like `subprocess.run` with captured text output and an empty standard input."""
    umask = os.umask(0)
    os.umask(umask)
    with tempfile.TemporaryDirectory() as output_directory:
        output_paths = [Path(output_directory, name) for name in ("stdout", "stderr")]
        process = _CONTEXT.Process(target=_run_main, args=(arguments, directory, dict(os.environ), umask, output_paths))
        process.start()
        try:
            process.join(timeout)
            if process.exitcode is None:
                raise subprocess.TimeoutExpired(arguments, timeout)
        finally:
            process.kill()
            process.join()
        return subprocess.CompletedProcess(arguments, process.exitcode, *(path.read_text() for path in output_paths))


def _run_main(arguments, directory, environment, umask, output_paths):
    from scd_stream.cli import main

    os.chdir(directory)
    os.umask(umask)
    os.environ.clear()
    os.environ.update(environment)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor, path in enumerate(output_paths, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    sys.argv[1:] = arguments
    main()
