import numpy
import pytest
import torch

from candelabra.errors import CandelabraError
from candelabra.ops.cuda.compiler import Variant
from candelabra.ops.cuda.driver import AbsentGpu
from candelabra.ops.cuda.launcher import Kernel, Launcher
from testkit.emulator import Emulator

SOURCE = """
extern "C" __global__ void echo(double* out, bool flag, long long big, short small, float single,
                                const int* maybe, int negative, double precise, unsigned high) {
    double values[] = {(double)flag, (double)big, (double)small, single, maybe ? *maybe : -1.0,
                       (double)negative, precise, (double)high, EXTRA};
    for (int i = 0; i < 9; i++) out[i] = values[i];
}
extern "C" __global__ void by_value(float2 pair) {}
"""
ARGS = [True, -(2**40), -3, 1.5, None, -(2**31), 0.1, 2**32 - 1]
ECHO = [1, -(2**40), -3, 1.5, -1, -(2**31), 0.1, 2**32 - 1]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("kernels") / "echo.cu"
    path.write_text(SOURCE)
    return str(path)


@pytest.fixture(params=[86, 120])
def launch(request):
    return Launcher(Emulator(request.param))


@pytest.fixture
def echo(launch, file):
    def echo(args=ARGS, extra=0, grid=1, shared=0):
        out = launch.device.upload(torch.zeros(9, dtype=torch.float64))
        launch(file, "echo", {"EXTRA": extra}, grid, (1, 1), out, *args, shared=shared)
        return out.tolist()

    return echo


def replaced(index, value):
    return [*ARGS[:index], value, *ARGS[index + 1 :]]


def test_arguments_arrive_as_their_parameters_declare(launch, echo):
    assert echo() == [*ECHO, 0]
    assert echo(extra=4)[8] == 4
    assert echo(replaced(3, 2))[3] == 2.0
    assert echo(replaced(5, numpy.int32(-7)))[5] == -7
    assert echo(replaced(4, launch.device.upload(torch.arange(9, dtype=torch.int32))[6:]))[4] == 6


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (ARGS[:-1], "takes 9 arguments, not 8"),
        (replaced(5, 1.0), "argument 6 has type float, but its parameter is u32"),
        (replaced(5, None), "argument 6 has type NoneType"),
        (replaced(6, torch.zeros(1)), "argument 7 has type Tensor, but its parameter is f64"),
        (replaced(5, 2**32), "too large"),
        (replaced(5, -(2**31) - 1), "too large"),
        (replaced(3, 1e39), "too large"),
        (replaced(4, torch.zeros(1)), "argument 5 is not in the memory of emulated"),
        (replaced(4, torch.zeros(1, device="meta")), "argument 5 is not in the memory of emulated"),
    ],
)
def test_wrong_arguments(echo, args, message):
    with pytest.raises(CandelabraError, match=message):
        echo(args)


@pytest.mark.parametrize(
    ("name", "message"), [("ecko", "found: echo, by_value"), ("by_value", "struct by value")]
)
def test_kernels_that_cannot_be_launched(launch, file, name, message):
    with pytest.raises(CandelabraError, match=message):
        launch(file, name, {"EXTRA": 0}, 1, 1)


def test_an_empty_grid_launches_nothing(echo):
    assert echo(grid=(4, 0)) == [0] * 9


def test_warm_up_loads_what_a_dry_run_collects_and_nothing_compiles_later(launch, echo, file):
    with launch.dry() as kernels:
        assert launch.is_dry
        assert echo(extra=4) == [0] * 9
    assert kernels == [Kernel(Variant(file, (("EXTRA", 4),)), "echo")]
    launch.load(kernels)
    launch.freeze()
    assert echo(extra=4) == [*ECHO, 4]
    with pytest.raises(CandelabraError, match=r"echo \(echo.cu EXTRA=5\) was not loaded during warm-up"):
        echo(extra=5)


def test_an_absent_card_collects_kernels_and_knows_its_shared_memory(file):
    launch = Launcher(AbsentGpu(75))
    huge = launch.device.empty([2**40], torch.float64)
    with launch.dry() as kernels:
        launch(file, "echo", {"EXTRA": 0}, 1, 1, huge, *ARGS, shared=64 * 1024)
        with pytest.raises(CandelabraError, match="assumed GPU has 65536"):
            launch(file, "echo", {"EXTRA": 1}, 1, 1, huge, *ARGS, shared=64 * 1024 + 1)
    assert len(kernels) == 1
    with pytest.raises(CandelabraError, match="cannot run echo"):
        launch(file, "echo", {"EXTRA": 0}, 1, 1, huge, *ARGS)
    with pytest.raises(CandelabraError, match="sm_61 is not a known architecture"):
        AbsentGpu(61)
