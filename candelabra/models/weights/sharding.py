"""Which heads, columns and vocabulary rows each rank holds. Shards need not be equal."""

from candelabra.arithmetic import ceil_div
from candelabra.errors import CandelabraError


def split(total: int, rank: int, ranks: int, what: str, unit: int = 1) -> range:
    """This rank's share of `total`, cut at multiples of `unit` if there are enough of those to go round."""
    if total < ranks:
        raise CandelabraError(f"{ranks} ranks cannot share the model's {total} {what}: use fewer ranks")
    while total // unit < ranks:
        unit //= 2
    units = total // unit
    start, stop = (ceil_div(units * r, ranks) * unit for r in (rank, rank + 1))
    return range(start, total if rank == ranks - 1 else stop)


def attention_heads(heads: int, kv_heads: int, rank: int, ranks: int) -> tuple[range, range]:
    """This rank's query heads and KV heads. With more ranks than KV heads, several hold the same one."""
    group = heads // kv_heads
    if ranks <= kv_heads:
        kv = split(kv_heads, rank, ranks, "KV heads")
        return range(kv.start * group, kv.stop * group), kv
    if ranks > heads:
        raise CandelabraError(
            f"{ranks} ranks cannot share the model's {heads} attention heads: use fewer ranks"
        )
    head = rank * kv_heads // ranks
    holders = split(ranks, head, kv_heads, "ranks")
    own = split(group, rank - holders.start, len(holders), "query heads of a KV head")
    return range(head * group + own.start, head * group + own.stop), range(head, head + 1)


def vocabulary(vocab: int, rank: int, ranks: int) -> tuple[range, int]:
    """This rank's tokens, and the common width to which the ranks' logits are padded."""
    width = ceil_div(vocab, 16 * ranks) * 16
    if width * (ranks - 1) >= vocab:
        raise CandelabraError(f"{ranks} ranks cannot share the model's {vocab} tokens: use fewer ranks")
    return range(rank * width, min(vocab, (rank + 1) * width)), width
