from torch.profiler import ProfilerActivity, profile

from candelabra.ops.cpu.backend import CpuOps
from candelabra.ops.cpu.library import usable_isas
from candelabra.runtime.request import Request
from testkit.server.local_rank import Local, load_model

PHASES = "step", "cache tables", "schedule in", "forward", "staging", "sampling", "drafts", "result"


def test_torchs_profiler_shows_each_phase_of_each_step(small_qwen):
    local = Local(load_model(small_qwen.folder, CpuOps(1, usable_isas()[0])))
    local.scheduler.add(Request(prompt=[1, 2, 3]))
    local.run_one_step()
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        for _ in range(2):
            local.run_one_step()
    assert [event.name for event in profiler.events() if event.name in PHASES] == [*PHASES] * 2
