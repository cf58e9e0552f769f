"""Recognizes the rows that database clients and spreadsheets add around a table's data."""

import logging
import math
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress

from scd_stream.sources.files.locale_parsing import split_currency_sign

log = logging.getLogger(__name__)
_match_rule = re.compile(r"[-=+|\s]*").fullmatch
_match_row_count = re.compile(
    r"\(?\d[\d,. ]{0,20} (?:row|record)(?:s|\(s\))?"
    r"(?: (?:affected|selected|returned|fetched|in set)(?: \(.*\))?)?\)?\.?"
    r"|completion time: .*|elapsed: [\d:.]+|time: [\d.,]+ ms.*",
    re.IGNORECASE,
).fullmatch
_match_totals_label = re.compile(
    r"(?:(?:grand|sub)[ -]?)?(?:totals?|totale|totaal|totalt|sum|summe|summa|gesamt|gesamtergebnis|total général)"
    r"(?: ?\(?\d+(?: \w+)?\)?)? ?:?",
    re.IGNORECASE,
).fullmatch
_match_amount = re.compile(r"[^\w]{0,4}\d[\d.,'\s]*(?:e[+-]\d+)?[^\w]{0,4}|-", re.IGNORECASE).fullmatch
_SUM_TOLERANCE = 0.01
"""Relative. A spreadsheet saves rounded cells, and the sum of their unrounded values."""


def is_rule(cells: Sequence[str]) -> bool:
    """Match a line of dashes. A single dash in each cell is data: it often means that a value is missing."""
    return all(map(_match_rule, cells)) and any("--" in cell or "==" in cell for cell in cells)


def is_client_output(cells: Sequence[str]) -> bool:
    """Match a rule, or a line such as `(3 rows affected)` without any separator."""
    return is_rule(cells) or (len(cells) == 1 and _match_row_count(cells[0].strip()) is not None)


def count_trailing_non_data_rows(
    table_name: str,
    last_rows: Sequence[Sequence[str]],
    key_indexes: Collection[int],
    read_rows: Callable[[], Iterable[Sequence[str]]],
) -> int:
    """Count the blank rows, rules, row counts and totals rows at the end of a table.

    `read_rows` starts a pass over all rows after the header.
    """
    for row_count, cells in enumerate(reversed(last_rows)):
        filled_cells = [cell for cell in cells if cell.strip()]
        if _is_totals_row(cells, key_indexes):
            if _is_member(cells, key_indexes, read_rows):
                return row_count
            log.warning("%s: skipped the totals row at its end.", table_name)
        elif filled_cells and not is_client_output(filled_cells):
            return row_count
    return len(last_rows)


def _is_totals_row(cells: Sequence[str], key_indexes: Collection[int]) -> bool:
    """Match a label followed only by amounts. A row with other text, or with a key beside the label, is a member."""
    filled_cells = [(index, cell.strip()) for index, cell in enumerate(cells) if cell.strip()]
    if len(cells) < 2 or not filled_cells or not _match_totals_label(filled_cells[0][1]):
        return False
    has_label_as_key = filled_cells[0][0] in key_indexes
    return all(
        _match_amount(cell) and (has_label_as_key or index not in key_indexes) for index, cell in filled_cells[1:]
    )


def _is_member(
    cells: Sequence[str], key_indexes: Collection[int], read_rows: Callable[[], Iterable[Sequence[str]]]
) -> bool:
    """Return whether a row like `Total,3` has its label among text keys, and no amount that is a sum or a row count."""
    label_index, label = next((index, cell.strip()) for index, cell in enumerate(cells) if cell.strip())
    amounts = {
        (index, mark): amount
        for index, cell in enumerate(cells)
        for mark in ".,"
        if (amount := _parse_amount(cell, mark)) is not None
    }
    if not (amounts and label_index in key_indexes and label.isalpha()):
        return False
    sums, row_count, has_text_keys = dict.fromkeys(amounts, 0.0), 0, False
    for row in read_rows():
        if len(row) == len(cells) and "".join(row).strip() and not (is_rule(row) or _is_totals_row(row, key_indexes)):
            row_count += 1
            has_text_keys = has_text_keys or not row[label_index].strip().isdigit()
            for index, mark in sums:
                sums[index, mark] += _parse_amount(row[index], mark) or 0
    return has_text_keys and not any(
        amount == row_count or math.isclose(amount, sums[key], rel_tol=_SUM_TOLERANCE, abs_tol=1e-6)
        for key, amount in amounts.items()
    )


def _parse_amount(cell: str, decimal_mark: str) -> float | None:
    if _match_amount(text := cell.strip()):
        with suppress(ValueError):
            number = re.sub(rf"[^\deE{decimal_mark}-]", "", split_currency_sign(text)[0])
            return float(number.replace(",", "."))
    return None
