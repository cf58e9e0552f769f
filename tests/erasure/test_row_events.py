"""An erasure removes the digests by which key swaps and redeliveries are recognized."""

import random

import pytest

from scd_stream.simulate import Simulation
from tests.history.source_table import CONNECTORS, KEYS, build_events, draw_transactions
from tests.history.test_key_handover import add_update_times
from tests.history.test_log_order import DEBEZIUM
from tests.history.test_row_events import DATED
from tests.support import DEFAULTS


@pytest.mark.parametrize("seed", range(24))
def test_erase_after_key_swaps_keeps_rows_through_resend_and_replay(seed):
    generator = random.Random(seed)
    transactions = draw_transactions(generator, 6)
    connector, source = generator.choice(CONNECTORS), generator.choice([DEBEZIUM, DEBEZIUM, DATED])
    if source is DATED:
        connector, transactions = generator.choice(["postgres", "mysql", "sql server"]), add_update_times(transactions)
    is_split = generator.random() < 0.5
    events = [event for transaction in transactions for event in build_events(transaction, connector, is_split)]
    with Simulation(DEFAULTS | {"name": "dim", "source": source, "shards": 1}) as dimension:
        dimension.load(events)
        expected = [row | {"city": None} for row in dimension.rows()]
        dimension.erase(*KEYS)
        assert dimension.rows() == expected
        assert dimension.load(events) == []
        assert dimension.replay(events) == []
