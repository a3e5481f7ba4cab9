"""The forms of `cvt`."""

from testkit.emulator.errors import EmulatorError
from testkit.emulator.formula import FORMATS, formula
from testkit.emulator.opcode import is_integer, width

TO_WHOLE = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}


def convert(op):
    if len(op.types) != 2:
        raise EmulatorError("unknown form of cvt")
    target, source = op.types
    if target.endswith("x2"):
        return _to_pair(op, target, source)
    if target == "tf32":
        op.need("rna")
        return formula("b32", "a != a ? 0x7fffe000 : (bits(a) + 0x1000) & ~0x1fff", source)
    if is_integer(source) and is_integer(target):
        return _between_integers(op, target, source)

    value = "flush(a)" if (flush := op.take("ftz")) and source == "f32" else "a"
    if whole := op.take(*TO_WHOLE):
        value = f"__builtin_{TO_WHOLE[whole]}{'' if source == 'f64' else 'f'}({value})"
    if is_integer(target):
        op.take("sat")  # always implied
        return formula(target, f"to_integer<{target}>({value})", source)
    if target in FORMATS:
        if source == "f64" or is_integer(source):
            value = f"round_to_odd({value})"
        return formula("b16", _encoder(op, target).format(value), source)
    value = f"{target}({value})"
    if op.take("sat"):
        value = f"unit_clamp({value})"
    if flush and target == "f32":
        value = f"flush({value})"
    return formula(target, value, source, rounding=op.take("rn", "rz", "rm", "rp"))


def _between_integers(op, target, source):
    if not op.take("sat"):
        return formula(target, "a", source)
    bits = width(target) - (target[0] == "s")
    low = f"-(s128(1) << {bits})" if target[0] == "s" else "0"
    return formula(target, f"clamp<s128>(a, {low}, (s128(1) << {bits}) - 1)", source)


def _to_pair(op, target, source):
    """From two f32, of which the first goes to the upper half, or from another pair."""
    encode, half = _encoder(op, target.removesuffix("x2")), width(target) // 2
    if source == "f32":
        high, low, inputs = "a", "b", ["f32", "f32"]
    else:
        decode = FORMATS[source.removesuffix("x2")] + "::decode"
        high, low, inputs = f"{decode}(a >> {width(source) // 2})", f"{decode}(a)", [f"b{width(source)}"]
    return formula(f"b{width(target)}", f"{encode.format(high)} << {half} | {encode.format(low)}", *inputs)


def _encoder(op, kind):
    """A template for the expression that gives an f32's code in a narrower format."""
    value = "{0}"
    if op.take("relu"):
        value = "({0} < 0 ? 0 : {0})"
    if op.take("sat"):
        value = "unit_clamp({0})"
    rounding = op.take("rn", "rz", "rm", "rp") or "rn"
    return f"{FORMATS[kind]}::encode({value}, {rounding.upper()}, {int(bool(op.take('satfinite')))})"
