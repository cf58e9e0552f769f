"""Response times of the console for a dimension on Kafka, the time to its first answer, and its idle CPU."""

import re
import subprocess
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path
from random import Random

import testbed
from benchmarks import table
from benchmarks.embedded import Dimension
from benchmarks.options import add_count
from benchmarks.programs import find_scd_stream
from benchmarks.usage import Usage

_COLUMNS = table.CUSTOMER[:3]
_SAMPLE_COUNT = 20
_IDLE_SECONDS = 10
_TIMEOUT_SECONDS = 1800


def add_options(parser: ArgumentParser, names: list[str]) -> None:
    add_count(parser, "--members", 1_000_000)


def run(options: Namespace, directory: Path) -> None:
    key_name, *other_names = (column.name for column in _COLUMNS)
    keys = range(1, options.members + 1)
    rows = ((key, *(f"{name} {key}" for name in other_names)) for key in keys)
    table.write_csv(directory / "rows.csv", [key_name, *other_names], rows)
    with testbed.Kafka(directory / "kafka") as kafka:
        settings = f'[source]\nformat = "rows"\n[kafka]\n"bootstrap.servers" = "{kafka.bootstrap}"\n'
        dimension = Dimension(directory / "dimension", table.format_config("customer", _COLUMNS) + settings)
        with _start_command(dimension, "run"):
            dimension.run("snapshot", directory / "rows.csv", "--as-of", "2024-01-01")
        started_at = time.monotonic()
        with _start_command(dimension, "console", "--port", "0") as console:
            assert console.stdout
            host = re.findall("http://([^/]+)/", console.stdout.readline())[0]
            while "Member id = 1<" not in _get_page(host, "/member?key=1"):
                if time.monotonic() - started_at > _TIMEOUT_SECONDS:
                    raise RuntimeError("The console did not restore its replica.")
            print(f"{options.members:,} members: first answer after {time.monotonic() - started_at:.1f} s")
            _measure_lookups(host, Random(1).choices(keys, k=_SAMPLE_COUNT), other_names[0], options.members)
            _measure_idle_usage(console.pid)


def _measure_lookups(host: str, keys: list[int], column: str, last_key: int) -> None:
    seconds: dict[str, list[float]] = {"business key": [], "surrogate key": [], "first page": [], "scan": []}

    def get_checked_page(name: str, path: str, expected_text: str) -> str:
        started_at, page = time.monotonic(), _get_page(host, path)
        while next_paths := re.findall('href="([^"]*)" data-follow', page):
            page = _get_page(host, next_paths[0].replace("&amp;", "&"))
        seconds[name].append(time.monotonic() - started_at)
        table.require_equal(f"whether {path} has {expected_text}", expected_text in page, True)
        return page

    for key in keys:
        page = get_checked_page("business key", f"/member?key={key}", f"Member id = {key}<")
        surrogate_key = re.findall(r"Surrogate key (\d+)", page)[0]
        get_checked_page("surrogate key", f"/member?surrogate_key={surrogate_key}", f"Member id = {key}<")
    get_checked_page("first page", "/members", "id = 1<")
    get_checked_page("scan", f"/members?column={column}&value={column}+{last_key}", f"id = {last_key}<")
    for name, samples in seconds.items():
        print(f"{name:16}median {sorted(samples)[len(samples) // 2]:7.3f} s   maximum {max(samples):7.3f} s")


def _measure_idle_usage(pid: int) -> None:
    usage = Usage([pid])
    usage.sample()
    cpu_seconds = usage.cpu_seconds
    time.sleep(_IDLE_SECONDS)
    usage.sample()
    idle_share = (usage.cpu_seconds - cpu_seconds) / _IDLE_SECONDS
    print(f"{cpu_seconds:.1f} s of CPU so far, then {idle_share:.1%} of a core; {usage.peak_megabytes:,.0f} MB peak")


@contextmanager
def _start_command(dimension: Dimension, subcommand: str, *arguments: str) -> Iterator[subprocess.Popen[str]]:
    command = [str(find_scd_stream()), subcommand, "dimension.toml", *arguments]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=dimension.directory, text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def _get_page(host: str, path: str) -> str:
    connection = HTTPConnection(host, timeout=60)
    connection.request("GET", path)
    with connection.getresponse() as response:
        return response.read().decode()
