"""Load one rank's shard of an MLP or of a mixture of experts. Every rank holds a slice of every expert."""

from collections.abc import Iterator

from candelabra.errors import CandelabraError
from candelabra.models.config import MoeConfig
from candelabra.models.families import MoeNames
from candelabra.models.loader import Loader
from candelabra.models.sharding import span
from candelabra.models.stored import Stored, stack
from candelabra.ops.operands import Mlp, Moe
from candelabra.ops.weight import Weight

Three = tuple[Stored, Stored, Stored]  # gate, up, down
UNIT = 64  # a shard that splits a group repeats its scale, so shards are cut no finer than needed


def load_mlp(load: Loader, name: str, width: int) -> Mlp:
    gate, up, down = _shard(load, _read(load, name, width))
    return Mlp(load.pack(gate, up), load.pack(down), gate.rows)


def load_moe(load: Loader, layer: str, config: MoeConfig, names: MoeNames) -> Moe:
    name, hidden = f"{layer}.{names.block}", load.config.hidden
    routers = [load.source.matrix(f"{name}.{names.router}", config.experts, hidden)]
    shared = None
    if config.shared_width:
        routers.append(load.source.matrix(f"{name}.shared_expert_gate", 1, hidden))
        shared = load_mlp(load, f"{name}.shared_expert", config.shared_width)
    router = load.pack(*(_plain(stored) for stored in routers), exact=True)
    shards = zip(*(_shard(load, expert) for expert in _experts(load, name, config, names)), strict=True)
    gate, up, down = (_stack(name, list(weights)) for weights in shards)
    experts = Mlp(load.pack(gate, up), load.pack(down), gate.rows)
    return Moe(router, experts, config.experts, config.top_k, config.renormalize, shared)


def _read(load: Loader, name: str, width: int) -> Three:
    matrix, hidden = load.source.matrix, load.config.hidden
    gate, up = matrix(f"{name}.gate_proj", width, hidden), matrix(f"{name}.up_proj", width, hidden)
    return gate, up, matrix(f"{name}.down_proj", hidden, width)


def _experts(load: Loader, name: str, config: MoeConfig, names: MoeNames) -> Iterator[Three]:
    count, width, hidden = config.experts, config.width, load.config.hidden
    if not load.source.has(f"{name}.{names.stacked_gate_up}"):
        yield from (_read(load, f"{name}.experts.{index}", width) for index in range(count))
        return
    gate_ups = load.source.matrix(f"{name}.{names.stacked_gate_up}", count, 2 * width, hidden)
    downs = load.source.matrix(f"{name}.{names.stacked_down}", count, hidden, width)
    for index in range(count):
        both = gate_ups.expert(index)
        yield both.rows(slice(width)), both.rows(slice(width, None)), downs.expert(index)


def _shard(load: Loader, mlp: Three) -> tuple[Weight, Weight, Weight]:
    """With act-order, down's permutation moves into the rows of gate and up, where it costs nothing."""
    gate, up, down = mlp
    own = down.sorted_columns(span(load.share(gate.weight.rows, "MLP units", UNIT)))
    return gate.rows(own).columns(), up.rows(own).columns(), load.inputs(down, own)


def _stack(name: str, experts: list[Weight]) -> Weight:
    kinds = {weight.kind for weight in experts}
    if len(kinds) > 1:
        raise CandelabraError(f"the experts of {name} mix {' and '.join(sorted(kinds))} weights")
    if any(weight.bias is not None for weight in experts):
        raise CandelabraError(f"the experts of {name} have biases, which are not supported")
    return stack(experts)


def _plain(router: Stored) -> Weight:
    """A few tools quantize the router. It is small, and routing is where rounding the input hurts most."""
    weight = router.columns()
    if weight.kind == "plain":
        return weight
    return Weight("plain", weight.dequantize().half(), perm=weight.perm, bias=weight.bias)
