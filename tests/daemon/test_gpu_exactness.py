"""In steps that the decode kernels take, neither drafts nor a crowd change a bit of a reply on a GPU."""

import pytest

from candelabra.comm.messages import Sampling
from candelabra.ops.cuda.backend import CudaOps
from candelabra.runtime.request import Request
from testkit.emulator import Emulator
from testkit.server.local_rank import Local, load_model
from tests.daemon.test_exactness import OPTIONS, replies

# Two replies repeat one token, so each soon wants 8 drafts a step. The others reject some of theirs.
REPEATING = [([token] * 4, {"temperature": 0, "logit_bias": {token: 100.0}}) for token in (64, 65)]
REQUESTS = [
    Request(prompt=prompt, sampling=Sampling(seed=1, logprobs=1, **options), max_tokens=12)
    for prompt, options in [([65, 66, 65], OPTIONS[4]), ([66], OPTIONS[5]), *REPEATING]
]


def load(folder, drafts):
    return load_model(folder, CudaOps(Emulator(90, 4, check_shared=False), graphs=False), drafts)


@pytest.mark.slow
def test_a_crowd_with_more_drafts_than_fit_gets_the_replies_of_plain_steps(small_qwen):
    folder = small_qwen.folder
    plain = Local(load(folder, 0), folder, caching=False)
    alone = replies(plain.serve(request)[0] for request in REQUESTS)

    crowd = Local(load(folder, 2), folder, drafts=2, lookups=8, caching=False)
    outputs = crowd.serve(*REQUESTS)
    assert replies(outputs) == alone
    assert 6 < sum(reply[-1].accepted for reply in outputs) < sum(reply[-1].drafted for reply in outputs)
