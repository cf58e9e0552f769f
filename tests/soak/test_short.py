from tests.soak.soak import SoakPlan, run_soak

FAULTS = (
    *("kill at intake.offsets", "freeze at shards.read", "restore stale state", "kill in scan", "delete state"),
    *("kill load at job.committed #1", "kill apply at job.rows", "kill apply at job.applied", "add partitions"),
)


def test_short_soak_injects_every_fault_and_passes(tmp_path, kafka, postgres):
    fault_counts = run_soak(SoakPlan(events=10_000, brokers=1, only=FAULTS), tmp_path, kafka, postgres)
    assert sorted(fault_counts) == sorted(FAULTS)
