"""`make soak`. The seed fixes the events and the order of the faults, but not their timing."""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import testbed
from tests.soak.soak import SoakPlan, run_soak

parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
parser.add_argument("--seed", type=int, default=SoakPlan.seed)
parser.add_argument("--faults", type=int, default=SoakPlan.faults)
parser.add_argument("--events", type=int, default=SoakPlan.events, help="at least this many")
parser.add_argument("--brokers", type=int, default=SoakPlan.brokers, choices=[1, 3])
parser.add_argument("--unfenced", action="store_true", help="break the fencing, which must fail the soak")
parser.add_argument("--only", action="append", default=[], metavar="FAULT", help="inject only this fault; repeatable")
options = vars(parser.parse_args())
plan, started = SoakPlan(**options | {"only": tuple(options["only"])}), time.monotonic()
directory = Path(tempfile.mkdtemp(prefix="scd-stream-soak-"))


def log(text):
    print(f"{time.monotonic() - started:4.0f} s  {text}", flush=True)


log(f"{plan}. If it fails, the logs stay in {directory}")
# Java options rule out Docker, since one fault reads the log cleaner's checkpoint.
with (
    testbed.Kafka(directory, plan.brokers, java_options=testbed.java.QUICK_START, relayed=True) as kafka,
    testbed.Postgres(directory) as postgres,
):
    run_soak(plan, directory, kafka, postgres, log)
shutil.rmtree(directory)
