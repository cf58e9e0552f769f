"""Merges the endpoints of `--workers N`, which each worker serves on a loopback port."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException

from prometheus_client import Metric as MetricFamily
from prometheus_client.parser import text_string_to_metric_families

_PROBE_TIMEOUT_SECONDS, _SCRAPE_TIMEOUT_SECONDS = 4, 8


class WorkerAggregator:
    def __init__(self, addresses: list[tuple[str, int]]) -> None:
        self._addresses = addresses

    def get_liveness_failures(self) -> list[str]:
        return self._collect_failures("/health")

    def get_readiness_failures(self) -> list[str]:
        return self._collect_failures("/ready")

    def collect(self) -> Iterable[MetricFamily]:
        merged: dict[str, MetricFamily] = {}
        for worker, (is_ok, text) in enumerate(self._fetch_from_workers("/metrics", _SCRAPE_TIMEOUT_SECONDS)):
            for family in text_string_to_metric_families(text) if is_ok else ():
                merged_family = merged.setdefault(
                    family.name, MetricFamily(family.name, family.documentation, family.type)
                )
                for sample in family.samples:
                    merged_family.add_sample(sample.name, sample.labels | {"worker": str(worker)}, sample.value)
        return merged.values()

    def _collect_failures(self, path: str) -> list[str]:
        responses = enumerate(self._fetch_from_workers(path, _PROBE_TIMEOUT_SECONDS))
        return [
            f"worker {index}: {line}" for index, (is_ok, text) in responses if not is_ok for line in text.splitlines()
        ]

    def _fetch_from_workers(self, path: str, timeout_seconds: float) -> list[tuple[bool, str]]:
        def fetch_response(address: tuple[str, int]) -> tuple[bool, str]:
            try:
                with closing(HTTPConnection(*address, timeout=timeout_seconds)) as connection:
                    connection.request("GET", path)
                    response = connection.getresponse()
                    return response.status == HTTPStatus.OK, response.read().decode()
            except OSError, HTTPException:
                return False, "does not respond"

        with ThreadPoolExecutor(len(self._addresses)) as pool:
            return list(pool.map(fetch_response, self._addresses))
