"""Benchmarks of scd-stream. Every result is checked before its time is printed. NAME --help lists the options.

Comparisons, which end with the ratio for the first name. Join names of one kind with commas:
  quix, kafka-streams  a stream of Debezium JSON, exactly once; the peers drop late events
  flink                the same, with RocksDB state
  floor                the same stream, only consumed and produced again in transactions
  plain-json, avro     input with embedded schemas, or in Avro, over plain JSON
  avro-output          output in Avro over output in JSON
  restart              updates after a restart of the workers, over the same updates without one

  dbt, pygrametl       a snapshot of --members rows, 1% changed, from a file or a query, embedded or through Kafka
  no-cache             the same snapshot with an empty snapshot cache

  apply, restore       a backlog into Postgres, and the changelog into an empty directory, over the stream's rate
  reconcile            an unchanged snapshot through Kafka, over the stream's rate

  revision             CPU of embedded commands, restore time and stored bytes against another git revision

scd-stream alone:
  latency              from a commit in Postgres to the row in the table; an idle worker
  commands, shapes     each embedded command, and `load` of unusual inputs, at two sizes
  backup               `backup` and `restore` beside the `load` of the same members, at two sizes
  erasure              one `erase` of many members beside their `load`, at two sizes
  joins                a stream with two joins over one without, and a change that every member refers to
  console              the console's look-ups among --members on Kafka, and its idle CPU
  scale                far more members than the cache holds
  lakehouse            `apply` on Iceberg and Delta tables, and a commit against PyIceberg's `upsert`
  stages               CPU for each stage of an event, and bytes of state and changelog
"""

import argparse
import gc
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks import table
from benchmarks.snapshot_implementations import PEERS_BY_NAME
from benchmarks.stream_implementations import PEER_COMMANDS, VARIANTS
from testbed import ServerUnavailableError
from testbed.java import CACHE

#: The module for each name. Each has `add_options(parser, names)` and `run(options, directory)`.
_MODULES = (
    dict.fromkeys((*PEER_COMMANDS, *VARIANTS), "comparison")
    | dict.fromkeys(PEERS_BY_NAME, "snapshot")
    | dict.fromkeys(("apply", "restore", "reconcile"), "backlog")
    | {
        name: name
        for name in (
            "revision",
            "backup",
            "console",
            "joins",
            "erasure",
            "latency",
            "commands",
            "shapes",
            "scale",
            "stages",
            "lakehouse",
        )
    }
)


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", metavar="NAME", type=lambda text: list(dict.fromkeys(text.split(","))))
    names = parser.parse_args(sys.argv[1:2]).names
    if not set(names) <= _MODULES.keys() or len({_MODULES[name] for name in names}) > 1:
        parser.error(f"name one of {', '.join(_MODULES)}, or several comparisons of one kind")
    module = import_module(f"benchmarks.{_MODULES[names[0]]}")
    parser.description = module.__doc__
    module.add_options(parser, names)
    options = parser.parse_args()
    gc.disable()  # millions of rows and no cycles; a collection would take CPU from the measured process
    sys.stdout.reconfigure(line_buffering=True)
    CACHE.mkdir(exist_ok=True)
    # Not the system's temporary directory, which is often in memory.
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=CACHE) as directory:
        try:
            module.run(options, Path(directory))
        except argparse.ArgumentTypeError as error:
            parser.error(str(error))


if __name__ == "__main__":
    try:
        main()
    except (table.ResultMismatchError, ServerUnavailableError, RuntimeError) as error:
        sys.exit(str(error))
