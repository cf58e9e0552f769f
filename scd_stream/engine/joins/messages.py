"""Makes the messages about a joined table's input name that join's settings instead of those of `[source]`."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Concatenate, Protocol

from scd_stream.config import Config
from scd_stream.config.joins import require_join
from scd_stream.errors import ScdError, UsageError

_SOURCE_SETTING = re.compile(r"\bsource\.(?=format|time|sequence|filter|skip_when|delete_when|tables|decimals)")


class _HasConfig(Protocol):
    config: Config


def name_join_settings(message: str, join: str | None) -> str:
    return message if join is None else _SOURCE_SETTING.sub(f"joins.{join}.", message)


@contextmanager
def read_table_input(config: Config, join: str | None) -> Iterator[None]:
    """Enclose the reading of the table `join`, or of the source. Raises UsageError for an unknown join."""
    try:
        if join is not None:
            require_join(config, "--join", join)
    except ValueError as error:
        raise UsageError(str(error)) from None
    try:
        yield
    except ScdError as error:
        if join is not None:
            error.args = (name_join_settings(str(error), join),)
        raise


def reads_table_input[B: _HasConfig, **P, R](job: Callable[Concatenate[B, P], R]) -> Callable[Concatenate[B, P], R]:
    """Run a job within `read_table_input`, for its keyword argument `join`."""

    @wraps(job)
    def run_job(backend: B, /, *arguments: P.args, **options: P.kwargs) -> R:
        join = options.get("join")
        with read_table_input(backend.config, join if isinstance(join, str) else None):
            return job(backend, *arguments, **options)

    return run_job
