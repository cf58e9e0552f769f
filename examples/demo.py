"""`make demo`: a small customer dimension, embedded, into SQLite."""

import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from examples.demo_helpers import print_query, run_scd_stream

HISTORY_QUERY = """
    SELECT surrogate_key, id, name, city, date(valid_from) AS valid_from, date(valid_to) AS valid_to, is_current
    FROM dim_customer ORDER BY id, valid_from"""


def load_and_print(directory: Path, events: str) -> None:
    run_scd_stream(directory, "load", "customer.toml", events)
    run_scd_stream(directory, "apply", "customer.toml")
    with closing(sqlite3.connect(directory / "warehouse.db")) as warehouse:
        print_query(warehouse, HISTORY_QUERY)


with tempfile.TemporaryDirectory() as temporary_directory:
    directory = Path(temporary_directory)
    for name in ("customer.toml", "events.jsonl", "late.jsonl"):
        shutil.copy(Path(__file__).parent / "customer" / name, directory)
    print("Customer 1 moves. Customer 2 moves, and then has a misspelled name corrected. Customer 3 is deleted.")
    load_and_print(directory, "events.jsonl")
    print("Now an event from March arrives late: customer 1 lived in Porto in between.")
    load_and_print(directory, "late.jsonl")
    print("The history is repaired, and every row has kept its surrogate key.")
