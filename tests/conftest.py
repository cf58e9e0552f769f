import logging
import os
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture.providers import HypothesisProvider
from hypothesis.internal.constants_ast import Constants
from typer.testing import CliRunner

import testbed
from scd_stream.cli import app
from tests.sources.registry_client import RegistryClient
from tests.sources.registry_double import RegistryDouble
from tests.support import Project, wait_until

settings.register_profile("quick", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("quick")
# Hypothesis also draws the literals in the package's source, so any edit would change the examples. It has no setting
# for that. MonkeyPatch raises if a later release renames the attribute.
pytest.MonkeyPatch().setattr(HypothesisProvider, "_local_constants", Constants())


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`make test` runs every third seed of a property test, and `make test-slow` the others."""
    for item in items:
        if hasattr(item, "callspec") and item.callspec.params.get("seed", 0) % 3:
            item.add_marker(pytest.mark.slow)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """A server that cannot start here skips its tests, but CI must have them all."""
    if call.excinfo and call.excinfo.errisinstance(testbed.ServerUnavailableError) and os.environ.get("CI") != "true":
        reason = str(call.excinfo.value)
        call.excinfo = pytest.CallInfo.from_call(lambda: pytest.skip(reason), call.when).excinfo
    return (yield)


@pytest.fixture(scope="session")
def kafka(tmp_path_factory):
    with testbed.Kafka(tmp_path_factory.mktemp("kafka")) as server:
        yield server


@pytest.fixture(scope="session")
def postgres(tmp_path_factory):
    with testbed.Postgres(tmp_path_factory.mktemp("postgres")) as server:
        yield server


@pytest.fixture(scope="session")
def mariadb(tmp_path_factory):
    with testbed.MariaDB(tmp_path_factory.mktemp("mariadb")) as server:
        yield server


@pytest.fixture(scope="session")
def mysql(tmp_path_factory):
    with testbed.MySQL(tmp_path_factory.mktemp("mysql")) as server:
        yield server


@pytest.fixture(scope="session")
def registry(tmp_path_factory):
    with testbed.Apicurio(tmp_path_factory.mktemp("apicurio")) as server:
        yield RegistryClient(server.url)


@pytest.fixture
def registry_double():
    with RegistryDouble() as double:
        yield double


@pytest.fixture
def make_project(tmp_path):
    """Create dimensions, each in its own directory, and kill their processes afterwards."""
    with ExitStack() as stack:

        def make(kafka=None, **settings):
            project = Project(tmp_path, kafka, **settings)
            stack.callback(project.kill_all)
            return project

        yield make


@pytest.fixture(params=["embedded", "kafka"])
def on_each_backend(request, make_project):
    """Like `make_project`, once embedded and once on a real broker with a running worker."""

    def make(**settings):
        if request.param == "embedded":
            return make_project(**settings)
        project = make_project(request.getfixturevalue("kafka"), **settings)
        worker = project.start("run")
        wait_until(
            lambda: "took over" in worker.log.read_text(), description="the worker"
        )  # An import does not wait for one.
        return project

    return make


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Run CLI commands in this process, which is faster than a subprocess. Their errors are raised."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.root, "handlers", logging.root.handlers[:])  # Commands replace the log handlers.

    def run(*arguments, code=0):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return run
