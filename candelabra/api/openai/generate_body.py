"""The body of /inference/v1/generate, which is also what the render routes answer."""

from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from candelabra.api.common.basic_options import Unlimited
from candelabra.api.common.body import CommonBody
from candelabra.api.common.fields import dialect_table
from candelabra.api.common.table import Table, names, refuse
from candelabra.api.http.transport import Json
from candelabra.api.openai.body import Alternatives, Choices, StreamOptions
from candelabra.api.openai.fields import CHAT, STREAM_OPTIONS
from candelabra.api.options import Options
from candelabra.api.prompt.conversation import Conversation
from candelabra.api.reply.parser import Start

CHAT_FIELDS = "tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs"


class SamplingParams(CommonBody, kw_only=True):
    n: Choices | None = None
    logprobs: Alternatives | None = None
    prompt_logprobs: Alternatives | None = None
    thinking_token_budget: Unlimited | None = None

    def options(self) -> Options:
        """The ranks report one number of alternatives for the prompt and the reply, so ask for the larger."""
        counts = [count for count in (self.logprobs, self.prompt_logprobs) if count is not None]
        echo = self.prompt_logprobs is not None
        return replace(super().options(), n=self.n or 1, logprobs=max(counts, default=None), echo=echo)


class ChatContext(Struct, kw_only=True):
    """What a chat request demands of its reply, and its tokens do not show.

    It holds the tools and not their grammar, so that a grammar only ever comes from the checked builder.
    """

    start: Start  # these three are those of the `Prompt`
    may_think: bool = False
    marks: Annotated[list[int], Meta(max_length=2)] = []
    tools: list[Json] | None = None  # the rest are the chat request's
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: Json | None = None

    def conversation(self) -> Conversation:
        """Its one message is never rendered."""
        fields = {name: getattr(self, name) for name in CHAT_FIELDS}
        chat = CHAT.read(fields | {"messages": [{"role": "user", "content": "."}]})
        return chat.conversation(chat.messages)


class GenerateBody(Struct, kw_only=True):
    token_ids: Annotated[list[int], Meta(min_length=1)]
    sampling_params: SamplingParams
    chat_context: ChatContext | None = None
    reasoning_ended: bool | None = None
    request_id: str | None = None
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None
    cache_salt: Annotated[str, Meta(min_length=1)] | None = None  # read by owner.py
    priority: int | None = None  # likewise

    def __post_init__(self) -> None:
        if self.stream and self.sampling_params.prompt_logprobs is not None:
            refuse("sampling_params.prompt_logprobs", "in a stream")
        if self.sampling_params.cache_salt:  # it would keep nobody apart
            refuse("sampling_params.cache_salt", "there: put it beside `token_ids`")

    def options(self) -> Options:
        return replace(self.sampling_params.options(), stream=bool(self.stream))


_SHARED = dialect_table(SamplingParams, {}, harmless=names("flat_logprobs output_kind skip_clone detokenize"))
SAMPLING_PARAMS = replace(
    _SHARED,
    refused=_SHARED.refused
    | {
        "extra_args": ({},),
        "prompt_logprob_start": (),
        "prompt_logprob_token_ids": ([],),
        "skip_reading_prefix_cache": (False,),
        "trace_decode_token_ids": ([],),
    },
)
GENERATE = Table(
    GenerateBody,
    refused={
        "content_parts": ([],),
        "ec_transfer_params": ({},),
        "encode_media_fragment": (),
        "features": (),  # images, whose pixels are not among the tokens
        "kv_transfer_params": ({},),
        "output_mode": ("tokens",),
        "return_prompt_features": (False,),
    },
    harmless=names("media_io_kwargs mm_processor_kwargs parse_context reasoning_parser_kwargs token_offsets"),
    inner={"sampling_params": SAMPLING_PARAMS, "stream_options": STREAM_OPTIONS},
)
