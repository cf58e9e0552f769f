"""The `[outputs]` section."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from scd_stream.config.base import LocalPath, PositiveDuration, Section, Topic

ROW_OUTPUTS = ("new", "new_scd2", "expired_scd2", "updated_scd1", "inferred_update", "deleted", "corrected")
OUTPUTS = (*ROW_OUTPUTS, "changes", "unchanged", "invalid", "audit", "statistics")


class Output(Section):
    """The settings of one output. There are two short forms: `unchanged = true` sets `enabled`, and `new =
    "customers"` sets `topic`."""

    enabled: bool = True
    """Whether the output is published. All are by default, except `unchanged`. `changes` cannot be disabled."""
    topic: Topic | None = None
    """The output's topic, or the name of another output whose topic it shares, as in `new_scd2 = "new"`. The default
    is `<name>.<output>`. `changes` needs a topic of its own."""
    columns: list[str] | None = None
    """The columns to include in row messages, in addition to the surrogate key. The default is all columns.
    `changes` always has all columns."""


def _expand_short_form(value: Any) -> Any:
    if isinstance(value, bool) or value in ("true", "false"):
        return {"enabled": value}
    return {"topic": value} if isinstance(value, str) else value


OutputSetting = Annotated[Output, BeforeValidator(_expand_short_form, json_schema_input_type=Output | bool | str)]


class Outputs(Section):
    """Where and how the outputs are published."""

    dir: LocalPath = Field(default=Path("out"), validate_default=True)
    """The directory of the output files in embedded mode."""
    format: Literal["json", "avro"] = "json"
    """The serialization format of messages in Kafka. `avro` requires `[registry]`."""
    interval: PositiveDuration = "60s"
    """How often each shard publishes a `statistics` message while `run` is processing input."""
    new: OutputSetting = Output()
    new_scd2: OutputSetting = Output()
    expired_scd2: OutputSetting = Output()
    updated_scd1: OutputSetting = Output()
    inferred_update: OutputSetting = Output()
    deleted: OutputSetting = Output()
    corrected: OutputSetting = Output()
    changes: OutputSetting = Output()
    unchanged: OutputSetting = Output(enabled=False)
    invalid: OutputSetting = Output()
    audit: OutputSetting = Output()
    statistics: OutputSetting = Output()

    def __getitem__(self, output: str) -> Output:
        settings: Output = getattr(self, output)
        return settings
