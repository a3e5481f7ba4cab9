"""A label's logprob is the one that the same token has in a prompt, on every backend."""

import pytest

from candelabra.comm.messages import Sampling
from candelabra.ops.cpu.backend import CpuOps
from candelabra.ops.cpu.library import usable_isas
from candelabra.ops.cuda.backend import CudaOps
from candelabra.ops.reference.backend import ReferenceOps
from candelabra.runtime.request import Request
from testkit.emulator import Emulator
from testkit.server.local_rank import Local, load_model

PROMPT = [64, 65, 66, 9, 200]
BACKENDS = {
    "cpu": lambda: CpuOps(1, usable_isas()[0]),
    "reference": ReferenceOps,
    "cuda": lambda: CudaOps(Emulator(90, 4, check_shared=False), graphs=False),
}


@pytest.mark.parametrize("backend", ["cpu", "reference", pytest.param("cuda", marks=pytest.mark.slow)])
def test_labels_are_scored_however_unlikely_they_are(small_qwen, backend):
    model = load_model(small_qwen.folder, BACKENDS[backend](), drafts=2)
    local = Local(model, drafts=2, max_num_batched_tokens=8)  # the labels need several tiles of the sampler
    sampling = Sampling(logprobs=20, seed=1, logit_bias={0: 5.0}, presence_penalty=1)
    rounding = 1e-3 if backend == "reference" else 0  # torch's sums depend on the shape of a step

    def request(prompt=PROMPT, **options):
        return Request(prompt=prompt, sampling=sampling, **{"max_tokens": 3} | options)

    [plain] = local.serve(request())
    top = dict(plain[0].logprobs.top)
    unlikely = [token for token in (0, 301, model.config.vocab - 1) if token not in top]
    labels = (*unlikely, *top)
    for outputs in local.serve(request(labels=labels), request(labels=labels, score_prompt=True)):
        found = dict(outputs[0].logprobs.top)
        assert found.keys() == set(labels) and len(unlikely) >= 2
        assert {token: found[token] for token in top} == pytest.approx(top, abs=rounding, rel=0)
        assert [output.token for output in outputs] == [output.token for output in plain]
        assert len(outputs[1].logprobs.top) == 20

    for token in unlikely:
        [[scored]] = local.serve(request([*PROMPT, token], max_tokens=1, score_prompt=True))
        assert found[token] == pytest.approx(scored.prompt_logprobs[-1].chosen, abs=rounding, rel=0)
