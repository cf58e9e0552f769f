"""Infers the `[files]` settings that a later file may be too small to determine by itself."""

from scd_stream.config import Column
from scd_stream.config.files import Files
from scd_stream.inference.questions import Prompt, Question
from scd_stream.inference.samples import Sample
from scd_stream.inference.text_types import InferredSettings, infer_text_type
from scd_stream.sources.files.column_conventions import infer_column_conventions
from scd_stream.sources.files.tabular_file import NullCandidate
from scd_stream.values.date_spellings import AMBIGUOUS_DATE

NO_NULL_MARKER = "none"


def infer_file_settings(sample: Sample, requested_settings: InferredSettings, prompt: Prompt) -> InferredSettings:
    """Return the `[files]` settings, and replace each `NullCandidate` in `sample` with None or with its text."""
    if not sample.has_local_dates:
        return requested_settings
    settings, files = dict(requested_settings), Files.model_validate(requested_settings)
    if not files.date_order and (date_order := _infer_date_order(sample, prompt)):
        settings["date_order"] = date_order
    if null_markers := files.null or _infer_null_markers(sample, Files.model_validate(settings), prompt):
        settings["null"] = [marker for marker in null_markers if marker != NO_NULL_MARKER]
    for record in sample.records:
        for name, cell in record.items():
            if type(cell) is NullCandidate:
                record[name] = None if cell in null_markers else str(cell)
    return settings


def _get_texts(sample: Sample, name: str) -> set[str]:
    return {cell for cell in sample.get_values(name) if type(cell) is str}


def _infer_date_order(sample: Sample, prompt: Prompt) -> str | None:
    """Return the order on which all columns agree. If they differ, the reader determines each one."""
    orders = {
        infer_column_conventions(Column(type="timestamp"), Files(), texts, sample.separator).date_order
        for texts in (_get_texts(sample, name) for name in sample.field_names)
        if any(match["first"] != match["second"] for text in texts if (match := AMBIGUOUS_DATE.fullmatch(text.strip())))
        and any(infer_text_type(texts, sample, Files(date_order=order)) != "string" for order in ("dmy", "mdy"))
    }
    if orders == {None}:
        problem = "No date in the sample says whether day or month is first."
        return prompt([Question(problem, "--date-order", ["dmy", "mdy"])])[0]
    orders.discard(None)
    return orders.pop() if len(orders) == 1 else None


def _infer_null_markers(sample: Sample, files: Files, prompt: Prompt) -> list[str]:
    typed_markers: set[str] = set()
    text_markers: set[str] = set()
    for name in sample.field_names:
        if candidates := {str(cell) for cell in sample.get_values(name) if type(cell) is NullCandidate}:
            texts = _get_texts(sample, name)
            is_typed = not texts or infer_text_type(texts, sample, files) != "string"
            (typed_markers if is_typed else text_markers).update(candidates)
    if typed_markers or not (ambiguous_markers := sorted(text_markers - {"null"})):
        return sorted(typed_markers)
    problem = f"{ambiguous_markers[0]} may be null or text, since only text columns have it."
    return prompt([Question(problem, "--null", [*ambiguous_markers, NO_NULL_MARKER])])
