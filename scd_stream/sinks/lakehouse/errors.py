"""Translates the exceptions of the lakehouse libraries, and removes secrets from their messages."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from scd_stream.config.target import Target
from scd_stream.errors import OutageError, ScdError, UsageError
from scd_stream.outputs.arrow_columns import UnrepresentableValueError
from scd_stream.sinks.base import RowRejectedError
from scd_stream.sinks.lakehouse.table import CommitConflictError, LakehouseTable

_URL_SECRETS = re.compile(r"(?<=://)[^/:@\s]*:[^/\s]*@|\?\S+")
_is_secret_name = re.compile(r"key|secret|token|password|credential|authorization|sas", re.IGNORECASE).search
# Both libraries report these conditions of a store as a plain OSError.
_is_permanent_failure = re.compile(
    r"access.?denied|permission denied|forbidden|unauthorized|no.?such.?bucket|invalid.?access.?key|signature.?does"
    r"|read-only file|not a directory|unable to open database"
    r"|BadScheme|builder error|InvalidURL|(Missing|Invalid)Schema",
    re.IGNORECASE,
).search
# deltalake can wrap a store's failure in its general exception.
_is_network_failure = re.compile(r"error sending request|timed out|status code\W+(429|5\d\d)").search
_COLORED_ARROW = re.compile(r"\s*\x1b\[\d+m.\x1b\[0m")
_MAX_MESSAGE_LENGTH = 500


def redact_urls(text: str) -> str:
    return _URL_SECRETS.sub("", text)


def build_unsupported_error(table_name: str, feature: str) -> UsageError:
    return UsageError(
        f"target: {table_name} has {feature}, which `apply` does not support. Let `apply` create a new table."
    )


@contextmanager
def translate_errors(table: LakehouseTable, target: Target) -> Iterator[None]:
    try:
        yield
    except UnrepresentableValueError as error:
        raise RowRejectedError(f"target: {table.name}: {error}") from None
    except ScdError, CommitConflictError:
        raise
    except Exception as error:
        message = _COLORED_ARROW.sub(":", f"{type(error).__name__}: {error}")
        is_transient = bool(_is_network_failure(message)) or (
            isinstance(error, (OSError, *table.transient_errors)) and not _is_permanent_failure(message)
        )
        for name, value in (target.storage | target.catalog).items():
            if _is_secret_name(name) and value.get_secret_value():
                message = message.replace(value.get_secret_value(), "***")
        message = " ".join(redact_urls(message).split())[:_MAX_MESSAGE_LENGTH].rstrip(".")
        if is_transient:
            raise OutageError(f"target: {table.name} is unavailable: {message}.") from None
        raise UsageError(
            f"target: cannot use {table.name}: {message}. Check [target], and the permissions of its credentials."
        ) from None
