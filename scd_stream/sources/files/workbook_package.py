"""Inspects the XML of an `.xlsx` file for what python-calamine does not report: sizes and uncalculated formulas."""

import posixpath
import re
from functools import cache
from typing import IO
from xml.etree import ElementTree
from zipfile import ZipFile

from scd_stream.errors import UsageError

MAX_WORKBOOK_BYTES = 512 << 20
"""The uncompressed size."""
MAX_SHEET_CELLS = 10_000_000
"""From A1 to the last row and column with a value, since the library allocates that whole range."""
_FILLED_CELL = re.compile(rb"""<(?:\w+:)?c\s(?:[^<>]*?\s)??r=["']([A-Za-z]{1,7})([0-9]{1,10})["']([^<>]*+)(?<!/)>""")
_FORMULA = rb"\s*<(?:\w+:)?f\b[^<>]*+(?:(?<=/)>|>[^<]*+</(?:\w+:)?f>)\s*"
_match_formula = re.compile(_FORMULA + rb"(<(?:\w+:)?v\b[^<>]*+>([^<]*+))?").match


class WorkbookPackage:
    def __init__(self, name: str, file: IO[bytes]) -> None:
        self._name, self._archive = name, ZipFile(file)
        if (size := sum(member.file_size for member in self._archive.infolist())) > MAX_WORKBOOK_BYTES:
            raise UsageError(
                f"{name} has {size:,} bytes uncompressed, over the limit of {MAX_WORKBOOK_BYTES:,}. Save it as CSV."
            )
        workbook = self._parse_member("xl/workbook.xml")
        targets = {item.get("Id"): item.get("Target", "") for item in self._parse_member("xl/_rels/workbook.xml.rels")}
        self._sheet_paths = {
            sheet.get("name"): posixpath.normpath(posixpath.join("/xl", targets.get(value, ""))).lstrip("/")
            for sheet in workbook.iterfind(".//{*}sheet")
            for attribute, value in sheet.items()
            if attribute.endswith("}id")
        }
        # A library that cannot calculate, such as XlsxWriter, stores 0 and asks for a calculation on load.
        self._has_placeholder_results = any(
            settings.get("fullCalcOnLoad") in ("1", "true") for settings in workbook.iterfind("{*}calcPr")
        )

    def inspect_sheet(self, sheet_name: str) -> list[tuple[int, int]]:
        """Return the row and column index of each formula without a result. Raises UsageError for too many cells."""
        xml, to_column_number = self._archive.read(self._sheet_paths[sheet_name]), cache(_parse_column_letters)
        uncalculated_cells, height, width = [], 0, 0
        for cell in _FILLED_CELL.finditer(xml):
            row_number, column_number = int(cell[2]), to_column_number(cell[1])
            height, width = max(height, row_number), max(width, column_number)
            if height * width > MAX_SHEET_CELLS:
                raise UsageError(
                    f"{self._name}: sheet {sheet_name!r} spans over {MAX_SHEET_CELLS:,} cells. "
                    f"Save it as CSV, or clear cell {cell[1].decode()}{row_number} if it is outside the table."
                )
            if formula := _match_formula(xml, cell.end()):
                result = (formula[2] or b"").strip()
                is_empty_text = formula[1] and b'"str"' in cell[0]
                if (result == b"0" and self._has_placeholder_results) or not (result or is_empty_text):
                    uncalculated_cells.append((row_number - 1, column_number - 1))
        return uncalculated_cells

    def _parse_member(self, path: str) -> ElementTree.Element:
        return ElementTree.fromstring(self._archive.read(path))


def _parse_column_letters(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters.upper())))
