"""Runs `init`: reads the sample, infers the config, validates the sample against it and writes the file."""

import os
import re
import tempfile
import tomllib
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import SecretStr
from sqlalchemy import make_url

from scd_stream.backends.factory import open_topic_client
from scd_stream.common.clock import get_current_micros
from scd_stream.common.spill_file import SpillFile
from scd_stream.config import Config, parse_config
from scd_stream.config.loader import read_environment_overrides
from scd_stream.errors import UsageError
from scd_stream.inference.change_markers import extract_tool_markers
from scd_stream.inference.config_builder import ConfigBuilder
from scd_stream.inference.encoded_types import are_decimal_texts
from scd_stream.inference.existing_dimension import find_metadata_columns, infer_existing_dimension, is_dimension
from scd_stream.inference.file_settings import NO_NULL_MARKER, infer_file_settings
from scd_stream.inference.new_dimension import infer_new_dimension
from scd_stream.inference.questions import Prompt, reject_questions
from scd_stream.inference.requested_types import infer_fields
from scd_stream.inference.samples import (
    Sample,
    TableSelection,
    add_table_definition,
    sample_file,
    sample_table,
    sample_topic,
)
from scd_stream.inference.sibling_configs import SiblingConfigs
from scd_stream.inference.toml_writer import render_toml
from scd_stream.inspection.sample_validation import validate_file_sample, validate_query_sample, validate_topic_sample
from scd_stream.jobs.import_table import ImportSource, ImportSpillFile
from scd_stream.jobs.import_validator import ImportValidator
from scd_stream.jobs.job import ignore_progress
from scd_stream.model.observation import InvalidInput
from scd_stream.model.shard_records import ImportedRow
from scd_stream.schema.versions import build_schema
from scd_stream.sources.readers import RecordStream
from scd_stream.sql.connection import get_database_file

_MAX_REPORTED_ERRORS = 5


@dataclass
class InitRequest:
    """The arguments of `init`. The sample is `file`, `topic`, or else `table`, which otherwise supplies the types."""

    path: Path
    name: str
    file: Path | None
    topic: str | None
    table: str | None
    url: SecretStr | None
    max_rows: int
    business_key: list[str]
    is_existing: bool | None
    sections: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Settings from command-line options, by section. Reading the sample may need them."""
    types: list[str] = field(default_factory=list)
    """Each is `COLUMN=TYPE`."""
    source_tables: list[str] = field(default_factory=list)
    prompt: Prompt = reject_questions


@dataclass
class InitResult:
    config: Config
    row_count: int
    is_existing: bool
    warnings: list[str]


def write_config(request: InitRequest) -> InitResult:
    """Write a new config to `request.path`. Raises UsageError if it exists or nothing can be inferred."""
    if os.path.lexists(request.path):
        raise _build_exists_error(request.path)
    siblings = SiblingConfigs(request.path.parent)
    request = replace(request, name=siblings.choose_name(request.name, request.prompt))
    builder = ConfigBuilder(request.name, request.prompt)
    builder.sections.update({name: dict(settings) for name, settings in request.sections.items()})
    builder.sections.update(siblings.choose_directories(request.name))
    sample = _read_sample(request)
    is_existing = _infer_dimension(builder, request, sample)
    overrides = _add_connection_settings(builder, request, sample, is_existing=is_existing)
    if target := builder.sections["target"]:
        siblings.require_unused_target(target)
    text = render_toml(builder, sample.name)
    config = _parse_settings(request, tomllib.loads(text), overrides)
    errors = _validate_import_sample(config, request) if is_existing else _validate_source_sample(config, request)
    try:
        with request.path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise _build_exists_error(request.path) from None
    except OSError as error:
        raise UsageError(f"Cannot write {request.path}: {error.strerror}. Choose another path.") from None
    warnings = builder.warnings + [f"In the sample: {message}" for message in errors[:_MAX_REPORTED_ERRORS]]
    return InitResult(config, len(sample.records), is_existing, warnings)


def _infer_dimension(builder: ConfigBuilder, request: InitRequest, sample: Sample) -> bool:
    """Fill `builder`, and return whether the sample is an existing dimension."""
    builder.sections["files"] = infer_file_settings(sample, builder.sections["files"], request.prompt)
    files = _parse_minimal_config(request, {"files": builder.sections["files"]}).files
    fields = infer_fields(sample, files, request.types, request.prompt)
    markers = extract_tool_markers(fields, len(sample.records))
    builder.warnings += [field.warning for field in fields.values() if field.warning]
    if sample.get_values(""):
        builder.warnings.append("A column has values and no name, so it is left out. Name it in the header to keep it.")
    if sample.has_encoded_values and any(
        field.type == "decimal" and are_decimal_texts(sample.get_values(name)) for name, field in fields.items()
    ):
        builder.sections["source"]["decimals"] = "text"
    roles = find_metadata_columns(fields)
    is_existing = request.is_existing
    if is_existing is None:
        is_existing = not (request.topic or sample.traits.has_envelope or markers.settings) and is_dimension(roles)
    if is_existing:
        infer_existing_dimension(builder, fields, roles, request.business_key)
    else:
        infer_new_dimension(builder, sample, fields, markers, request.business_key)
    return is_existing


def _build_exists_error(path: Path) -> UsageError:
    return UsageError(f"{path} exists, and `init` never overwrites. Name a new file.")


def _parse_settings(request: InitRequest, settings: dict[str, Any], overrides: dict[str, Any]) -> Config:
    return parse_config(settings, request.path.absolute().parent, "init", read_environment_overrides() | overrides)


def _parse_minimal_config(request: InitRequest, sections: dict[str, dict[str, Any]]) -> Config:
    settings = {"name": request.name, "business_key": "id", "columns": {"id": {}}}
    return _parse_settings(request, settings | {name: section for name, section in sections.items() if section}, {})


def _read_sample(request: InitRequest) -> Sample:
    files = request.sections.get("files", {})
    files = files | {"null": [marker for marker in files.get("null", []) if marker != NO_NULL_MARKER]}
    minimal_config = _parse_minimal_config(request, request.sections | {"files": files})
    tables = TableSelection(request.source_tables, request.prompt)
    if request.file:
        sample = sample_file(minimal_config, request.file, request.max_rows, request.business_key, tables)
    elif request.topic:
        if minimal_config.kafka is None:
            raise UsageError("--topic needs the brokers. Add --kafka HOST:PORT.")
        sample = sample_topic(minimal_config, request.topic, request.max_rows, tables)
    else:
        assert request.url and request.table
        sample = sample_table(request.url, request.table, request.max_rows)
    if not sample.field_names:
        remedy = (
            f"The first message: {sample.first_error}" if sample.first_error else "Pass a sample with at least one row."
        )
        if sample.separator:
            remedy += " If title lines precede its header, name the business key with --key."
        raise UsageError(f"{sample.name} has no rows to infer a config from. {remedy}")
    if request.url and request.table and not sample.is_table:
        add_table_definition(sample, request.url, request.table)
    return sample


def _add_connection_settings(
    builder: ConfigBuilder, request: InitRequest, sample: Sample, *, is_existing: bool
) -> dict[str, Any]:
    """Add the sampled topic or table to the config. Return the secret settings that stay out of the file."""
    if request.topic:
        builder.sections["source"]["topics"] = [request.topic]
    if not (request.url and (sample.is_table if is_existing else sample.query)):
        return {}
    section, other_settings = (
        ("target", {"table": request.table}) if is_existing else ("snapshot", {"query": sample.query})
    )
    url = request.url.get_secret_value()
    if file := get_database_file(request.url):
        url = f"{url.partition(':')[0]}:///{os.path.relpath(file.resolve(), request.path.resolve().parent)}"
        builder.sections[section] = {"url": url} | other_settings
        return {}
    parsed_url = make_url(url)
    secrets = [name for name in parsed_url.query if re.search("pass|pwd|secret|token", name, re.IGNORECASE)]
    redacted_url = parsed_url._replace(password=None).difference_update_query(secrets)
    builder.sections[section] = {"url": redacted_url.render_as_string()} | other_settings
    if redacted_url != parsed_url:
        builder.warnings.append(
            f"The password is not in the file. Set SCD_STREAM_{section.upper()}__URL to the whole URL."
        )
    return {section: {"url": url}}


def _validate_source_sample(config: Config, request: InitRequest) -> list[str]:
    if request.file:
        return validate_file_sample(config, build_schema(config), request.file, request.max_rows).reasons
    if request.topic:
        with open_topic_client(config) as topics:
            return validate_topic_sample(config, topics, build_schema(config), request.topic, request.max_rows).reasons
    return validate_query_sample(config, build_schema(config), config.snapshot.query or "", request.max_rows).reasons


def _validate_import_sample(config: Config, request: InitRequest) -> list[str]:
    schema = build_schema(config)
    errors: list[str] = []
    with (
        tempfile.TemporaryDirectory(prefix="scd-stream-") as directory,
        Path(directory, "spill").open("w+b") as file,
        ImportSource(request.file, None if request.file else request.url, request.table or "").read(
            config, schema
        ) as rows,
    ):
        spill_file: ImportSpillFile = SpillFile(file, tuple[ImportedRow | None, InvalidInput | None])
        first_rows = RecordStream(rows.name, islice(rows, request.max_rows))
        ImportValidator(schema, spill_file, errors.append).run(
            first_rows, Path(directory, "sort"), get_current_micros(), ignore_progress
        )
    return errors
