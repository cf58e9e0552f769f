"""A small dimension with a target table, embedded or on Kafka."""

import random
from datetime import UTC, datetime

from scd_stream.config import load_config
from scd_stream.jobs import load
from scd_stream.jobs.session import open_dimension
from scd_stream.outputs.row_encoder import RowEncoder
from tests.support import Project, make_row

COLUMNS = {"id": {"type": "int"}, "name": {"scd": 1}, "city": {"scd": 2}}


def make_event(id, minute, city="a", name="n", **other_columns):
    return make_row(id, city, minute / 60, name=name, **other_columns)


def make_random_events(seed, count, members=30, start=0, deletes=0.05):
    """Type 1 and type 2 changes and deletes, a tenth of them late."""
    rng = random.Random(seed)
    return [
        make_event(
            rng.randrange(members),
            start + n - (rng.randrange(200) if rng.random() < 0.1 else 0),
            rng.choice("aAbc"),
            rng.choice("nnnnnnm"),
            op="D" if rng.random() < deletes else "U",
        )
        for n in range(count)
    ]


class Dimension(Project):
    """Loads and exports in this process, to avoid the startup time of a command."""

    def __init__(self, parent, database, kafka=None, **settings):
        self.database = database
        super().__init__(parent, kafka, **{"columns": COLUMNS, "target": database.target} | settings)

    @property
    def config(self):
        return load_config(self.path)

    def load(self, events):
        with open_dimension(self.config, write=True) as backend:
            load.load_files(backend, [self.write_input(events)])

    def export_rows(self):
        with open_dimension(self.config) as backend, backend.open_state_reader() as state_reader:
            rows = map(RowEncoder(state_reader.schema).to_dict, state_reader.iter_rows())
            return {row["surrogate_key"]: row for row in rows}

    def assert_table_equals_state(self):
        def to_utc(value):
            timestamp = datetime.fromisoformat(value) if isinstance(value, str) else value
            return timestamp and (timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=UTC))

        def normalize_row(key, id, name, city, start, end, is_current):
            return key, id, name, city, to_utc(start), to_utc(end), bool(is_current)

        names = ["surrogate_key", "id", "name", "city", "valid_from", "valid_to", "is_current"]
        as_text = self.database.engine in ("duckdb", "delta", "iceberg")  # DuckDB's driver needs pytz for a zone.
        select_list = ", ".join(f"{name}::text" if as_text and "valid" in name else name for name in names)
        expected = sorted(normalize_row(*(row[name] for name in names)) for row in self.export_rows().values())
        assert expected
        assert sorted(normalize_row(*row) for row in self.database.run(f"SELECT {select_list} FROM dim")) == expected
