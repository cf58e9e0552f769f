import json
import os
import signal
import socket
import threading
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from scd_stream.common.heartbeat import record_heartbeat
from scd_stream.daemon import worker_monitor
from scd_stream.daemon.logs import configure_logging
from tests.operations.metrics_client import EndpointClient, read_log_entries
from tests.support import create_topic, make_row, make_timestamp, wait_until


def test_worker_and_apply_metrics_match_input_and_omit_row_values(kafka, make_project):
    project = make_project(kafka, target={"url": "sqlite:///warehouse.db", "table": "dim"})
    create_topic(kafka, facts := f"{project.name}-orders")
    project.configure(facts={"orders": {"key": {"id": "id"}, "time": "at", "topic": facts}})
    project.produce([make_row(1, "Oslo", 1), make_row(1, "Confidential", 2), make_row("Unreadable", "Bern", 3)])
    project.produce([{"id": 9, "at": make_timestamp(4)}], facts)
    # What Kubernetes injects beside a Service named scd-stream.
    injected = {"SCD_STREAM_PORT": "tcp://10.0.0.1:9464", "SCD_STREAM_SERVICE_HOST": "10.0.0.1"}
    worker = project.start("run", env=injected | {"SCD_LISTEN": "0"})
    applier = project.start("apply", "--listen", 0)
    client, apply_client = EndpointClient(worker), EndpointClient(applier)
    client.wait_until_ready()
    client.wait_for_sum(1, "unfilled_inferred_members")
    assert client.get_samples("messages_total", output="new_scd2") == [1]
    assert client.get_samples("versions_total", column="city") == [1]
    assert client.get_samples("invalid_total", reason="wrong_type") == [1]
    assert client.get_samples("shards", state="running") == [3]
    assert client.get_samples("last_good_snapshot_timestamp_seconds") == [0]
    client.wait_for_sum(0, "lag_events")
    project.snapshot(5, [{"id": 1, "city": "Rome"}])
    client.wait_for_sum(1, "last_good_snapshot_drifted_members")
    assert client.get_samples("last_good_snapshot_timestamp_seconds") == [pytest.approx(time.time(), abs=60)]
    apply_client.wait_until_ready()
    apply_client.wait_for_sum(0, "apply_lag_messages")
    assert apply_client.get_samples("apply_lag_seconds")[0] < 30
    assert client.get("/members/1")[0] == 404

    status = json.loads(project.run("status", "--json").stdout)
    assert all(entry["owner"].startswith(socket.gethostname()) for entry in status["shards"] + status["inputs"])
    assert status["last_good_snapshot"]["statistics"]["drifted"] == 1

    exposed_text = client.get("/metrics")[1]
    for process in (worker, applier):
        process.terminate()
        assert process.wait(30) == 0
        assert all({"time", "level", "message"} <= entry.keys() for entry in read_log_entries(process))
        exposed_text += process.log.read_text()
    assert "Confidential" not in exposed_text
    assert "Unreadable" not in exposed_text

    project.produce([make_row(2, "Bern", 6), make_row(2, "Graz", 7)], timestamp=int(time.time() - 500) * 1000)
    status = json.loads(project.run("status", "--json").stdout)
    assert sum(entry["lag_events"] for entry in status["inputs"]) == 2
    assert 500 <= max(entry["lag_seconds"] for entry in status["inputs"]) < 560
    assert "workers: none" in project.run("status").stdout


def test_worker_with_halted_and_failed_dimensions_keeps_others_running(kafka, make_project):
    columns = {"id": {"type": "int"}, "city": {"scd": 0, "on_change": "halt"}}
    healthy, halting, failing = make_project(kafka), make_project(kafka, columns=columns), make_project(kafka)
    create_topic(kafka, f"{failing.name}.state", 3, **{"cleanup.policy": "delete"})
    halting.produce([make_row(1, "Oslo", 1), make_row(1, "Bern", 2)])
    daemon = healthy.start("run", halting.path, failing.path, "--listen", 0)
    client = EndpointClient(daemon)
    client.wait_for_sum(1, "shards", dimension=halting.name, state="halted")
    client.wait_for_sum(0, "up", dimension=failing.name)
    healthy.produce([make_row(1, "Oslo", 1)])
    client.wait_for_sum(1, "current_members", dimension=healthy.name)
    assert client.get("/health") == (200, "ok\n")
    assert client.get("/ready") == (503, f"{failing.name}: has stopped; see the log\n")
    assert "HALTED: Shard" in halting.run("status").stdout
    daemon.terminate()
    assert daemon.wait(30) == 1
    errors = [entry["message"] for entry in read_log_entries(daemon) if entry["level"] == "error"]
    assert any(f"{failing.name} has stopped" in error and "cleanup.policy" in error for error in errors)


def test_supervisor_aggregates_endpoints_and_exits_when_a_worker_dies(kafka, make_project):
    project = make_project(kafka)
    project.produce([make_row(number, "Oslo", 1) for number in range(30)])
    daemon = project.start("run", "--workers", 2, "--listen", 0)
    client = EndpointClient(daemon)
    wait_until(lambda: sorted(client.get_samples("shards", state="running")) == [1, 2])
    client.wait_for_sum(30, "current_members")
    client.wait_until_ready()
    assert client.get_samples("up", worker="1") == [1]
    client.wait_for_sum(0, "lag_events")
    children = Path(f"/proc/{daemon.pid}/task/{daemon.pid}/children").read_text().split()
    os.kill(int(children[0]), signal.SIGKILL)
    assert daemon.wait(30) == 1
    assert {entry.get("worker") for entry in read_log_entries(daemon)} == {None, 0, 1}
    assert "killed by signal 9" in daemon.log.read_text()


def test_worker_without_broker_is_live_and_not_ready(make_project):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        project = make_project()
        project.configure(kafka={"bootstrap.servers": f"127.0.0.1:{silent.getsockname()[1]}"})
        client = EndpointClient(project.start("run", "--listen", 0, "--log-format", "text"))
        assert client.get("/health")[0] == 200
        assert client.get("/ready") == (503, f"{project.name}: is starting\n")
        assert client.get_samples("ready") == [0]
        result = project.run("run", "--listen", client.port, code=2)
        assert "cannot listen on" in json.loads(result.stderr)["message"]


def test_liveness_fails_for_stalled_task_until_its_thread_records_a_heartbeat():
    task = Mock(last_iteration_at=time.monotonic())
    task.name = "shards"
    own_thread, same_name_thread = (threading.Thread(target=record_heartbeat, name="dim.shards") for _ in range(2))
    dimension = SimpleNamespace(
        config=SimpleNamespace(name="dim"), stopping=threading.Event(), task_threads={task: own_thread}
    )
    monitor = worker_monitor.WorkerMonitor([dimension])
    assert monitor.get_liveness_failures() == []
    task.last_iteration_at -= worker_monitor.LIVENESS_TIMEOUT_SECONDS + 1
    same_name_thread.start()
    same_name_thread.join()
    assert "dim: shards has made no progress" in monitor.get_liveness_failures()[0]
    own_thread.start()
    own_thread.join()
    assert monitor.get_liveness_failures() == []


def test_logging_of_internal_error_omits_its_message(capsys):
    value = "Confi" + "dential"
    with pytest.raises(SystemExit), configure_logging("json"):
        raise KeyError(value)
    message = json.loads(capsys.readouterr().err)["message"]
    assert message.endswith("KeyError")
    assert value not in message
