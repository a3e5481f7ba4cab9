"""`Gpu` through the real CuPy, down to a libcuda that only prints what it is asked to do."""

import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import torch

from candelabra.daemon.gpu import GpuPlatform
from candelabra.errors import CandelabraError
from candelabra.ops.cuda.driver import AbsentGpu, Gpu, find_card
from candelabra.ops.cuda.launcher import Launcher
from candelabra.settings import Settings

KERNEL = 'extern "C" __global__ void scale(bool flag, float* x, int count, float factor, const int* maybe) {}'

LIBCUDA = r"""
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#define SAY(...) (printf(__VA_ARGS__), fflush(stdout), 0)
typedef unsigned U;
extern "C" {
int cuGetProcAddress_v2(const char* name, void** function, int, unsigned long long, int* status) {
    *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
    if (status) *status = !*function;
    return 0;
}
int cuGetErrorName(int, const char** text) { *text = "CUDA_ERROR_NOT_FOUND"; return 0; }
int cuGetErrorString(int, const char** text) { *text = "named symbol not found"; return 0; }
int cuInit(U) { return atoi(getenv("STATUS")); }
int cuDriverGetVersion(int* version) { *version = 12040; return 0; }
int cuDeviceGetCount(int* count) { *count = 2; return 0; }
int cuDeviceGet(int* device, int index) { *device = 40 + index; return 0; }
int cuDeviceGetName(char* name, int size, int device) { snprintf(name, size, "card %d", device); return 0; }
int cuDeviceGetAttribute(int* value, int key, int) { *value = key == 75 ? 8 : 6 * (key == 76); return 0; }
int cuModuleLoadData(long* module, const char* image) { *module = 11; return SAY("load %.3s\n", image + 1); }
int cuModuleGetFunction(long* function, long module, const char* name) {
    *function = module + 1;
    return strcmp(name, "scale") ? 500 : 0;
}
int cuFuncGetAttribute(int* value, int attribute, long) { *value = attribute == 1 ? 1000 : -1; return 0; }
int cuFuncSetAttribute(long function, int attribute, int value) {
    return SAY("function %ld attribute %d = %d\n", function, attribute, value);
}
int cuLaunchKernel(long function, U gx, U gy, U gz, U bx, U by, U bz, U shared, long stream,
                   void** p, long extra) {
    SAY("function %ld <<<(%u %u %u), (%u %u %u), %u, %ld>>> ",
        function, gx, gy, gz, bx, by, bz, shared, stream);
    return SAY("%d %g %d %g %ld %ld\n",
               *(bool*)p[0], **(float**)p[1], *(int*)p[2], *(float*)p[3], *(long*)p[4], extra);
}
}
"""


def drive(folder):
    """Runs in its own process, since a process can load only one libcuda."""
    ctypes.CDLL(f"{folder}/libcuda.so.1")
    for status, index in [(803, 0), (100, 0), (0, 2), (0, 1)]:
        os.environ["STATUS"] = str(status)
        try:
            print(find_card(index))
        except CandelabraError as error:
            print(re.sub(r"\. Check.*?(, or|$)", "", str(error)))
    card = SimpleNamespace(name="card", major=8, minor=6, multi_processor_count=82)
    card.shared_memory_per_block_optin = 101376
    x, streams = torch.tensor([1.0, 2.5]), iter([70, 71])
    with (
        patch.multiple(torch.cuda, set_device=print, get_device_properties={1: card}.get),
        patch("torch.zeros"),
        patch.object(torch._C, "_cuda_getCurrentRawStream", lambda index: next(streams), create=True),
    ):
        launch = Launcher(Gpu(1))
        launch.device.holds = lambda tensor: True
        launch(f"{folder}/scale.cu", "scale", {}, (2, 3, 4), (32, 5), True, x, -7, 1.5, None, shared=60000)
        launch(f"{folder}/scale.cu", "scale", {}, 9, 64, False, x[1:], 8, 2, None)
        try:
            launch(f"{folder}/scale.cu", "lost", {}, 1, 1)
        except CandelabraError as error:
            print(str(error).split(". ")[0])


def test_what_reaches_the_driver(tmp_path):
    (tmp_path / "scale.cu").write_text(KERNEL + 'extern "C" __global__ void lost() {}')
    command = ["g++", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-x", "c++", "-", "-o", "libcuda.so.1"]
    subprocess.run(command, input=LIBCUDA, text=True, cwd=tmp_path, check=True)
    output = subprocess.check_output(
        [sys.executable, "-uc", f"from {__name__} import drive; drive({str(tmp_path)!r})"],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        text=True,
    )
    assert output.splitlines() == [
        "the NVIDIA driver does not start (error 803: named symbol not found)",
        "there is no GPU 0: the driver shows 0 run with --cpu",
        "there is no GPU 2: the driver shows 2 choose --d from 0,1",
        "Card(name='card 41', arch=86, driver=(12, 4))",
        "1",
        "load ELF",
        "function 12 attribute 8 = 100376",
        "function 12 <<<(2 3 4), (32 5 1), 60000, 70>>> 1 1 -7 1.5 0 0",
        "function 12 <<<(9 1 1), (64 1 1), 0, 71>>> 0 2.5 8 2 0 0",
        "cannot load lost on card (sm_86): CUDA_ERROR_NOT_FOUND: named symbol not found",
    ]


def test_the_cache_leaves_room_for_the_towers_scratch_which_the_driver_shows_as_free(monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    settings, runner = Settings(model="", cpu=False), MagicMock(largest_step=[4])
    platform = GpuPlatform(settings, 0, AbsentGpu(86, size=10 << 30))
    runner.model.tower.scratch_bytes, before = 100 << 20, platform.room(settings)
    platform.warm_up(runner)
    assert before - platform.room(settings) == 100 << 20
