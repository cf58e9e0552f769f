import pytest

import testbed
from tests.sinks.databases import ENGINES, empty_database
from tests.sinks.dimensions import Dimension


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, testbed.SeaweedFS(tmp_path_factory.mktemp("s3")) as server:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        yield server


@pytest.fixture(params=ENGINES)
def database(request, tmp_path):
    """An empty database on each real engine. The `engine` of MariaDB is its dialect, "mysql".

    By indirect parameter, also "delta" or "iceberg" on local files, and "delta-s3" or "iceberg-s3".
    """
    if request.param.startswith(("delta", "iceberg")):
        from tests.sinks.lakehouses import create_lakehouse  # Its libraries are slow to import.

        table_format, _, store = request.param.partition("-")
        return create_lakehouse(table_format, request.getfixturevalue("s3") if store else None, tmp_path)
    server = None if request.param in ("sqlite", "duckdb") else request.getfixturevalue(request.param)
    return empty_database("mysql" if request.param == "mariadb" else request.param, server, tmp_path)


@pytest.fixture
def dimension(database, tmp_path):
    """An embedded dimension whose target is in that database."""
    return Dimension(tmp_path, database)
