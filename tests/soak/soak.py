"""Streams seeded events through two workers into Postgres, under faults, and checks the result."""

import random
import threading
import time
from collections import Counter
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass

import psycopg

from tests.faults import fault_helpers
from tests.soak.checks import UNKNOWN, check_results
from tests.soak.harness import SoakHarness
from tests.soak.workload import COLUMNS, Workload
from tests.support import Project, create_topic

# Each lane's share of the faults.
LANE_SHARES = {"workers": 0.39, "apply": 0.47, "jobs": 0.09, "servers": 0.05}
BROKER_OUTAGES = {"restart brokers", "kill leader", "freeze broker"}
_SECONDS_PER_FAULT = 3


@dataclass(frozen=True)
class SoakPlan:
    seed: int = 1
    faults: int = 200
    events: int = 1_000_000
    brokers: int = 3
    unfenced: bool = False
    only: tuple[str, ...] = ()
    """Names of faults. Each then happens once, and no other."""


def build_schedule(plan, lanes):
    """Return each lane's fault names in order. Every kind occurs once before any repeats."""
    rng, fault_schedule = random.Random(plan.seed), {}
    if plan.only:
        return {lane: [name for name in plan.only if name in faults] for lane, faults in lanes.items()}
    for lane, faults in lanes.items():
        count = round(plan.faults * LANE_SHARES[lane])
        fault_schedule[lane] = [name for _ in range(count) for name in rng.sample(sorted(faults), len(faults))][:count]
    return fault_schedule


def run_soak(plan, directory, kafka, postgres, log=print):
    """Return the number of injected faults by name."""
    project = _create_project(directory, kafka, postgres)
    try:
        workload = Workload(project, plan.seed, plan.events)
        harness = SoakHarness(project, postgres, workload, plan.seed, plan.brokers, plan.unfenced)
        fault_counts = _inject_faults(plan, harness, log)
        workload.send(max(plan.events - workload.streamed_count, 0))
        workload.flush()
        harness.check_alive()
        log("draining")
        assert project.start("run", "--drain", state="guest").wait(600) == 0
        harness.stop_workers()
        project.run("run", "--drain", env={"SCD_STREAM_STATE__DIR": "a"})  # For the last statistics.
        assert project.start("apply", "--drain").wait(600) == 0
        fault_helpers.stop_gracefully(harness.apply_process)
        log("checking")
        rows = check_results(project, postgres, workload, allow_repeats=bool(fault_counts.keys() & BROKER_OUTAGES))
        log(
            f"passed: {fault_counts.total()} faults of {len(fault_counts)} kinds, {len(workload.events):,} events, "
            f"{workload.facts:,} facts, {len(workload.region_changes)} joined changes, "
            f"{len(workload.snapshots)} snapshots, {rows:,} rows"
        )
        return fault_counts
    finally:
        for process in project.processes:
            process.kill()
            process.wait()


def _create_project(directory, kafka, postgres):
    project = Project(directory, kafka, shards=4, columns={"id": {"type": "int"}} | COLUMNS)
    orders, cities = f"{project.name}-orders", f"{project.name}-cities"
    for topic in (orders, cities):
        create_topic(kafka, topic, 2)
    fact = {"key": {"id": "customer"}, "time": "at", "topic": orders, "infer": False, "unknown": UNKNOWN}
    fact |= {"table": f"{project.name}_orders", "primary_key": ["order"]}
    with psycopg.connect(postgres.url()) as database:
        database.execute(f"CREATE TABLE {project.name} (surrogate_key bigint PRIMARY KEY)")
        key_column = f"surrogate_key bigint NOT NULL REFERENCES {project.name}"
        database.execute(f'CREATE TABLE {fact["table"]} ("order" bigint PRIMARY KEY, {key_column})')
    project.configure(
        columns=project.settings["columns"] | {"region": {"join": "cities"}},
        joins={"cities": {"topics": [cities], "on": {"city": "city"}, "delete_when": {"op": "D"}}},
        facts={"orders": fact | {"columns": {"order": {"type": "int"}, "number": {"type": "int"}}}},
        special=[{"surrogate_key": UNKNOWN, "values": {"id": UNKNOWN}}],
        snapshot={"margin": "0s"},
        target={"url": postgres.url(), "table": project.name},
    )
    return project


def _inject_faults(plan, harness, log):
    lanes, fault_counts, done = harness.build_lanes(), Counter(), threading.Event()
    planned = build_schedule(plan, lanes)
    total = sum(map(len, planned.values()))
    progress = dict.fromkeys(planned, 0.0)

    def run_lane(lane):
        for number, name in enumerate(planned[lane]):
            # The workers' lane is the slowest, and the others spread their faults over it.
            while planned["workers"] and number / len(planned[lane]) > progress["workers"] + 0.05:
                if done.wait(0.1):
                    return
            if done.is_set():
                return
            started = time.monotonic()
            lanes[lane][name]()
            fault_counts[name] += 1
            progress[lane] = (number + 1) / len(planned[lane])
            log(
                f"{fault_counts.total()}/{total} {name} "
                f"({time.monotonic() - started:.1f} s, {harness.workload.streamed_count:,} events)"
            )

    harness.admin.wait_for_workers(harness.project, 2)
    with ThreadPoolExecutor(len(planned) + 1) as pool:
        try:
            stream = pool.submit(harness.workload.stream, plan.events / (total * _SECONDS_PER_FAULT), done)
            for lane in wait([pool.submit(run_lane, lane) for lane in planned], return_when=FIRST_EXCEPTION).done:
                if error := lane.exception():
                    log(f"failed: {error!r}")
                    raise error
        finally:
            done.set()
    stream.result()
    return fault_counts
