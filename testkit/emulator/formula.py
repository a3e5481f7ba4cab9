"""Translate an instruction that works lane by lane into a C++ function over the whole warp."""

from typing import NamedTuple

from testkit.emulator.opcode import is_integer, width

FORMATS = {"f16": "F16", "bf16": "BF16", "e4m3": "E4M3", "e5m2": "E5M2"}
HOST_ROUNDING = {"rz": "FE_TOWARDZERO", "rm": "FE_DOWNWARD", "rp": "FE_UPWARD"}


class Formula(NamedTuple):
    """Inputs are called a, b, c, d in the expressions. 16-bit floats arrive and leave as f32."""

    outputs: tuple[tuple[str, str], ...]  # PTX type, C++ expression
    inputs: tuple[str, ...]  # PTX types
    rounding: str | None = None
    halves: bool = False  # computed on both halves of each register


def formula(kind, expression, *inputs, rounding=None):
    return Formula(((kind, expression),), inputs, rounding)


def cpp_type(kind):
    if is_integer(kind):
        return kind.replace("b", "u")
    return {"pred": "u32", "f64": "f64"}.get(kind, "f32")


def translate(formula, wide):
    """The function's body. `wide` says which operands are 64-bit registers, whatever their type says."""
    body = _on_halves(formula) if formula.halves else _on_lanes(formula, wide)
    if mode := HOST_ROUNDING.get(formula.rounding):
        fence = 'asm volatile("" ::: "memory");'  # keeps the arithmetic between the two calls
        body = [f"fesetround({mode});", fence, *body, fence, "fesetround(FE_TONEAREST);"]
    return "\n".join(body)


def _on_lanes(formula, wide):
    storage = ["u64" if is_wide else "u32" for is_wide in wide]
    before, loop, after = [], [], []
    for index, (name, kind) in enumerate(zip("abcd", formula.inputs, strict=False), len(formula.outputs)):
        before.append(f"auto* in{index} = warp.lanes<{storage[index]}>(ins.operands[{index}]);")
        loop.append(f"{cpp_type(kind)} {name} = {_read(kind, f'in{index}[lane]')};")
    for index, (kind, expression) in enumerate(formula.outputs):
        before.append(f"{storage[index]} spare{index}[LANES];")
        before.append(f"auto* out{index} = warp.output(ins.operands[{index}], spare{index});")
        loop.append(f"out{index}[lane] = {_write(kind, expression)};")
        after.append(f"warp.commit(ins.operands[{index}], spare{index});")
    return [*before, "#pragma GCC ivdep", "for (int lane = 0; lane < LANES; lane++) {", *loop, "}", *after]


def _on_halves(formula):
    ((kind, expression),) = formula.outputs
    form, before, loop = FORMATS[kind.removesuffix("x2")], [], []
    for index, name in enumerate("abcd"[: len(formula.inputs)], 1):
        before.append(
            f"f32 in{index}[64]; unpack<{form}>(warp.lanes<u32>(ins.operands[{index}]), in{index});"
        )
        loop.append(f"f32 {name} = in{index}[half];")
    return [
        *before,
        "f32 out[64]; u32 spare[LANES];",
        "for (int half = 0; half < 64; half++) {",
        *loop,
        f"out[half] = {expression}; }}",
        f"pack<{form}>(out, warp.output(ins.operands[0], spare));",
        "warp.commit(ins.operands[0], spare);",
    ]


def _read(kind, stored):
    if kind in FORMATS:
        return f"{FORMATS[kind]}::decode({stored})"
    if kind == "pred":
        return f"{stored} & 1"
    return stored if is_integer(kind) else f"as_f{width(kind)}({stored})"


def _write(kind, expression):
    if kind in FORMATS:
        return f"{FORMATS[kind]}::encode({expression})"
    value = f"{cpp_type(kind)}({expression})"
    return value if is_integer(kind) or kind == "pred" else f"bits({value})"
