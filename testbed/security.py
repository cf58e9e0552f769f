"""A temporary certificate and SASL account, as broker and client settings."""

import secrets
from pathlib import Path

from testbed.process import HOST, find_program, run_command

_LOGIN = "org.apache.kafka.common.security.plain.PlainLoginModule required"
_USER = "tester"


class SaslTls:
    def __init__(self, directory: Path) -> None:
        self._password = secrets.token_hex(12)
        self._keystore = directory / "broker.p12"
        self._certificate = directory / "broker.pem"
        self._keystore.unlink(missing_ok=True)
        keytool = [str(find_program("keytool")), "-keystore", str(self._keystore), "-storepass", self._password]
        names = ["-dname", "CN=localhost", "-ext", f"SAN=ip:{HOST},dns:localhost"]
        run_command([*keytool, "-genkeypair", "-keyalg", "EC", *names])
        run_command([*keytool, "-exportcert", "-rfc", "-file", self._certificate])

    def get_broker_settings(self) -> dict[str, object]:
        return {
            "ssl.keystore.type": "PKCS12",
            "ssl.keystore.location": self._keystore,
            "ssl.keystore.password": self._password,
            "sasl.enabled.mechanisms": "PLAIN",
            "listener.name.client.plain.sasl.jaas.config": f'{_LOGIN} user_{_USER}="{self._password}";',
        }

    def get_client_settings(self) -> dict[str, str]:
        return {
            "security.protocol": "SASL_SSL",
            "ssl.ca.location": str(self._certificate),
            "sasl.mechanism": "PLAIN",
            "sasl.username": _USER,
            "sasl.password": self._password,
        }
