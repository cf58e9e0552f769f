"""Apache Kafka with plugins that imitate Amazon MSK. It accepts the access key DUMMYKEY in eu-west-1."""

from pathlib import Path

from confluent_kafka.admin import AdminClient

from testbed import java
from testbed.kafka import Kafka, broker_jars
from testbed.process import find_program, is_listening, run_command

_LISTENER = "listener.name.client.oauthbearer"
_SETTINGS = {
    "listener.security.protocol.map": "CLIENT:SASL_PLAINTEXT,INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT",
    "sasl.enabled.mechanisms": "OAUTHBEARER",
    f"{_LISTENER}.sasl.jaas.config": "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required;",
    f"{_LISTENER}.sasl.server.callback.handler.class": "MskPlugins",
    "create.topic.policy.class.name": "MskPlugins",
}


class MskImitation(Kafka):
    """`iam_bootstrap` requires the IAM login. `client_settings` reach the same broker without it."""

    def __init__(self, directory: Path) -> None:
        super().__init__(directory, java_options=java.QUICK_START)
        self.iam_bootstrap, self.bootstrap = self.bootstrap, self._format_addresses("INTERNAL")

    def _launch(self, node: int) -> None:
        source = Path(__file__).with_name("MskPlugins.java")
        run_command([find_program("javac"), "-cp", broker_jars(), "-d", self.directory, source])
        self._jars = f"{broker_jars()}:{self.directory}"
        # Written only now, since the tool that formats the storage runs without the plugins.
        java.write_properties(self._get_node_path(node, ".properties"), self._build_properties(node) | _SETTINGS)
        super()._launch(node)

    def _wait_until_ready(self, node: int) -> None:
        self._running[node].wait_until(lambda: is_listening(self._ports[node]["INTERNAL"]))
        AdminClient(self.client_settings | {"log_level": 0}).list_topics(timeout=60)
