"""Writes a dimension's rows as JSON Lines, CSV or Parquet, in the shape that `import` reads."""

import bz2
import codecs
import gzip
import lzma
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from compression import zstd
from contextlib import ExitStack, contextmanager, nullcontext
from operator import attrgetter
from pathlib import Path
from typing import IO, Any, Literal

from scd_stream.common.atomic_file import open_atomically
from scd_stream.common.file_formats import get_format_by_extension, import_pyarrow
from scd_stream.common.formula_escape import escape_formula
from scd_stream.config import DimensionSchema
from scd_stream.config.files import Files
from scd_stream.errors import ScdError, UsageError
from scd_stream.history.row_size import batch_rows
from scd_stream.model.member_state import Row
from scd_stream.outputs.row_encoder import RowEncoder

ExportFormat = Literal["jsonl", "csv", "tsv", "parquet"]
_BATCH_ROWS = 1000
_ROW_GROUP_BYTES = 32 << 20
_COMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": lambda file: gzip.GzipFile("", "wb", 6, file),
    ".bz2": lambda file: bz2.BZ2File(file, "wb"),
    ".xz": lambda file: lzma.LZMAFile(file, "wb"),  # noqa: SIM115
    ".zst": lambda file: zstd.ZstdFile(file, "wb"),
}


def write_rows(
    schema: DimensionSchema,
    rows: Iterable[Row],
    path: Path | None,
    format: ExportFormat | None = None,
    files: Files | None = None,
) -> int:
    """Write to `path` or standard output, and return the row count. CSV follows `files`, so that it can be reread."""
    file_format = format or ("jsonl" if path is None else get_format_by_extension(path))
    if file_format is None or file_format == "avro":
        raise UsageError(f"{path}: its name gives no format to write. End it in .jsonl, .csv, .tsv or .parquet.")
    if file_format == "parquet" and path is None and sys.stdout.isatty():
        raise UsageError("Parquet is not text. Name a file to write, or redirect standard output.")
    row_count = 0

    def iter_batches() -> Iterator[Sequence[Row]]:
        nonlocal row_count
        for batch in batch_rows(rows, _BATCH_ROWS, attrgetter("values")):
            row_count += len(batch)
            yield batch

    sys.stdout.flush()
    with nullcontext(sys.stdout.buffer) if path is None else _open_export_file(path) as output_file:
        if file_format == "jsonl":
            to_json = RowEncoder(schema).to_json
            for batch in iter_batches():
                output_file.write(b"\n".join(map(to_json, batch)) + b"\n")
        elif file_format == "parquet":
            _write_parquet(schema, iter_batches(), output_file)
        else:
            files = files or Files()
            separator = files.separator or ("\t" if file_format == "tsv" else ";" if files.decimal_mark == "," else ",")
            _write_delimited(RowEncoder(schema, json_as_text=True), iter_batches(), output_file, separator, files)
        output_file.flush()
    return row_count


@contextmanager
def _open_export_file(path: Path) -> Iterator[IO[bytes]]:
    """Replace `path` atomically, and compress by its extension."""
    with ExitStack() as stack:
        try:
            file = stack.enter_context(open_atomically(path))
        except OSError as error:
            raise UsageError(f"{path}: {error.strerror}. Choose a file in a writable directory.") from None
        try:
            with stack.pop_all(), _COMPRESSORS.get(path.suffix.lower(), nullcontext)(file) as output_file:
                yield output_file
        except OSError as error:
            raise ScdError(f"{path} was not written: {error.strerror or error}. Fix that, and export again.") from None


def _write_delimited(
    encoder: RowEncoder, batches: Iterable[Sequence[Row]], output_file: IO[bytes], separator: str, files: Files
) -> None:
    """Quote by column type. The `csv` module quotes by value type, and a decimal or a date is a `str` here."""

    def quote(text: str) -> str:
        return '"' + text.replace('"', '""') + '"'

    def format_text(text: str) -> str:
        return quote(escape_formula(text) if files.escape_formulas else text)

    def format_unquoted(value: Any) -> str:
        text = str(value)
        return quote(text) if separator in text or text in files.null else text

    formatters_by_type: dict[str, Callable[[Any], str]] = {
        **dict.fromkeys(("string", "json", "bytes"), format_text),
        **dict.fromkeys(
            ("float", "decimal"), lambda value: format_unquoted(str(value).replace(".", files.decimal_mark or "."))
        ),
        "bool": lambda value: "true" if value else "false",
    }
    formatters = [formatters_by_type.get(column_type, format_unquoted) for column_type in encoder.types.values()]
    encode = codecs.getincrementalencoder(files.encoding)().encode

    def format_line(row: Row) -> str:
        cells = zip(formatters, encoder.to_dict(row).values(), strict=True)
        return separator.join(["" if value is None else format_value(value) for format_value, value in cells]) + "\n"

    try:
        names = (name if name.isidentifier() else quote(name) for name in encoder.names)
        output_file.write(encode(separator.join(names) + "\n"))
        for batch in batches:
            output_file.write(encode("".join(map(format_line, batch))))
    except UnicodeEncodeError:
        raise ScdError(
            f"The rows have text that {files.encoding} cannot encode. Set files.encoding to 'utf-8'."
        ) from None


def _write_parquet(schema: DimensionSchema, batches: Iterable[Sequence[Row]], output_file: IO[bytes]) -> None:
    pa, parquet = import_pyarrow(), import_pyarrow("pyarrow.parquet")
    from scd_stream.outputs.arrow_columns import build_arrow_schema, to_arrow_table

    encoder, arrow_schema = RowEncoder(schema, json_as_text=True), build_arrow_schema(schema)
    with parquet.ParquetWriter(output_file, arrow_schema) as file:
        row_group, size = [], 0
        for batch in batches:
            row_group.append(to_arrow_table([tuple(encoder.to_dict(row).values()) for row in batch], arrow_schema))
            if (size := size + row_group[-1].nbytes) >= _ROW_GROUP_BYTES:
                file.write_table(pa.concat_tables(row_group))
                row_group, size = [], 0
        if row_group:
            file.write_table(pa.concat_tables(row_group))
