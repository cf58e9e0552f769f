"""Records the jobs that fail. They have no `audit` record, since most fail before they send anything."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress

from scd_stream.backends import factory
from scd_stream.backends.base import Backend, JobTransaction
from scd_stream.common.clock import get_current_micros
from scd_stream.common.retry import StoppingError
from scd_stream.config import Config
from scd_stream.errors import ScdError
from scd_stream.jobs.fencing import run_fenced_transaction
from scd_stream.model.control_records import JobFailure, JobKind

MAX_FAILURES = 20
_MAX_MESSAGE_CHARACTERS = 500
_TIMEOUT_SECONDS = 5
"""The job may have failed because the brokers are unreachable."""


@contextmanager
def record_failure(
    config: Config, kind: JobKind, inputs: Iterable[str], as_of: int | None = None, *, dry_run: bool = False
) -> Iterator[None]:
    """Record the block's ScdError if possible. The block must close its embedded backend, with its uncommitted work."""
    started_at = get_current_micros()
    try:
        yield
    except StoppingError:
        raise
    except ScdError as error:
        if not dry_run and factory.may_exist(config):
            # Only the first sentence, since the details can quote the input.
            message = str(error).partition("\n")[0].partition(". ")[0].removesuffix(".")[:_MAX_MESSAGE_CHARACTERS]
            _write_failure(config, JobFailure(kind, started_at, get_current_micros(), [*inputs], as_of, f"{message}."))
        raise


def _write_failure(config: Config, failure: JobFailure) -> None:
    stop_event = threading.Event()
    timer = threading.Timer(_TIMEOUT_SECONDS, stop_event.set)
    timer.start()
    try:
        with suppress(ScdError), closing(factory.open_backend(config, stop_event, writers_wait=True)) as backend:
            if backend.get_dimension():
                run_fenced_transaction(backend, lambda transaction: _append_failure(backend, transaction, failure))
    finally:
        timer.cancel()


def _append_failure(backend: Backend, transaction: JobTransaction, failure: JobFailure) -> None:
    transaction.put_failures([*backend.control.list_failures(), failure][-MAX_FAILURES:])
