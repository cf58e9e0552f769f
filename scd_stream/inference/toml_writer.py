"""Renders an inferred config as TOML. Its comments are the descriptions in the config models."""

import textwrap
from datetime import datetime, time
from typing import Any

import tomlkit
from tomlkit.items import AoT
from tomlkit.items import Table as TomlTable

from scd_stream.config import Column, Config
from scd_stream.config.base import Section
from scd_stream.config.columns import Table
from scd_stream.config.files import Files
from scd_stream.config.history import History, Source
from scd_stream.config.model import Snapshot, State
from scd_stream.config.outputs import Outputs
from scd_stream.config.target import Target
from scd_stream.inference.config_builder import ConfigBuilder

_COMMENT_WIDTH = 108
_SECTION_MODELS: dict[str, type[Section] | None] = {
    "source": Source,
    "history": History,
    "table": Table,
    "files": Files,
    "state": State,
    "outputs": Outputs,
    "kafka": None,
    "registry": None,
    "snapshot": Snapshot,
    "target": Target,
}
_EXAMPLE_SECTIONS = {
    "kafka": (
        "Uncomment to consume from Kafka. Without [kafka], the dimension runs in embedded mode and reads files.",
        {"bootstrap.servers": "localhost:9092"},
    ),
    "target": (
        "Uncomment to name the database table that `scd-stream apply` keeps synchronized.",
        {"url": "sqlite:///warehouse.db"},
    ),
}
"""Written as comments if the config lacks them."""

type _Container = tomlkit.TOMLDocument | TomlTable


def render_toml(builder: ConfigBuilder, sample_name: str) -> str:
    document = tomlkit.document()
    _add_comment(
        document, f"Inferred by `scd-stream init` from {sample_name!r}. Review it, then run `scd-stream check`."
    )
    document.add(tomlkit.nl())
    _add_settings(document, {"name": builder.name, "business_key": builder.business_key}, Config)
    document["columns"] = columns = tomlkit.table()
    _add_comment(columns, f"scd: {Column.model_fields['scd'].description}")
    for name, field in builder.columns.items():
        columns[name] = _to_toml_value(field.options)
        if field.comment:
            columns[name].comment(field.comment)
    for name, model in _SECTION_MODELS.items():
        if settings := builder.sections[name]:
            document[name] = _add_settings(tomlkit.table(), settings, model)
        elif name in _EXAMPLE_SECTIONS:
            description, example = _EXAMPLE_SECTIONS[name]
            if name == "target":
                example = example | {"table": builder.name.replace(".", "_")}
            document.add(tomlkit.nl())
            for line in (description, *tomlkit.dumps({name: example}).splitlines()):
                _add_comment(document, line)
    if builder.special_members:
        document["special"] = AoT([_add_settings(tomlkit.table(), member) for member in builder.special_members])
    return tomlkit.dumps(document)


def _add_settings[T: _Container](container: T, settings: dict[str, Any], model: type[Section] | None = None) -> T:
    for name, value in settings.items():
        if model:
            _add_comment(container, model.model_fields[name].description or "")
        container[name] = _to_toml_value(value)
    return container


def _add_comment(container: _Container, text: str) -> None:
    for line in textwrap.wrap(" ".join(text.split()), _COMMENT_WIDTH):
        container.add(tomlkit.comment(line))


def _to_toml_value(value: Any) -> Any:
    if isinstance(value, dict):
        inline_table = tomlkit.inline_table()
        inline_table.update(value)
        return inline_table
    return value.date() if isinstance(value, datetime) and value.time() == time.min else value
