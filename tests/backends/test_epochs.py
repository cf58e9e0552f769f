"""Old epochs are deleted from the control topic."""

from contextlib import closing

from scd_stream.backends.epochs import MAX_EPOCHS_PER_SHARD
from scd_stream.backends.kafka.backend import KafkaBackend
from scd_stream.config import load_config
from scd_stream.engine.epochs import start_epoch
from scd_stream.jobs.fencing import run_fenced_transaction
from scd_stream.jobs.session import ensure_schema


def test_expired_epochs_are_pruned_on_kafka(make_project, kafka):
    sequences = list(range(1, MAX_EPOCHS_PER_SHARD + 4))

    def write_epochs(transaction):
        for sequence in sequences:
            [(key, value)] = start_epoch(0, sequence).items()
            transaction.write_control_record(key, value)

    with closing(KafkaBackend(load_config(make_project(kafka, shards=1).path))) as backend:
        ensure_schema(backend, write=True)
        run_fenced_transaction(backend, write_epochs)
        ensure_schema(backend, write=True)
        assert [sequence for sequence, _ in backend.control.get_epochs()[0]] == sequences[3:]
