"""What the tables in this folder are made of: a peer's flag, and the effect that it has here."""

import argparse
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

HONOURED = "Honoured, some only with certain values"
UNSET = "", "None"  # vLLM reads these as if an optional flag were left out


@dataclass(frozen=True)
class Effect:
    """What comes of giving a flag. The empty one says that things are so already."""

    changes: dict[str, Any] = field(default_factory=dict)  # to the parsed arguments
    is_idle: bool = False  # it means nothing here. One line of the log names all such flags
    notice: str = ""  # what is done in its place
    refusal: str = ""  # why the server does not start, and what to change

    @property
    def about(self) -> str:
        if self.refusal:
            return f"Refused: {self.refusal}"
        if self.notice:
            return f"Taken, with a notice: {self.notice}"
        return "Without effect, and named in the log" if self.is_idle else HONOURED


ALREADY_SO = Effect()
IDLE = Effect(is_idle=True)


def sets(**changes: Any) -> Effect:
    return Effect(changes)


def instead(notice: str, **changes: Any) -> Effect:
    return Effect(changes, notice=notice)


def refuse(why: str) -> Effect:
    return Effect(refusal=why)


class Flag(NamedTuple):
    """`read` gets the flag's value or values. For a toggle, that is whether it was turned on."""

    read: Callable[[Any], Effect]
    form: Literal["value", "values", "switch", "toggle"] = "value"  # a toggle has a --no- form too
    about: str = HONOURED  # for --help=all


def stored(name: str, kind: Callable[[str], Any] = str) -> Flag:
    """The value goes to the argument `name`."""
    return Flag(lambda text: sets(**{name: kind(text)}))


def value(effect: Effect, unless: tuple[str, ...] = UNSET) -> Flag:
    """Any value has the effect, but for those that turn the peer's feature off."""
    return Flag(lambda text: ALREADY_SO if text in unless else effect, about=effect.about)


def values(effect: Effect) -> Flag:
    return Flag(lambda texts: ALREADY_SO if set(texts) <= set(UNSET) else effect, "values", effect.about)


def switch(effect: Effect) -> Flag:
    return Flag(lambda _: effect, "switch", effect.about)


def toggle(on: Effect, off: Effect = ALREADY_SO) -> Flag:
    return Flag(lambda is_on: on if is_on else off, "toggle", on.about)


def boolean(name: str) -> Flag:
    """A toggle for the argument `name`."""
    return toggle(sets(**{name: True}), sets(**{name: False}))


def one_of(choices: Mapping[str, Effect], remedy: str = "") -> Flag:
    """Without a `remedy`, the refusal of another value lists the choices."""
    remedy = remedy or f"only {', '.join(name for name in choices if name not in UNSET)}"

    def read(text: str) -> Effect:
        return choices.get(text.lower(), choices.get(text, refuse(f"{text!r} cannot be honoured, {remedy}")))

    return Flag(read)


def each(names: str, entry: Any) -> dict[str, Any]:
    """Rows of a table that share an entry. A slash joins a flag to its short name."""
    return dict.fromkeys(names.split(), entry)


def opposites(name: str) -> list[str]:
    """The names that turn a toggle off. vLLM pairs --enable-x with --disable-x, and with --no-enable-x."""
    verb, _, rest = name.removeprefix("--").partition("-")
    other = {"enable": "disable", "disable": "enable"}.get(verb)
    return [f"--no-{name[2:]}", *([f"--{other}-{rest}"] if other else [])]


class Translate(argparse.Action):
    """Applies a `Flag`, and keeps its effect for the report. Of a repeated flag, the last one counts."""

    def __init__(self, option_strings: list[str], dest: str, flag: Flag, **options: Any) -> None:
        self._flag = flag
        self._opposites = opposites(option_strings[0]) if flag.form == "toggle" else []
        forms: dict[str, Any] = {"value": None, "values": "+", "switch": 0, "toggle": 0}
        super().__init__([*option_strings, *self._opposites], dest, nargs=forms[flag.form], **options)

    def __call__(
        self, parser: argparse.ArgumentParser, args: argparse.Namespace, given: Any, name: str | None = None
    ) -> None:
        try:
            effect = self._flag.read(name not in self._opposites if self._flag.form == "toggle" else given)
        except (argparse.ArgumentTypeError, ValueError) as error:
            raise argparse.ArgumentError(self, str(error)) from None
        vars(args).update(effect.changes, effects=args.effects | {self.dest: (name, effect)})
