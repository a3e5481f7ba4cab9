"""Decide by arithmetic, before any weight is read, whether a model fits, and if not, what would."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain

from msgspec.structs import replace

from candelabra.comm.messages import Capacity
from candelabra.daemon.memory import cache_split
from candelabra.daemon.memory.footprint import Footprint, Outline
from candelabra.daemon.platforms.base import Platform
from candelabra.errors import CandelabraError
from candelabra.limits import USUAL_DRAFTS, USUAL_PIXELS
from candelabra.models.config import ModelConfig
from candelabra.models.vision import tower_name
from candelabra.models.weights.generated import Generated
from candelabra.settings import Settings
from candelabra.units import show_size

Changes = dict[str, dict[str, object]]  # to the settings, by the flag that makes each

HALVINGS = 3  # how often the default size of a step may be halved to leave room for the cache
WORKING_SHARE = 0.25  # of what the weights leave, that a step of the default size may take
MOST_RANKS = 8  # that are ever suggested
MOST_UTILIZATION = 0.98


@dataclass(frozen=True)
class Plan:
    room: int
    footprint: Footprint
    halvings: int
    limits: Capacity  # with memory no object
    capacity: Capacity  # if the model does not fit: the least that it would need

    @property
    def cache(self) -> int:
        return self.footprint.costs.total(self.capacity)

    @property
    def needed(self) -> int:
        return self.footprint.weights + self.footprint.working + self.cache

    @property
    def fits(self) -> bool:
        return self.needed <= self.room


class Planner:
    def __init__(self, platform: Platform, config: ModelConfig, source: Generated) -> None:
        self.platform, self.config = platform, config
        self._outline = cache(partial(Outline, config, source))
        self._has_head = bool(config.mtp_layer) and (source.has("mtp.fc") or source.has("mtp.norm"))
        self._vision = config.vision if tower_name(source) else None

    def drafts(self, settings: Settings) -> int:
        """The most that the MTP head is to make. With 0, it is not loaded."""
        if settings.mtp_drafts and not self._has_head:
            raise CandelabraError("the checkpoint has no MTP head (`mtp.*`) to draft with: try --lookup")
        return USUAL_DRAFTS * self._has_head if settings.mtp_drafts is None else settings.mtp_drafts

    def image_tokens(self, settings: Settings) -> int:
        """Of the largest image. With 0, the vision tower is not loaded."""
        if not self._vision or settings.max_images == 0:
            return 0
        return max(1, (settings.max_pixels or USUAL_PIXELS) // self._vision.token_side**2)

    def plan(self, settings: Settings, rank: int) -> Plan:
        """With the largest steps that leave a fair cache."""
        result = self.plan_with(settings, rank, 0)
        while result.halvings < HALVINGS:
            left = result.room - result.footprint.weights
            if result.fits and result.footprint.working <= WORKING_SHARE * left:
                break
            result = self.plan_with(settings, rank, result.halvings + 1 if left > 0 else HALVINGS)
        return result

    def plan_all(self, settings: Settings) -> list[Plan]:
        """For ranks that all have as much room as this one. They take the steps of the tightest."""
        plans = [self.plan(settings, rank) for rank in range(len(settings.devices))]
        most = max(each.halvings for each in plans)
        return [p if p.halvings == most else self.plan_with(settings, r, most) for r, p in enumerate(plans)]

    def plan_with(self, settings: Settings, rank: int, halvings: int) -> Plan:
        platform, room = self.platform, self.platform.room(settings)
        defaults = platform.max_num_seqs >> halvings, platform.max_num_batched_tokens >> halvings
        limits = cache_split.desired_limits(settings, self.config.vocab, self.config.context, *defaults)
        limits = replace(limits, image_tokens=min(self.image_tokens(settings), limits.max_model_len))
        outline = self._outline(self.drafts(settings), limits.image_tokens > 0)
        footprint = outline.measure(platform, settings, rank, limits)
        budget = int((room - footprint.weights - footprint.working) * platform.cache_share)
        return Plan(
            room, footprint, halvings, limits, cache_split.fit(settings, limits, footprint.costs, budget)
        )

    def refusal(self, settings: Settings, failed: Plan) -> CandelabraError:
        footprint, context = failed.footprint, failed.capacity.max_model_len
        entries = "--cache-memory" if settings.cache_memory else f"a cache of {context} tokens"
        remedies = [self._describe(settings, changes) for changes in self._remedies(settings)]
        advice = f"What would fit: {'; or '.join(remedies)}" if remedies else "Try a smaller model"
        return CandelabraError(
            f"the model needs {show_size(failed.needed)} and {show_size(max(failed.room, 0))} is free "
            f"{self.platform.describe_room(settings)}. It takes {show_size(footprint.weights)} for weights, "
            f"{show_size(footprint.working)} for working memory and {show_size(failed.cache)} for {entries}. "
            f"{advice}"
        )

    def _remedies(self, settings: Settings) -> Iterator[Changes]:
        """Each change that is enough by itself, or else the fewest that are together. Then more cards."""
        changes = dict(_changes(settings, self.drafts(settings) > 0, self.image_tokens(settings) > 0))
        if together := self._fewest(settings, {}, changes):
            singles = ({flag: change} for flag, change in changes.items())
            yield from [single for single in singles if self._fits(settings, single)] or [together]
        helped: Changes = {}  # the fewest cards that are enough with other changes too
        for ranks in range(len(settings.devices) + 1, 0 if settings.cpu else MOST_RANKS + 1):
            devices = tuple(range(ranks))
            cards: Changes = {f"{ranks} such cards (--d {','.join(map(str, devices))})": {"devices": devices}}
            if self._fits(settings, cards):
                yield cards
                return
            if not helped and (helped := self._fewest(settings, cards, changes)):
                yield helped

    def _fewest(self, settings: Settings, given: Changes, changes: Changes) -> Changes:
        """Make all the changes, then take back each one that the others can do without, dearest first."""
        if not self._fits(settings, given | changes):
            return {}
        for flag in reversed(list(changes)):
            fewer = {name: change for name, change in changes.items() if name != flag}
            if self._fits(settings, given | fewer):
                changes = fewer
        return given | changes

    def _fits(self, settings: Settings, changes: Changes) -> bool:
        changed = _apply(settings, changes)
        try:
            return all(self.plan_with(changed, rank, HALVINGS).fits for rank in range(len(changed.devices)))
        except CandelabraError:  # not every number of ranks can share a model
            return False

    def _describe(self, settings: Settings, changes: Changes) -> str:
        context = min(each.capacity.max_model_len for each in self.plan_all(_apply(settings, changes)))
        words = " and ".join(changes)
        if "--max-model-len N" not in words:
            return f"{words}, for a context of {context}"
        # A context that is asked for cannot give way if the estimate is a little off.
        return words.replace("--max-model-len N", f"--max-model-len {max(1, context * 9 // 10)}")


def _apply(settings: Settings, changes: Changes) -> Settings:
    return replace(settings, **dict(chain(*(change.items() for change in changes.values()))))


def _changes(settings: Settings, drafts: bool, has_vision: bool) -> Iterator[tuple[str, dict[str, object]]]:
    """What could save memory or find more, those that cost least first. A later one overrides an earlier."""
    if settings.cache_memory:
        yield "no --cache-memory", {"cache_memory": None}
    if settings.max_num_seqs or settings.max_num_batched_tokens:
        change: dict[str, object] = {"max_num_seqs": None, "max_num_batched_tokens": None}
        yield "no --max-num-seqs or --max-num-batched-tokens", change
    if settings.max_model_len:
        yield "--max-model-len N", {"max_model_len": None}
    if settings.cpu and len(settings.devices) > 1:
        yield "--d 0", {"devices": (0,)}
    if not settings.cpu and settings.gpu_memory_utilization < MOST_UTILIZATION:
        yield f"--gpu-memory-utilization {MOST_UTILIZATION}", {"gpu_memory_utilization": MOST_UTILIZATION}
    if has_vision:
        yield "--limit-mm-per-prompt image=0", {"max_images": 0}
    if drafts:
        yield "--mtp 0", {"mtp_drafts": 0}
    if not settings.fp8_cache:
        yield "--kv-cache-dtype fp8", {"fp8_cache": True}
    if not settings.isq:
        yield "--isq int8", {"isq": "int8"}
    if settings.isq != "int4":
        yield "--isq int4", {"isq": "int4"}
