"""Queries a process's endpoints, as Prometheus and a kubelet do."""

import json
import re
from contextlib import closing
from http.client import HTTPConnection

from prometheus_client.parser import text_string_to_metric_families

from tests.support import wait_until


def read_log_entries(process):
    return [json.loads(line) for line in process.log.read_text().split("\n")[:-1]]


class EndpointClient:
    """A client for a process that was started with `--listen 0`."""

    def __init__(self, process):
        self.port = int(wait_until(lambda: re.search(r"on 127.0.0.1, port (\d+)", process.log.read_text()))[1])

    def get(self, path):
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=15)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def get_samples(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics")[1])
        samples = (sample for family in families for sample in family.samples if sample.name == f"scd_stream_{name}")
        return [sample.value for sample in samples if labels.items() <= sample.labels.items()]

    def wait_for_sum(self, expected, name, **labels):
        def is_reached():
            return (sample_values := self.get_samples(name, **labels)) and sum(sample_values) == expected

        wait_until(is_reached, description=f"{name} {labels} to be {expected}")

    def wait_until_ready(self):
        wait_until(lambda: self.get("/ready")[0] == 200, description="readiness")
