"""The fields that say how to generate, whatever the prompt is made from."""

from typing import Annotated

from msgspec import Meta

from candelabra.api.common.structured_output import ResponseFormat, StructuredOutputs, Words, only_shape
from candelabra.api.common.table import refuse
from candelabra.api.http.transport import Json
from candelabra.api.jobs import Options
from candelabra.api.reply.grammar_builder import Shape
from candelabra.api.reply.sampling import MaxTokens, RepetitionPenalty, SamplingOptions
from candelabra.api.reply.stops import stop_strings
from candelabra.errors import RequestError
from candelabra.limits import MAX_LOGIT_BIAS

Bias = Annotated[float, Meta(ge=-100, le=100)]
Unlimited = Annotated[int, Meta(ge=-1)]  # llama.cpp writes -1 for "no limit"


class CommonBody(SamplingOptions, kw_only=True):
    """The fields of every request that generates. Clients send null for an unset field, so each takes it."""

    model: str | None = None
    stream: bool | None = None
    cache_salt: Annotated[str, Meta(min_length=1)] | None = None  # read by owner.py
    priority: int | None = None  # likewise
    seed: int | None = None
    logit_bias: Annotated[dict[int, Bias], Meta(max_length=MAX_LOGIT_BIAS)] | None = None
    repeat_penalty: RepetitionPenalty | None = None
    repeat_last_n: Unlimited | None = None
    max_tokens: MaxTokens | None = None
    max_completion_tokens: MaxTokens | None = None
    max_output_tokens: MaxTokens | None = None
    max_new_tokens: MaxTokens | None = None
    n_predict: Unlimited | None = None
    stop: str | list[str] | None = None
    stop_sequences: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    min_tokens: int | None = None
    skip_special_tokens: bool | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: Words | None = None
    json_schema: Json | str | None = None

    def __post_init__(self) -> None:
        if self.min_tokens and not self.ignore_eos:
            refuse("min_tokens", "without `ignore_eos`")
        if self.n_predict == 0:
            refuse("n_predict", "with the value 0")
        if self.repetition_penalty is None:
            self.repetition_penalty = self.repeat_penalty
        elif self.repeat_penalty not in (None, self.repetition_penalty):
            raise RequestError("`repeat_penalty` and `repetition_penalty` differ", "repeat_penalty")
        penalised = self.presence_penalty or self.frequency_penalty or (self.repetition_penalty or 1) != 1
        if penalised and self.repeat_last_n not in (None, -1):
            refuse("repeat_last_n", "together with a penalty, which always counts all tokens")

    def token_limit(self) -> int | None:
        # OpenAI replaced `max_tokens` by `max_completion_tokens`, which therefore overrides it.
        limits = self.max_completion_tokens or self.max_tokens, self.max_output_tokens, self.max_new_tokens
        return least(*limits, self.n_predict)

    def shapes(self) -> list[Shape]:
        return [
            *(self.response_format or ResponseFormat()).shapes("response_format"),
            *(self.structured_outputs or StructuredOutputs()).shapes("structured_outputs"),
            *StructuredOutputs(json=self.guided_json).shapes("guided_json"),
            *StructuredOutputs(regex=self.guided_regex).shapes("guided_regex"),
            *StructuredOutputs(choice=self.guided_choice).shapes("guided_choice"),
            *StructuredOutputs(json=self.json_schema).shapes("json_schema"),
        ]

    def options(self) -> Options:
        stops = stop_strings(self.stop, "stop") + stop_strings(self.stop_sequences, "stop_sequences")
        return Options(
            sampling=self,
            max_tokens=self.token_limit(),
            seed=self.seed,
            logit_bias=self.logit_bias or {},
            stop_strings=stop_strings(list(dict.fromkeys(stops)), "stop"),
            stop_tokens=frozenset(self.stop_token_ids or ()),
            ignore_eos=bool(self.ignore_eos),
            skip_special_tokens=self.skip_special_tokens is not False,
            shape=only_shape(self.shapes()),
            stream=bool(self.stream),
        )


def least(*limits: int | None) -> int | None:
    """A limit that has several names keeps to all of them."""
    return min((limit for limit in limits if limit not in (None, -1)), default=None)
