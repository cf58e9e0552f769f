"""A snapshot through pygrametl into SQLite, with all current rows cached. Cells stay text, which saves parsing."""

import gc
import sqlite3
import sys

import pygrametl
from pygrametl.datasources import CSVSource
from pygrametl.tables import SlowlyChangingDimension

database, file, as_of, unread_column = sys.argv[1:]
gc.disable()
connection = sqlite3.connect(database)
connection.executescript("pragma journal_mode = wal; pragma synchronous = normal; pragma cache_size = -262144")

with open(file, newline="", encoding="utf-8") as lines:
    source = CSVSource(lines)
    key = source.fieldnames[0]
    attributes = [*(name for name in source.fieldnames if name != unread_column), "valid_from", "valid_to"]
    connection.executescript(
        f"create table if not exists customer (surrogate_key integer primary key, {' text, '.join(attributes)} text);"
        f"create index if not exists by_key on customer ({key}) where valid_to is null"
    )
    absent = {each for (each,) in connection.execute(f"select {key} from customer where valid_to is null")}
    target = pygrametl.ConnectionWrapper(connection)
    dimension = SlowlyChangingDimension(
        name="customer",
        key="surrogate_key",
        attributes=attributes,
        lookupatts=[key],
        fromatt="valid_from",
        fromfinder=lambda *_: as_of,
        toatt="valid_to",
        cachesize=-1,
        prefill=True,
    )
    for row in source:
        dimension.scdensure(row)
        absent.discard(row[key])

for each in absent:
    dimension.closecurrent({key: each}, end=as_of)
target.commit()
target.close()
