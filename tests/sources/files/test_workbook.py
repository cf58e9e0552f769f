import io
import zipfile

import pytest

from scd_stream.errors import UsageError
from scd_stream.sources.files import workbook_package
from tests.sources.files.builders import FileDimension, summarize_rows

SCHEMAS = "http://schemas.openxmlformats.org"
MAIN = f'xmlns="{SCHEMAS}/spreadsheetml/2006/main"'
RELATIONSHIPS = f"{SCHEMAS}/officeDocument/2006/relationships"
HEADER = ["id", "city"]


def format_cell(reference, value):
    """A tuple holds the raw attributes and content of the cell's element."""
    if isinstance(value, str):
        value = 't="inlineStr"', f"<is><t>{value}</t></is>"
    attributes, content = value if isinstance(value, tuple) else ("", f"<v>{value}</v>")
    return f'<c r="{reference}" {attributes}>{content}</c>'


def format_row(number, row):
    cells = (format_cell(f"{chr(65 + index)}{number}", value) for index, value in enumerate(row) if value is not None)
    return f'<row r="{number}">{"".join(cells)}</row>'


def build_workbook(merged_range=None, calculation="", **sheets):
    output = io.BytesIO()
    with zipfile.ZipFile(output, "w") as archive:
        entries = "".join(f'<sheet name="{name}" sheetId="1" r:id="{name}"/>' for name in sheets)
        archive.writestr(
            "xl/workbook.xml",
            f'<workbook {MAIN} xmlns:r="{RELATIONSHIPS}"><sheets>{entries}</sheets>{calculation}</workbook>',
        )
        for path, targets in {
            "_rels/.rels": [("book", "officeDocument", "xl/workbook.xml")],
            "xl/_rels/workbook.xml.rels": [(name, "worksheet", f"worksheets/{name}.xml") for name in sheets],
        }.items():
            items = "".join(
                f'<Relationship Id="{name}" Type="{RELATIONSHIPS}/{kind}" Target="{target}"/>'
                for name, kind, target in targets
            )
            archive.writestr(
                path, f'<Relationships xmlns="{SCHEMAS}/package/2006/relationships">{items}</Relationships>'
            )
        archive.writestr(
            "xl/styles.xml", f'<styleSheet {MAIN}><cellXfs><xf numFmtId="0"/><xf numFmtId="14"/></cellXfs></styleSheet>'
        )
        merges = f'<mergeCells><mergeCell ref="{merged_range}"/></mergeCells>' if merged_range else ""
        for name, rows in sheets.items():
            data = "".join(format_row(number, row) for number, row in enumerate(rows, 1))
            archive.writestr(
                f"xl/worksheets/{name}.xml", f"<worksheet {MAIN}><sheetData>{data}</sheetData>{merges}</worksheet>"
            )
    return output.getvalue()


def test_workbook_cells_give_canonical_values(tmp_path):
    dimension = FileDimension(tmp_path, {"code": "string", "joined": "date", "balance": "decimal"})
    content = build_workbook(
        Notes=[["Exported by the CRM"]],
        Data=[
            ["Customers"],
            [],
            [None, "ID", "Code", "Joined", "Balance"],
            [None, 1, 42, ('s="1"', "<v>45366</v>"), 1.234],
            [None, 2, "007", "15/03/2024", ("", f"<f>0.1+0.2</f><v>{0.1 + 0.2}</v>")],
            [None, 3, None, "NULL", "1,234"],
            [None, "Total", None, None, ("", "<f>SUM(E4:E6)</f>")],
        ],
    )
    assert dimension.read_rows(content, "t.xlsx") == [
        (1, "42", "2024-03-15", "1.234"),
        (2, "007", "2024-03-15", "0.3"),
        (3, None, None, "1234"),
    ]


@pytest.mark.parametrize(
    ("cell", "expected_message"),
    [
        (('t="e"', "<v>#N/A</v>"), "city: the cell has the error #N/A"),
        (("", "<f>A1</f>"), "without a stored result"),
        (("", "<f>A1</f><v></v>"), "without a stored result"),
        (("", '<f t="shared" si="0"/><v>0</v>'), "without a stored result"),
    ],
)
def test_workbook_cell_without_value_invalidates_row(tmp_path, cell, expected_message):
    rows = [[*HEADER, "unused"], [1, "Oslo", cell], [2, ('t="str"', '<f>""</f><v></v>')], [3, cell]]
    content = build_workbook(calculation='<calcPr fullCalcOnLoad="1"/>', Data=rows)
    items = list(FileDimension(tmp_path).open_snapshot(content, "t.xlsx"))
    assert summarize_rows(items) == [(1, "Oslo"), (2, None), "wrong_type@4"]
    assert expected_message in items[2].message
    assert items[2].business_key == b"\x03"


def test_workbook_merged_cell_fills_its_rows(tmp_path):
    content = build_workbook("B2:B3", Data=[HEADER, [1, "Oslo"], [2]])
    assert FileDimension(tmp_path).read_rows(content, "t.xlsx") == [(1, "Oslo"), (2, "Oslo")]


def test_workbook_with_two_matching_sheets_needs_setting(tmp_path):
    content = build_workbook(May=[HEADER, [1, "Oslo"]], June=[HEADER, [1, "Bern"]])
    with pytest.raises(UsageError, match=r"'May' and 'June'.*files\.sheet"):
        FileDimension(tmp_path).open_snapshot(content, "t.xlsx")
    assert FileDimension(tmp_path, files={"sheet": "June"}).read_rows(content, "t.xlsx") == [(1, "Bern")]


@pytest.mark.parametrize("limit", ["MAX_SHEET_CELLS", "MAX_WORKBOOK_BYTES"])
def test_workbook_over_limit_is_rejected(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(workbook_package, limit, 3)
    with pytest.raises(UsageError, match="Save it as CSV"):
        FileDimension(tmp_path).open_snapshot(build_workbook(Data=[HEADER, [1, "Oslo"]]), "t.xlsx")
