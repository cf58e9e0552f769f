import json
import re
from pathlib import Path

import pytest

from scd_stream.config import load_config
from scd_stream.daemon.metrics import Metric, build_reference
from scd_stream.daemon.worker import SHUTDOWN_TIMEOUT_SECONDS
from scd_stream.schema.versions import build_schema

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
METRICS = {metric.public_name: metric for metric in Metric}


def list_queries():
    alerts = re.findall(r"expr: (.*?)\n +(?:for|labels):", (DEPLOY / "monitoring/alerts.yaml").read_text(), re.DOTALL)
    dashboard = json.loads((DEPLOY / "monitoring/dashboard.json").read_text())
    panels = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    assert alerts and panels
    return alerts + panels


def test_alerts_and_dashboard_use_only_declared_metrics_and_labels():
    for query in list_queries():
        used_metrics = set(re.findall(r"scd_stream_\w+", query))
        assert used_metrics and used_metrics <= METRICS.keys(), query
        known_labels = {"dimension", "instance", *(label for name in used_metrics for label in METRICS[name].labels)}
        grouped = (label for labels in re.findall(r"by \((.*?)\)", query) for label in labels.split(", "))
        assert {*grouped, *re.findall(r'(\w+)="', query)} <= known_labels, query


def test_metric_reference_matches_declarations():
    text = (ROOT / "docs/monitoring.md").read_text()
    assert "\n\n" + "\n".join(build_reference()) + "\n\n" in text, "Paste in: python -m scd_stream.daemon.metrics"


@pytest.mark.parametrize("directory", ["compose", "kubernetes"])
def test_deployment_configs_load(directory, monkeypatch):
    for name in ("SHOP_URL", "WAREHOUSE_URL"):
        monkeypatch.setenv(name, "postgresql://postgres/database")
    assert list(build_schema(load_config(DEPLOY / directory / "customer.toml")).column_indexes) == [
        "id",
        "name",
        "city",
        "joined",
    ]


@pytest.mark.parametrize("file", ["compose/compose.yaml", "kubernetes/workers.yaml"])
def test_grace_period_exceeds_shutdown_timeout(file):
    [seconds] = re.findall(r"(?:stop_grace_period|terminationGracePeriodSeconds): (\d+)", (DEPLOY / file).read_text())
    assert int(seconds) >= SHUTDOWN_TIMEOUT_SECONDS + 5
