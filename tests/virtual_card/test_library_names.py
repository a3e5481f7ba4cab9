"""Every name that the package takes from torch and CuPy is one that they have."""

from testkit.virtual_card import PYTHON, ROOT, Cards
from tests.virtual_card.harness import run

INVENTED = """
import torch.nn.functional as F

def lazily():
    from cupy.cuda.driver import get_build_version
    from cupy.cuda import nccl
    import torch
    return nccl.NCCL_BFLOAT16, nccl.NCCL_FLOAT8, torch.cuda.no_such_function(), F.silu, F.no_such_op
"""


def resolve(folder):
    result = run(Cards(), PYTHON, "-m", "testkit.library_names", folder)
    assert result.returncode == 0, result.stderr
    found = {"ok": set(), "MISSING": set()}
    for line in result.stdout.splitlines():
        state, name, _ = line.split(maxsplit=2)
        found[state].add(name)
    return found


def test_the_package():
    found = resolve(ROOT / "candelabra")
    assert found["MISSING"] == set()
    lazy = "cupy.cuda.driver.launchKernel", "cupy.cuda.nccl.NCCL_SUM", "torch._C._cuda_getCurrentRawStream"
    assert found["ok"].issuperset(lazy)


def test_invented_names_are_found(tmp_path):
    (tmp_path / "invented.py").write_text(INVENTED)
    assert resolve(tmp_path)["MISSING"] == {
        "cupy.cuda.driver.get_build_version",  # `driver` is an attribute of `cupy.cuda`, and no module in it
        "cupy.cuda.nccl.NCCL_FLOAT8",
        "torch.cuda.no_such_function",
        "torch.nn.functional.no_such_op",
    }
