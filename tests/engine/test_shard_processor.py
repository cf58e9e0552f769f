"""The life cycle of a shard."""

from contextlib import closing

import pytest

from scd_stream.config import parse_config
from scd_stream.engine.output_collector import build_encoder_factory
from scd_stream.engine.shard_processor import ShardProcessor, ShardState, ShardStateError
from scd_stream.model.observation import TRUNCATE
from scd_stream.model.shard_records import FinishJob, RegisterSchema, Truncate
from scd_stream.model.table_event import TableEvent
from scd_stream.schema.versions import build_schema
from scd_stream.state.rocksdb_store import RocksDBStore
from tests.support import DEFAULTS

CONFIG = parse_config(DEFAULTS | {"name": "dim", "shards": 1})


@pytest.fixture
def database(tmp_path):
    with closing(RocksDBStore(tmp_path)) as database:
        yield database


@pytest.fixture
def shard(database):
    shard = open_shard(database)
    shard.process(RegisterSchema("", build_schema(CONFIG).to_json()))
    return shard


def open_shard(database):
    return ShardProcessor(0, database, CONFIG, build_encoder_factory(CONFIG))


def test_shard_between_prepare_commit_and_post_commit_refuses_records(shard):
    shard.prepare_commit()
    with pytest.raises(ShardStateError, match="is COMMITTING"):
        shard.process(FinishJob("job"))
    shard.post_commit()
    assert (shard.state, shard.commit_needed) == (ShardState.RUNNING, False)
    with pytest.raises(ShardStateError, match="is RUNNING, expected COMMITTING"):
        shard.post_commit()


def test_shard_reopened_while_busy_applies_its_queued_record(shard, database):
    shard.process(Truncate("job", TableEvent(TRUNCATE, 1, 1, "test", None)))
    shard.process(FinishJob("job"))
    commit = shard.prepare_commit()
    assert not commit.control_records
    database.write(commit.writes)

    shard, states = open_shard(database), []
    while shard.is_busy:
        shard.process_pending()
        states.append(shard.state)
    assert states == [ShardState.BUSY, ShardState.RUNNING]
    [response] = shard.prepare_commit().control_records.values()
    assert b'"truncate":1' in response
