"""Compile C++ with g++, and cache it by hash.

The runtime is one library. The rest is one small function per distinct opcode, shared by all kernels, so a
new kernel costs a g++ run only if it brings opcodes that none before it had.
"""

import ctypes
import hashlib
import os
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from candelabra.files import cache_folder
from testkit.emulator.errors import EmulatorError

NATIVE = Path(__file__).parent / "native"
COMMAND = [
    *("g++", "-std=c++17", "-march=native", "-O2", "-ftree-vectorize", "-fvect-cost-model=dynamic"),
    *("-fwrapv", "-fno-strict-aliasing", "-fno-math-errno", "-fno-trapping-math"),
    *("-fPIC", "-shared", "-fno-semantic-interposition", "-pipe", f"-I{NATIVE}"),
]
PREAMBLE = '#include <fenv.h>\n#include "numbers.h"\n'

_addresses: dict[str, int] = {}  # by function body


@cache
def runtime():
    path = _folder() / f"runtime-{_hash(*(file.read_text() for file in sorted(NATIVE.iterdir())))}.so"
    if not path.exists():
        _compile('#include "scheduler.cpp"', ["-O3"], [path])
    return ctypes.CDLL(str(path))


def runtime_handler(name):
    try:
        return _address(runtime(), name)
    except AttributeError:
        raise EmulatorError(f"unknown operation {name}") from None


def generated_handlers(bodies):
    """The address of a function for each body."""
    paths = {body: _folder() / f"op_{_hash(body)}.so" for body in bodies if body not in _addresses}
    missing = {body: path for body, path in paths.items() if not path.exists()}
    if missing:
        functions = (
            f'extern "C" void {path.stem}(const Registers& warp, const Instruction& ins) {{\n{body}\n}}\n'
            for body, path in missing.items()
        )
        _compile(PREAMBLE + "".join(functions), ["-ffp-contract=off"], missing.values())
    for body, path in paths.items():
        _addresses[body] = _address(ctypes.CDLL(str(path)), path.stem)
    return [_addresses[body] for body in bodies]


def _compile(source, flags, paths):
    """Build one library and link it under each of `paths`. A link is atomic, so processes may race."""
    with tempfile.TemporaryDirectory(dir=_folder()) as scratch:
        library = Path(scratch) / "library.so"
        command = [*COMMAND, *flags, "-x", "c++", "-", "-o", library]
        result = subprocess.run(command, input=source, text=True, capture_output=True, check=False)
        if result.returncode:
            raise EmulatorError(f"g++ failed:\n{result.stderr[:4000]}")
        for path in paths:
            with suppress(FileExistsError):
                os.link(library, path)


@cache
def _folder():
    """One per compiler, CPU and version of the headers that every function includes."""
    target = subprocess.check_output(
        ["g++", "-march=native", "-dM", "-E", "-x", "c++", os.devnull], text=True
    )
    headers = ((NATIVE / name).read_text() for name in ("registers.h", "numbers.h"))
    folder = cache_folder() / "emulator" / _hash(*sorted(target.splitlines()), *COMMAND[:-1], *headers)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _hash(*texts):
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:20]


def _address(library, name):
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value
