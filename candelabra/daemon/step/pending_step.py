"""A step that the device has been given, and its result once that is there."""

import time
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from candelabra.comm.messages import NOT_FINITE, SAMPLE, Advance, StepResult
from candelabra.daemon.step.row import Row
from candelabra.daemon.step.sampler import Answers
from candelabra.ops.operands import REJECTED

FP16_OVERFLOW = (
    "the model's logits are not finite: an activation has probably passed 65,504, the most that fp16 holds. "
    "Start the server with --dtype bfloat16 on a card from sm_80 on, or else with --cpu or another model"
)


@dataclass(slots=True)
class Part:
    """One sequence's share of a step."""

    row: Row
    advance: Advance
    start: int
    tokens: list[int]
    drafts: list[int]  # negative where only the device knows them

    @property
    def samples(self) -> bool:
        return self.advance.targets[-1:] == [SAMPLE]


class PendingStep:
    def __init__(
        self, number: int, parts: list[Part], answers: Answers, started: float | None, is_fp16: bool
    ) -> None:
        """`started` is None if the step's duration would say nothing about the cost of decoding."""
        self._number, self._parts, self._answers, self._started = number, parts, answers, started
        self._is_fp16 = is_fp16
        self.drafted = any(part.drafts for part in parts)
        self.done = answers.done
        self._errors = {part.row.index: part.row.error for part in parts if part.row.error}

    @cached_property
    def result(self) -> StepResult:
        """Waits for the device."""
        result = StepResult(self._number, [], [], errors=self._errors)
        answers = zip(*self._answers.read(), strict=True)
        result.seconds = 0 if self._started is None else time.perf_counter() - self._started
        for part in self._parts:
            own = list(islice(answers, len(part.advance.targets) + len(part.drafts)))
            if part.drafts:
                own = [answer for answer in own if answer[0] != REJECTED]
                # Recurrent state cannot be rewound, so no draft past the reply's end may enter it.
                ends = (i + 1 for i, (token, _) in enumerate(own) if token in part.row.stop_tokens)
                own = own[: next(ends, None)]
            result.drafted.append(len(part.drafts))
            result.accepted.append(len(own) - len(part.advance.targets))
            for token, logprobs in own:
                result.tokens.append(token)
                result.logprobs.append(logprobs)
                if token == NOT_FINITE and self._is_fp16:
                    result.errors[part.row.index] = FP16_OVERFLOW
        return result

    def settle(self) -> None:
        """Bring the rows up to date."""
        result, end = self.result, 0
        for part, accepted in zip(self._parts, result.accepted, strict=True):
            end += len(part.advance.targets) + accepted
            if part.samples:
                part.row.take(result.tokens[end - 1 - accepted : end])
                if part.advance.drafts and part.row.lookup.most:
                    part.row.lookup.search()
                if part.drafts and part.drafts[0] < 0:
                    part.row.score(len(part.drafts), accepted)
