"""Train a small Qwen3.5 and its MTP head until they know their conversations by heart.

Processors round differently and so reach different weights. Training therefore stops when the model is good
enough, not after a fixed number of steps.
"""

from collections import deque
from functools import partial
from random import Random

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

from testkit.small_models.mtp_oracle import LAYER, MtpOracle
from testkit.small_models.trained_conversations import TURNS
from testkit.small_models.trained_text import CONTEXT, END, render, train_tokenizer, variant

# A token's margin is log(its probability / that of all others). Above 4, a top_p of 0.95 leaves no other.
MARGIN = 4
DEPTH = 4  # how many drafts in a row the head is trained to make
ACCURACY = 0.98  # the share of drafts that must be right, at each depth
MAX_STEPS = 1500
BATCH = 4
TEXT = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "max_position_embeddings": CONTEXT,
    "mtp_num_hidden_layers": 1,
    "mtp_use_dedicated_embeddings": False,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [3, 3, 2],
    },
}
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 128}


def train(folder):
    """Writes the checkpoint: first the model, then an MTP head that learns from its rounded weights."""
    torch.manual_seed(0)
    tokenizer = train_tokenizer()
    model = untrained(tokenizer)
    samples = variants(tokenizer, Random(0))

    fit(
        "the model",
        model.parameters(),
        partial(model_loss, model),
        samples,
        window=330,
        good=lambda margins: margins.min() > MARGIN + 1,  # with room for the rounding to bf16
    )
    model.bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    model = type(model).from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    for turn in TURNS:
        margin = model_loss(model, *encode(tokenizer, *render(tokenizer, turn)))[1]
        assert margin > MARGIN, f"the margin is only {margin:.1f} in {turn.reply}"

    tensors = load_file(folder / "model.safetensors")
    head = untrained_head(tensors)
    oracle = MtpOracle.load(folder)
    oracle.tensors |= head
    samples = ((tokens, start, hidden_states(model, tokens)) for tokens, start in samples)
    fit(
        "the head",
        head.values(),
        partial(head_loss, oracle),
        samples,
        window=110,
        good=lambda shares: shares.mean(0).min() > ACCURACY,  # [window, DEPTH]
    )
    tensors |= {name: tensor.detach().bfloat16() for name, tensor in head.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def encode(tokenizer, prompt, reply):
    """All the tokens, and where the reply starts among them."""
    prompt, reply = tokenizer.encode(prompt), tokenizer.encode(reply + END)
    return torch.tensor(prompt + reply), len(prompt)


def variants(tokenizer, random):
    while True:
        for turn in random.sample(TURNS, len(TURNS)):
            yield encode(tokenizer, *variant(tokenizer, turn, random))


def fit(what, parameters, loss_of, samples, window, good):
    """Ends when the scores of the last `window` samples, each taken before learning from it, are `good`."""
    parameters, scores = list(parameters), deque(maxlen=window)
    optimizer = torch.optim.Adam(parameters, betas=(0.9, 0.98), fused=True)
    for step in range(1, MAX_STEPS):
        optimizer.param_groups[0]["lr"] = 3e-3 * min(step / 15, 1, 120 / step)  # warm up, hold, then decay
        optimizer.zero_grad()
        for _ in range(BATCH):
            loss, score = loss_of(*next(samples))
            loss.backward()
            scores.append(score)
        if len(scores) == window and good(torch.stack(list(scores))):
            return
        torch.nn.utils.clip_grad_norm_(parameters, 1)
        optimizer.step()
    raise AssertionError(f"{what} has not learnt its conversations in {MAX_STEPS} steps: {list(scores)}")


@torch.no_grad()
def untrained(tokenizer):
    id_of = tokenizer.convert_tokens_to_ids
    config = transformers.Qwen3_5Config(
        text_config=TEXT | {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.pad_token_id},
        vision_config=VISION,
        image_token_id=id_of("<|image_pad|>"),
        video_token_id=id_of("<|video_pad|>"),
        vision_start_token_id=id_of("<|vision_start|>"),
        vision_end_token_id=id_of("<|vision_end|>"),
    )
    model = transformers.Qwen3_5ForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig(
        eos_token_id=[tokenizer.eos_token_id, tokenizer.pad_token_id],
        pad_token_id=tokenizer.pad_token_id,
        do_sample=True,
        temperature=1.0,
        top_k=20,
        top_p=0.95,
    )
    text = model.model.language_model
    text.embed_tokens.weight.normal_(0, 0.5)
    text.norm.weight.fill_(1)  # wide margins need large logits
    delta = text.layers[0].linear_attn
    delta.conv1d.weight.normal_(0, 0.5)
    delta.in_proj_qkv.weight.normal_(0, 0.08)
    delta.A_log.copy_(torch.tensor([-3.5, -1.5]))  # by default the state would decay at once
    return model


def hidden_states(model, tokens):
    """tokens [T] -> what `lm_head` sees [T, H]"""
    return model.model.language_model(tokens[None], use_cache=False).last_hidden_state[0]


def model_loss(model, tokens, start):
    """The loss over the reply, and as a score the smallest margin among its tokens."""
    logits = model.lm_head(hidden_states(model, tokens[:-1])[start - 1 :])
    losses = F.cross_entropy(logits, tokens[start:], reduction="none")
    odds_against = losses.detach().max().expm1()  # a loss is -log p, so this is (1 - p) / p
    return losses.sum(), -odds_against.clamp(min=1e-9).log()


def untrained_head(tensors):
    layer, width = "model.language_model.layers.1", TEXT["hidden_size"]
    head = {name.replace(layer, LAYER): t.float() for name, t in tensors.items() if name.startswith(layer)}
    for norm in "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm":
        head[f"mtp.{norm}.weight"] = torch.randn(width) * 0.2  # unlike each other, so that a mix-up shows
    head["mtp.fc.weight"] = torch.randn(width, 2 * width) * 0.05
    return {name: tensor.requires_grad_() for name, tensor in head.items()}


def head_loss(oracle, tokens, start, hidden):
    """Drafts from every token of the reply at once. The score is the share of right ones at each depth."""
    rows = torch.arange(len(tokens) - 2)
    output, past = oracle.step(tokens[1:-1], hidden[:-2], rows)
    origins = rows[start - 1 :]
    output, visible = output[origins], rows <= origins[:, None]
    loss, right = 0, []
    for depth in range(DEPTH):
        count = len(origins) - depth  # the other drafts would pass the end
        if depth:  # a draft sees the rows up to its origin, and the drafts that it follows
            visible = torch.cat((visible[:count], torch.eye(count, dtype=torch.bool)), 1)
            output, past = oracle.step(
                tokens[start + depth : -1], output[:count], origins[depth:], past, visible
            )
        logits, wanted = oracle.logits(output), tokens[start + depth + 1 :]
        loss += F.cross_entropy(logits, wanted, reduction="sum")
        right.append((logits.argmax(-1) == wanted).float().mean())
    return loss, torch.stack(right)
