"""`scripts/setup` under a driver, with a pip that only notes what it is asked."""

import shutil
import sys

import pytest

from candelabra.cards import CUDA
from testkit.virtual_card import ROOT, Cards
from tests.virtual_card.harness import run, run_python, torch_cuda

PIP = """#!/bin/sh
[ "$1" != list ] || exec printf '%s\\n' numpy==2 torch==2 nvidia-nccl-cu12==2 ray==2 $(cat .venv/cupy)
echo "$@"
"""
TO_12 = "install --quiet --editable .[cuda12] torch==2.10.0"
TO_13 = "install --quiet --editable .[cuda13] torch===2.13.0"
NO_TORCH = "uninstall --quiet --yes torch nvidia-nccl-cu12"
NO_CUPY = "uninstall --quiet --yes"


@pytest.fixture
def setup(tmp_path):
    for name in "scripts", "candelabra":
        shutil.copytree(ROOT / name, tmp_path / name)
    for name in "pyproject.toml", "CMakeLists.txt":
        shutil.copy(ROOT / name, tmp_path)
    programs = tmp_path / ".venv/bin"
    programs.mkdir(parents=True)
    (programs / "python").symlink_to(sys.executable)
    (programs / "pip").write_text(PIP)
    (programs / "pip").chmod(0o755)

    def lines(cards, torch, *cupy):
        """With a torch for that CUDA installed, and CuPy for those major versions."""
        version = tmp_path / ".venv/lib/python3/site-packages/torch/version.py"
        version.parent.mkdir(parents=True, exist_ok=True)
        version.write_text(f"cuda: Optional[str] = {torch!r}\n")
        (tmp_path / ".venv/cupy").write_text(" ".join(f"cupy-cuda{major}x==14" for major in cupy))
        result = run(cards, tmp_path / "scripts/setup")
        assert result.returncode == 0, result.stderr
        return [line for line in result.stderr.splitlines() if not line.startswith("Installing")]

    return lines


def test_wheels_are_replaced_only_when_they_no_longer_serve(setup):
    old, new = (Cards(archs=(120,), driver=driver) for driver in (12080, 13000))
    assert setup(old, None) == [NO_TORCH, TO_12]
    [warning] = setup(Cards(archs=(120,), start_error=803), "12.8", 12)  # updated, and not yet rebooted
    assert "needs a reboot" in warning
    assert setup(new, "12.8", 12) == []
    assert setup(Cards(archs=(103,)), "12.8", 12) == [NO_TORCH, f"{NO_CUPY} cupy-cuda12x", TO_13]
    assert setup(Cards(archs=()), "13.0", 13) == []
    assert setup(old, "13.0", 13) == [NO_TORCH, f"{NO_CUPY} cupy-cuda13x", TO_12]


def test_two_builds_of_cupy_are_both_removed(setup):
    assert setup(Cards(), "12.6", 12, 13) == [f"{NO_CUPY} cupy-cuda12x cupy-cuda13x", TO_12]


def test_the_wheels_serve_each_card_that_they_are_chosen_for():
    """Jetson boards have numbers of their own, and wheels that are not on PyPI."""
    archs = [
        arch for arch in (70, 75, 80, 86, 89, 90, 100, 103, 120, 121) if arch in CUDA[torch_cuda()].archs
    ]
    source = f"""
        from candelabra.daemon.platforms.libraries import open_gpu
        print([open_gpu(number).arch for number in range({len(archs)})])
    """
    assert run_python(Cards(archs=tuple(archs), driver=1000 * torch_cuda()), source) == [str(archs)]


def test_kernels_are_compiled_by_the_nvrtc_of_torchs_cuda():
    source = """
        from candelabra.ops.cuda.compiler import Variant, compile_variant
        print(compile_variant(Variant("matmul_extras.cu", (("BF16", True),)), 86).ptx)
    """
    assert any(f"release {torch_cuda()}." in line for line in run_python(Cards(), source))
