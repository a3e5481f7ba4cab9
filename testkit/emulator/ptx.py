"""Parse PTX text into functions, variables and statements."""

import re
import struct
from collections import ChainMap
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import PurePath
from typing import NamedTuple

from testkit.emulator.errors import EmulatorError


@dataclass(eq=False)
class Register:
    wide: bool = False  # 64 bits
    is_predicate: bool = False


@dataclass(eq=False)
class Label:
    targets: list[str] = field(default_factory=list)  # if it names a jump table


@dataclass(eq=False)
class Variable:
    name: str
    space: str
    alignment: int
    size: int | None  # None for dynamic shared memory
    data: bytes = b""


class Address(NamedTuple):
    base: Register | Variable | int
    offset: int


class Negated(NamedTuple):
    register: Register


class Statement(NamedTuple):
    guard: str | None
    opcode: str
    operands: str
    scope: ChainMap
    source: str  # "file:line", then the places where that was inlined

    def __str__(self):
        return " ".join(f"{self.opcode} {self.operands}".split())


@dataclass(eq=False)
class Function:
    name: str
    results: list[Variable]
    parameters: list[Variable]
    attributes: str
    body: list[Statement | Label] = field(default_factory=list)


# In the order in which the scheduler fills them
SPECIAL = {
    name: Register()
    for name in [
        *(f"%{kind}.{axis}" for kind in ("ctaid", "tid", "ntid", "nctaid") for axis in "xyz"),
        "%laneid",
        "%warpid",
        *(f"%lanemask_{relation}" for relation in ("eq", "lt", "le", "gt", "ge")),
    ]
}

NAME = r"[%$\w]+"
TOKEN = re.compile(
    rf"""\s*(?:
        \.loc\s(?P<location>[^\n]*)
      | (?P<ignored>\.(?:file|version|target|address_size)\b[^\n]* | \.pragma[^;]*; | \.section[^}}]*}} | ;)
      | (?P<brace>[{{}}])
      | (?P<label>{NAME})\s*:(?!:)(?:\s*\.branchtargets(?P<targets>[^;]*);)?
      | (?:\.\w+\s+)*\.(?:entry|func)\s*(?:\((?P<results>[^)]*)\))?\s*(?P<function>{NAME})
        \s*(?:\((?P<parameters>[^)]*)\))?(?P<attributes>[^{{;]*)
      | (?P<declaration>\.[^;]*);
      | (?:@(?P<guard>!?{NAME})\s+)?(?P<opcode>[a-z][\w.:]*)(?P<operands>[^;]*);
      | (?P<junk>\S[^\n]*)
    )""",
    re.VERBOSE,
)
CONSTANT_EXPRESSION = re.compile(r"[\s(~]*\d[\da-fx]*[\s)]*((<<|>>|[-+*&|^])[\s(~]*\d[\da-fx]*[\s)]*)+")
VARIABLE = re.compile(
    rf"(?:\.(?:extern|visible|weak)\s+)*\.(?P<space>global|const|shared|local|param)\s*"
    rf"(?:\.align\s+(?P<alignment>\d+)\s*)?\.(?P<kind>[usbf])(?P<bits>\d+)[^\[=]*?"
    rf"\s(?P<name>{NAME})\s*(?:\[(?P<length>\d*)\])?\s*(?:=(?P<values>.*))?",
    re.DOTALL,
)


@lru_cache(maxsize=8)
def parse(text):
    """The module's functions, by name."""
    files = {int(n): PurePath(path).name for n, path in re.findall(r'\.file\s+(\d+)\s+"([^"]*)"', text)}
    module = scope = ChainMap({**SPECIAL, "WARP_SZ": 32})
    functions, function, signature, sources, source = {}, None, {}, {}, "?"
    for token in TOKEN.finditer(re.sub(r"//[^\n]*|/\*.*?\*/", "", text, flags=re.DOTALL)):
        if token["opcode"]:
            function.body.append(Statement(*token.group("guard", "opcode", "operands"), scope, source))
        elif token["location"]:
            place, *callers = re.findall(r"(\d+)\s+(\d+)\s+(\d+)", token["location"])
            chain = [sources.get(caller) or f"{files[int(caller[0])]}:{caller[1]}" for caller in callers]
            source = sources[place] = " in ".join([f"{files[int(place[0])]}:{place[1]}", *chain])
        elif token["brace"] == "{":
            scope = scope.new_child(signature if scope is module else {})
        elif token["brace"]:
            scope = scope.parents if len(scope.maps) > 2 else module
        elif token["label"]:
            scope[token["label"]] = Label(re.findall(NAME, token["targets"] or ""))
            function.body.append(scope[token["label"]])
        elif name := token["function"]:
            results, parameters = (_variables(token[part]) for part in ("results", "parameters"))
            function = module[name] = functions[name] = Function(
                name, results, parameters, token["attributes"]
            )
            signature = {variable.name: variable for variable in results + parameters}
        elif token["declaration"]:
            scope.maps[0].update(_declare(token["declaration"]))
        elif token["junk"]:
            raise EmulatorError(f"cannot parse PTX: {token['junk']}")
    return functions


def operands(statement):
    """Registers, numbers, symbols, `Address`es and `Negated`s; a list for `{a, b}`, `(a, b)` and `a|b`."""
    parts = re.findall(r"[{(][^})]*[})][^,]*|[^,\s][^,]*", statement.operands)
    return [operand(part.strip(), statement.scope) for part in parts]


def operand(text, scope):
    for names in scope.maps:
        if text in names:
            return names[text]
    if CONSTANT_EXPRESSION.fullmatch(text):
        return eval(text)  # numbers and operators only; these bind in Python as they do in C
    if text[0] in "{(" or "|" in text:
        return [operand(part, scope) for part in re.findall(r"[^\s{}(),|]+", text)]
    if text[0] == "[":
        base, _, offset = text[1:-1].partition("+")
        return Address(operand(base.strip(), scope), _number(offset.strip() or "0"))
    if text[0] == "!":
        return Negated(operand(text[1:], scope))
    return Register() if text == "_" else _number(text)


def _number(text):
    """An integer, the bits of an f32, or a float."""
    try:
        if text[:2] in ("0f", "0F"):
            return int(text[2:], 16)
        if text[:2] in ("0d", "0D"):
            return struct.unpack(">d", bytes.fromhex(text[2:]))[0]
        return float(text) if "." in text else int(text.removesuffix("U"), 0)
    except ValueError:
        raise EmulatorError(f"unknown operand {text}") from None


def _declare(text):
    if registers := re.fullmatch(r"\.reg\s*\.(pred|[a-z]+(?:8|16|32|64)(?:x2)?)\s(.*)", text, re.DOTALL):
        wide = registers[1].endswith("64")
        for name, count in re.findall(rf"({NAME})\s*(?:<(\d+)>)?", registers[2]):
            for suffix in range(int(count)) if count else [""]:
                yield f"{name}{suffix}", Register(wide, registers[1] == "pred")
    else:
        variable = _variable(text)
        yield variable.name, variable


def _variables(text):
    return [_variable(part) for part in (text or "").split(",") if part.strip()]


def _variable(text):
    found = VARIABLE.fullmatch(text.strip())
    if not found:
        raise EmulatorError(f"unknown declaration {text.strip()}")
    width, data = int(found["bits"]) // 8, b""
    for value in map(_number, re.findall(r"[^\s{},]+", found["values"] or "")):
        if isinstance(value, float):
            data += struct.pack("d" if width == 8 else "f", value)
        else:
            data += (value % 256**width).to_bytes(width, "little")
    size = (len(data) or None) if found["length"] == "" else width * int(found["length"] or 1)
    return Variable(found["name"], found["space"], int(found["alignment"] or width), size, data)
