"""One rank's shard of a mixture of experts. Every rank holds the whole router and a slice of every expert."""

from collections.abc import Iterable

from candelabra.errors import CandelabraError
from candelabra.models.layers.mlp import StoredMlp, load_mlp, own_units, pack_mlp, read_mlp
from candelabra.models.specs.layer import MoeSpec
from candelabra.models.weights.loader import Loader
from candelabra.models.weights.stored import Stored, stack
from candelabra.ops.operands import Mlp, Moe
from candelabra.ops.weight import Weight


def load_moe(load: Loader, layer: str, spec: MoeSpec) -> Moe:
    name, hidden = f"{layer}.{spec.name}", load.config.hidden
    routers = [load.source.matrix(f"{name}.{spec.router}", spec.experts, hidden)]
    shared = None
    if spec.shared_expert:
        routers.append(load.source.matrix(f"{name}.shared_expert_gate", 1, hidden))
        shared = load_mlp(load, layer, spec.shared_expert, "shared_expert")
    router = load.pack(*(_unquantized(stored) for stored in routers))
    experts = _load_experts(load, layer, spec)
    return Moe(router, experts, spec.experts, spec.top_k, spec.renormalize, shared)


def _load_experts(load: Loader, layer: str, spec: MoeSpec) -> Mlp:
    """As one stack where they are alike, which is many times faster; else one by one."""
    stacks = _read_stacks(load, layer, spec)
    if stacks is None:
        experts = (read_mlp(load, layer, spec.expert(i)) for i in range(spec.experts))
    elif any(stored.groups is not None for stored in stacks):  # with act-order, each has its own permutation
        gates, ups, downs = (stored.fetched() for stored in stacks)
        experts = (StoredMlp(gates.expert(i), ups.expert(i), downs.expert(i)) for i in range(spec.experts))
    else:
        return pack_mlp(load, stacks)
    return _pack_one_by_one(load, f"{layer}.{spec.name}", experts)


def _read_stacks(load: Loader, layer: str, spec: MoeSpec) -> StoredMlp | None:
    name, width, hidden = f"{layer}.{spec.name}", spec.width, load.config.hidden
    if load.source.has(f"{name}.{spec.stacked_gate_up}"):
        gate_up = load.source.matrix(f"{name}.{spec.stacked_gate_up}", spec.experts, 2 * width, hidden)
        down = load.source.matrix(f"{name}.{spec.stacked_down}", spec.experts, hidden, width)
        return StoredMlp(gate_up.rows(slice(width)), gate_up.rows(slice(width, None)), down)
    try:
        return read_mlp(load, layer, spec.expert("*"), spec.experts)
    except CandelabraError:
        return None  # they differ in format, or one is at fault and reading it alone will name it


def _pack_one_by_one(load: Loader, name: str, experts: Iterable[StoredMlp]) -> Mlp:
    gates, ups, downs = [], [], []
    for expert in experts:
        _, units = own_units(load, expert)
        gates.append(expert.gate.rows(units).columns())
        ups.append(expert.up.rows(units).columns())
        downs.append(load.inputs(expert.down, units))
    gate, up, down = _stack(name, gates), _stack(name, ups), _stack(name, downs)
    return Mlp(load.pack(gate, up, roles="gate_up"), load.pack(down, roles="down"), gate.rows)


def _stack(name: str, experts: list[Weight]) -> Weight:
    kinds = {weight.kind for weight in experts}
    if len(kinds) > 1:
        raise CandelabraError(f"the experts of {name} mix {' and '.join(sorted(kinds))} weights")
    return stack(experts)


def _unquantized(router: Stored) -> Weight:
    """A few tools quantize the router. It is small, and routing is where rounding the input hurts most."""
    weight = router.columns()
    if weight.kind == "plain":
        return weight
    return Weight("plain", weight.dequantize().half(), perm=weight.perm, bias=weight.bias)
