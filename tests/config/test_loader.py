import pytest

from scd_stream.config import load_config
from scd_stream.errors import UsageError

BASE = 'name = "dim"\nbusiness_key = ["id"]\ncolumns.id = { type = "int" }\ncolumns.City = {}\n'


@pytest.fixture
def load_toml(tmp_path):
    def load_toml(text="", base=BASE):
        (tmp_path / "dim.toml").write_text(base + text)
        return load_config(tmp_path / "dim.toml")

    return load_toml


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ('history.granularty = "day"', "history: unknown setting 'granularty'. Did you mean 'granularity'?"),
        ('history.granularity = "fortnight"', "history.granularity: 'fortnight' is not a duration"),
        ('source.timezone = "Mars/Olympus"', "source.timezone: 'Mars/Olympus' is not a time zone"),
        ("columns.x = { scd = 6 }", "columns.x.scd: Input should be 0, 1, 2 or 3, not 6"),
        ("columns.city = {}", "'city' names two columns"),
        ("columns.valid_to = {}", "'valid_to' names two columns"),
        ('table.current_values = ["Y", "Y"]', "two different values"),
        ("outputs.changes = false", "needs it enabled"),
        ('outputs.new = "changes"', "'dim.changes' has two uses"),
        ('source.topics = ["dim.new"]', "'dim.new' has two uses"),
        ('outputs.new.columns = ["town"]', "outputs.new.columns: 'town' is not in [columns]"),
        ('facts.orders = { key = { City = "c" } }', "expected a field for each of ['id']"),
        ('snapshot.every = "1h"', "needs snapshot.url"),
        ('kafka."sasl.password" = { env = "NOT_SET_ANYWHERE" }', "NOT_SET_ANYWHERE is not set"),
        ('columns.x = "int"', "columns.x: expected a table of settings"),
        ("[special]\nsurrogate_key = -1", "under [[special]]"),
        ('history.open_end = "31.12.9999"', "history.open_end: '31.12.9999' is not a date. Write one such as"),
        ("shards = ", "is not TOML"),
    ],
)
def test_load_config_invalid_setting_names_file_and_setting(load_toml, text, expected_message):
    with pytest.raises(UsageError) as raised:
        load_toml(text)
    assert expected_message in str(raised.value)
    assert "dim.toml" in str(raised.value)


def test_load_config_environment_overrides_file(load_toml, monkeypatch):
    overrides = {"COLUMNS__CITY__SCD": "1", "KAFKA__SASL_PASSWORD": "007", "SOURCE__TOPICS": '["a"]', "SHARDS": "4"}
    for name, value in (overrides | {"PORT": "tcp://set-by-kubernetes"}).items():
        monkeypatch.setenv(f"SCD_STREAM_{name}", value)
    config = load_toml('kafka.bootstrap.servers = "b:1"\nkafka."sasl.password" = "old"')
    assert config.kafka == {"bootstrap.servers": "b:1", "sasl.password": "007"}
    assert (config.columns["City"].scd, config.source.topics, config.shards) == (1, ["a"], 4)


def test_load_config_environment_false_omits_metadata_column(load_toml, monkeypatch):
    monkeypatch.setenv("SCD_STREAM_TABLE__IS_CURRENT", "false")
    assert load_toml().table.is_current is False


@pytest.mark.parametrize(
    ("name", "suggestion"),
    [
        ("STATE_DIR", "STATE__DIR"),
        ("KAFKA_SASL_PASSWORD", "KAFKA__SASL_PASSWORD"),
        ("TRAGET__URL", "TARGET__URL"),
        ("SHARD", "SHARDS"),
        ("KAFKA_PORT_9092_TCP", None),
        ("KAFKA_SERVICE_HOST", None),
        ("MY_PASSWORD", None),
        ("STATE__DIR", None),
    ],
)
def test_load_config_misspelled_variable_warns(load_toml, monkeypatch, caplog, name, suggestion):
    monkeypatch.setenv(f"SCD_STREAM_{name}", "hunter2")
    load_toml()
    warning = f"warning: SCD_STREAM_{name} sets nothing. Did you mean SCD_STREAM_{suggestion}?"
    assert caplog.messages == ([warning] if suggestion else [])


def test_load_config_secret_file_is_resolved_and_redacted(load_toml, tmp_path):
    (tmp_path / "secret").write_text("postgresql://user:hunter2@db/warehouse\n")
    config = load_toml(
        'target = { url = { file = "secret" }, table = "t" }\nkafka."sasl.password" = { file = "secret" }'
    )
    assert config.target.url.get_secret_value() == "postgresql://user:hunter2@db/warehouse"
    assert "hunter2" not in repr(config)
    with pytest.raises(UsageError) as raised:
        load_toml('kafka."sasl.password" = ["hunter2"]')
    assert "hunter2" not in str(raised.value)


def test_load_config_resolves_paths_against_config_directory(load_toml, tmp_path):
    config = load_toml('target = { url = "sqlite:///w.db", table = "t" }\ncolumn_defaults.trim = true')
    assert (config.state.dir, config.outputs.dir) == (tmp_path / "state", tmp_path / "out")
    assert config.target.url.get_secret_value() == f"sqlite:///{tmp_path}/w.db"
    assert config.columns["City"].trim
