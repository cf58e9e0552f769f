"""The part of `check` that predicts whether `apply` can write the dimension to the target table."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, Literal

from scd_stream.config import Config, DimensionSchema
from scd_stream.model.observation import Values
from scd_stream.sinks.registry import open_sink
from scd_stream.sinks.resync import require_same_dimension


def check_target(
    config: Config, schemas: list[DimensionSchema], identity: str | None, sampled_rows: Iterable[Values]
) -> tuple[Literal["ok", "warning"], str]:
    """Return the status and the message of the finding. Raises ScdError if `apply` would fail.

    `identity` is empty for a new dimension, and None if the dimension could not be opened.
    """
    with open_sink(config, "check") as sink:
        description, warnings = sink.describe_table(schemas), []
        if description.exists:
            checkpoint = sink.read_checkpoint()
            if identity is not None:
                require_same_dimension(sink, checkpoint, identity)
            if description.missing_columns:
                missing_names = ", ".join(description.missing_columns)
                warnings.append(f"{sink.name} lacks {missing_names}, so `apply` will alter it.")
            if not checkpoint and not sink.is_empty():
                advice = "`verify` compares them with the dimension." if identity else "`import` them before any event."
                warnings.append(f"{sink.name} has rows that `apply` did not write. {advice}")
        warnings += sink.check_compatibility(schemas, _group_by_column(schemas[-1], sampled_rows))
    if not description.exists:
        return "warning" if warnings else "ok", "\n".join([f"`apply` will create {sink.name}.", *warnings])
    return ("warning", "\n".join(warnings)) if warnings else ("ok", f"{sink.name} has every column.")


def _group_by_column(schema: DimensionSchema, rows: Iterable[Values]) -> dict[str, set[Any]]:
    samples: defaultdict[str, set[Any]] = defaultdict(set)
    for values in rows:
        for schema_column, value in zip(schema.columns, values, strict=False):
            if value is not None and not schema_column.dropped:
                samples[schema_column.name].add(value)
    return samples
