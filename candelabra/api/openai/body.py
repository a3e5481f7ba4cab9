"""The fields that chat and completions share, and their translation into a job."""

import re
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from candelabra.api.checkpoint import Checkpoint
from candelabra.api.generation import Choice, Job
from candelabra.api.prompts import Prompt, check_tokens
from candelabra.api.sampling import SamplingOptions, choice_seed, for_kernels
from candelabra.api.transport import Json
from candelabra.comm.messages import Capacity
from candelabra.errors import RequestError
from candelabra.limits import MAX_LOGIT_BIAS, MAX_LOGPROBS
from candelabra.runtime.request import Request

MAX_CHOICES = 1024  # prompts times n

Alternatives = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]
Bias = Annotated[float, Meta(ge=-100, le=100)]
StopString = Annotated[str, Meta(max_length=1024)]

# Ignoring one of these would silently give another reply than the one asked for.
# Each may be null, or hold one of the values that change nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "tool_choice": ("auto", "none"),
    "functions": ([],),
    "response_format": ({"type": "text"}, {}),
    "structured_outputs": ({},),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "modalities": (["text"],),
    "documents": ([],),
    "chat_template": (),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "suffix": ("",),
    "best_of": (1,),
    "use_beam_search": (False,),
    "bad_words": ([],),
    "allowed_token_ids": (),
    "prompt_logprobs": (),
    "truncate_prompt_tokens": (),
    "include_stop_str_in_output": (False,),
}


class StreamOptions(Struct):
    include_usage: bool | None = None


class Body(SamplingOptions, kw_only=True):
    """Clients send null for a field that they leave unset, so every optional field takes it."""

    n: Annotated[int, Meta(ge=1)] | None = None
    seed: int | None = None
    logit_bias: Annotated[dict[int, Bias], Meta(max_length=MAX_LOGIT_BIAS)] | None = None
    stop: StopString | Annotated[list[StopString], Meta(max_length=64)] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    min_tokens: int | None = None
    skip_special_tokens: bool | None = None
    return_token_ids: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    def count_choices(self, prompts: int) -> int:
        """`n`, once it is known not to be too many."""
        n = self.n or 1
        if prompts * n > MAX_CHOICES:
            raise RequestError(f"a request may ask for {MAX_CHOICES} choices, not {prompts * n}", "n")
        return n

    def job(
        self,
        prompts: list[Prompt],
        checkpoint: Checkpoint,
        capacity: Capacity,
        max_tokens: int | None,
        logprobs: int | None,
        echo: bool = False,
    ) -> Job:
        n = self.count_choices(len(prompts))
        if self.min_tokens and not self.ignore_eos:
            raise RequestError("`min_tokens` is supported only together with `ignore_eos`", "min_tokens")
        bias, stop_tokens = self.logit_bias or {}, frozenset(self.stop_token_ids or ())
        check_tokens(bias, capacity.vocab, "logit_bias")
        check_tokens(stop_tokens, capacity.vocab, "stop_token_ids")
        if not self.ignore_eos:
            stop_tokens |= {token for token in checkpoint.stop_tokens if 0 <= token < capacity.vocab}
        sampling = replace(
            for_kernels(self.over(checkpoint.defaults), capacity.vocab),
            logit_bias=bias,
            logprobs=None if logprobs is None else min(logprobs, capacity.vocab),
        )

        def choice(prompt: Prompt, number: int) -> Choice:
            room = capacity.max_model_len - len(prompt.tokens)
            request = Request(
                prompt=prompt.tokens,
                sampling=replace(sampling, seed=choice_seed(self.seed, number)),
                max_tokens=room if max_tokens is None else min(max(max_tokens, 1), room),
                stop_tokens=stop_tokens,
                score_prompt=echo and logprobs is not None,
                marks=prompt.marks,
            )
            return Choice(prompt, request)

        return Job(
            choices=[choice(prompt, number) for prompt in prompts for number in range(n)],
            n=n,
            stop_strings=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ()),
            skip_special_tokens=self.skip_special_tokens is not False,
            echo=echo,
            echo_only=max_tokens == 0,
        )


B = TypeVar("B", bound=Struct)


def parse(fields: Json, shape: type[B]) -> B:
    for name, harmless in UNSUPPORTED.items():
        if fields.get(name) not in (None, *harmless):
            raise RequestError(f"`{name}` is not supported", name, "unsupported_parameter")
    try:
        return msgspec.convert(fields, shape, str_keys=True)
    except msgspec.ValidationError as error:
        field = re.search(r"(?:`\$\.|^Object missing required field `(?=\w+`$))(\w+)", str(error))
        raise RequestError(str(error), field[1] if field else None) from None
