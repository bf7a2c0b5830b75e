"""What GET /metrics reports, in Prometheus's format."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_REQUESTS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
_GAUGES = {
    "neo_queued_requests": "Requests that are waiting or running.",
    "neo_model_loaded": "1 while the model is in memory.",
    "neo_model_bytes": "The memory that counts against the budget.",
    "neo_captured_requests": "Records in the capture buffer.",
}


def _label(name: str) -> str:
    """A file's name need not be UTF-8."""
    return name.encode(errors="backslashreplace").decode()


class Metrics:
    """A name that is not a model's is counted under the empty name, so that clients cannot add series."""

    def __init__(self) -> None:
        registry = self._registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        requests = Counter("neo_requests", "Invocations answered.", ["model", "status"], registry=registry)
        seconds = Histogram("neo_request_seconds", "Time to answer.", ["model"], buckets=_SECONDS, registry=registry)
        merged = Histogram(
            "neo_batch_requests", "Requests in a batch.", ["model"], buckets=_REQUESTS, registry=registry
        )
        self._loads = Counter("neo_model_loads", "Loads that succeeded.", ["model"], registry=registry)
        self._failures = Counter("neo_model_load_failures", "Attempts that failed.", ["model"], registry=registry)
        self._unloads = Counter("neo_model_unloads", "Unloads.", ["model", "reason"], registry=registry)
        # Looking a series up costs more than counting in it.
        self._of_request = cache(lambda name, code: (requests.labels(_label(name), code), seconds.labels(_label(name))))
        self._of_run = cache(lambda name: merged.labels(_label(name)))
        self._gauges: Mapping[str, Mapping[str, float]] = {}
        registry.register(self)

    def count_request(self, name: str, status: int, seconds: float) -> None:
        count, times = self._of_request(name, status)
        count.inc()
        times.observe(seconds)

    def count_run(self, name: str, requests: int) -> None:
        self._of_run(name).observe(requests)

    def count_event(self, name: str, event: str, why: str) -> None:
        if event == "unloaded":
            self._unloads.labels(_label(name), why).inc()
        else:
            (self._loads if event == "loaded" else self._failures).labels(_label(name)).inc()

    def collect(self) -> Iterator[GaugeMetricFamily]:
        for gauge, values in self._gauges.items():
            family = GaugeMetricFamily(gauge, _GAUGES[gauge], labels=["model"])
            for name, value in values.items():
                family.add_metric([_label(name)], value)
            yield family

    def report(self, **gauges: Mapping[str, float]) -> bytes:
        """Each gauge has its values by model."""
        self._gauges = gauges
        return generate_latest(self._registry)
