"""What `Nccl` tells the library before it starts. Its collectives are tried by `check --run`."""

import json

from testkit.virtual_card import Cards
from tests.virtual_card.harness import run_python

SOURCE = """
    import json, os, pathlib
    from candelabra.comm.nccl import Nccl
    from candelabra.daemon.platforms.libraries import open_gpu

    class Notes(dict):
        own_host, put = "127.0.0.1", dict.__setitem__

    open_gpu(0)
    notes = Notes()
    Nccl(notes if os.environ["ON_RAY"] == "True" else pathlib.Path(), 0, 1, 0)
    print(json.dumps({name: value for name, value in os.environ.items() if name.startswith("NCCL")}))
    print(list(map(len, notes.values())))
"""
DEFAULTS = {"NCCL_SOCKET_IFNAME": "=lo", "NCCL_RAS_ENABLE": "0", "NCCL_CUMEM_HOST_ENABLE": "0"}


def test_on_one_machine_a_users_settings_stay_unless_they_would_break_graphs():
    given = {"NCCL_RAS_ENABLE": "1", "NCCL_GRAPH_MIXING_SUPPORT": "0"}
    settings, _ = run_python(Cards(), SOURCE, ON_RAY=False, **given)
    assert json.loads(settings) == DEFAULTS | {"NCCL_RAS_ENABLE": "1"}


def test_between_machines_the_id_goes_by_the_main_process_and_nccl_listens_beside_ray():
    settings, id_lengths = run_python(Cards(), SOURCE, ON_RAY=True)
    assert json.loads(settings) == DEFAULTS
    assert id_lengths == "[128]"
