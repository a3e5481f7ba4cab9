"""With values on, the real command gives the replies of `--cpu` and of transformers."""

import pytest
import torch
from transformers import AutoTokenizer

from candelabra import hub
from testkit.server import process as cpu
from testkit.small_models.pictures import content, data_url, noise
from testkit.small_models.small import load_oracle
from testkit.virtual_card import Cards
from tests.virtual_card.harness import SMALL_STEPS, serve

CANDIDATES = 24
# Between the two likeliest tokens. A card's bfloat16 moves a logprob of this model by up to about half of it.
CLEAR_MARGIN = 0.3


def chat(server, message, **options):
    body = {"messages": [{"role": "user", "content": message}], "temperature": 0, "max_tokens": 5}
    body |= {"logprobs": True, "top_logprobs": 2, "return_token_ids": True, "ignore_eos": True} | options
    response = cpu.HTTP.post(f"{server.url}/v1/chat/completions", json=body)
    assert response.status_code == 200, response.text
    return response.json()


def tokens_of(reply):
    return reply["choices"][0]["token_ids"]


def margin_of(reply):
    steps = (step["top_logprobs"] for step in reply["choices"][0]["logprobs"]["content"])
    return min(first["logprob"] - second["logprob"] for first, second in steps)


def clearest(server, messages):
    """A random model often has a near tie, which any rounding may tip. Take the message that has none."""
    message, reply = max(
        ((each, chat(server, each)) for each in messages), key=lambda pair: margin_of(pair[1])
    )
    assert margin_of(reply) > CLEAR_MARGIN
    return message, tokens_of(reply)


@pytest.mark.parametrize(
    "limits",
    [(*SMALL_STEPS, "--lookup", 0), pytest.param((), marks=pytest.mark.slow)],
    ids=["small steps and only MTP drafts", "defaults"],
)
def test_four_cards_give_the_tokens_of_the_cpu(small_qwen, limits):
    grammar = {"structured_outputs": {"regex": "[ab][0-3][xy]"}, "ignore_eos": False, "max_tokens": 8}
    grammar |= {"chat_template_kwargs": {"enable_thinking": False}}
    predictable = {"logit_bias": {"70": 100}, "max_tokens": 12}  # so that the random MTP head is right
    with cpu.serve(small_qwen.folder) as server:
        text, of_text = clearest(server, (f"Tell me about the number {n}." for n in range(CANDIDATES)))
        pictures = (content("chat", "See", data_url(noise(96, 64, seed))) for seed in range(CANDIDATES))
        picture, of_picture = clearest(server, pictures)
        of_grammar = tokens_of(chat(server, text, **grammar))
        of_predictable = tokens_of(chat(server, "Count.", **predictable))

    flags = "--ui-server", "--prefix-cache", *limits
    with serve(Cards(archs=(90,) * 4, values=True), small_qwen.folder, *flags) as server:
        # This goes first: drafts cost a virtual card so much that the server soon stops making them.
        assert tokens_of(chat(server, "Count.", **predictable)) == of_predictable
        assert server.metrics()["vllm:spec_decode_num_accepted_tokens_total"] > 0
        assert tokens_of(chat(server, text)) == of_text
        again = chat(server, text)
        assert again["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
        assert tokens_of(again) == of_text
        assert tokens_of(chat(server, picture)) == of_picture
        assert tokens_of(chat(server, text, **grammar)) == of_grammar
        assert server.get("/").status_code == 200
        assert server.log().count("self-check passed") == 4
        assert "self-check on" not in server.log()  # no path was given up
        assert server.refusals() == []


def test_real_weights_answer_as_transformers_does():
    folder, question = hub.download(cpu.SMOL), "What is the capital of France?"
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    with torch.no_grad():
        wanted = load_oracle(folder).generate(**prompt, do_sample=False, max_new_tokens=8)
    flags = "--max-num-seqs", 1, "--max-num-batched-tokens", 4, "--lookup", 0
    with serve(Cards(values=True), folder, *flags) as server:
        reply = chat(server, question, max_tokens=8, ignore_eos=False)
        assert server.refusals() == []
    print(reply["choices"][0]["message"]["content"])
    assert reply["prompt_token_ids"] + tokens_of(reply) == wanted[0].tolist()
    assert "Paris" in reply["choices"][0]["message"]["content"]
