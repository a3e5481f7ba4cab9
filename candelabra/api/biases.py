"""The logit biases of a reply: those that its request asks for, and those that bar a token."""

from candelabra.api.prompt.prompts import check_tokens
from candelabra.api.prompt.tokenizer import Tokenizer
from candelabra.errors import RequestError
from candelabra.limits import MAX_LOGIT_BIAS

BARRED = -1e9  # a bias that no temperature or penalty makes up for

Biases = dict[int, float]  # by token
Words = tuple[tuple[int, ...], ...]


def sum_biases(asked: list[tuple[int | str, float]], tokenizer: Tokenizer, vocab: int) -> Biases:
    """As in llama.cpp, the biases of a token that is named twice add up."""
    sums: Biases = {}
    for target, bias in asked:
        tokens = [target] if isinstance(target, int) else tokenizer.encode_quoted(tokenizer.quote(target))[0]
        check_tokens(tokens, vocab, "logit_bias")
        for token in tokens:
            sums[token] = min(max(sums.get(token, 0.0) + bias, BARRED), -BARRED)
        if len(sums) > MAX_LOGIT_BIAS:
            raise RequestError(f"`logit_bias` may name at most {MAX_LOGIT_BIAS:,} tokens", "logit_bias")
    return sums


def bar_bad_words(biases: Biases, bad_words: Words, vocab: int) -> tuple[Biases, Words]:
    """The biases, and the bad words that still need a mask.

    A mask holds up each step, so a word of one token gets a bias instead, if there is room for it.
    """
    words = tuple(word for word in bad_words if max(word) < vocab)
    barred = biases | {word[0]: BARRED for word in words if len(word) == 1}
    if len(barred) > MAX_LOGIT_BIAS:
        return biases, words
    return barred, tuple(word for word in words if len(word) > 1)


def bar_calls(biases: Biases, opener: int | None, vocab: int) -> Biases:
    """Tools that may not be called stay in the prompt, for the cache. The opening tag's token is barred."""
    if opener is None or opener >= vocab or len(biases) == MAX_LOGIT_BIAS:
        return biases
    return biases | {opener: -100.0}
