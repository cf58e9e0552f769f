"""Runs `apply` in a process that sends itself SIGKILL at a chosen step."""

import itertools
import multiprocessing
import os
import pkgutil
import signal

from scd_stream.config import load_config
from scd_stream.sinks.runner import run_sink

_LAKEHOUSE_METHODS = [
    "scd_stream.sinks.lakehouse.storage:Storage.open_output",
    "scd_stream.sinks.lakehouse.storage:Storage.delete_file",
    "scd_stream.sinks.lakehouse.data_files:DataFileWriter.finish",
]
_METHODS_BY_FORMAT = {
    "sql": ["scd_stream.sql.connection:SqlConnection.execute", "scd_stream.sql.connection:SqlConnection.bulk_insert"],
    "delta": [*_LAKEHOUSE_METHODS, "deltalake:DeltaTable.create_write_transaction"],
    "iceberg": [
        *_LAKEHOUSE_METHODS,
        "pyiceberg.io.pyarrow:PyArrowFile.create",
        "pyiceberg.catalog.sql:SqlCatalog.commit_table",
        "pyiceberg.catalog.rest:RestCatalog.commit_table",
    ],
}
"""The return from each call of these methods is a step."""


def run_apply_until_step(config_path, step):
    """Return whether the process was killed, which it is unless it has fewer steps."""
    process = multiprocessing.get_context("forkserver").Process(target=_run_apply, args=(config_path, step))
    process.start()
    process.join(120)
    assert process.exitcode in (0, -signal.SIGKILL)
    return bool(process.exitcode)


def _run_apply(config_path, fatal_step):
    config, steps = load_config(config_path), itertools.count(1)

    def add_step(method):
        def call_method(*arguments, **options):
            result = method(*arguments, **options)
            if next(steps) == fatal_step:
                os.kill(os.getpid(), signal.SIGKILL)
            return result

        return call_method

    for name in _METHODS_BY_FORMAT[config.target.format]:
        class_name, _, method_name = name.rpartition(".")
        setattr(pkgutil.resolve_name(class_name), method_name, add_step(pkgutil.resolve_name(name)))
    run_sink(config)
