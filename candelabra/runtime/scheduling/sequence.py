"""One request's progress. All of it lives in the main process, so the ranks' share can be rebuilt."""

from candelabra.comm.messages import LAST_SAMPLED, SAMPLE, Admit, Advance, Image, Logprobs
from candelabra.limits import NULL, PAGE
from candelabra.runtime.request import Finish, Output, Picture, Request
from candelabra.runtime.scheduling.prefix_cache import Page

MARK_EVERY = 8192  # tokens between the snapshots of a long prompt


class Sequence:
    def __init__(self, request: Request, max_model_len: int) -> None:
        self.request = request
        self.tokens = list(request.prompt)  # as the cache knows them; the ranks get `request.prompt`
        for image, picture in request.images:  # prefixes part here unless the images are the same
            self.tokens[image.start] = picture.key
        # The owner is made a part of the first token, so two owners have no prefix in common. Whatever
        # compares tokens, be it for pages, snapshots or a leader, thereby keeps them apart.
        self.tokens[0] = self.tokens[0] << 8 * len(request.owner) | int.from_bytes(request.owner)
        self.limit = min(max_model_len, len(self.tokens) + (request.max_tokens or max_model_len))
        self.unseen = 0  # tokens whose sampling is scheduled and has not come back
        self.done = False
        self.cached: int | None = None  # prompt tokens that the first admission found
        self.scored = 0 if request.score_prompt else len(self.tokens) - 1  # positions scheduled for it
        self.prompt_logprobs: list[Logprobs] = []
        self.miss = ""  # why the cache did not supply more
        self.drafted = self.accepted = 0
        self.leader: tuple[Sequence, int] | None = (
            None  # an earlier one that is yet to compute this many of ours
        )
        self.marks: set[int] = set()  # where a chunk must end, for a snapshot
        self.suspect_until = 0  # after a fault in one of its steps, it runs alone until it is this long
        self.convictions = 0  # faults since then in which it ran alone

        # While it runs:
        self.row = self.slot = NULL
        self.pages: list[Page] = []
        self.computed = 0  # tokens scheduled so far, without the drafts in flight
        self.slack = 0  # the most that those drafts can add
        self.unfolded = 0  # of `computed`: accepted drafts that only the next step takes into the state
        self.published = 0  # tokens that others can find
        self.synced = 0  # pages that the ranks' table has right

    @property
    def reusable(self) -> int:
        """The most tokens that a cache may supply: logits are needed from here on."""
        return self.scored if self.scored < len(self.request.prompt) - 1 else len(self.tokens) - 1

    @property
    def replying(self) -> bool:
        """Whether it is being fed tokens that have not come back yet, and so is past all its marks."""
        return self.computed > len(self.tokens)

    @property
    def last_shared_page(self) -> Page | None:
        """The last of its full pages that is both published and in the ranks' table."""
        count = min(self.published // PAGE, self.synced)
        return self.pages[count - 1] if count else None

    @property
    def suspect(self) -> bool:
        return len(self.tokens) < self.suspect_until

    def accuse(self, alone: bool) -> None:
        self.convictions = self.convictions * self.suspect + alone
        self.suspect_until = max(self.suspect_until, len(self.tokens) + max(1, self.unseen + self.slack))

    def rewind(self) -> None:
        """The ranks are gone, and what was in flight with them."""
        self.row = self.slot = NULL
        self.pages, self.leader = [], None
        self.computed = self.published = self.unseen = self.slack = 0
        if self.request.score_prompt and len(self.tokens) == len(self.request.prompt):
            self.scored = len(self.prompt_logprobs)

    def wanted(self) -> int:
        """How many tokens the next step could advance it by."""
        length = len(self.tokens) + self.unseen
        if length >= self.limit:
            return 0
        if length - self.computed <= 1:
            return length - self.computed
        return min([length, *(mark for mark in self.marks if mark > self.computed)]) - self.computed

    def place_marks(self, branch: int) -> None:
        """`branch` is where this sequence leaves a path that an earlier one took."""
        last = len(self.request.prompt) - 1
        self.marks |= {mark for mark in self.request.marks if mark <= last + 1}
        self.marks.update(range(MARK_EVERY, last, MARK_EVERY))
        self.guess_mark(branch)
        self.guess_mark(last)

    def guess_mark(self, mark: int) -> None:
        """A guess is only worth a slot if no snapshot is just before it."""
        if not any(0 <= mark - other < PAGE for other in (self.computed, *self.marks, *self.request.marks)):
            self.marks.add(mark)

    def admission(self) -> Admit:
        request = self.request
        reply = self.tokens[len(request.prompt) :]
        images = [image for image, _ in request.images]
        return Admit(
            self.row,
            self.slot,
            request.sampling,
            request.prompt,
            reply,
            request.stop_tokens,
            images,
            request.owner,
        )

    def images_ahead(self, count: int) -> list[tuple[Image, Picture]]:
        """Those that the next `count` tokens have a part in."""
        if self.computed >= len(self.request.prompt):
            return []
        start, end = self.computed, self.computed + count
        return [pair for pair in self.request.images if pair[0].start < end and start < pair[0].end]

    def samples_after(self, count: int) -> bool:
        return self.computed + count == len(self.tokens) + self.unseen

    def advance(self, count: int, drafts: int = 0) -> Advance:
        start, end, prompt = self.computed, self.computed + count, self.request.prompt
        targets = prompt[self.scored + 1 : end + 1]
        self.scored += len(targets)
        if self.samples_after(count):
            targets.append(SAMPLE)
            self.unseen += 1
        pages = [page.id for page in self.pages[self.synced :]]
        tokens = prompt[start:end] + self.tokens[max(start, len(prompt)) : end] or [LAST_SAMPLED]
        advance = Advance(self.row, start, tokens, self.synced, pages, targets, drafts)
        self.computed, self.synced = end, len(self.pages)
        self.slack, self.unfolded = self.slack + drafts, 0
        return advance

    def settle(self, allowed: int, drafted: int, accepted: int) -> None:
        """A step that sampled for it has come back."""
        self.unseen -= 1
        self.slack -= allowed
        self.computed += accepted
        self.unfolded = 0 if self.unseen else accepted
        self.drafted, self.accepted = self.drafted + drafted, self.accepted + accepted

    def append(self, token: int, logprobs: Logprobs | None) -> Output:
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
            drafted=self.drafted,
            accepted=self.accepted,
            prompt_logprobs=scores,
        )
