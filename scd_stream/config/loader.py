"""Loads a config file, applies environment overrides, resolves secrets and formats validation errors."""

import difflib
import io
import json
import logging
import os
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from scd_stream.config.model import Config
from scd_stream.errors import UsageError

log = logging.getLogger(__name__)
ENVIRONMENT_PREFIX = "SCD_STREAM_"
_CLIENT_SECTIONS = ("kafka", "registry")
_KUBERNETES_SERVICE_VARIABLE = re.compile(r"(^|_)(service_host|port)(_|$)")
"""Kubernetes sets variables such as SCD_STREAM_PORT for a service named scd-stream."""
_SECRET_SECTIONS = (*_CLIENT_SECTIONS, "target", "snapshot")


def load_config(path: Path | str) -> Config:
    """Read and validate the TOML file at `path`, with environment overrides applied.

    Raises UsageError if the file cannot be read or a setting is invalid.
    """
    path = Path(path)
    try:
        settings = tomllib.loads(_read_text(path))
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}. `scd-stream init` writes a new config.") from None
    except ValueError as error:
        raise UsageError(f"{path} is not TOML in UTF-8: {error}") from None
    return parse_config(settings, path.absolute().parent, str(path), read_environment_overrides())


def _read_text(path: Path) -> str:
    """Decode the file by its byte-order mark, or else as UTF-8."""
    content = path.read_bytes()
    return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()


def parse_config(
    settings: dict[str, Any],
    directory: Path = Path(),
    location: str = "config",
    overrides: dict[str, Any] | None = None,
) -> Config:
    """Validate parsed `settings`, with `overrides` merged over them. Paths are relative to `directory`.

    Raises UsageError with one line for each invalid setting, prefixed by `location`.
    """
    settings = _merge_overrides(_flatten_client_sections(settings), _flatten_client_sections(overrides or {}))
    for section in _SECRET_SECTIONS:
        if isinstance(settings.get(section), dict):
            values = settings[section].items()
            settings[section] = {
                key: _resolve_secret(value, directory, f"{location}: {section}.{key}") for key, value in values
            }
    for name in ("storage", "catalog"):
        if isinstance(target := settings.get("target"), dict) and isinstance(target.get(name), dict):
            target[name] = {
                key: _resolve_secret(value, directory, f"{location}: target.{name}.{key}")
                for key, value in _flatten_properties(target[name], str).items()
            }
    if isinstance(source := settings.get("source"), dict) and "hash_key" in source:
        hash_key = _resolve_secret(source["hash_key"], directory, f"{location}: source.hash_key")
        settings["source"] = source | {"hash_key": hash_key}
    try:
        return Config.model_validate(settings, context={"config_directory": directory})
    except ValidationError as error:
        messages = dict.fromkeys(_format_validation_error(details) for details in error.errors())
        raise UsageError("\n".join(f"{location}: {details}" for details in messages)) from None


def read_environment_overrides() -> dict[str, Any]:
    """Return the settings in the environment. SCD_STREAM_HISTORY__ON_DELETE sets history.on_delete."""
    names = [name for name in os.environ if name.upper().startswith(ENVIRONMENT_PREFIX)]
    if not names:
        return {}  # Avoids the slow import of pydantic_settings.
    for name in names:
        if suggestion := _suggest_setting_path(name[len(ENVIRONMENT_PREFIX) :].lower()):
            log.warning("warning: %s sets nothing. Did you mean %s?", name, ENVIRONMENT_PREFIX + suggestion.upper())
    from pydantic_settings import EnvSettingsSource, SettingsError

    try:
        return EnvSettingsSource(
            Config,  # type: ignore[arg-type]
            case_sensitive=False,
            env_prefix=ENVIRONMENT_PREFIX,
            env_nested_delimiter="__",
        )()
    except SettingsError as error:
        raise UsageError(f"environment: {error}. Write lists and tables as JSON.") from None


def _suggest_setting_path(path: str) -> str | None:
    """Return the setting that `path` is a likely typo of. Other variables with the prefix may be the user's own."""
    section_name, delimiter, rest = path.partition("__")
    if section_name in Config.model_fields or _KUBERNETES_SERVICE_VARIABLE.search(path):
        return None
    for section in Config.model_fields:
        if path.startswith(f"{section}_"):
            return path.replace(f"{section}_", f"{section}__", 1)
    close_matches = difflib.get_close_matches(section_name, Config.model_fields, n=1, cutoff=0.8)
    return close_matches[0] + delimiter + rest if close_matches else None


def _merge_overrides(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    keys_by_lowercase = {key.lower(): key for key in base}
    for key, value in overrides.items():
        key = keys_by_lowercase.get(key.lower(), key)
        both_tables = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _merge_overrides(merged[key], value) if both_tables else value
    return merged


def _flatten_client_sections(settings: dict[str, Any]) -> dict[str, Any]:
    """Restore dotted client property names, which TOML nests and the environment writes with underscores."""

    def restore_dots(key: str) -> str:
        return key if key == "log_level" else key.replace("_", ".")

    return settings | {
        name: _flatten_properties(settings[name], restore_dots)
        for name in _CLIENT_SECTIONS
        if isinstance(settings.get(name), dict)
    }


def _flatten_properties(table: dict[str, Any], convert_key: Callable[[str], str], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        name = prefix + convert_key(key)
        is_nested = isinstance(value, dict) and not _is_secret_reference(value)
        flat |= _flatten_properties(value, convert_key, f"{name}.") if is_nested else {name: value}
    return flat


def _is_secret_reference(value: Any) -> bool:
    return isinstance(value, dict) and list(value) in (["env"], ["file"])


def _resolve_secret(value: Any, directory: Path, location: str) -> Any:
    if not _is_secret_reference(value):
        return value
    if "env" in value:
        if not os.environ.get(str(value["env"])):
            raise UsageError(f"{location}: the environment variable {value['env']} is not set. Set it.")
        return os.environ[str(value["env"])]
    try:
        return _read_text(directory / str(value["file"])).strip()
    except (OSError, ValueError) as error:
        raise UsageError(
            f"{location}: cannot read the secret file {value['file']}: {type(error).__name__}. Check its path."
        ) from None


def _format_validation_error(details: ErrorDetails) -> str:
    # Pydantic adds the member of a union that it tried to the location.
    path = [
        str(part) for part in details["loc"] if "[" not in str(part) and part not in ("bool", "int", "str", "float")
    ]
    message = details["msg"].removeprefix("Value error, ")
    if details["type"] == "missing":
        message = "this setting is required. Add it"
    elif details["type"] in ("model_type", "dict_type"):
        message = "expected a table of settings. Write it as { setting = value }, or under a [heading]"
    elif details["type"] == "list_type" and path == ["special"]:
        message = "expected an array of tables. Put each member under [[special]], with two brackets"
    elif details["type"] != "value_error" and not (path and path[0] in _SECRET_SECTIONS) and "hash_key" not in path:
        message += f", not {details['input']!r:.80}"
    return f"{'.'.join(path)}: {message}" if path else message
