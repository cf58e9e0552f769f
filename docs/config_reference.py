"""Generates config.md from the config models: `python docs/config_reference.py`."""

import json
import textwrap
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from scd_stream.config import Config
from scd_stream.config.outputs import OUTPUTS

INTRODUCTION = """\
# Config reference

<!-- Generated from the models by docs/config_reference.py. -->

One TOML file describes one dimension. [`init`](getting-started.md) writes a first one for you, and editors can validate
it against `schemas/config.schema.json`. The [glossary](glossary.md) defines the terms on this page.

```toml
name = "customer"
business_key = ["id"]

[columns]
id = { type = "int" }
name = { scd = 1 }   # a change overwrites the value
city = { scd = 2 }   # a change adds a version

[source]
time = "updated_at"
```

- **Paths** are relative to the directory of the config file.
- **A duration** is a number and one of the units `us`, `ms`, `s`, `m`, `h`, `d` and `w`, such as `"60s"`.
- **Environment variables** override any setting. The variable's name is `SCD_STREAM_` and the setting's path, with `__`
  between its parts: `SCD_STREAM_STATE__DIR` or `SCD_STREAM_KAFKA__SASL_PASSWORD`. Write lists and tables as JSON. A
  variable that looks like a misspelled setting causes a warning.
- **Secrets** can stay out of the file. Any value in `[kafka]`, `[registry]`, `[target]` or `[snapshot]`, and
  `source.hash_key`, can be written as `{ env = "NAME" }` or `{ file = "path" }`.
- **An unknown setting** is an error, and the message suggests the closest name.
- **A setting that cannot take effect** is an error too, such as `format` on an `int` column, or `snapshot.every`
  without `[kafka]`. A setting in `[column_defaults]` is accepted if it takes effect in at least one column.
- **Changing a setting** that affects the meaning of stored history requires a [migration](migrations.md).
"""
OUTPUT_LIST = (
    f"`OUTPUT` is one of {', '.join(f'`{output}`' for output in OUTPUTS)}. "
    "[Output topics](output-topics.md) describes each."
)
HEADINGS = {
    "columns": "[columns.NAME]",
    "fields": "[fields.NAME]",
    "joins": "[joins.NAME]",
    "facts": "[facts.NAME]",
    "special": "[[special]]",
}


def find_model(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(find_model, get_args(annotation))), None)


def list_choices(annotation: Any) -> tuple[Any, ...]:
    parts = [part for part in get_args(annotation) if part is not NoneType]
    if get_origin(annotation) is Literal:
        return tuple(parts)
    return list_choices(parts[0]) if len(parts) == 1 else ()


def format_code(value: Any) -> str:
    return f"`{json.dumps(value, default=str)}`"


def format_setting_row(name: str, field: FieldInfo) -> str:
    default = field.default
    default_text = "required" if field.is_required() else "" if default in (None, [], {}) else format_code(default)
    description = " ".join((field.description or "").split())
    if values := list_choices(field.annotation):
        description += f" Values: {', '.join(map(format_code, values))}."
    return f"| `{field.alias or name}` | {default_text} | {description} |"


def format_section(heading: str, summary: str | None, fields: dict[str, FieldInfo]) -> str:
    lines = [format_setting_row(name, field) for name, field in fields.items()]
    return "\n".join(
        [
            f"## {heading}",
            "",
            textwrap.fill(" ".join((summary or "").split()), 120),
            "",
            "| setting | default | description |",
            "|---|---|---|",
            *lines,
            "",
        ]
    )


def render_reference() -> str:
    models = {name: find_model(field.annotation) for name, field in Config.model_fields.items()}
    top_level_fields = {name: field for name, field in Config.model_fields.items() if not models[name]}
    sections = [format_section("Top level", Config.__doc__, top_level_fields)]
    for name, model in models.items():
        if model and name != "column_defaults":
            fields = {key: field for key, field in model.model_fields.items() if not find_model(field.annotation)}
            sections.append(format_section(f"`{HEADINGS.get(name, f'[{name}]')}`", model.__doc__, fields))
            if name == "facts" and (column := find_model(model.model_fields["columns"].annotation)):
                sections.append(format_section("`[facts.NAME.columns.NAME]`", column.__doc__, column.model_fields))
            if name == "outputs" and (output := find_model(model.model_fields["new"].annotation)):
                summary = f"{output.__doc__} {OUTPUT_LIST}"
                sections.append(format_section("`[outputs.OUTPUT]`", summary, output.model_fields))
    return "\n".join([INTRODUCTION, *sections])


if __name__ == "__main__":
    Path(__file__).with_name("config.md").write_text(render_reference())
