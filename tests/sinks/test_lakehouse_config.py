"""The `[target]` settings of lakehouse tables, and the errors of a wrong one."""

import re
import sys

import pytest

from scd_stream.config import parse_config
from scd_stream.config.target import reveal_secrets
from scd_stream.errors import OutageError, UsageError
from scd_stream.sinks.registry import open_sink
from testbed.process import HOST, allocate_port
from tests.support import DEFAULTS

DELTA = {"format": "delta", "url": "lake"}
ICEBERG = {"format": "iceberg", "table": "dw.dim", "catalog": {"uri": "sqlite:///catalog.db", "warehouse": "lake"}}


def make_config(target, directory):
    return parse_config(DEFAULTS | {"name": "dim", "target": target}, directory)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ({"table": "dim"}, '`url` is required with format = "sql"'),
        ({"format": "delta"}, '`url` is required with format = "delta"'),
        (DELTA | {"table": "dim"}, '`table` has no effect with format = "delta"'),
        ({"url": "sqlite:///a.db", "table": "dim", "retention": "2h"}, '`retention` has no effect with format = "sql"'),
        (ICEBERG | {"catalog": {}}, '`catalog` is required with format = "iceberg"'),
        (ICEBERG | {"table": "dim"}, "table = 'dim' has no namespace"),
        (DELTA | {"storage": {"KEY": {"env": "UNSET_VARIABLE"}}}, "target.storage.KEY: the environment variable"),
    ],
)
def test_parse_config_wrong_target_names_setting(target, message, tmp_path):
    with pytest.raises(UsageError, match=re.escape(message)):
        make_config(target, tmp_path)


def test_parse_config_resolves_paths_secrets_and_dotted_properties(tmp_path, monkeypatch):
    monkeypatch.setenv("LAKE_SECRET", "hunter2")
    s3_properties = {"secret-access-key": {"env": "LAKE_SECRET"}, "anonymous": False}
    config = make_config(ICEBERG | {"catalog": ICEBERG["catalog"] | {"s3": s3_properties}}, tmp_path)
    assert reveal_secrets(config.target.catalog) == {
        "uri": f"sqlite:///{tmp_path}/catalog.db",
        "warehouse": f"{tmp_path}/lake",
        "s3.secret-access-key": "hunter2",
        "s3.anonymous": "false",
    }
    assert "hunter2" not in repr(config)
    target = make_config(DELTA, tmp_path).target
    assert (target.url.get_secret_value(), target.commit_interval_seconds) == (f"{tmp_path}/lake", 60)


def test_open_sink_missing_library_names_extra(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "scd_stream.sinks.lakehouse.delta", raising=False)
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(UsageError, match=re.escape("Install scd-stream[delta]")):
        open_sink(make_config(DELTA, tmp_path), "read")


def test_read_checkpoint_catalog_failure_is_classified_without_secrets(tmp_path):
    catalog = {"type": "rest", "uri": f"http://user:hunter2@{HOST}:{allocate_port()}", "token": "hunter2"}
    for uri, error_type in ((catalog["uri"], OutageError), (f"http://user:hunter2@{HOST}:port", UsageError)):
        config = make_config(ICEBERG | {"catalog": catalog | {"uri": uri}}, tmp_path)
        with pytest.raises(error_type, match=r"dw\.dim") as error, open_sink(config, "read") as sink:
            sink.read_checkpoint()
        assert "hunter2" not in str(error.value)
