"""The metrics of HTTP and of the main process, under the names that vLLM's server exports."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from http import HTTPMethod

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from candelabra.logs import LogWriter
from candelabra.runtime.metrics import Histogram

SECONDS = [0.1, 0.5, 1.0, 10.0, 100.0]  # few, as each route has its own


class HttpMetrics(Collector):
    """Counts the answers of each route. A client cannot choose a label's value, so the series are bounded."""

    def __init__(self) -> None:
        self._answers: Counter[tuple[str, str, int]] = Counter()
        self._durations: defaultdict[tuple[str, str], Histogram] = defaultdict(lambda: Histogram(SECONDS))
        self._process = ProcessCollector(registry=None)
        self._is_ready = False

    def add(self, route: str | None, method: str, status: int, seconds: float) -> None:
        labels = route or "none", method if method in HTTPMethod.__members__ else "other"
        self._answers[*labels, status] += 1
        self._durations[labels].add(seconds)

    def render(self, is_ready: bool) -> bytes:
        self._is_ready = is_ready
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("candelabra:ready", "1 if /health answers 200, else 0.", int(self._is_ready))
        text = "Lines of the log that could not be written."
        yield CounterMetricFamily("candelabra:log_lines_dropped", text, LogWriter.total_dropped)

        labels = ["handler", "method"]
        answers = CounterMetricFamily(
            "http_requests", "Requests answered.", labels=[*labels, "status", "code"]
        )
        for (route, method, status), count in self._answers.items():
            answers.add_metric([route, method, f"{status // 100}xx", str(status)], count)
        yield answers
        text = "From a request's headers to its answer's last byte."
        durations = HistogramMetricFamily("http_request_duration_seconds", text, labels=labels)
        for values, histogram in self._durations.items():
            durations.add_metric(values, histogram.buckets(), histogram.sum)
        yield durations
        yield from self._process.collect()
