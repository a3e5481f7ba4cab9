"""Where each short run of tokens last stood in a sequence. A look-up costs the same at any length."""

from array import array
from collections.abc import Iterable

import numpy as np

NGRAM_SIZES = 2, 4, 8  # in tokens
MULTIPLIER = 0x9E3779B1  # of the hash, which has 32 bits
SLOTS_PER_TOKEN = 16  # or up to twice that; so that few runs are lost to a later one with the same slot
LEAST_BITS, MOST_BITS = 14, 20  # a table takes 4 MiB at most, as every row has one


class NgramIndex:
    """A hash table from a run of tokens to the position after it. A slot keeps only its latest run.

    A dictionary would take a hundred times as long to fill from a prompt, and ten times the memory.
    """

    def __init__(self, tokens: Iterable[int]) -> None:
        self.tokens = array("I", tokens)
        self._build()

    def append(self, token: int) -> None:
        tokens = self.tokens
        for slot in self._last_slots:  # only now, or the text's ending would find itself
            self._table[slot] = len(tokens)
        tokens.append(token)
        if len(self._table) < min(len(tokens) * SLOTS_PER_TOKEN, 1 << MOST_BITS):
            self._build()
        else:
            self._hash_ending()

    def earlier_ends(self) -> list[int]:
        """For each size, where the text may have ended this way before, or 0. Another run may stand there."""
        return [self._table[slot] for slot in self._last_slots]

    def _build(self) -> None:
        bits = min(max(LEAST_BITS, (len(self.tokens) * SLOTS_PER_TOKEN).bit_length()), MOST_BITS)
        self._shift, self._table = 32 - bits, array("I", [0]) * (1 << bits)
        table, tokens = np.frombuffer(self._table, np.uint32), np.array(self.tokens[:-1], np.uint32)
        hashes = np.zeros(len(tokens), np.uint32)  # of the run that ends with each token
        for size in range(1, min(max(NGRAM_SIZES), len(tokens)) + 1):
            hashes[size - 1 :] += tokens[: len(tokens) - size + 1] + 1
            hashes *= MULTIPLIER
            if size in NGRAM_SIZES:  # of equal slots, NumPy assigns the last
                table[hashes[size - 1 :] >> self._shift] = np.arange(size, len(tokens) + 1)
        self._hash_ending()

    def _hash_ending(self) -> None:
        self._last_slots: list[int] = []
        value = 0
        for size, token in enumerate(self.tokens[: -1 - max(NGRAM_SIZES) : -1], 1):
            value = (value + token + 1) * MULTIPLIER & 0xFFFFFFFF
            if size in NGRAM_SIZES:
                self._last_slots.append(value >> self._shift)
