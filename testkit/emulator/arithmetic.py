"""The meaning of every instruction that works lane by lane, as a `Formula`."""

from functools import cache

from testkit.emulator.conversions import convert
from testkit.emulator.errors import EmulatorError
from testkit.emulator.formula import FORMATS, Formula, cpp_type, formula
from testkit.emulator.opcode import Opcode, is_integer, width

# name: number of inputs, expression. F stands for the suffix of the C function.
FLOAT = {
    "add": (2, "a + b"),
    "sub": (2, "a - b"),
    "mul": (2, "a * b"),
    "div": (2, "a / b"),
    "fma": (3, "__builtin_fmaF(a, b, c)"),
    "mad": (3, "__builtin_fmaF(a, b, c)"),
    "neg": (1, "-a"),
    "abs": (1, "__builtin_fabsF(a)"),
    "min": (2, "float_min(a, b)"),
    "max": (2, "float_max(a, b)"),
    "copysign": (2, "__builtin_copysignF(b, a)"),
    "rcp": (1, "1 / a"),
    "sqrt": (1, "__builtin_sqrtF(a)"),
    "rsqrt": (1, "1 / __builtin_sqrtF(a)"),
    "ex2": (1, "__builtin_exp2F(a)"),
    "lg2": (1, "__builtin_log2F(a)"),
    "sin": (1, "__builtin_sinF(a)"),
    "cos": (1, "__builtin_cosF(a)"),
    "tanh": (1, "__builtin_tanhF(a)"),
}
INTEGER = {
    "add": (2, "a + b"),
    "sub": (2, "a - b"),
    "div": (2, "b == 0 ? -1 : b < 0 && b + 1 == 0 ? -a : a / b"),  # neither case may trap on the host
    "rem": (2, "b == 0 ? -1 : b < 0 && b + 1 == 0 ? 0 : a % b"),
    "neg": (1, "-a"),
    "abs": (1, "a < 0 ? -a : a"),
    "min": (2, "a < b ? a : b"),
    "max": (2, "a > b ? a : b"),
    "and": (2, "a & b"),
    "or": (2, "a | b"),
    "xor": (2, "a ^ b"),
    "not": (1, "~a"),
    "cnot": (1, "!a"),
    "brev": (1, "reverse_bits(a)"),
    "sad": (3, "c + (a < b ? b - a : a - b)"),
}
COMPARISONS = {
    "eq": "({a} == {b})",
    "ne": "(({a} < {b}) | ({a} > {b}))",
    "lt": "({a} < {b})",
    "le": "({a} <= {b})",
    "gt": "({a} > {b})",
    "ge": "({a} >= {b})",
    "lo": "({a} < {b})",
    "ls": "({a} <= {b})",
    "hi": "({a} > {b})",
    "hs": "({a} >= {b})",
    "equ": "!(({a} < {b}) | ({a} > {b}))",
    "neu": "({a} != {b})",
    "ltu": "!({a} >= {b})",
    "leu": "!({a} > {b})",
    "gtu": "!({a} <= {b})",
    "geu": "!({a} < {b})",
    "num": "(({a} == {a}) & ({b} == {b}))",
    "nan": "(({a} != {a}) | ({b} != {b}))",
}
FLOAT_CLASSES = {
    "finite": "__builtin_isfinite(a)",
    "infinite": "__builtin_isinf(a) != 0",
    "number": "a == a",
    "notanumber": "a != a",
    "normal": "__builtin_isnormal(a) || a == 0",
    "subnormal": "a != 0 && flush(a) == 0",
}
WINDOWS = {"shared": 1 << 56, "local": 2 << 56, "param": 3 << 56}  # as in machine.h


@cache
def meaning(text, outputs, inputs):
    """The formula of an opcode with so many outputs and inputs, not counting the carry flag."""
    op = Opcode(text)
    result = _meaning(op, outputs, inputs)
    op.finish()
    return result


def _meaning(op, outputs, inputs):
    match op.name:
        case "mov":
            return _move(op, outputs, inputs)
        case "cvt":
            return convert(op)
        case "cvta":  # only shared addresses differ from their generic form
            sign, space = (
                "-" if op.take("to") else "+",
                op.need("global", "shared", "local", "const", "param"),
            )
            return formula(op.type, f"a {sign} {WINDOWS[space] if space == 'shared' else 0}ull", op.type)
        case "selp":
            return formula(op.type, "c ? a : b", op.type, op.type, "pred")
        case "setp" | "set":
            return _compare(op, outputs)
        case "testp":
            return formula("pred", FLOAT_CLASSES[op.need(*FLOAT_CLASSES)], op.type)
        case "dp4a":
            left, right = (f"{kind[0]}8" for kind in op.types)
            products = (f"{left}(a >> {shift}) * {right}(b >> {shift})" for shift in (0, 8, 16, 24))
            return formula("u32", " + ".join(["c", *products]), "u32", "u32", "u32")
    if op.types and (is_integer(op.type) or op.type == "pred"):
        return _integer(op)
    if op.name in FLOAT:
        return _float(op, inputs)
    raise EmulatorError("unknown opcode")


def _move(op, outputs, inputs):
    whole = f"b{width(op.type)}"
    if outputs == inputs == 1:
        kind = op.type if op.type in ("f32", "f64") else whole
        return formula(kind, "a", kind)
    size = width(whole) // max(outputs, inputs)
    if outputs > 1:
        return Formula(tuple((f"b{size}", f"a >> {i * size}") for i in range(outputs)), (whole,))
    parts = (f"{cpp_type(whole)}({name}) << {i * size}" for i, name in enumerate("abcd"[:inputs]))
    return formula(whole, " | ".join(parts), *[f"b{size}"] * inputs)


def _float(op, inputs):
    kind, (arity, expression) = op.type, FLOAT[op.name]
    halves = kind not in ("f32", "f64")
    expression = expression.replace("F", "" if kind == "f64" else "f")
    rounding = op.take("rn") if halves else op.take("rn", "rz", "rm", "rp", "approx", "full")
    if op.name == "div" and rounding == "approx":  # the card multiplies by a reciprocal that may underflow
        expression = "a * flush(1 / b)"
    if op.name in ("min", "max"):
        if inputs == 3:
            arity, expression = 3, f"float_{op.name}({expression}, c)"
        elif op.take("NaN"):
            expression = f"(a != a) | (b != b) ? a + b : {expression}"
    if op.take("sat"):
        expression = f"unit_clamp({expression})"
    if op.take("relu"):
        expression = f"({expression}) < 0 ? 0 : ({expression})"
    if not kind.startswith("f16") and op.take("ftz"):
        flushes = "".join(f"{name} = flush({name}), " for name in "abc"[:arity])
        expression = f"({flushes}flush({expression}))"
    return Formula(((kind, expression),), (kind,) * arity, rounding, halves)


def _integer(op):
    kind, bits = op.type, width(op.type)
    if op.name in ("addc", "subc", "madc") or "cc" in op:
        return _with_carry(op)
    match op.name:
        case "mul" | "mad":
            result, product = _product(op)
            if op.name == "mul":
                return formula(result, product, kind, kind)
            return formula(result, f"({product}) + c", kind, kind, result)
        case "mul24" | "mad24":
            op.need("lo")
            product = "(a << 8 >> 8) * (b << 8 >> 8)"
            return (
                formula(kind, product, kind, kind)
                if op.name == "mul24"
                else formula(kind, f"{product} + c", *[kind] * 3)
            )
        case "shl":
            return formula(kind, "shift_left(a, b)", kind, "u32")
        case "shr":
            return formula(kind, "shift_right(a, b)", kind, "u32")
        case "shf":
            count = "(c & 31)" if op.need("wrap", "clamp") == "wrap" else "(c < 32 ? c : 32)"
            left, right = (count, f"32 - {count}") if op.need("l", "r") == "l" else (f"32 - {count}", count)
            return formula(kind, f"shift_left(b, {left}) | shift_right(a, {right})", kind, kind, "u32")
        case "lop3":
            return formula(kind, "lookup3(a, b, c, d)", *[kind] * 4)
        case "prmt":
            return formula(kind, "permute(a, b, c)", *[kind] * 3)
        case "bfe":
            return formula(kind, "extract_field(a, b, c)", kind, "u8", "u8")
        case "bfi":
            return formula(kind, "insert_field(a, b, c, d)", kind, kind, "u8", "u8")
        case "popc":
            return formula("u32", "__builtin_popcountll(a)", kind)
        case "clz":
            return formula("u32", f"{bits - 1} - highest_bit(a)", kind)
        case "bfind":
            found = "highest_bit(a < 0 ? ~a : a)"
            return formula(
                "u32", f"{found} < 0 ? -1 : {bits - 1} - {found}" if op.take("shiftamt") else found, kind
            )
    if op.name not in INTEGER:
        raise EmulatorError("unknown opcode")
    arity, expression = INTEGER[op.name]
    return formula(kind, expression, *[kind] * arity)


def _product(op):
    """The result's type and expression."""
    kind, bits = op.type, width(op.type)
    double = f"{kind[0]}{2 * bits}"
    return {
        "lo": (kind, "a * b"),
        "hi": (kind, f"{double}(a) * b >> {bits}"),
        "wide": (double, f"{double}(a) * b"),
    }[op.need("lo", "hi", "wide")]


def _with_carry(op):
    """The carry flag is the last input of addc, subc and madc, and the last output of a `.cc`."""
    kind, bits = op.type, width(op.type)
    sign, terms = "-" if op.name.startswith("sub") else "+", ["a", "b"]
    inputs = [kind, kind]
    if op.name.startswith("mad"):
        terms, inputs = [_product(op)[1], "c"], [kind] * 3
    if op.name.endswith("c"):
        terms, inputs = [*terms, "abcd"[len(inputs)]], [*inputs, "pred"]
    total = f" {sign} ".join(f"u{2 * bits}(u{bits}({term}))" for term in terms)
    carry = [("pred", f"({total}) >> {bits} & 1")] if op.take("cc") else []
    return Formula(((kind, total), *carry), tuple(inputs))


def _compare(op, outputs):
    kind, test = op.types[-1], COMPARISONS[op.need(*COMPARISONS)]
    if kind.endswith("x2"):
        decode = FORMATS[kind.removesuffix("x2")] + "::decode"
        tests = [test.format(a=f"{decode}(a >> {shift})", b=f"{decode}(b >> {shift})") for shift in (0, 16)]
        inputs = ("b32", "b32")
    else:
        flush = "flush" if kind == "f32" and op.take("ftz") else ""
        test = test.format(a=f"{flush}(a)", b=f"{flush}(b)")
        tests, inputs = [test, f"!{test}"], (kind, kind)
    if logic := op.take("and", "or", "xor"):
        symbol = {"and": "&", "or": "|", "xor": "^"}[logic]
        tests, inputs = [f"({test} {symbol} c)" for test in tests], (*inputs, "pred")
    if op.name == "setp":
        return Formula(tuple(("pred", test) for test in tests[:outputs]), inputs)
    result = op.types[0]
    if kind.endswith("x2"):
        true = {"f16x2": 0x3C00, "bf16x2": 0x3F80}.get(result, 0xFFFF)
        return formula("b32", f"{tests[0]} * {true}u | {tests[1]} * {true}u << 16", *inputs)
    return formula(result, f"{tests[0]} ? {-1 if is_integer(result) else 1} : 0", *inputs)
