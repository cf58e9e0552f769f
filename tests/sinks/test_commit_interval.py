"""`target.commit_interval`, with a running `apply` on Kafka."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from scd_stream.sinks.batch_buffer import BatchBuffer
from scd_stream.sinks.runner import SinkMetrics, run_sink
from tests.sinks.dimensions import Dimension, make_event
from tests.support import wait_until


@pytest.mark.slow
@pytest.mark.parametrize("database", ["delta", "iceberg"], indirect=True)
def test_apply_within_commit_interval_buffers_until_stop(database, kafka, tmp_path, monkeypatch):
    def add_and_count(buffer, batch, message_count):
        add(buffer, batch, message_count)
        message_counts.append(message_count)

    add, message_counts = BatchBuffer.add, []
    monkeypatch.setattr(BatchBuffer, "add", add_and_count)
    dimension = Dimension(tmp_path, database, kafka, target=database.target | {"commit_interval": "1h"})
    stop_event, metrics = Event(), SinkMetrics()
    with ThreadPoolExecutor(1) as executor:
        try:
            dimension.start("run")
            future = executor.submit(run_sink, dimension.config, False, stop_event, metrics)
            wait_until(lambda: metrics.current_at)
            dimension.produce([make_event(1, 0)])
            wait_until(lambda: metrics.messages == 1)  # The first change is committed at once.
            dimension.produce([make_event(1, 1, "b"), make_event(1, 2, "c")])
            wait_until(lambda: sum(message_counts) == 5 and metrics.lag_messages >= 4)
            assert database.run("SELECT city FROM dim") == [("a",)]
        finally:
            stop_event.set()
            dimension.kill_all()
        assert future.result().messages == 5
    assert database.run("SELECT city, is_current FROM dim ORDER BY 1") == [("a", False), ("b", False), ("c", True)]
