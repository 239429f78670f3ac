"""What /metrics reports."""

from collections.abc import Iterable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from samebits.engine.results import Generation
from samebits.server.admission import Admission
from samebits.server.engine_thread import EngineThread

_SECONDS = [digit * 10**power / 1000 for power in range(5) for digit in (1, 2, 3, 5, 7)]


class Metrics(Collector):
    def __init__(self, engine: EngineThread, admission: Admission) -> None:
        self._engine, self._admission = engine, admission
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"samebits_{name}", meaning, labels, registry=registry)

        def times(name: str, meaning: str) -> Histogram:
            return Histogram(f"samebits_{name}_seconds", meaning, buckets=_SECONDS, registry=registry)

        self._requests = counter("requests", "POST requests that ended. 499 is a disconnect.", "status")
        self._prompt_tokens = counter("prompt_tokens", "Of finished choices.")
        self._reused_tokens = counter("reused_tokens", "Those of them that were found in the cache.")
        self._first_token = times("time_to_first_token", "From when the engine took a choice.")
        self._per_token = times("time_per_token", "A choice's mean, after its first token.")

    def count_request(self, status: int) -> None:
        self._requests.labels(int(status)).inc()

    def count_generations(self, generations: Iterable[Generation]) -> None:
        for each in generations:
            self._prompt_tokens.inc(len(each.prompt_tokens))
            self._reused_tokens.inc(each.reused_tokens)
            self._first_token.observe(each.prompt_seconds)
            if each.tokens_per_second:
                self._per_token.observe(1 / each.tokens_per_second)

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats
        for kind, name, meaning, value in (
            (CounterMetricFamily, "generated_tokens", "So far.", self._engine.generated_tokens),
            (CounterMetricFamily, "steps", "Of the engine.", stats.steps),
            (CounterMetricFamily, "preemptions", "Choices that gave up their pages.", stats.preemptions),
            (GaugeMetricFamily, "queued_choices", "All that are in flight.", self._admission.held.choices),
            (GaugeMetricFamily, "running_choices", "Those that hold pages.", stats.running),
            (GaugeMetricFamily, "waiting_choices", "Those that wait in the engine.", stats.waiting),
            (GaugeMetricFamily, "cache_tokens", "The cache's size.", stats.cache_tokens),
            (GaugeMetricFamily, "cache_used_tokens", "What running choices hold.", stats.used_tokens),
        ):
            yield kind(f"samebits_{name}", meaning, value)
