"""The MTP head's layer is an ordinary one, so transformers can vouch for that much of its oracle."""

import pytest
import torch
from safetensors.torch import load_file

from testkit.small_models import small
from testkit.small_models.mtp_oracle import EMBEDDING, LAYER, MtpOracle


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe"])
@torch.no_grad()
def test_the_layer_is_that_of_transformers(tmp_path, kind):
    model = small.plain(tmp_path, kind).oracle()
    text, stored = model.model.language_model, load_file(tmp_path / "model.safetensors")
    apart = {name: tensor.float() for name, tensor in small.mtp_head(stored).items()}
    apart[EMBEDDING] = text.embed_tokens.weight
    fused = apart | {f"{LAYER}.{name}": tensor for name, tensor in text.layers[3].state_dict().items()}
    tokens, hidden, positions = torch.arange(20), torch.randn(20, 256), torch.arange(20) + 100

    def norm(name, x):
        text.norm.weight.copy_(apart[f"mtp.{name}.weight"])
        return text.norm(x)

    halves = norm("pre_fc_norm_embedding", text.embed_tokens(tokens)), norm("pre_fc_norm_hidden", hidden)
    x = (torch.cat(halves, -1) @ apart["mtp.fc.weight"].T)[None]
    angles = text.rotary_emb(x, positions.expand(3, 1, -1))
    wanted = norm("norm", text.layers[3](x, position_embeddings=angles))[0]

    for tensors in apart, fused:
        oracle = MtpOracle(tensors, text.config.to_dict())
        first, past = oracle.step(tokens[:15], hidden[:15], positions[:15])
        rest, _ = oracle.step(tokens[15:], hidden[15:], positions[15:], past)
        torch.testing.assert_close(torch.cat((first, rest)), wanted, atol=1e-4, rtol=0)
