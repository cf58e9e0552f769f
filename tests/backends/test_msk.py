"""Amazon MSK, as imitated on loopback. The keys are dummies, and signing a token needs no network."""

import os
import sys
import time
from types import SimpleNamespace

import pytest

from scd_stream.backends.kafka import msk_iam
from scd_stream.backends.kafka.admin import KafkaAdmin
from scd_stream.config import load_config
from scd_stream.errors import OutageError, UsageError
from testbed.msk import MskImitation
from tests.support import make_row


@pytest.fixture(autouse=True)
def dummy_credentials(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, os.devnull)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "DUMMYKEY")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy-secret")
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    msk_iam._get_provider.cache_clear()


@pytest.fixture(scope="module")
def msk(tmp_path_factory):
    with MskImitation(tmp_path_factory.mktemp("msk")) as server:
        yield server


@pytest.fixture
def project(msk, make_project):
    project = make_project(msk, target={"url": "sqlite:///warehouse.db", "table": "dim"})
    login = {"sasl.mechanism": "AWS_MSK_IAM", "security.protocol": "SASL_PLAINTEXT"}
    project.settings["kafka"] |= {"bootstrap.servers": msk.iam_bootstrap} | login
    project.configure()
    return project


def test_dimension_runs_with_iam_login_and_without_segment_settings(project):
    project.produce([make_row(1, "Oslo", 1), make_row(1, "Rome", 2)])
    project.run("run", "--drain")
    project.run("apply", "--drain")
    assert sorted(each["city"] for each in project.export_checked_rows()) == ["Oslo", "Rome"]
    state, shards = f"{project.name}.state", f"{project.name}.shards"
    settings = KafkaAdmin(load_config(project.path)).get_topic_settings([state, shards])
    assert settings[state]["cleanup.policy"] == "compact" and settings[shards]["retention.ms"] == "-1"
    assert settings[state]["max.message.bytes"] == str(8 << 20)


def test_refused_key_stops_the_worker(project):
    stderr = project.run("run", code=1, env={"AWS_ACCESS_KEY_ID": "OTHERKEY"}).stderr
    assert "Kafka refused access" in stderr and "dummy-secret" not in stderr


def test_missing_credentials_are_named(project, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    assert "no AWS credentials were found" in project.run("run", code=2).stderr


def test_missing_signer_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "aws_msk_iam_sasl_signer", None)
    with pytest.raises(UsageError, match=r"scd-stream\[msk\]"):
        msk_iam.TokenProvider("eu-west-1")


@pytest.mark.parametrize(
    ("host", "expected_region"),
    [
        ("b-1.shop.abc123.c2.kafka.us-east-2.amazonaws.com:9098", "us-east-2"),
        ("boot-abc123.c1.kafka-serverless.ap-south-1.amazonaws.com:9098", "ap-south-1"),
        ("127.0.0.1:9098", "eu-west-1"),
    ],
)
def test_region_comes_from_the_broker_name_or_the_environment(host, expected_region):
    assert msk_iam._find_region({"bootstrap.servers": host}) == expected_region


def test_login_uses_tls_by_default():
    settings = msk_iam.translate_settings({"bootstrap.servers": "127.0.0.1:9098", "sasl.mechanism": "AWS_MSK_IAM"})
    assert settings["security.protocol"] == "SASL_SSL"


def test_failed_refresh_keeps_the_token_until_it_expires(monkeypatch):
    provider = msk_iam.TokenProvider("eu-west-1")
    token, expires_at = provider.get_token()
    assert 800 < expires_at - time.time() <= 900
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.setattr(msk_iam, "time", SimpleNamespace(time=lambda: expires_at - 100))
    assert provider.get_token() == (token, expires_at)
    monkeypatch.setattr(msk_iam, "time", SimpleNamespace(time=lambda: expires_at + 1))
    with pytest.raises(OutageError, match="no AWS credentials"):
        provider.get_token()
