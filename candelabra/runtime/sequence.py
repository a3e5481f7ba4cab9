"""One request's progress. All of it lives in the main process, so the ranks' share can be rebuilt."""

from candelabra.comm.messages import LAST_SAMPLED, SAMPLE, Admit, Advance, Logprobs
from candelabra.limits import NULL, PAGE
from candelabra.runtime.prefix_cache import Page
from candelabra.runtime.request import Finish, Output, Request

MARK_EVERY = 8192  # tokens between the snapshots of a long prompt


class Sequence:
    def __init__(self, request: Request, max_model_len: int) -> None:
        self.request = request
        self.tokens = list(request.prompt)
        self.limit = min(max_model_len, len(self.tokens) + (request.max_tokens or max_model_len))
        self.unseen = 0  # tokens whose sampling is scheduled and has not come back
        self.done = False
        self.cached: int | None = None  # prompt tokens that the first admission found
        self.scored = 0 if request.score_prompt else len(self.tokens) - 1  # positions scheduled for it
        self.prompt_logprobs: list[Logprobs] = []

        # While it runs:
        self.row = self.slot = NULL
        self.pages: list[Page] = []
        self.computed = 0  # tokens scheduled so far
        self.published = 0  # tokens that others can find
        self.synced = 0  # pages that the ranks' table has right
        self.marks: set[int] = set()  # where a chunk must end, for a snapshot

    @property
    def reusable(self) -> int:
        """The most tokens that a cache may supply: logits are needed from here on."""
        return self.scored if self.scored < len(self.request.prompt) - 1 else len(self.tokens) - 1

    def wanted(self) -> int:
        """How many tokens the next step could advance it by."""
        length = len(self.tokens) + self.unseen
        if length >= self.limit:
            return 0
        return min([length, *(mark for mark in self.marks if mark > self.computed)]) - self.computed

    def place_marks(self, branch: int) -> None:
        """`branch` is where this sequence leaves a path that an earlier one took."""
        last = len(self.request.prompt) - 1
        self.marks = {*self.request.marks, *range(MARK_EVERY, last, MARK_EVERY)}
        for mark in branch, last:  # guesses, so only worth a slot if no snapshot is just before them
            if not any(0 <= mark - other < PAGE for other in (self.computed, *self.marks)):
                self.marks.add(mark)

    def admission(self) -> Admit:
        prompt, sampling = self.request.prompt, self.request.sampling
        history = (prompt, self.tokens[len(prompt) :]) if sampling.penalised else ([], [])
        return Admit(self.row, self.slot, sampling, *history)

    def advance(self, count: int) -> Advance:
        start, end, prompt = self.computed, self.computed + count, self.request.prompt
        targets = prompt[self.scored + 1 : end + 1]
        self.scored += len(targets)
        if end == len(self.tokens) + self.unseen:
            targets.append(SAMPLE)
            self.unseen += 1
        pages = [page.id for page in self.pages[self.synced :]]
        advance = Advance(
            self.row, start, self.tokens[start:end] or [LAST_SAMPLED], self.synced, pages, targets
        )
        self.computed, self.synced = end, len(self.pages)
        return advance

    def append(self, token: int, logprobs: Logprobs | None) -> Output:
        self.unseen -= 1
        self.tokens.append(token)
        finish: Finish | None = None
        if token in self.request.stop_tokens:
            finish = "stop"
        elif len(self.tokens) >= self.limit:
            finish = "length"
        scores, self.prompt_logprobs = self.prompt_logprobs, []
        return Output(
            token=token,
            logprobs=logprobs,
            finish=finish,
            cached_tokens=self.cached or 0,
            prompt_logprobs=scores,
        )
