"""The trained model says its conversations through the server, and its MTP head drafts them."""

from dataclasses import replace
from random import Random

import pytest
import torch

from testkit.server.process import ranks_flag, serve
from testkit.small_models.mtp_oracle import MtpOracle
from testkit.small_models.trained_conversations import TURNS
from testkit.small_models.trained_text import variant
from testkit.small_models.trained_weights import DEPTH, encode, hidden_states


@pytest.fixture(scope="module")
def server(trained_qwen):
    with serve(trained_qwen.folder, *ranks_flag(2)) as server:
        yield server


def check(server, trained_qwen, texts, **options):
    for prompt, reply in texts:
        completion = server.complete(prompt, max_tokens=200, **options)
        (choice,) = completion["choices"]
        assert (choice["text"], choice["finish_reason"]) == (reply, "stop"), prompt
        assert completion["usage"]["prompt_tokens"] == len(trained_qwen.tokenizer.encode(prompt))


def test_greedy_replies_are_the_conversations(server, trained_qwen):
    turns = [*TURNS, *(replace(turn, thinking=False) for turn in TURNS)]
    check(server, trained_qwen, map(trained_qwen.render, turns), temperature=0)


def test_the_default_sampling_leaves_no_other_reply(server, trained_qwen):
    check(server, trained_qwen, map(trained_qwen.render, TURNS), seed=1)


def test_small_differences_in_the_prompt_do_not_matter(server, trained_qwen):
    random = Random(1)  # not the seed of the training
    texts = [variant(trained_qwen.tokenizer, turn, random) for turn in TURNS]
    check(server, trained_qwen, texts, temperature=0)


@torch.no_grad()
def test_the_head_drafts_the_replies(trained_qwen):
    model, head, right = trained_qwen.oracle(), MtpOracle.load(trained_qwen.folder), []
    for turn in TURNS:
        tokens, start = encode(trained_qwen.tokenizer, *trained_qwen.render(turn))
        hidden = hidden_states(model, tokens)
        for last in range(start, len(tokens) - DEPTH):
            drafts = head.draft(tokens[: last + 1], hidden[:last], DEPTH).argmax(-1)
            right.append((drafts == tokens[last + 1 : last + 1 + DEPTH]).cumprod(0))
    accepted = torch.stack(right).float().mean(0)
    assert accepted.min() > 0.9, accepted
