"""The real uploads' tensors, at true widths and in all layers, with no data behind them."""

import pytest

from tests.models import targets

PUBLISHED = [  # tensors and their bytes
    (124_611, 24_403_162_208),
    (1_606, 30_866_663_264),
    (2_194, 21_921_428_072),
    (2_013, 18_996_450_784),
]


@pytest.fixture(scope="module", params=range(4), ids=targets.TARGETS)
def upload(request, real_configs, tmp_path_factory):
    """Its folder, and the bytes of the text model's tensors."""
    target, folder = real_configs / targets.TARGETS[request.param], tmp_path_factory.mktemp("upload")
    assert targets.write(target, folder, sparse=True) == PUBLISHED[request.param]
    layers = targets.read_config(target)["text_config"]["num_hidden_layers"]
    text = targets.tensors(target, layers, extras=False)
    kept = [entry for name, *entry in text if not name.endswith(("qzeros", "g_idx"))]
    return folder, sum(targets.nbytes(*entry) for entry in kept)


@pytest.mark.parametrize("ranks", [1, *(pytest.param(count, marks=pytest.mark.slow) for count in (2, 4, 8))])
def test_every_tensor_finds_its_place_and_stays_packed(upload, ranks):
    folder, stored = upload
    loaded = sum(targets.dry_load(folder, rank, ranks) for rank in range(ranks))
    assert 0.99 < loaded / stored < 1.04  # ranks repeat routers, KV heads and the scales of a split group
