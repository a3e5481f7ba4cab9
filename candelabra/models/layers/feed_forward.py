"""Load one rank's shard of an MLP or of a mixture of experts. Every rank holds a slice of every expert."""

from functools import partial

from candelabra.errors import CandelabraError
from candelabra.models.config import MoeConfig
from candelabra.models.families import MoeNames
from candelabra.models.weights.loader import Loader
from candelabra.models.weights.sharding import span
from candelabra.models.weights.stored import Index, Stored, stack
from candelabra.ops.operands import Mlp, Moe
from candelabra.ops.weight import Weight

Three = tuple[Stored, Stored, Stored]  # gate, up, down
UNIT = 64  # a shard that splits a group repeats its scale, so shards are cut no finer than needed


def load_mlp(load: Loader, name: str, width: int) -> Mlp:
    return _pack(load, _read(load, name, width))


def load_moe(load: Loader, layer: str, config: MoeConfig, names: MoeNames) -> Moe:
    name, hidden = f"{layer}.{names.block}", load.config.hidden
    routers = [load.source.matrix(f"{name}.{names.router}", config.experts, hidden)]
    shared = None
    if config.shared_width:
        routers.append(load.source.matrix(f"{name}.shared_expert_gate", 1, hidden))
        shared = load_mlp(load, f"{name}.shared_expert", config.shared_width)
    router = load.pack(*(_plain(stored) for stored in routers), exact=True)
    experts = _load_experts(load, name, config, names)
    return Moe(router, experts, config.experts, config.top_k, config.renormalize, shared)


def _read(load: Loader, name: str, width: int, *stack: int) -> Three:
    matrix, hidden = partial(load.source.matrix, bias=load.config.mlp_bias), load.config.hidden
    gate, up = (matrix(f"{name}.{part}_proj", *stack, width, hidden) for part in ("gate", "up"))
    return gate, up, matrix(f"{name}.down_proj", *stack, hidden, width)


def _load_experts(load: Loader, name: str, config: MoeConfig, names: MoeNames) -> Mlp:
    """As one stack where they are alike, which is many times faster; else one by one."""
    count, width = config.experts, config.width
    stacks = _read_stacks(load, name, config, names)
    if stacks and all(stored.groups is None for stored in stacks):
        return _pack(load, stacks)
    if stacks:
        gates, ups, downs = (stored.fetched() for stored in stacks)
        experts = ((gates.expert(i), ups.expert(i), downs.expert(i)) for i in range(count))
    else:
        experts = (_read(load, f"{name}.experts.{i}", width) for i in range(count))
    shards = zip(*(_shard(load, expert) for expert in experts), strict=True)
    gate, up, down = (_stack(name, list(weights)) for weights in shards)
    return Mlp(load.pack(gate, up), load.pack(down), gate.rows)


def _read_stacks(load: Loader, name: str, config: MoeConfig, names: MoeNames) -> Three | None:
    count, width, hidden = config.experts, config.width, load.config.hidden
    if load.source.has(f"{name}.{names.stacked_gate_up}"):
        both = load.source.matrix(f"{name}.{names.stacked_gate_up}", count, 2 * width, hidden)
        down = load.source.matrix(f"{name}.{names.stacked_down}", count, hidden, width)
        return both.rows(slice(width)), both.rows(slice(width, None)), down
    try:
        return _read(load, f"{name}.experts.*", width, count)
    except CandelabraError:
        return None  # they differ, or one is at fault and reading it alone will name it


def _pack(load: Loader, mlp: Three) -> Mlp:
    """Gate and up are packed, and their copies freed, before down is read."""
    gate, up, down = mlp
    units, own = _units(load, down)
    gate_up = load.pack(gate.rows(own).columns(), up.rows(own).columns())
    return Mlp(gate_up, load.pack(load.inputs(down, own)), units)


def _shard(load: Loader, mlp: Three) -> tuple[Weight, Weight, Weight]:
    gate, up, down = mlp
    _, own = _units(load, down)
    return gate.rows(own).columns(), up.rows(own).columns(), load.inputs(down, own)


def _units(load: Loader, down: Stored) -> tuple[int, Index]:
    """With act-order, down's permutation moves into the rows of gate and up, where it costs nothing."""
    share = load.share(down.weight.columns, "MLP units", UNIT)
    return len(share), down.sorted_columns(span(share))


def _stack(name: str, experts: list[Weight]) -> Weight:
    kinds = {weight.kind for weight in experts}
    if len(kinds) > 1:
        raise CandelabraError(f"the experts of {name} mix {' and '.join(sorted(kinds))} weights")
    return stack(experts)


def _plain(router: Stored) -> Weight:
    """A few tools quantize the router. It is small, and routing is where rounding the input hurts most."""
    weight = router.columns()
    if weight.kind == "plain":
        return weight
    return Weight("plain", weight.dequantize().half(), perm=weight.perm, bias=weight.bias)
