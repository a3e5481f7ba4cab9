"""A kernel's parameters, read from its source and held to what the compiler made of them."""

import re

from candelabra.errors import CandelabraError
from candelabra.ops.structs import Layout, declared_fields


def read_signature(name: str, source: str, ptx: str) -> Layout:
    """`source` includes the headers."""
    entry = re.search(rf"\.entry\s+{re.escape(name)}\s*\(([^)]*)\)", ptx)
    if not entry:
        known = ", ".join(re.findall(r"\.entry\s+(\w+)", ptx)) or "none"
        raise CandelabraError(f'there is no extern "C" kernel {name} (found: {known})')
    source = re.sub(r"//[^\n]*|/\*.*?\*/", "", source, flags=re.DOTALL)

    def find_struct(struct: str) -> Layout:
        start = re.search(rf"\bstruct {re.escape(struct)} {{", source)
        if not start:
            raise TypeError(f"{name} takes a `{struct}`, which is neither a known number nor a struct")
        return Layout(struct, declared_fields(source[start.end() :]), find_struct)

    parameters = re.search(rf"\b{re.escape(name)}\(([^()]*)\)\s*{{", source)
    if not parameters:
        raise TypeError(f"the parameters of {name} are not spelled out in its source")
    signature = Layout(name, _split(parameters[1]), find_struct)
    declared, compiled = [field.size for field in signature.fields], list(map(_size, _split(entry[1])))
    if declared != compiled:
        raise TypeError(f"the parameters of {name} read as {declared} bytes, but compile to {compiled}")
    return signature


def _split(parameters: str) -> list[str]:
    return [parameter for parameter in parameters.split(",") if parameter.strip()]


def _size(parameter: str) -> int:
    """Of `.param .u32 name`, or of a struct, which reads `.param .align 8 .b8 name[72]`."""
    [bits] = re.findall(r"\.[usfb](8|16|32|64)\b", parameter)
    length = re.search(r"\[(\d+)\]", parameter)
    return int(bits) // 8 * (int(length[1]) if length else 1)
