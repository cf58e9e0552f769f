"""A setting that cannot take effect is rejected in a config file, and can be removed from a stored schema version."""

import re
from contextlib import closing

import pytest

from scd_stream.backends.factory import open_backend
from scd_stream.config import Config, parse_config
from scd_stream.config import model as config_model
from scd_stream.errors import UsageError
from scd_stream.jobs.session import get_pending_changes, open_dimension
from tests.support import DEFAULTS

BASE = DEFAULTS | {"name": "dim", "source": {}}
FACTS = {"facts": {"orders": {"key": {"id": "customer"}, "time": "at"}}}
QUERY = {"url": "sqlite:///source.db", "query": "SELECT 1"}


def build_columns(key=None, **city):
    return {"columns": {"id": {"type": "int"} | (key or {}), "city": city}}


@pytest.mark.parametrize(
    ("settings", "setting"),
    [
        (build_columns(overwrite="current"), "columns.city.overwrite"),
        (build_columns(on_change="reject"), "columns.city.on_change"),
        (build_columns(type="int", ignore_case=True), "columns.city.ignore_case"),
        (build_columns(type="int", trim=True), "columns.city.trim"),
        (build_columns(type="int", unit="ms"), "columns.city.unit"),
        (build_columns(unit="ms"), "columns.city.unit"),
        (build_columns(type="decimal", scale=0), "columns.city.scale"),
        (build_columns(scale=2) | {"source": {"format": "debezium"}}, "columns.city.scale"),
        (build_columns(format="%d"), "columns.city.format"),
        (build_columns({"scd": 1}), "columns.id.scd"),
        (build_columns({"on_null": "keep"}), "columns.id.on_null"),
        (build_columns({"on_missing": "null"}), "columns.id.on_missing"),
        (build_columns({"inferred": 0}), "columns.id.inferred"),
        ({"column_defaults": {"format": "%d"}}, "column_defaults.format"),
        ({"source": {"time_unit": "ms"}}, "source.time_unit"),
        ({"source": {"sequence_as_text": True}}, "source.sequence_as_text"),
        ({"source": {"decimals": "text"}}, "source.decimals"),
        ({"source": {"delete_when": {"op": []}}}, "source.delete_when"),
        ({"source": {"format": "debezium", "truncate_when": {"op": "T"}}}, "source.truncate_when"),
        ({"history": {"end": "inclusive"}, "table": {"valid_to": False}}, "history.end"),
        ({"history": {"open_end": "9999-12-31"}, "table": {"valid_to": False}}, "history.open_end"),
        ({"table": {"is_current": False, "current_values": ["Y", "N"]}}, "table.current_values"),
        ({"snapshot": QUERY | {"every": "1h"}}, "snapshot.every"),
        ({"snapshot": {"max_deleted": 0.5}, "history": {"on_delete": "ignore"}}, "snapshot.max_deleted"),
        ({"outputs": {"interval": "1s"}}, "outputs.interval"),
        ({"outputs": {"invalid": {"columns": ["city"]}}}, "outputs.invalid.columns"),
        ({"facts": {"orders": {"key": {"id": "customer"}, "output": "keyed"}}}, "facts.orders.output"),
        ({"special": [{"file": "special.csv", "values": {"id": 1}}]}, "special.values"),
    ],
)
def test_parse_config_rejects_ineffective_setting_by_name(settings, setting):
    with pytest.raises(UsageError, match=re.escape(f"config: {setting} has no effect: it needs")):
        parse_config(BASE | settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"column_defaults": {"scd": 1, "trim": True, "ignore_case": True, "on_missing": "keep"}},
        build_columns(type="int", trim=True, empty_is_null=True),
        build_columns(unit="us") | {"source": {"format": "debezium"}},
        build_columns({"type": "decimal", "scale": 0}) | FACTS | {"source": {"time_unit": "ms", "decimals": "text"}},
        {"source": {"topics": ["customers"]}, "snapshot": QUERY},
        {"kafka": {}, "snapshot": QUERY | {"every": "1h"}, "outputs": {"dir": "out", "interval": "1s"}},
    ],
)
def test_parse_config_accepts_effective_setting(settings):
    assert isinstance(parse_config(BASE | settings), Config)


def test_stored_ineffective_settings_are_removed_without_migration(tmp_path, monkeypatch):
    recorded = build_columns({"ignore_case": True}, overwrite="current") | {"source": {"sequence_as_text": True}}
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(config_model, "find_ineffective_settings", lambda _: {})
        with open_dimension(parse_config(BASE | recorded, tmp_path), write=True):
            pass
    with closing(open_backend(parse_config(BASE, tmp_path))) as backend:
        assert {(edit.setting, edit.compatibility) for edit in get_pending_changes(backend)[1]} == {
            ("columns.id.ignore_case", "free"),
            ("columns.city.overwrite", "free"),
            ("source.sequence_as_text", "free"),
        }
