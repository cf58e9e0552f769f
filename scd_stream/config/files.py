"""The `[files]` section."""

import io
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from scd_stream.config.base import Section


class Files(Section):
    """How files are read where their content is ambiguous. `export` writes CSV and TSV with the same settings."""

    encoding: str = "utf-8"
    """The encoding of a CSV file without a byte-order mark, such as `cp1252`. With `utf-8-sig`, `export` writes a
    byte-order mark."""
    separator: str | None = Field(default=None, pattern=r'^[^"\r\n]$')
    """The character between cells. By default it is detected from the header: a comma, semicolon, tab or vertical
    bar."""
    decimal_mark: Literal[".", ","] | None = None
    """The character before a number's fraction: `","` reads `12,5` as 12.5. By default each column's cells
    determine it."""
    thousands_mark: Literal[".", ",", " ", "'"] | None = None
    """The character that groups a number's digits: `","` reads `1,234.5` as 1234.5. By default each column's cells
    determine it."""
    date_order: Literal["dmy", "mdy"] | None = None
    """The order of day and month in a date such as `03/04/2024`: 3 April with `dmy`, and 4 March with `mdy`. By
    default a day above 12 in the column determines it."""
    null: list[str] = Field(default=[])
    """Unquoted cell values that mean null, such as `["NULL"]`. An unquoted empty cell is always null. If this
    is not set, `NULL` or `\\N` is null in a file that has it in a column other than a `string`."""
    sheet: str | None = None
    """The sheet of a workbook. By default it is the one visible sheet that has the required columns."""
    trust_quotes: bool = False
    """Accept a quoted multi-line cell even if each of its lines looks like a row. By default such a cell is invalid,
    because it usually comes from a stray quote."""
    escape_formulas: bool = True
    """Make `export` put an apostrophe before text that a spreadsheet would run as a formula, so that `=1+1` becomes
    `'=1+1`. `import` removes the apostrophe, and so do `load` and `snapshot` from an exported file."""

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, encoding: str) -> str:
        try:
            io.TextIOWrapper(io.BytesIO(), encoding)
        except LookupError:
            raise ValueError(f"{encoding!r} is not a text encoding. Use one such as 'utf-16' or 'cp1252'") from None
        return encoding

    @model_validator(mode="after")
    def _validate_distinct_marks(self) -> Self:
        if self.thousands_mark == (self.decimal_mark or "."):
            raise ValueError(f"thousands_mark and decimal_mark are both {self.thousands_mark!r}. Change one of them")
        return self
