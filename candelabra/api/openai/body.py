"""The fields that chat and completions share."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from candelabra.api.body import read_embedded
from candelabra.api.grammar import Shape
from candelabra.api.jobs import Options
from candelabra.api.sampling import SamplingOptions
from candelabra.api.stops import stop_strings
from candelabra.api.transport import Json
from candelabra.errors import RequestError
from candelabra.limits import MAX_LOGIT_BIAS, MAX_LOGPROBS

Alternatives = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]
Bias = Annotated[float, Meta(ge=-100, le=100)]
Words = Annotated[list[str], Meta(min_length=1)]

# Each with the values that ask for nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "functions": ([],),
    "guided_grammar": (),
    "modalities": (["text"],),
    "documents": ([],),
    "chat_template": (),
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


class NamedSchema(Struct):
    schema: Json | None = None
    strict: bool | None = None


class Format(NamedSchema):
    """Chat has the schema under `json_schema`, and the other dialects beside `type`."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    def shape(self, param: str, always_strict: bool = False) -> Shape | None:
        named = self.json_schema or self
        schema, strict = named.schema, always_strict or bool(named.strict or self.strict)
        if self.type == "json_schema" and schema is None:
            raise RequestError(f"`{param}` of type `json_schema` needs a `schema`", param)
        if self.type == "text":
            return None
        return Shape("schema", {"type": "object"} if schema is None else schema, param, strict)


class StructuredOutputs(Struct):
    json: Json | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Words | None = None
    grammar: None = None  # known to vLLM, and refused here
    structural_tag: None = None

    def shapes(self, param: str) -> list[Shape]:
        schema = read_embedded(self.json, param) if isinstance(self.json, str) else self.json
        shapes = [
            Shape("schema", schema, param),
            Shape("schema", {"type": "object"} if self.json_object else None, param),
            Shape("regex", self.regex, param),
            Shape("choice", self.choice, param),
        ]
        return [shape for shape in shapes if shape.value is not None]


class Body(SamplingOptions, kw_only=True):
    """Clients send null for a field that they leave unset, so every optional field takes it."""

    model: str | None = None
    n: Annotated[int, Meta(ge=1)] | None = None
    seed: int | None = None
    logit_bias: Annotated[dict[int, Bias], Meta(max_length=MAX_LOGIT_BIAS)] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    min_tokens: int | None = None
    skip_special_tokens: bool | None = None
    return_token_ids: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: Format | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: Words | None = None

    def options(self, max_tokens: int | None, logprobs: int | None, echo: bool = False) -> Options:
        if self.min_tokens and not self.ignore_eos:
            raise RequestError("`min_tokens` is supported only together with `ignore_eos`", "min_tokens")
        return Options(
            sampling=self,
            max_tokens=max_tokens,
            n=self.n or 1,
            seed=self.seed,
            logit_bias=self.logit_bias or {},
            stop_strings=stop_strings(self.stop, "stop"),
            stop_tokens=frozenset(self.stop_token_ids or ()),
            ignore_eos=bool(self.ignore_eos),
            skip_special_tokens=self.skip_special_tokens is not False,
            logprobs=logprobs,
            echo=echo,
            shape=self._shape(),
        )

    def _shape(self) -> Shape | None:
        shapes = [
            *filter(None, [(self.response_format or Format()).shape("response_format")]),
            *(self.structured_outputs or StructuredOutputs()).shapes("structured_outputs"),
            *StructuredOutputs(json=self.guided_json).shapes("guided_json"),
            *StructuredOutputs(regex=self.guided_regex).shapes("guided_regex"),
            *StructuredOutputs(choice=self.guided_choice).shapes("guided_choice"),
        ]
        if len(shapes) > 1:
            raise RequestError("a request may ask for only one kind of structured output", shapes[1].param)
        return shapes[0] if shapes else None
