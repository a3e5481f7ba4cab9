from candelabra.ops.interface import Reading
from candelabra.ops.reference.backend import ReferenceOps
from candelabra.runtime.request import Request
from testkit.server.local_rank import Local, load_model


def test_a_chunk_that_samples_nothing_is_not_done_before_the_device_is(small_qwen, monkeypatch):
    """The watch learns from it how long a chunk takes."""
    local = Local(load_model(small_qwen.folder, ReferenceOps()), max_num_batched_tokens=8)
    local.scheduler.add(Request(prompt=[1] * 20))
    pending = local.runner.launch(local.scheduler.schedule())
    assert pending.done() and pending.result.tokens == []
    monkeypatch.setattr(Reading, "done", lambda self: False)
    assert not pending.done()
