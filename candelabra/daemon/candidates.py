"""Sample from a few candidates of each rank, so that no rank needs the others' logits."""

from torch import Tensor

from candelabra.comm.messages import Sampling
from candelabra.limits import MAX_CANDIDATES
from candelabra.models.decoder import Decoder
from candelabra.ops.operands import Picks, SamplingTables


def candidates_suffice(sampling: Sampling) -> bool:
    """Whether they give the token that the whole logits would."""
    return sampling.temperature == 0 or 0 < sampling.top_k <= MAX_CANDIDATES


def sample_candidates(
    model: Decoder, logits: Tensor, tokens: range, tables: SamplingTables, picks: Picks
) -> None:
    """logits [R, >= len(tokens)] fp32 are this rank's, for these tokens. All ranks get the same answers."""
    ops, group = model.ops, model.group
    if group.size == 1:
        ops.sample_top_k(logits, tokens, tables, picks)
        return
    candidates = ops.candidates_buffer(group.size, len(logits))
    ops.find_candidates(candidates[group.rank], logits, tokens, tables, picks)
    group.all_gather(candidates)
    ops.draw_candidates(candidates, tables, picks)
