"""What a rank learns from one owner's text shows in no other owner's reply."""

from candelabra.comm.messages import Sampling
from candelabra.ops.reference.backend import ReferenceOps
from candelabra.runtime.request import Request
from testkit.server.local_rank import Local, load_model
from testkit.small_models import small


def test_drafts_do_not_tell_how_repetitive_the_text_of_another_owner_was(tmp_path):
    model = load_model(small.plain(tmp_path, "llama").folder, ReferenceOps())
    # Among two tokens, there is always a match to follow, and half of them mislead.
    erratic = Sampling(seed=1, temperature=100, top_k=2, logit_bias={65: 100.0, 66: 100.0})
    steady = Sampling(temperature=0, logit_bias={65: 100.0})

    def drafted_after(owner):
        local = Local(model, lookups=8, threshold=0.5, caching=False)
        if owner:
            local.serve(Request(prompt=[65, 66], sampling=erratic, max_tokens=100, owner=owner))
        [reply] = local.serve(Request(prompt=[65] * 3, sampling=steady, max_tokens=24, owner=b"carol"))
        return [output.drafted for output in reply]

    assert drafted_after(None) == drafted_after(b"alice") != drafted_after(b"carol")
