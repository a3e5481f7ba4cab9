"""Counts and timings, under vLLM's names so that its dashboards work."""

import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from candelabra.runtime.scheduling.sequence import Sequence

SECONDS = [digit * 10.0**power for power in range(-3, 4) for digit in (1, 2.5, 5, 7.5)]
TOKENS = [digit * 10.0**power for power in range(7) for digit in (1, 2, 5)]
GAUGES = {
    "num_requests_running": "Requests in the running batch.",
    "num_requests_waiting": "Requests that wait for room in it.",
    "kv_cache_usage_perc": "Share of the KV pages that running requests hold, from 0 to 1.",
}
COUNTERS = {
    "prompt_tokens": "Prompt tokens, cached ones included.",
    "generation_tokens": "Generated tokens.",
    "prefix_cache_queries": "Prompt tokens looked up in the prefix cache.",
    "prefix_cache_hits": "Prompt tokens found there.",
    "num_preemptions": "Times that a request gave up its memory to an older one.",
    "spec_decode_num_drafts": "Times that a sequence had drafts verified.",
    "spec_decode_num_draft_tokens": "Draft tokens verified.",
    "spec_decode_num_accepted_tokens": "Draft tokens accepted.",
}
HISTOGRAMS = {
    "time_to_first_token_seconds": "From a request's arrival to its first token.",
    "inter_token_latency_seconds": "Between two steps that gave a request tokens.",
    "request_time_per_output_token_seconds": "A request's mean time for each token after the first.",
    "e2e_request_latency_seconds": "From a request's arrival to its end.",
    "request_queue_time_seconds": "From a request's arrival to its first step.",
    "request_prefill_time_seconds": "From a request's first step to its first token.",
    "request_decode_time_seconds": "From a request's first token to its last.",
    "request_inference_time_seconds": "From a request's first step to its last token.",
    "request_prompt_tokens": "A request's prompt length.",
    "request_generation_tokens": "A request's reply length.",
    "request_max_num_generation_tokens": "The same: each choice is a request of its own.",
    "iteration_tokens_total": "Tokens in one step.",
}


class Histogram:
    """Several times cheaper to add to than the library's, which matters once a token."""

    def __init__(self, bounds: list[float]) -> None:
        self._bounds, self._counts, self.sum = bounds, [0] * (len(bounds) + 1), 0.0

    def add(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self.sum += value

    def buckets(self) -> list[tuple[str, float]]:
        names = [str(round(bound, 6)) for bound in self._bounds] + ["+Inf"]
        return list(zip(names, accumulate(self._counts), strict=True))


@dataclass(slots=True)
class Timing:
    """When a request arrived, had its first step, and got its first and its latest token. 0 is not yet."""

    arrived: float = field(default_factory=time.monotonic)
    scheduled: float = 0
    first: float = 0
    last: float = 0


class Metrics(Collector):
    """All that /metrics and the periodic log line report."""

    def __init__(self, model: str) -> None:
        self._labels = {"engine": "0", "model_name": model}
        self.gauges = dict.fromkeys(GAUGES, 0.0)
        self.counts = Counter(dict.fromkeys(COUNTERS, 0))
        self.finished = Counter(dict.fromkeys(("stop", "length", "abort", "error"), 0))
        self.histograms = {name: Histogram(SECONDS if "seconds" in name else TOKENS) for name in HISTOGRAMS}
        self.restarts = self.slots_held = 0
        self._reported = self.counts.copy()

    def token(self, seq: Sequence, timing: Timing, now: float) -> None:
        if not timing.first:
            timing.first, prompt = now, len(seq.request.prompt)
            self.counts.update(
                prompt_tokens=prompt,
                prefix_cache_queries=prompt,
                prefix_cache_hits=seq.num_cached_tokens or 0,
            )
            self.histograms["time_to_first_token_seconds"].add(now - timing.arrived)
        elif now > timing.last:
            self.histograms["inter_token_latency_seconds"].add(now - timing.last)
        timing.last = now
        self.counts["generation_tokens"] += 1

    def end(self, seq: Sequence, timing: Timing, reason: str) -> None:
        self.finished[reason] += 1
        if not timing.first:
            return
        replied, decoding = len(seq.tokens) - len(seq.request.prompt), timing.last - timing.first
        values = {
            "e2e_request_latency_seconds": timing.last - timing.arrived,
            "request_queue_time_seconds": timing.scheduled - timing.arrived,
            "request_prefill_time_seconds": timing.first - timing.scheduled,
            "request_decode_time_seconds": decoding,
            "request_inference_time_seconds": timing.last - timing.scheduled,
            "request_time_per_output_token_seconds": decoding / max(1, replied - 1),
            "request_prompt_tokens": len(seq.request.prompt),
            "request_generation_tokens": replied,
            "request_max_num_generation_tokens": replied,
        }
        for name, value in values.items():
            self.histograms[name].add(value)

    def summary(self, seconds: float) -> str | None:
        """One line on the `seconds` since the last call, unless the server was idle."""
        new, self._reported = self.counts - self._reported, self.counts.copy()
        running, waiting, usage = self.gauges.values()
        if not (new or running or waiting):
            return None
        computed = new["prompt_tokens"] - new["prefix_cache_hits"]
        queries = self.counts["prefix_cache_queries"]
        line = (
            f"prefill {computed / seconds:.0f} tokens/s, "
            f"decode {new['generation_tokens'] / seconds:.1f} tokens/s, "
            f"{running:.0f} running, {waiting:.0f} waiting, cache {usage:.0%} used, "
            f"{self.counts['prefix_cache_hits'] / max(1, queries):.0%} hits"
        )
        if drafted := new["spec_decode_num_draft_tokens"]:
            line += f", {new['spec_decode_num_accepted_tokens'] / drafted:.0%} of drafts accepted"
        return line

    def render(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        names, labels = list(self._labels), list(self._labels.values())
        for kind, helps, values in (
            (GaugeMetricFamily, GAUGES, self.gauges),
            (CounterMetricFamily, COUNTERS, self.counts),
        ):
            for name, text in helps.items():
                family = kind(f"vllm:{name}", text, labels=names)
                family.add_metric(labels, values[name])
                yield family
        ended = CounterMetricFamily(
            "vllm:request_success", "Requests ended.", labels=[*names, "finished_reason"]
        )
        for reason, count in self.finished.items():
            ended.add_metric([*labels, reason], count)
        yield ended
        yield CounterMetricFamily(
            "candelabra:restarts", "Times that the ranks were restarted.", self.restarts
        )
        yield GaugeMetricFamily("candelabra:slots_held", "State slots of running requests.", self.slots_held)
        for name, histogram in self.histograms.items():
            buckets = HistogramMetricFamily(f"vllm:{name}", HISTOGRAMS[name], labels=names)
            buckets.add_metric(labels, histogram.buckets(), histogram.sum)
            yield buckets
