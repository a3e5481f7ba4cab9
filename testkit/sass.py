"""Read a kernel's machine code: its instructions, its loop of mmas, and what comes before its wait."""

import re
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

ACCESSES = "LD", "LDG", "LDGSTS", "ST", "STG", "ATOM", "ATOMG", "RED", "REDG"  # of global memory, or any


class Instruction(NamedTuple):
    name: str  # such as LDG
    text: str
    target: int | None  # the index of the instruction that it may branch to

    @property
    def may_be_skipped(self) -> bool:
        return self.text.startswith("@") or bool(re.match(r"BRA\S* [!~]?U?[PR]", self.text))


def disassemble(cubin: bytes, kernel: str) -> list[Instruction]:
    [program] = (
        file.locate() for file in metadata.files("nvidia-cuda-nvdisasm") or () if file.stem == "nvdisasm"
    )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        listing = subprocess.check_output([program, "--print-code", path], text=True)
    section = listing.partition(f"\n.text.{kernel}:")[2].partition("\n//-----")[0]
    texts, labels = [], {}
    for label, text in re.findall(r"^(\.L_x_\d+):|/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", section, re.M):
        if label:
            labels[label] = len(texts)
        else:
            texts.append(text)

    def parse(text: str) -> Instruction:
        name, label = re.findall(r"^(?:@\S+ +)?(\w+)", text)[0], re.search(r"`\((\.L_x_\d+)\)", text)
        return Instruction(name, text, labels[label[1]] if label and name == "BRA" else None)

    return list(map(parse, texts))


def mma_loop(code: list[Instruction]) -> list[Instruction]:
    """The shortest loop that has an mma, with all its branches."""
    loops = (code[each.target : end + 1] for end, each in enumerate(code) if each.target is not None)
    return min((loop for loop in loops if count_mmas(loop)), key=len)


def count_mmas(code: list[Instruction]) -> int:
    return sum(each.name == "HMMA" for each in code)


def early_accesses(code: list[Instruction]) -> list[str]:
    """The exits, and the accesses to anything but weights, that a thread can come to before the wait."""
    seen, pending = set(), [0]
    while pending:
        index = pending.pop()
        each = code[index]
        if index in seen or (each.name == "ACQBULK" and not each.may_be_skipped):
            continue
        seen.add(index)
        pending += [each.target] if each.target is not None else []
        pending += [index + 1] if each.name not in ("BRA", "EXIT") or each.may_be_skipped else []
    early = (code[index] for index in sorted(seen))
    return [each.text for each in early if each.name in (*ACCESSES, "EXIT") and "CONSTANT" not in each.text]
