import logging
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from hypothesis import settings

SHARED = Path(__file__).parents[2] / "shared"

torch.set_num_threads(1)  # its pool spins, and the servers under test need the cores
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def resolver_in_this_process():
    """Tests read thousands of configs, and transformers is imported here anyway. Servers use the real way."""

    def resolve(folder, files, entry):
        from candelabra.pretrained import resolver

        # Its warnings may quote half a surrogate pair, which pytest's workers cannot report.
        logging.getLogger("transformers").setLevel(logging.CRITICAL)
        if entry not in known:
            known[entry] = resolver.resolve(folder, files)
        return deepcopy(known[entry])

    known = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("candelabra.pretrained.cache.resolve_once", resolve)
        yield


@pytest.fixture
def one_core(monkeypatch):
    """For a rank in this process, which would give torch a thread for each core."""
    monkeypatch.setattr("candelabra.daemon.platforms.host.usable_cores", lambda: 1)


@pytest.fixture(scope="session")
def real_configs():
    """The configs, templates and tensor tables of the real checkpoints."""
    if not (SHARED / "checkpoints").is_dir():
        pytest.skip("the real checkpoints' configs are not beside the repository")
    return SHARED / "checkpoints"


@pytest.fixture(scope="session")
def small_qwen(tmp_path_factory):
    """A small Qwen3.5-MoE in the layout of the official GPTQ upload."""
    from testkit.small_models.small import official_gptq

    return official_gptq(tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="session")
def trained_qwen(real_configs):
    """A small Qwen3.5 with an MTP head, trained on testkit/small_models/trained_conversations.py."""
    from testkit.small_models.trained import load_or_train

    return load_or_train(real_configs / "Qwen3.6-27B-FP8")
