"""Keeps a new config's name, directories and target distinct from those of the other configs in its directory."""

import tomllib
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from scd_stream.config.base import Topic
from scd_stream.config.model import State
from scd_stream.config.outputs import Outputs
from scd_stream.errors import UsageError
from scd_stream.inference.questions import Prompt, Question


class SiblingConfigs:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._settings: dict[Path, dict[str, Any]] = {}
        # `load_config` would need each config's secrets.
        for path in filter(Path.is_file, sorted(directory.glob("*.toml"))):
            with suppress(OSError, ValueError):
                if {"name", "columns"} <= (settings := tomllib.loads(path.read_text(encoding="utf-8-sig"))).keys():
                    self._settings[path] = settings

    def choose_name(self, name: str, prompt: Prompt) -> str:
        """Return `name`, or the user's replacement if another config has it."""
        owners = {str(settings["name"]).lower(): path for path, settings in self._settings.items()}
        while owner := owners.get(name.lower()):
            problem = f"{owner} already defines the dimension {name!r}, and two would share their topics."
            [name] = prompt([Question(problem, "--name", [f"{name}_2"])])
        try:
            return TypeAdapter(Topic).validate_python(name)
        except ValidationError:
            raise UsageError(
                f"{name!r} is not a valid dimension name. Pass --name with only letters, digits, '.', '_' and '-'."
            ) from None

    def choose_directories(self, name: str) -> dict[str, dict[str, Any]]:
        """Return `state.dir` and `outputs.dir`, each only if another config uses its default."""
        defaults = {"state": State.model_fields["dir"].default, "outputs": Outputs.model_fields["dir"].default}
        used_paths = {
            (self._directory / str(_get_section(settings, section).get("dir", default))).resolve()
            for settings in self._settings.values()
            for section, default in defaults.items()
        }

        def is_unused(directory: str) -> bool:
            return (self._directory / directory).resolve() not in used_paths

        return {
            section: {"dir": next(filter(is_unused, (f"{default}-{name}{'_' * length}" for length in count())))}
            for section, default in defaults.items()
            if not is_unused(default)
        }

    def require_unused_target(self, target: dict[str, Any]) -> None:
        for path, settings in self._settings.items():
            other = _get_section(settings, "target")
            if other.get("url") == target["url"] and str(other.get("table")).lower() == target["table"].lower():
                raise UsageError(
                    f"The table {target['table']} is already the target of {path}, and only one dimension can "
                    "write to it. Use that config, or remove its [target]."
                )


def _get_section(settings: dict[str, Any], name: str) -> dict[str, Any]:
    return section if isinstance(section := settings.get(name), dict) else {}
