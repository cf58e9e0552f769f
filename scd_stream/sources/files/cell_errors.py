"""Errors that reject a whole file and quote its cells, which a dimension with a masked column must not print."""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Concatenate

from scd_stream.config import Config
from scd_stream.errors import UsageError


class CellError(UsageError):
    quotations: Iterable[str] = ()
    """The substrings of the message that are cells."""


def build_cell_error(message: str, *quotations: str) -> CellError:
    error = CellError(message)
    error.quotations = quotations
    return error


def redact_cell_errors[**P, T](read: Callable[Concatenate[Config, P], T]) -> Callable[Concatenate[Config, P], T]:
    """Decorate a reader, so that its CellError quotes no cell if the config masks a column."""

    @wraps(read)
    def read_redacted(config: Config, /, *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return read(config, *args, **kwargs)
        except CellError as error:
            if not config.masked_columns:
                raise
            message = str(error)
            for quotation in error.quotations:
                message = message.replace(quotation, "<withheld>")
        raise UsageError(message)

    return read_redacted
