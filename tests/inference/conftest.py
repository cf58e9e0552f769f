import json
import tomllib
from pathlib import Path

import pytest


@pytest.fixture
def init(command):
    def run(*arguments, text=None):
        if text is not None:
            Path(arguments[0]).write_text(text)
        result = command("init", "dim.toml", *arguments)
        assert "In the sample" not in result.stderr, result.stderr
        return tomllib.loads(Path("dim.toml").read_text())

    return run


@pytest.fixture
def run_and_export(command):
    def run(verb, *arguments):
        assert "invalid" not in command(verb, "dim.toml", *arguments).stderr
        command("export", "dim.toml", "-o", "rows.jsonl")
        return [json.loads(line) for line in Path("rows.jsonl").read_text().splitlines()]

    return run
