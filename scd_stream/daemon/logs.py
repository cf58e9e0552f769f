"""The logs of long-running commands: text for a terminal, and JSON lines for anything else."""

import json
import logging
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from scd_stream.common.os_resources import find_remedy
from scd_stream.errors import ScdError

log = logging.getLogger(__name__)


class JsonFormatter(logging.Formatter):
    def __init__(self, worker: int | None) -> None:
        super().__init__()
        self._worker = {} if worker is None else {"worker": worker}

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            "logger": record.name,
            "thread": record.threadName,
        }
        return json.dumps(entry | self._worker)


@contextmanager
def configure_logging(log_format: str | None, worker: int | None = None) -> Iterator[None]:
    """Install the log handler. Log an exception that leaves the block, and exit with its exit code."""
    handler = logging.StreamHandler()
    if log_format == "json" or (log_format is None and not sys.stderr.isatty()):
        handler.setFormatter(JsonFormatter(worker))
    else:
        label = "" if worker is None else f"worker {worker}: "
        handler.setFormatter(logging.Formatter(f"%(asctime)s %(levelname)s {label}%(message)s"))
    # Libraries stay at WARNING, because the schema registry's HTTP client logs its URLs at INFO.
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("scd_stream").setLevel(logging.INFO)
    logging.captureWarnings(True)
    try:
        yield
    except ScdError as error:
        log.error("%s", error)
        sys.exit(error.exit_code)
    except Exception as error:
        log.error("Stopped on %s", describe_internal_error(error))
        sys.exit(1)


def describe_internal_error(error: BaseException) -> str:
    """Describe `error` without its message, which may contain row values."""
    if isinstance(error, OSError) and (remedy := find_remedy(error.strerror)):
        return f"an error of the operating system: {error.strerror}. {remedy}"
    stack_trace = "".join(traceback.format_tb(error.__traceback__))
    return f"an internal error. Please report it.\n{stack_trace}{type(error).__name__}"
