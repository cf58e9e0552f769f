"""Opens a table file by its format, and translates read errors."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Self

from scd_stream.config.files import Files
from scd_stream.errors import ScdError, UsageError
from scd_stream.sources.files.delimited import read_delimited
from scd_stream.sources.files.file_stream import READ_ERRORS, FileStream
from scd_stream.sources.files.header import RequiredColumn
from scd_stream.sources.files.tabular_file import TabularFile
from scd_stream.sources.files.typed_files import read_avro, read_parquet
from scd_stream.sources.files.workbook import read_workbook


class RecordStream[Item]:
    """One pass over a file or a query. It closes itself at the end."""

    def __init__(
        self,
        name: str,
        items: Iterable[Item],
        get_read_fraction: Callable[[], float | None] = lambda: None,
        close: Callable[[], None] = lambda: None,
        unchanged_mask: int = 0,
    ) -> None:
        self.name, self.get_read_fraction, self.close = name, get_read_fraction, close
        self.unchanged_mask = unchanged_mask
        """For a snapshot: a bit for each column that the table lacks, whose values are carried forward."""
        self._items = self._iterate_and_close(items)

    def __iter__(self) -> Iterator[Item]:
        return self._items

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _iterate_and_close(self, items: Iterable[Item]) -> Iterator[Item]:
        try:
            yield from items
        except READ_ERRORS as error:
            # Not a UsageError, which promises that nothing has changed.
            raise ScdError(
                f"{self.name} is truncated or corrupt: {error}. Replace it, and run the command again."
            ) from None
        finally:
            self.close()


@contextmanager
def translate_read_errors(stream: FileStream) -> Iterator[FileStream]:
    """Raise UsageError for a read error at the start of `stream`. The stream is closed only on failure."""
    with ExitStack() as cleanup:
        cleanup.callback(stream.close)
        try:
            yield stream
        except READ_ERRORS as error:
            remedy = "Check files.encoding" if isinstance(error, UnicodeError) else "Check that it is complete"
            raise UsageError(f"{stream.name} cannot be read: {error}. {remedy}, and its file extension.") from None
        cleanup.pop_all()


def read_table(
    stream: FileStream, files: Files, required: Sequence[RequiredColumn], fields: Collection[str] | None
) -> TabularFile:
    """Open `stream` as a table. `required` identifies the header line. Columns outside `fields` may read as null."""
    if stream.format == "parquet":
        return read_parquet(stream, fields)
    if stream.format == "avro":
        return read_avro(stream)
    if stream.format == "xlsx":
        return read_workbook(stream, files, required, fields)
    return read_delimited(stream, files, required, "\t" if stream.format == "tsv" else ",")
