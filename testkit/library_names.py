"""Resolve every name that some source takes from torch and CuPy against the installed libraries.

`python -m testkit.library_names FOLDER` prints each place with `ok` or `MISSING`. It reads the source, so
it also sees imports inside functions, and branches that no test takes.
"""

import ast
import sys
from collections.abc import Iterator
from functools import reduce
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

LIBRARIES = "torch", "cupy", "cupy_backends", "cupyx"


class Name(NamedTuple):
    module: str  # must be importable by this name, which an attribute that holds a module is not
    attributes: tuple[str, ...] = ()

    def __str__(self) -> str:
        return ".".join((self.module, *self.attributes))

    def exists(self) -> bool:
        try:
            module = __import__(self.module, fromlist=self.attributes[:1] or ["__name__"])
            reduce(getattr, self.attributes, module)
        except (ImportError, AttributeError):
            return False
        return True


def names_in(source: str) -> Iterator[tuple[int, Name]]:
    """Each with its line."""
    nodes, bound = list(ast.walk(ast.parse(source))), {}
    for node in nodes:
        for local, taken, imported in _imports(node):
            if imported.module.partition(".")[0] in LIBRARIES:
                bound[local] = taken
                yield node.lineno, imported
    for node in nodes:
        if isinstance(node, ast.Attribute):
            first, *rest = ast.unparse(node).split(".")
            if first in bound and all(map(str.isidentifier, rest)):
                yield node.lineno, Name(bound[first].module, (*bound[first].attributes, *rest))


def _imports(node: ast.AST) -> Iterator[tuple[str, Name, Name]]:
    """The local name, what it then stands for, and what is imported. `import a.b` binds only `a`."""
    if isinstance(node, ast.Import):
        for alias in node.names:
            module = alias.name if alias.asname else alias.name.partition(".")[0]
            yield alias.asname or module, Name(module), Name(alias.name)
    elif isinstance(node, ast.ImportFrom) and node.module:
        for alias in node.names:
            name = Name(node.module, (alias.name,))
            yield alias.asname or alias.name, name, name


def main() -> None:
    import_module("torch")  # first, as in a rank: CuPy finds NCCL only once torch has loaded it
    for path in sorted(Path(sys.argv[1]).rglob("*.py")):
        for line, name in sorted(set(names_in(path.read_text()))):
            print("ok" if name.exists() else "MISSING", name, f"{path}:{line}")


if __name__ == "__main__":
    main()
