"""The trained model's tokenizer, and its conversations as text."""

import re
import string
from dataclasses import replace

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX

from testkit.configs.template import CHAT_TEMPLATE, SPECIAL_TOKENS, TAGS
from testkit.small_models.trained_conversations import TURNS

END = "<|im_end|>"
CONTEXT = 8192


def render(tokenizer, turn, **variables):
    """The prompt, and the reply up to its end-of-turn token."""
    reply = turn.reply if turn.thinking else turn.reply | {"reasoning_content": ""}
    variables |= {"tools": turn.tools, "enable_thinking": turn.thinking, "tokenize": False}
    prompt = tokenizer.apply_chat_template(turn.messages, add_generation_prompt=True, **variables)
    whole = tokenizer.apply_chat_template([*turn.messages, reply], **variables)
    assert whole.startswith(prompt)
    return prompt, whole[len(prompt) : whole.rindex(END)]


def train_tokenizer():
    """A byte-level BPE that splits words as Qwen3.5's does, with its tags and our chat template."""
    added = [AddedToken(token, special=True, normalized=False) for token in SPECIAL_TOKENS]
    added += [AddedToken(tag, special=False, normalized=False) for tag in TAGS]

    def wrap(bpe):
        return PreTrainedTokenizerFast(
            tokenizer_object=bpe,
            chat_template=CHAT_TEMPLATE,
            eos_token=END,
            pad_token="<|endoftext|>",
            model_max_length=CONTEXT,
        )

    def between_added(text):
        return re.split("|".join(re.escape(token.content) for token in added), text)

    bpe = Tokenizer(models.BPE())
    words = pre_tokenizers.Split(Regex(PRETOKENIZE_REGEX), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.Sequence([words, to_bytes]), decoders.ByteLevel()
    texts = ["".join(render(wrap(bpe), turn)) for turn in TURNS]

    # Training takes time for each token, so each fixed passage of the guide to the tools becomes one token.
    system = next(text for text in texts if "<tools>" in text).partition(END)[0]
    passages = between_added(re.sub(r"\{.*\}", END, system))  # cut at the tags, and at the tools' JSON
    added += [AddedToken(passage, normalized=False) for passage in passages if len(passage) >= 20]

    # Only ASCII is merged, so that some character of a reply spans two tokens.
    pieces = [piece for text in texts for piece in between_added(text.encode("ascii", "ignore").decode())]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    bpe.train_from_iterator(pieces, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    bpe.add_tokens(added)
    return wrap(bpe)


def variant(tokenizer, turn, random):
    """Like `render`, with the random differences that clients and dialects bring into a prompt."""

    def chance(probability):
        return random.random() < probability

    def noise():
        return "".join(random.choices(string.ascii_letters + string.digits + " .,", k=random.randint(1, 16)))

    def shuffled(value):
        if not isinstance(value, dict):
            return value
        return {key: shuffled(value[key]) for key in random.sample(list(value), len(value))}

    def vary_tool(tool):
        extras = {"strict": random.choice([True, False, None]), "description": noise(), noise(): noise()}
        function = tool["function"] | {key: value for key, value in extras.items() if chance(0.25)}
        tool = tool | {"function": function} if chance(0.8) else function  # or bare, without its wrapper
        return shuffled(tool) if chance(0.5) else tool

    def vary_message(message):
        if "tool_calls" in message and chance(0.3):
            message = message | {"tool_calls": list(map(shuffled, message["tool_calls"]))}
        return message | {"reasoning_content": ""} if chance(0.4) else message

    system = [{"role": "system", "content": noise()}] if chance(0.3) else []
    turn = replace(
        turn,
        messages=system + list(map(vary_message, turn.messages)),
        tools=turn.tools and list(map(vary_tool, turn.tools)),
        thinking=turn.thinking and chance(0.75),
    )
    prompt, reply = render(tokenizer, turn, preserve_thinking=chance(0.3))
    if turn.thinking and chance(0.15):  # a thinking budget ran out
        reasoning, reply = reply.split("\n</think>\n\n")
        words = re.findall(r"\W*\w+", reasoning)
        prompt += "".join(words[: random.randint(1, len(words))]) + random.choice(["", "\n"]) + "</think>\n\n"
    return prompt, reply
