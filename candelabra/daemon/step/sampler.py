"""The second half of a step: the LM head and the sampler, a bounded number of rows at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from candelabra.arithmetic import ceil_div
from candelabra.comm.messages import Admit, Logprobs, Sampling
from candelabra.daemon.sampling_settings import write_settings
from candelabra.daemon.step.grammar_mask import Mask
from candelabra.limits import MAX_DRAFTS, MAX_LOGIT_BIAS, MAX_LOGPROBS, NULL
from candelabra.models.decoder import Decoder
from candelabra.ops.interface import Program, Reading
from candelabra.ops.operands import Picks, SamplingTables


class Pick(NamedTuple):
    """One token to sample or to score, from the logits of one of the step's tokens. See `Picks`."""

    token_index: int  # of that one, in the step
    row: int
    position: int  # of the token to choose
    target: int  # a token to score, or SAMPLE
    depth: int = 0  # above 0, it counts only if the pick before it sampled `draft`
    draft: int = 0
    masked: bool = False


PADDING = Pick(0, NULL, 0, 0)  # scoring changes nothing


class SampledTile(NamedTuple):
    """The picks that the sampler took at one time."""

    alternatives: list[int | None]  # that each wants reported; None for no logprobs
    tokens: Reading  # [picks, 1 + MAX_LOGPROBS]: the chosen one, then the likeliest
    logprobs: Reading | None  # of those, if any pick wants them


@dataclass
class SamplerOutput:
    """A step's tokens and logprobs, on their way from the device."""

    tiles: list[SampledTile] = field(default_factory=list)

    def done(self) -> bool:
        return self.tiles[-1].tokens.done()

    def read(self) -> tuple[list[int], list[Logprobs | None]]:
        tokens: list[int] = []
        logprobs: list[Logprobs | None] = []
        for tile in self.tiles:
            lines = tile.tokens.values()
            tokens += [line[0] for line in lines]
            if tile.logprobs is None:
                logprobs += [None] * len(lines)
                continue
            for count, ids, values in zip(tile.alternatives, lines, tile.logprobs.values(), strict=True):
                if count is None:
                    logprobs.append(None)
                else:
                    top = list(zip(ids[1 : 1 + count], values[1 : 1 + count], strict=True))
                    logprobs.append(Logprobs(values[0], top))
        return tokens, logprobs


class Sampler:
    """Turns the decoder's outputs into tokens, with each row's settings kept on the device.

    Every rank samples the same tokens from the same logits, so each knows the next step's input.
    """

    def __init__(self, model: Decoder, hidden: Tensor, rows: int) -> None:
        self._model, self._ops, self._hidden = model, model.ops, hidden
        ops, vocab = self._ops, model.config.vocab
        self.tables = SamplingTables(
            floats=ops.empty([rows, 6], torch.float32),
            ints=ops.empty([rows, 4], torch.int64),
            bias_tokens=ops.empty([rows, MAX_LOGIT_BIAS], torch.int32),
            bias_values=ops.empty([rows, MAX_LOGIT_BIAS], torch.float32),
            seen=ops.empty([rows, vocab], torch.int32),
            last_tokens=ops.empty([1 + MAX_DRAFTS, rows], torch.int32).zero_(),
            accepted=ops.empty([rows], torch.int32).zero_(),
        )
        self.buckets = sorted({ops.bucket(count + 1) for count in range(ops.logit_rows)})
        self._staged = ops.empty([len(Pick._fields) * self.buckets[-1]], torch.int32)
        self._masks = ops.empty([self.buckets[-1], ceil_div(vocab, 32)], torch.int32)
        self._tokens = ops.empty([self.buckets[-1], 1 + MAX_LOGPROBS], torch.int32)
        self._logprobs = ops.empty([self.buckets[-1], 1 + MAX_LOGPROBS], torch.float32)
        self._alternatives: list[int | None] = [None] * rows
        self._programs: dict[int, Program] = {}
        self.admit(Admit(NULL, NULL, Sampling(), [], []))

    def admit(self, admit: Admit) -> None:
        sampling, row = admit.sampling, admit.row
        self._alternatives[row] = sampling.logprobs
        write_settings(self._model, self.tables, row, sampling)
        if sampling.penalised:
            counts = torch.tensor(admit.reply, dtype=torch.int32).bincount(minlength=self._model.config.vocab)
            seen = 2 * counts.int()  # the lowest bit says whether the prompt has the token
            seen[torch.tensor(admit.prompt)] |= 1
            self._ops.write(self.tables.seen[row], seen)

    def run(self, picks: list[Pick], masks: dict[int, Mask]) -> SamplerOutput:
        """`masks` are by the pick's `token_index`."""
        ops, output = self._ops, SamplerOutput()
        for tile in self._tiles(picks):
            for index, pick in enumerate(tile):
                if pick.masked:
                    ops.write(self._masks[index], torch.from_numpy(masks[pick.token_index]))
            self.program(self._stage(tile))()
            counts = [self._alternatives[pick.row] for pick in tile]
            logprobs = ops.read(self._logprobs[: len(tile)]) if counts.count(None) < len(tile) else None
            output.tiles.append(SampledTile(counts, ops.read(self._tokens[: len(tile)]), logprobs))
        if not picks:  # a chunk in mid-prompt is done only once the device has come this far
            output.tiles.append(SampledTile([], ops.read(self._tokens[:0]), None))
        return output

    def program(self, bucket: int) -> Program:
        if bucket not in self._programs:
            self._programs[bucket] = self._ops.record(partial(self._sample, bucket))
        return self._programs[bucket]

    def dry_run_program(self, count: int) -> Program:
        return partial(self._sample, self._stage([PADDING] * min(count, self._ops.logit_rows)))

    def _tiles(self, picks: list[Pick]) -> Iterator[list[Pick]]:
        """A token and its drafts stay together."""
        first = 0
        while first < len(picks):
            end = first + self._ops.logit_rows
            if end < len(picks):
                end -= picks[end].depth
            yield picks[first:end]
            first = end

    def _stage(self, picks: list[Pick]) -> int:
        bucket = self._ops.bucket(len(picks))
        columns = list(zip(*picks, *[PADDING] * (bucket - len(picks)), strict=True))
        self._ops.write(self._columns(bucket), torch.tensor(columns, dtype=torch.int32))
        return bucket

    def _columns(self, count: int) -> Tensor:  # [a Pick's fields, count]
        return self._staged[: len(Pick._fields) * count].view(-1, count)

    def _sample(self, count: int) -> None:
        index, rows, positions, targets, depths, drafts, masked = self._columns(count)
        x = self._ops.buffer("picked", count, self._hidden.shape[1])
        self._ops.gather(x, self._hidden, index)
        outputs = self._tokens[:count], self._logprobs[:count]
        picks = Picks(rows, positions, targets, *outputs, depths, drafts, masked, self._masks)
        self._ops.sample(self._model.logits(x, self._model.head), self.tables, picks)
