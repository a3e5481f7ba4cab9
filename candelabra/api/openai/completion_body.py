"""The body of a completion request."""

from msgspec.structs import replace

from candelabra.api.common.body import CommonBody
from candelabra.api.openai.body import Alternatives, Choices, StreamOptions
from candelabra.api.options import Options
from candelabra.errors import RequestError


class CompletionBody(CommonBody, kw_only=True):
    prompt: str | list[str | int | list[int]]
    n: Choices | None = None
    n_cmpl: Choices | None = None  # llama.cpp's names for `n` and `logprobs`
    n_probs: Alternatives | None = None
    logprobs: Alternatives | None = None
    echo: bool | None = None
    add_special_tokens: bool | None = None
    return_progress: bool | None = None
    timings_per_token: bool | None = None
    return_token_ids: bool | None = None
    stream_options: StreamOptions | None = None

    def options(self) -> Options:
        n, logprobs = self.n_cmpl or self.n or 1, self.n_probs or self.logprobs
        return replace(super().options(), n=n, logprobs=logprobs, echo=bool(self.echo))

    def sources(self) -> list[str | list[int]]:
        """`prompt` is a text, a list of token ids, or a list of either."""
        if isinstance(self.prompt, str):
            return [self.prompt]
        tokens = [item for item in self.prompt if isinstance(item, int)]
        batch = [item for item in self.prompt if not isinstance(item, int)]
        if tokens and batch:
            raise RequestError("`prompt` mixes token ids with whole prompts", "prompt")
        return batch or [tokens]
