"""A mistake in the head never changes a reply, only how fast it comes. So the head is checked by itself."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from candelabra.comm.messages import Sampling
from candelabra.errors import CandelabraError
from candelabra.ops.cpu.backend import CpuOps
from candelabra.ops.cpu.library import usable_isas
from candelabra.runtime.request import Request
from testkit.server.accuracy import random_prompt
from testkit.server.local_rank import Local, load_model
from testkit.small_models import gptq_writer, small
from testkit.small_models.mtp_oracle import MtpOracle
from testkit.small_models.trained_conversations import TURNS

DEPTH = 3


def load(folder):
    return load_model(folder, CpuOps(1, usable_isas()[0]), DEPTH)


@torch.no_grad()
def head_errors(local, request, decoder, oracle):
    """After each step, how far the head's last output is from the oracle's, which starts from nothing."""
    seq, errors = local.scheduler.add(request), []
    while len(seq.tokens) < seq.max_length - 3 * DEPTH:
        local.run_one_step()
        if len(seq.tokens) == len(request.prompt):
            continue
        tokens = torch.tensor(seq.tokens)
        hidden = decoder.get_decoder()(tokens[None, :-1]).last_hidden_state[0]
        output, past = oracle.step(tokens[1:], hidden, torch.arange(len(hidden)))
        for index, draft in enumerate(local.runner.sampler.tables.last_tokens[1:DEPTH, seq.row]):
            output, past = oracle.step(draft[None], output[-1:], torch.tensor([len(hidden) + index]), past)
        errors.append((local.runner._drafter._hidden[0] - output[-1]).norm() / output[-1].norm())
    local.scheduler.end(seq)
    return seq, max(errors)


def test_the_trained_head_matches_plain_torch(trained_qwen):
    local = Local(load(trained_qwen.folder), drafts=DEPTH, max_num_batched_tokens=7)
    prompt = trained_qwen.tokenizer.encode("Well. " + trained_qwen.render(TURNS[0])[0])
    request = Request(prompt=prompt, sampling=Sampling(temperature=0), max_tokens=30)
    for cached in 0, len(prompt) - 1:
        seq, error = head_errors(local, request, trained_qwen.oracle(), MtpOracle.load(trained_qwen.folder))
        assert seq.num_cached_tokens == cached and seq.num_accepted
        assert error < 0.003  # keys and values are cached in fp16


@pytest.fixture(params=["qwen3_5_moe", "qwen3_next"])
def random_moe(request, tmp_path):
    """In a random head every tensor matters, as does the position that must stay unseen."""
    model = small.plain(tmp_path, request.param)
    small.edit_tensors(tmp_path, lambda tensors: tensors.update(small.mtp_head(tensors)))
    return model


def test_a_random_moe_head_matches_plain_torch(random_moe):
    local = Local(load(random_moe.folder), drafts=DEPTH)
    request = Request(prompt=random_prompt(3), sampling=Sampling(temperature=0), max_tokens=14)
    assert head_errors(local, request, random_moe.oracle(), MtpOracle.load(random_moe.folder))[1] < 0.01


def acceptance(folder, trained_qwen):
    local, encode = (
        Local(load(folder), drafts=DEPTH, max_model_len=1024, pages=256),
        trained_qwen.tokenizer.encode,
    )
    prompts, replies = zip(*(map(encode, trained_qwen.render(turn)) for turn in TURNS), strict=True)
    stops = frozenset(encode("<|im_end|>"))
    outputs = local.serve(
        *(Request(prompt=p, sampling=Sampling(temperature=0), stop_tokens=stops) for p in prompts)
    )
    assert [[output.token for output in reply[:-1]] for reply in outputs] == list(replies)
    return sum(reply[-1].accepted for reply in outputs) / sum(reply[-1].drafted for reply in outputs)


def test_the_trained_head_is_mostly_right(trained_qwen):
    rate = acceptance(trained_qwen.folder, trained_qwen)
    print(f"{rate:.1%} of drafts accepted")
    assert rate > 0.8


def test_a_quantized_head_goes_by_its_tensors(trained_qwen, tmp_path):
    config = {"quant_method": "gptq", "bits": 8, "group_size": 32, "sym": True, "dynamic": {"-:.*mtp.*": {}}}

    def quantize(tensors):
        for name in [
            name for name, tensor in tensors.items() if name.startswith("mtp.") and tensor.dim() == 2
        ]:
            tensors |= gptq_writer.write(name.removesuffix(".weight"), tensors.pop(name).float(), config)[0]

    folder = shutil.copytree(trained_qwen.folder, tmp_path / "model")
    small.edit_tensors(folder, quantize)
    small.edit_config(folder, lambda outer: outer.update(quantization_config=config))
    assert "mtp.fc.qweight" in load_file(folder / "model.safetensors")
    assert acceptance(folder, trained_qwen) > 0.8


def test_a_missing_tensor_of_the_head_is_named(trained_qwen, tmp_path):
    folder = shutil.copytree(trained_qwen.folder, tmp_path / "model")
    small.edit_tensors(folder, lambda tensors: tensors.pop("mtp.layers.0.self_attn.k_norm.weight"))
    with pytest.raises(CandelabraError, match=r"lacks the tensor mtp\.layers\.0\.self_attn\.k_norm\.weight"):
        load(folder)


@pytest.mark.parametrize(
    ("streams", "exact_drafts", "wanted"),
    [
        (4, True, [3] * 4),
        (8, True, [1] * 8),
        (16, True, [0] * 16),
        (8, False, [3] * 8),
        (16, False, [3] * 16),
    ],
)
def test_streams_share_the_room_for_drafts(trained_qwen, streams, exact_drafts, wanted):
    model = load(trained_qwen.folder)
    model.ops.exact_tokens = 16  # as on a GPU
    local = Local(model, drafts=DEPTH, exact_drafts=exact_drafts, max_num_seqs=64, pages=128)
    for token in range(streams):
        local.scheduler.add(Request(prompt=[token], sampling=Sampling(temperature=0), max_tokens=20))
    local.run_one_step()
    assert local.runner.sampler.tables.last_tokens[1:].any(1).sum() == max(wanted)  # no pass is wasted
    assert local.runner.launch(local.scheduler.schedule()).result.drafted == wanted
