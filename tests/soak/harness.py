"""The soak's faults. Each lane injects its faults sequentially, and the lanes run concurrently."""

import random
import shutil
import signal
import threading
import time
from contextlib import suppress
from functools import partial

from confluent_kafka.admin import NewPartitions

from scd_stream.backends.kafka.admin import KafkaAdmin
from scd_stream.config import load_config
from scd_stream.errors import OutageError
from tests.faults import fault_helpers
from tests.support import SHORT_TIMEOUTS, make_row, wait_until

STEPS = ("read", "produced", "proved", "offsets", "committed")
WORKER_FAILPOINTS = [f"{role}.{step}" for role in ("intake", "shards") for step in STEPS]
WORKER_FAILPOINTS += ["shards.stored", "facts.produced", "facts.offsets", "facts.committed", "joins.offsets"]
ZOMBIE_FAILPOINTS = [
    "shards.read",
    "shards.proved",
    "shards.offsets",
    "shards.committed",
    "intake.read",
    "intake.offsets",
]
APPLY_FAILPOINTS = ["job.read", "job.locked", "job.rows", "job.position", "job.applied"]
APPLY_FAILPOINTS += ["job.facts", "job.facts_applied", "job.rekeyed"]
JOB_FAILPOINTS = [("job.produced", 2), ("job.committed", 1), ("job.committed", 2)]
# Past the timeouts of transactions (5 s), admin requests (15 s) and produce requests (30 s).
BROKER_FREEZE_SECONDS = 35


class SoakHarness:
    """Two workers and `apply`, with a method for each fault."""

    def __init__(self, project, postgres, workload, seed, brokers, unfenced):
        self.project, self.postgres, self.workload, self.brokers = project, postgres, workload, brokers
        self.admin, self.kafka = fault_helpers.Admin(project.kafka), project.kafka
        self._random, self._environment = random.Random(seed), {"UNFENCED": "1"} if unfenced else {}
        self._job_lock = threading.RLock()
        self._outage_lock = threading.RLock()
        self.workers = {state: self._start_worker(state) for state in "ab"}
        self.apply_process = fault_helpers.start(project, "apply")

    def build_lanes(self):
        """Return each lane's faults by name."""

        def index_by_failpoint(name, fault, choices):
            return {f"{name} {choice}": partial(fault, choice) for choice in choices}

        def index_by_name(*faults):
            return {fault.__name__.replace("_", " "): fault for fault in faults}

        jobs = {
            f"kill {command} at {failpoint} #{count}": partial(self.kill_job, command, (failpoint, count))
            for command in ("load", "replay", "snapshot")
            for failpoint, count in JOB_FAILPOINTS
        }
        workers = index_by_failpoint("kill at", self.kill_worker, WORKER_FAILPOINTS) | index_by_failpoint(
            "freeze at", self.freeze_worker, ZOMBIE_FAILPOINTS
        )
        workers |= index_by_name(
            self.delete_state, self.restore_stale_state, self.corrupt_state, self.fill_disk, self.join_and_leave
        )
        workers |= index_by_name(self.kill_in_restore, self.kill_in_scan, self.freeze_in_scan)
        workers |= index_by_name(self.expire_group_offsets, self.delete_unread_offsets, self.compact_changelog)
        servers = index_by_name(self.restart_brokers, self.add_partitions, self.restart_database)
        servers |= index_by_name(self.freeze_broker, self.drop_connections)
        servers |= index_by_name(self.kill_leader) if self.brokers > 1 else {}
        apply = index_by_failpoint("kill apply at", self.kill_apply, APPLY_FAILPOINTS)
        return {"workers": workers, "jobs": jobs, "apply": apply, "servers": servers}

    def _start_worker(self, state, *arguments, failpoint=None):
        return fault_helpers.start(
            self.project, "run", *arguments, failpoint=failpoint, state=state, env=self._environment
        )

    def check_alive(self):
        for process in self.workers.values():
            assert process.poll() is None, f"a worker exited unexpectedly:\n{process.log.read_text()[-3000:]}"

    def _trigger_failpoint(self, failpoint, number, on_enabled=lambda: None):
        """Send `number`, a signal, to one worker at `failpoint`. Return that worker's state directory."""
        for state in self._random.sample(sorted(self.workers), 2) * 15:
            worker = self.workers[state]
            fault_helpers.enable_failpoint(worker, failpoint, 1, number)
            on_enabled()
            deadline = time.monotonic() + 6
            while worker.failpoint_path.exists() and time.monotonic() < deadline:
                time.sleep(0.02)
            if not fault_helpers.disable_failpoint(worker):
                return state
            self.check_alive()
        raise AssertionError(f"no worker reached {failpoint}")

    def _kill(self, failpoint="shards.committed", on_enabled=lambda: None):
        state = self._trigger_failpoint(failpoint, fault_helpers.KILL, on_enabled)
        assert self.workers[state].wait(30) == -fault_helpers.KILL
        return state

    def _restart(self, *states):
        self.workers |= {state: self._start_worker(state) for state in states}

    def kill_worker(self, failpoint):
        self._restart(self._kill(failpoint))

    def freeze_worker(self, failpoint, on_enabled=lambda: None):
        zombie = self.workers[self._trigger_failpoint(failpoint, fault_helpers.STOP, on_enabled)]
        # Wait past the session timeout. Its transaction may or may not have timed out by then.
        time.sleep(SHORT_TIMEOUTS["session.timeout.ms"] / 1000 + 0.2)
        with self._outage_lock:
            wait_until(
                lambda: (
                    self.admin.get_assignment_sizes(f"{self.project.name}.shards") == [self.project.settings["shards"]]
                ),
                180,
            )
        time.sleep(self._random.uniform(0.5, 1))
        zombie.send_signal(signal.SIGCONT)

    def delete_state(self):
        state = self._kill()
        shutil.rmtree(self.project.directory / state)
        self._restart(state)

    def restore_stale_state(self):
        """Replace a worker's state directory with a copy from an earlier stop."""
        directory, copy = self.project.directory / "a", self.project.directory / "copy"
        if not copy.exists():
            fault_helpers.stop_gracefully(self._wait_until_running("a"))
            shutil.copytree(directory, copy)
            self._restart("a")
        fault_helpers.stop_gracefully(self._wait_until_running("a"))
        shutil.rmtree(directory)
        shutil.copytree(copy, directory)
        self._restart("a")

    def corrupt_state(self):
        fault_helpers.stop_gracefully(self._wait_until_running("b"))
        fault_helpers.corrupt_store(self.project.directory / "b", self._random)
        self._restart("b")

    def _wait_until_running(self, state):
        worker = self.workers[state]
        wait_until(lambda: "running" in worker.log.read_text() or worker.poll() is not None, 180)
        return worker

    def fill_disk(self):
        with fault_helpers.mount_small_disk(self.project.directory / "small") as fill:
            worker = self._start_worker("small")
            fill(worker)
            assert "Free disk space" in fault_helpers.wait_for_exit_log(worker)
        shutil.rmtree(self.project.directory / "small")

    def join_and_leave(self):
        extra_worker = self._start_worker("guest")
        wait_until(lambda: "took over" in extra_worker.log.read_text(), 180)
        fault_helpers.stop_gracefully(extra_worker)

    def kill_in_restore(self):
        extra_worker = self._start_worker("new", failpoint=("shards.restored", 1))
        assert extra_worker.wait(180) == -fault_helpers.KILL, extra_worker.log.read_text()
        shutil.rmtree(self.project.directory / "new")

    def _inject_during_scan(self, fault):
        with self._job_lock:
            arguments, jobs = self._build_snapshot_arguments(), []

            def keep_snapshot_running():
                if not jobs or jobs[-1].poll() is not None:
                    jobs.append(self.project.start("snapshot", *arguments))

            fault("shards.swept", keep_snapshot_running)
            if jobs[-1].wait(180):
                self._run_job("snapshot", arguments)

    def kill_in_scan(self):
        self._inject_during_scan(lambda failpoint, on_enabled: self._restart(self._kill(failpoint, on_enabled)))

    def freeze_in_scan(self):
        self._inject_during_scan(self.freeze_worker)

    def stop_workers(self):
        fault_helpers.stop_gracefully(*map(self._wait_until_running, self.workers))

    def expire_group_offsets(self):
        with self._outage_lock:
            self.stop_workers()
            for group in ("intake", "joins", "facts", "shards"):
                self.admin.expire_offsets(f"{self.project.name}.{group}")
        self._restart(*self.workers)

    def delete_unread_offsets(self):
        project = self.project
        with self._job_lock, self._outage_lock, self.workload.lock:
            self.workload.flush()
            fault_helpers.wait_for_exit_log(self._start_worker("guest", "--drain"), code=0, timeout=600)
            self.stop_workers()
            project.produce([make_row(id, "lost", 1, name="lost") for id in range(50)])
            self.admin.delete_records(project.source_topic)
            assert "run --skip-lost" in fault_helpers.wait_for_exit_log(self._start_worker("a"))
            self.workers = {state: self._start_worker(state, "--skip-lost") for state in self.workers}
            self._wait_until_running("a"), self._wait_until_running("b")

    def compact_changelog(self):
        topic = f"{self.project.name}.state"
        with self._outage_lock:
            self.admin.configure_topic(topic, {"segment.ms": "1000", "min.cleanable.dirty.ratio": "0.01"})
            before = self._read_cleaner_offset(topic)
            wait_until(lambda: self._read_cleaner_offset(topic) > before, 180, "the log cleaner")
            self.admin.configure_topic(topic, {"segment.ms": "20000", "min.cleanable.dirty.ratio": "0.5"})
        self.delete_state()

    def _read_cleaner_offset(self, topic):
        files = self.kafka.directory.glob("kafka-*/cleaner-offset-checkpoint")
        return sum(int(line.split()[2]) for file in files for line in file.read_text().splitlines() if topic in line)

    def _build_snapshot_arguments(self):
        as_of, rows = self.workload.generate_snapshot()
        return self.project.write_input(rows), "--as-of", as_of, "--force"

    def kill_job(self, command, failpoint):
        with self._job_lock:
            if command == "snapshot":
                arguments = self._build_snapshot_arguments()
            elif command == "load":
                arguments = [self.project.write_input(self.workload.generate_events(1000))]
            else:
                with self._outage_lock:
                    first, end = self.admin.get_offset_range(self.project.source_topic)
                arguments = "--from-offset", f"0={max(first, end - 1000)}"
            self._run_job(command, arguments, failpoint)
            self._run_job(command, arguments)

    def _run_job(self, command, arguments, failpoint=None):
        """Retry the job, since an outage may make it exit with an error."""
        for _ in range(10):
            job = fault_helpers.start(self.project, command, *arguments, failpoint=failpoint)
            if job.wait(240) == (-fault_helpers.KILL if failpoint else 0):
                return
            if job.returncode:
                exit_log = fault_helpers.wait_for_exit_log(job)
                assert any(words in exit_log for words in ("Run it again", "Check the brokers", "on `audit`")), exit_log
        raise AssertionError(f"{command} did not exit as expected:\n{job.log.read_text()}")

    def kill_apply(self, failpoint):
        fault_helpers.enable_failpoint(self.apply_process, failpoint)
        assert self.apply_process.wait(240) == -fault_helpers.KILL, self.apply_process.log.read_text()
        self.apply_process = fault_helpers.start(self.project, "apply")

    def restart_brokers(self):
        with self._outage_lock:
            for node in range(self.brokers):
                self.kafka.stop(node, kill=True)
            for node in range(self.brokers):
                self.kafka.start(node)
            self._wait_for_replicas()

    def freeze_broker(self):
        with self._outage_lock:
            leader = self.admin.get_partitions(f"{self.project.name}.state")[0].leader
            with self.kafka.freeze_broker(leader):
                time.sleep(BROKER_FREEZE_SECONDS)
            self._wait_for_replicas()

    def drop_connections(self):
        with self._outage_lock:
            for _ in range(5):
                assert sum(relay.drop_connections(self._random.uniform(0.1, 0.5)) for relay in self.kafka.relays)
                time.sleep(self._random.uniform(1, 2))
            self._wait_for_replicas()

    def kill_leader(self):
        with self._outage_lock:
            leader = self.admin.get_partitions(f"{self.project.name}.state")[0].leader
            admin = KafkaAdmin(load_config(self.project.path))
            ends = admin.get_topic_high_watermarks([f"{self.project.name}.state"])
            self.kafka.stop(leader, kill=True)

            def has_new_leader():
                with suppress(OutageError):
                    assert all(end >= ends[key] for key, end in admin.get_high_watermarks(ends).items()), (
                        "a high watermark decreased"
                    )
                return self.admin.get_partitions(f"{self.project.name}.state")[0].leader not in (leader, -1)

            wait_until(has_new_leader, 120)
            self.kafka.start(leader)
            self._wait_for_replicas()

    def _wait_for_replicas(self):
        def are_replicas_in_sync():
            topics = self.admin.client.list_topics(timeout=60).topics.values()
            return all(len(p.isrs) == len(p.replicas) and p.leader >= 0 for t in topics for p in t.partitions.values())

        wait_until(are_replicas_in_sync, 180, "the replicas")

    def add_partitions(self):
        topic = self.project.source_topic
        with self._outage_lock:
            count = len(self.admin.get_partitions(topic)) + 1
            self.admin.client.create_partitions([NewPartitions(topic, count)])[topic].result()
            wait_until(lambda: len(self.admin.get_partitions(topic)) == count)
            self.workload.refresh_partitions()

    def restart_database(self):
        self.postgres.restart(kill=True)
