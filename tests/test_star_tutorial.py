"""Runs the commands of docs/star-schema.md on real Postgres, Kafka and Kafka Connect."""

import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import psycopg
import pytest

import testbed
from tests.support import wait_until

ROOT = Path(__file__).parent.parent
TUTORIAL = (ROOT / "docs/star-schema.md").read_text()


@pytest.mark.parametrize("name", ["shop.sql", "customer.toml", "product.toml"])
def test_tutorial_has_the_files_of_the_demo(name):
    assert (ROOT / "examples/shop" / name).read_text() in TUTORIAL


@pytest.mark.slow
def test_tutorial_commands_print_documented_output(tmp_path, tmp_path_factory):
    """The tutorial has fixed names, so it gets servers of its own."""
    for name, content in re.findall(r"Save this as `(.*?)`.*?```toml\n(.*?)```", TUTORIAL, re.DOTALL):
        (tmp_path / name).write_text(content)
    (server_settings, _), *blocks = re.findall(r"```sh\n(.*?)```\n(?:\n```text\n(.*?)```)?", TUTORIAL, re.DOTALL)
    directory = tmp_path_factory.mktemp("servers")
    with testbed.Kafka(directory) as kafka, testbed.Postgres(directory) as postgres:
        with psycopg.connect(postgres.url()) as connection:
            connection.execute("CREATE TABLE unused (id int PRIMARY KEY)")
        # The testbed starts Kafka Connect only with a connector.
        with testbed.Debezium(directory, kafka, postgres, ["unused"], prefix="unused") as connect:
            worker_settings = (connect.directory / "worker.properties").read_text().replace("\\", "")
            servers = {
                "PGHOST": "127.0.0.1",
                "PGPORT": str(postgres.port),
                "PGUSER": postgres.user,
                "PGPASSWORD": "unused",
                "KAFKA_SERVERS": kafka.bootstrap,
                "CONNECT_URL": re.search(r"listeners ?= ?(\S+)", worker_settings)[1],
            }
            assert set(re.findall(r"(\w+)=", server_settings)) == servers.keys()
            search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
            environment = os.environ | servers | {"PATH": search_path, "no_proxy": "127.0.0.1"}
            exports = "".join(re.findall(r"^export .*\n", blocks[0][0], re.MULTILINE))

            def run_block(commands, expected_output):
                line = ["bash", "-euc", exports + commands]
                result = subprocess.run(line, cwd=tmp_path, env=environment, capture_output=True, text=True)
                print(commands, result.stdout, result.stderr, sep="\n")  # Shown if the test fails.
                return result.returncode == 0 and result.stdout == expected_output

            for commands, output in blocks:
                if output:  # The tutorial says to repeat these until the connector has caught up.
                    wait_until(partial(run_block, commands, output), 120, "the documented output")
                else:
                    assert run_block(commands, "")
