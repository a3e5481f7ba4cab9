"""The defaults of a reply: the checkpoint's generation config, under `--override-generation-config`."""

import logging
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from candelabra.api.grammar.schemas import as_list
from candelabra.api.http.transport import Json
from candelabra.api.reply.sampling import MaxTokens, SamplingOptions
from candelabra.comm.messages import Sampling
from candelabra.errors import CandelabraError
from candelabra.pretrained.resolved import GENERATION

log = logging.getLogger("candelabra")
FLAG = "--override-generation-config"
Token = Annotated[int, Meta(ge=0)]
Word = Annotated[tuple[Token, ...], Meta(min_length=1)]
StopString = Annotated[str, Meta(min_length=1)]

# These would change a reply, and we lack them. Each maps to the value that turns it off.
# transformers' other entries are about its own speed and outputs, or have an effect only beside one of these.
UNSUPPORTED: dict[str, Any] = {
    **dict.fromkeys(["num_beams", "typical_p", "encoder_repetition_penalty", "guidance_scale"], 1),
    **dict.fromkeys(["min_length", "epsilon_cutoff", "eta_cutoff", "penalty_alpha"], 0),
    **dict.fromkeys(["no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "token_healing"], 0),
    **dict.fromkeys(["begin_suppress_tokens", "sequence_bias", "force_words_ids", "constraints"]),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"]),
    **dict.fromkeys(["top_h", "dola_layers", "watermarking_config", "max_time"]),
    # A GGUF file's.
    **dict.fromkeys(["general.sampling.mirostat", "general.sampling.xtc_probability"], 0),
    "general.sampling.penalty_last_n": -1,
    "general.sampling.sequence": None,
}


class GenerationConfig(SamplingOptions):
    """The entries of generation_config.json that are honoured."""

    do_sample: bool | None = None
    eos_token_id: int | list[int] | None = None
    max_new_tokens: MaxTokens | None = None
    min_new_tokens: Annotated[int, Meta(ge=0)] | None = None
    stop_strings: StopString | list[StopString] | None = None
    suppress_tokens: list[Token] | None = None
    bad_words_ids: list[Word] | None = None

    def over(self, defaults: Sampling) -> Sampling:
        sampling = super().over(defaults)
        return replace(sampling, temperature=0.0) if self.do_sample is False else sampling


class Overrides(GenerationConfig, forbid_unknown_fields=True):
    """The same from the flag, where an unknown entry is an error."""


class ReplyDefaults(Struct, frozen=True, kw_only=True):
    """What holds for every reply, unless its request says otherwise."""

    sampling: Sampling
    stop_tokens: frozenset[int]
    stop_strings: tuple[str, ...]
    bad_words: tuple[tuple[int, ...], ...]  # runs of tokens that no reply may complete
    max_tokens: int | None  # for a request that sets none
    min_tokens: int  # likewise
    cap: int | None  # on the tokens of any reply


def read_defaults(
    stated: Json, stop_tokens: list[int], given: Json, origin: str = GENERATION
) -> ReplyDefaults:
    """`stated` comes from the file `origin` and `given` from the flag. A null in `given` removes an entry."""
    if given.get("eos_token_id", []) is None:
        raise CandelabraError(f"{FLAG} can add an `eos_token_id`, but cannot remove the checkpoint's")
    overrides = _convert({name: value for name, value in given.items() if value is not None}, Overrides, FLAG)
    stated = {name: value for name, value in stated.items() if given.get(name, True) is not None}
    for name, nothing in UNSUPPORTED.items():
        if stated.get(name) not in (None, [], nothing):
            raise CandelabraError(
                f"{origin} sets `{name}` to {stated[name]!r}, which is not supported. "
                f"To serve the model without it, add {FLAG} '{{\"{name}\": null}}'"
            )
    if "max_length" in stated and "max_new_tokens" not in stated:
        log.info("the checkpoint's `max_length` is not used: --max-model-len sets the context")
    own = _convert(stated, GenerationConfig, origin)
    if overrides.do_sample:
        own.do_sample = True
    both = _convert(stated | given, GenerationConfig, FLAG)
    stop_tokens = [*stop_tokens, *as_list(overrides.eos_token_id)]
    # As in transformers, a bad word cannot take away the end of a reply.
    words = [word for word in both.bad_words_ids or [] if word not in [(token,) for token in stop_tokens]]
    return ReplyDefaults(
        sampling=overrides.over(own.over(Sampling())),
        stop_tokens=frozenset(stop_tokens),
        stop_strings=tuple(as_list(both.stop_strings)),
        bad_words=(*words, *((token,) for token in both.suppress_tokens or [])),
        max_tokens=both.max_new_tokens,
        min_tokens=both.min_new_tokens or 0,
        cap=overrides.max_new_tokens,
    )


def _convert(fields: Json, shape: type[GenerationConfig], origin: str) -> GenerationConfig:
    try:
        return msgspec.convert(fields, shape, strict=False)
    except msgspec.ValidationError as error:
        raise CandelabraError(f"{origin} holds a bad value: {error}") from None
