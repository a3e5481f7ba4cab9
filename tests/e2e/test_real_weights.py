import pytest

from candelabra import hub
from testkit.server import accuracy
from testkit.server.process import GRANITE, SMOL, ranks_flag, serve
from testkit.small_models.small import load_oracle

TEXT = (
    "A lighthouse keeper on a northern island kept a log for thirty-one years. Each night she noted the "
    "wind, the state of the lamp and the ships that passed. In the winter of 1904 the supply boat failed to "
    "come, and she burned the furniture to keep the lens from icing.\n\n"
    "def mean(values):\n    return sum(values) / len(values)\n\n"
    "Historians who read the log today are struck most by"
)


@pytest.mark.parametrize(
    ("model", "rank_counts"),
    [(SMOL, (1, 3)), pytest.param(GRANITE, (1, 2), marks=pytest.mark.slow)],
    ids=["smol", "granite"],
)
def test_real_weights_match_transformers(model, rank_counts):
    oracle = load_oracle(hub.download(model))
    for ranks in rank_counts:
        with serve(model, *ranks_flag(ranks), "--max-num-batched-tokens", 64) as server:
            result = accuracy.run(server, TEXT)
        accuracy.check(result, oracle, f"{model} on {ranks} ranks")
