"""`Nccl` through the real CuPy, down to a libnccl that only prints what it is asked to do."""

import ctypes
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import psutil
import pytest
import torch

from candelabra.comm.nccl import Nccl
from candelabra.errors import CandelabraError
from candelabra.settings import Settings
from tests.daemon.emulated import EmulatedCard, EmulatedPlatform

LIBNCCL = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#define SAY(...) (printf(__VA_ARGS__), fflush(stdout), 0)
struct Id { char bytes[128]; };
extern "C" {
const char* ncclGetErrorString(int) { return "unhandled system error"; }
int ncclGetVersion(int* version) { *version = 23007; return 0; }
int ncclGetUniqueId(Id* id) {
    memset(id, 0, sizeof *id);
    id->bytes[127] = -3;
    return SAY("listen on %s, monitor %s\n", getenv("NCCL_SOCKET_IFNAME"), getenv("NCCL_RAS_ENABLE"));
}
int ncclCommInitRankConfig(long* comm, int size, Id id, int rank, void*) {
    *comm = 50 + rank;
    return rank == 2 ? 2 : SAY("rank %d of %d, id %d\n", rank, size, id.bytes[127]);
}
int ncclAllReduce(char* from, char* to, size_t count, int type, int op, long comm, long stream) {
    if (comm == 51) return 2;
    return SAY("%ld on %ld: reduce %zu of type %d, op %d, at %td\n",
               comm, stream, count, type, op, from - to);
}
int ncclAllGather(char* from, char* to, size_t count, int type, long comm, long stream) {
    return SAY("%ld on %ld: gather %zu of type %d, at %td\n", comm, stream, count, type, from - to);
}
"""
UNUSED = (
    "Bcast Broadcast CommAbort CommCount CommCuDevice CommDestroy CommGetAsyncError CommInitAll CommSplit"
)
UNUSED += " CommUserRank GroupEnd GroupStart Recv Reduce ReduceScatter Send"


def drive(folder):
    """Runs in its own process, since a process can load only one libnccl."""
    ctypes.CDLL(f"{folder}/libnccl.so.2")
    streams = iter(range(70, 80))
    with patch.object(torch._C, "_cuda_getCurrentRawStream", lambda gpu: next(streams), create=True):
        first, second = (Nccl(Path(folder), rank, 3, gpu=rank) for rank in range(2))
        for dtype in torch.float32, torch.float16, torch.bfloat16:
            first.all_reduce(torch.zeros(3, 5, dtype=dtype))
        second.all_gather(torch.zeros(3, 2, 5))
        for failing in lambda: Nccl(Path(folder), 2, 3, gpu=6), lambda: second.all_reduce(torch.zeros(1)):
            try:
                failing()
            except CandelabraError as error:
                print(str(error).split(". ")[0])
    print("host memory:", os.environ.get("NCCL_CUMEM_HOST_ENABLE"))


def test_what_reaches_nccl(tmp_path):
    source = LIBNCCL + "".join(f"int nccl{name}() {{ return 0; }}" for name in UNUSED.split()) + "}"
    command = ["g++", "-shared", "-fPIC", "-Wl,-soname,libnccl.so.2", "-x", "c++", "-", "-o", "libnccl.so.2"]
    subprocess.run(command, input=source, text=True, cwd=tmp_path, check=True)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NCCL")}
    output = subprocess.check_output(
        [sys.executable, "-uc", f"from tests.comm.test_nccl import drive; drive({str(tmp_path)!r})"],
        cwd=Path(__file__).parents[2],
        env=environment | {"NCCL_RAS_ENABLE": "the user's"},
        text=True,
    )
    # The numbers of the types and of the sum are those of nccl.h.
    assert output.splitlines() == [
        "listen on =lo, monitor the user's",
        "rank 0 of 3, id -3",
        "rank 1 of 3, id -3",
        "50 on 70: reduce 15 of type 7, op 0, at 0",
        "50 on 71: reduce 15 of type 6, op 0, at 0",
        "50 on 72: reduce 15 of type 9, op 0, at 0",
        "51 on 73: gather 40 of type 1, at 40",
        "NCCL failed on GPU 6: NCCL_ERROR_SYSTEM_ERROR: unhandled system error",
        "NCCL failed on GPU 1: NCCL_ERROR_SYSTEM_ERROR: unhandled system error",
        "host memory: None",
    ]


def test_between_machines_the_id_goes_by_the_board_and_nccl_listens_beside_ray(monkeypatch):
    notes, joined = {}, []
    board = SimpleNamespace(own_host="10.0.0.7", put=notes.__setitem__, get=notes.__getitem__)
    library = MagicMock(get_unique_id=iter([b"one", b"another"]).__next__)
    library.NcclCommunicator = lambda *arguments: joined.append(arguments)
    interfaces = {f"eth{n}": [SimpleNamespace(address=f"10.0.0.{n}")] for n in (6, 7)}
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: interfaces)
    monkeypatch.setitem(sys.modules, "cupy.cuda", SimpleNamespace(nccl=library))
    for rank in range(2):
        Nccl(board, rank, 2, gpu=0)
    assert joined == [(2, b"one", 0), (2, b"one", 1)]
    assert os.environ["NCCL_SOCKET_IFNAME"] == "=eth7"
    assert os.environ["NCCL_CUMEM_HOST_ENABLE"] == "0"


def test_without_the_library_the_error_says_where_it_comes_from(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setitem(sys.modules, "cupy.cuda", SimpleNamespace(nccl=SimpleNamespace(available=False)))
    with pytest.raises(CandelabraError, match="reinstall torch, or use one GPU"):
        Nccl(tmp_path, 0, 2, gpu=0)


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_an_old_card_and_a_new_one_must_add_in_one_type(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    settings = Settings(model="", cpu=False, devices=(0, 1), dtype=dtype)
    platforms = [EmulatedPlatform(settings, rank, EmulatedCard(arch)) for rank, arch in enumerate([75, 86])]
    with ThreadPoolExecutor(2) as pool:
        joining = [pool.submit(platform.connect, tmp_path) for platform in platforms]
    for rank, group in enumerate(joining):
        if dtype:
            assert group.result().rank == rank
        else:
            with pytest.raises(CandelabraError, match="give --dtype float16"):
                group.result()
