from prometheus_client.parser import text_string_to_metric_families

from candelabra.runtime.metrics import Metrics, Timing
from candelabra.runtime.request import Request
from candelabra.runtime.scheduling.sequence import Sequence

NAME = 'a "model"\\\n'


def after_a_request():
    """It came at 10 s, began at 11 s with 20 of its 80 tokens cached, and got tokens at 13, 14 and 15 s."""
    metrics, seq = Metrics(NAME), Sequence(Request(prompt=[0] * 80), 100)
    seq.num_cached_tokens, timing = 20, Timing(arrived=10, scheduled=11)
    for now in 13, 14, 15:
        seq.append(0, None)
        metrics.token(seq, timing, now)
    metrics.end(seq, timing, "length")
    return metrics


def test_prometheus_reads_a_requests_timings():
    families = text_string_to_metric_families(after_a_request().render().decode())
    samples = [sample for family in families for sample in family.samples if sample.name.startswith("vllm:")]
    assert {sample.labels["model_name"] for sample in samples} == {NAME}
    values = {(sample.name[5:], sample.labels.get("le")): sample.value for sample in samples}
    seconds = {"time_to_first_token": 3, "request_queue_time": 1, "request_decode_time": 2}
    assert {name: values[f"{name}_seconds_sum", None] for name in seconds} == seconds
    buckets = [values["inter_token_latency_seconds_bucket", bound] for bound in ("0.75", "1.0", "+Inf")]
    assert buckets == [0, 2, 2]


def test_the_log_line_covers_its_interval_and_an_idle_server_is_quiet():
    metrics = after_a_request()
    line = "prefill 6 tokens/s, decode 0.3 tokens/s, 0 running, 0 waiting, cache 0% used, 25% hits"
    assert metrics.summary(10) == line
    assert metrics.summary(10) is None
