"""TLS and server settings, on MySQL itself."""

import pytest
from pydantic import SecretStr

from scd_stream.errors import UsageError
from scd_stream.inspection.check import run_checks
from scd_stream.sinks.runner import run_sink
from scd_stream.sql.connection import connect
from testbed.process import find_program, run_command
from tests.sinks.databases import empty_database
from tests.sinks.dimensions import make_random_events


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    """Two self-signed certificates: one for the server's address, and one for another name."""
    directory = tmp_path_factory.mktemp("certificates")
    for name, alternative_name in (("matching", "IP:127.0.0.1"), ("other", "DNS:other.invalid")):
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", f"{name}.key"]
        names = ["-subj", f"/CN={name}", "-addext", f"subjectAltName={alternative_name}"]
        run_command([find_program("openssl"), "req", "-x509", *key, *names, "-out", f"{name}.pem"], cwd=directory)
    return directory


@pytest.mark.parametrize(
    ("served", "options", "expected"),
    [
        ("matching", "ssl_ca={}/matching.pem", "encrypted"),
        ("matching", "ssl_ca={}/matching.pem&ssl_verify_identity=true", "encrypted"),
        ("matching", "ssl_ca={}/matching.pem&ssl_verify_cert=true&ssl_disabled=false", "encrypted"),
        ("matching", "ssl_ca={}/other.pem&ssl_verify_identity=true", "self-signed"),
        ("matching", "ssl_verify_identity=true", "self-signed"),
        ("matching", "ssl_check_hostname=true", "self-signed"),
        ("other", "ssl_ca={}/other.pem", "mismatch"),
        ("other", "ssl_ca={}/other.pem&ssl_verify_identity=true", "mismatch"),
        ("other", "ssl_ca={}/other.pem&ssl_verify_cert=true", "mismatch"),
        ("other", "ssl_ca={}/other.pem&ssl_verify_identity=false", "encrypted"),
        ("other", "ssl_ca={}/matching.pem&ssl_verify_identity=false", "self-signed"),
        ("other", "ssl_disabled=false", "encrypted"),
        ("other", "ssl_disabled=true", "plain"),
        ("other", "ssl_ca={}/absent.pem", "cannot load ssl_ca="),
        ("other", "ssl_ca={}/other.pem&ssl_disabled=true", "contradict"),
        ("other", "ssl_verify_identity=maybe", "true or false"),
        ("other", "ssl=true", "not supported"),
    ],
)
def test_connect_tls_options_check_ca_and_host_name(mysql, certificates, tmp_path, served, options, expected):
    empty_database("mysql", mysql, tmp_path).run(
        f"SET GLOBAL ssl_ca = '{certificates}/{served}.pem'",
        f"SET GLOBAL ssl_cert = '{certificates}/{served}.pem'",
        f"SET GLOBAL ssl_key = '{certificates}/{served}.key'",
        "ALTER INSTANCE RELOAD TLS",
    )
    with connect(SecretStr(f"{mysql.url()}?{options.format(certificates)}"), "target") as connection:
        if expected in ("encrypted", "plain"):
            [(_, cipher)] = connection.execute("SHOW STATUS LIKE 'Ssl_cipher'")
            assert bool(cipher) == (expected == "encrypted")
        else:
            with pytest.raises(UsageError, match=expected):
                connection.execute("SELECT 1")


@pytest.mark.parametrize("database", ["mysql"], indirect=True)
def test_apply_with_sql_require_primary_key_succeeds(dimension):
    dimension.database.run("SET GLOBAL sql_require_primary_key = ON")
    try:
        for start in (0, 50):
            dimension.load(make_random_events(start, 50, start=start))
            assert {finding.result for finding in run_checks(dimension.config, [], 10)} == {"ok"}
            run_sink(dimension.config)
    finally:
        dimension.database.run("SET GLOBAL sql_require_primary_key = OFF")
    dimension.assert_table_equals_state()
