"""The fields that say how to generate, whatever the prompt is made from."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from candelabra.api.common.basic_options import BasicOptions, Stops, TokenLimit, Unlimited
from candelabra.api.common.logit_bias import LogitBias, biases
from candelabra.api.common.sampler_order import check_sampler_order
from candelabra.api.common.structured_output import ResponseFormat, StructuredOutputs, Words, only_shape
from candelabra.api.common.table import refuse
from candelabra.api.http.transport import Json
from candelabra.api.options import Options
from candelabra.api.prompt.token_cut import Side, TokenCut
from candelabra.api.reply.grammar_builder import Shape
from candelabra.api.reply.stops import stop_strings
from candelabra.errors import RequestError


class CacheOptions(Struct):
    prewarm: bool | None = None


class CommonBody(BasicOptions, kw_only=True):
    """The fields of every request that generates. Clients send null for an unset field, so each takes it."""

    model: str | None = None
    stream: bool | None = None
    cache_salt: Annotated[str, Meta(min_length=1)] | None = None  # read by owner.py
    priority: int | None = None  # likewise
    ollama_options: BasicOptions | None = field(default=None, name="options")
    logit_bias: LogitBias | None = None
    samplers: str | list[str] | None = None
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    max_output_tokens: TokenLimit | None = None
    max_new_tokens: TokenLimit | None = None
    n_predict: TokenLimit | None = None
    prompt_cache_options: CacheOptions | None = None
    truncate_prompt_tokens: Unlimited | None = None
    truncation_side: Side | None = None
    stop_sequences: Stops | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    min_tokens: Annotated[int, Meta(ge=0)] | None = None
    skip_special_tokens: bool | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: Words | None = None
    json_schema: Json | str | None = None
    format: Json | Literal["json", ""] | None = None  # Ollama's

    def __post_init__(self) -> None:
        for name in BasicOptions.__struct_fields__ if self.ollama_options else ():
            if getattr(self, name) is None:
                setattr(self, name, getattr(self.ollama_options, name))
        if self.repetition_penalty is None:
            self.repetition_penalty = self.repeat_penalty
        elif self.repeat_penalty not in (None, self.repetition_penalty):
            raise RequestError("`repeat_penalty` and `repetition_penalty` differ", "repeat_penalty")
        if self.repeat_last_n == 0:  # llama.cpp's penalties then look at no token
            self.presence_penalty, self.frequency_penalty, self.repetition_penalty = 0.0, 0.0, 1.0
        penalised = self.presence_penalty or self.frequency_penalty or (self.repetition_penalty or 1) != 1
        if penalised and self.repeat_last_n not in (None, -1):
            refuse("repeat_last_n", "together with a penalty, which always counts all tokens: send -1")
        if self.samplers:
            check_sampler_order(self.samplers, bool(penalised))

    def token_limits(self) -> list[int]:
        """Those that were given. A negative one says that there is none."""
        # OpenAI replaced `max_tokens` by `max_completion_tokens`, which therefore overrides it.
        openai = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        prewarm = 0 if self.prompt_cache_options and self.prompt_cache_options.prewarm else None
        others = self.max_output_tokens, self.max_new_tokens, self.n_predict, self.num_predict
        return [limit for limit in (openai, prewarm, *others) if limit is not None]

    def shapes(self) -> list[Shape]:
        return [
            *(self.response_format or ResponseFormat()).shapes("response_format"),
            *(self.structured_outputs or StructuredOutputs()).shapes("structured_outputs"),
            *StructuredOutputs(json=self.guided_json).shapes("guided_json"),
            *StructuredOutputs(regex=self.guided_regex).shapes("guided_regex"),
            *StructuredOutputs(choice=self.guided_choice).shapes("guided_choice"),
            *StructuredOutputs(json=self.json_schema).shapes("json_schema"),
            *StructuredOutputs(json=self._ollama_schema()).shapes("format"),
        ]

    def _ollama_schema(self) -> Json | None:
        return {"type": "object"} if self.format == "json" else self.format or None

    def options(self) -> Options:
        keep = self.truncate_prompt_tokens
        stops = stop_strings(self.stop, "stop") + stop_strings(self.stop_sequences, "stop_sequences")
        return Options(
            sampling=self,
            max_tokens=least(*self.token_limits()),
            min_tokens=self.min_tokens,
            cut=None if keep is None else TokenCut(keep, self.truncation_side or "left"),
            seed=self.seed,
            biases=biases(self.logit_bias),
            stop_strings=stop_strings(list(dict.fromkeys(stops)), "stop"),
            stop_tokens=frozenset(self.stop_token_ids or ()),
            ignore_eos=bool(self.ignore_eos),
            skip_special_tokens=self.skip_special_tokens is not False,
            shape=only_shape(self.shapes()),
            stream=bool(self.stream),
        )


def least(*limits: int | None) -> int | None:
    """A limit that has several names keeps to all of them."""
    return min((limit for limit in limits if limit is not None and limit >= 0), default=None)
