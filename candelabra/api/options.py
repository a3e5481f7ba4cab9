"""What a request asks of its replies, in the one form into which every dialect translates its fields."""

from msgspec import Struct

from candelabra.api.prompt.token_cut import TokenCut
from candelabra.api.reply.grammar_builder import Shape
from candelabra.api.reply.sampling import SamplingOptions


class Options(Struct, frozen=True, kw_only=True):
    """How to generate, whichever dialect asked for it."""

    sampling: SamplingOptions
    max_tokens: int | None = None  # 0 only puts the prompt in the cache
    min_tokens: int | None = None  # no stop token or stop string ends the reply sooner
    n: int = 1
    seed: int | None = None
    biases: list[tuple[int | str, float]] = []  # as asked for: of a token, or of each token of a text
    logit_bias: dict[int, float] = {}  # their sums, which the job's builder fills in
    stop_strings: tuple[str, ...] = ()
    stop_tokens: frozenset[int] = frozenset()
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None  # how many alternatives to report beside each token
    labels: tuple[int, ...] = ()  # the first token's alternatives are these, in place of the likeliest
    echo: bool = False  # repeat the prompt before the reply
    shape: Shape | None = None  # structured output
    stream: bool = False
    show_reasoning: bool = True
    cut: TokenCut | None = None  # of each prompt
    drop_old_turns: bool = False  # of a conversation that is too long
