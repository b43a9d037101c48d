"""What /metrics reports."""

import time
from collections.abc import Iterator
from dataclasses import asdict

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from specloom.serve.api.bridge import Bridge

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]


class Metrics(Collector):
    """Each app has a registry of its own. The engine's figures are read when they are asked for."""

    def __init__(self, bridge: Bridge) -> None:
        self._bridge = bridge
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self._requests = self._counter("requests", "Requests that reached the engine, by how they ended.", "outcome")
        self._prompt = self._counter("prompt_tokens", "Tokens in their prompts.")
        self._cached = self._counter("cached_tokens", "Those that the prefix cache supplied.")
        self._first = self._histogram("time_to_first_token", "From a request's arrival to its first token.")
        self._between = self._histogram("time_per_token", "A completed request's mean time for each later token.")
        self._whole = self._histogram("request", "From a completed request's arrival to its end.")

    def record(
        self, outcome: str, arrived: float, first: float | None, prompt: int, cached: int, longest_answer: int
    ) -> None:
        now = time.monotonic()
        self._requests.labels(outcome).inc()
        self._prompt.inc(prompt)
        self._cached.inc(cached)
        if first is not None:
            self._first.observe(first - arrived)
            if outcome == "completed":
                self._whole.observe(now - arrived)
                if longest_answer > 1:
                    self._between.observe((now - first) / (longest_answer - 1))

    def collect(self) -> Iterator[Metric]:
        bridge = self._bridge
        stats = bridge.engine.stats()
        counters = [
            ("generated_tokens", "Tokens generated.", stats.generated),
            ("steps", "Steps of the engine.", stats.steps),
            ("guessed_tokens", "Tokens that speculation guessed.", stats.guessed),
            ("accepted_tokens", "Those that were right.", stats.accepted),
        ]
        if (experts := stats.experts) is not None:
            counters += [
                ("expert_cache_hits", "Experts that a step found in the cache.", experts.hits),
                ("expert_cache_misses", "Those that it did not.", experts.misses),
                ("expert_read_bytes", "Bytes of experts read from disk.", experts.bytes_read),
            ]
        for name, meaning, value in counters:
            yield CounterMetricFamily(f"specloom_{name}", meaning, value)
        for name, meaning, value in (
            ("up", "1 while the engine takes requests.", not bridge.outage),
            ("sequences_running", "Sequences that hold memory.", stats.running),
            ("sequences_waiting", "Sequences that wait for memory or a turn.", stats.waiting),
            ("sequences_paused", "Sequences that wait for their client to read.", stats.paused),
            ("queue_used", "Sequences that count against the queue's limit.", bridge.reserved),
            ("queue_limit", "The most that may.", bridge.capacity),
        ):
            yield GaugeMetricFamily(f"specloom_{name}", meaning, value)
        for name, pool in (("pages", stats.pages), ("slots", stats.slots)):
            gauge = GaugeMetricFamily(
                f"specloom_cache_{name}", "Used by sequences, kept only by the prefix cache, or free.", labels=["state"]
            )
            for state, value in asdict(pool).items():
                gauge.add_metric([state], value)
            yield gauge

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"specloom_{name}", meaning, labels, registry=self.registry)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"specloom_{name}_seconds", meaning, buckets=_SECONDS, registry=self.registry)
