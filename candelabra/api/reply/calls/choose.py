"""Tell from a sample of a prompt how its model writes calls."""

from functools import cache

from candelabra.api.reply.calls.json_calls import Granite, Hermes, Llama, Mistral
from candelabra.api.reply.calls.syntax import CallSyntax
from candelabra.api.reply.calls.xml_calls import XmlCalls
from candelabra.settings import ToolFormat

# A sample has the first syntax whose signs are all in it.
SIGNS: dict[ToolFormat, tuple[str, ...]] = {
    "qwen_xml": ("<tool_call>", "<function=", "<parameter="),
    "granite": ("<|tool_call|>",),
    "mistral": ("[TOOL_CALLS]",),
    "hermes": ("<tool_call>", '"name'),
    "llama": ("<|start_header_id|>", '"parameters"'),
}
SYNTAXES = {"qwen_xml": XmlCalls(), "hermes": Hermes(), "granite": Granite(), "llama": Llama()}
mistral = cache(Mistral)  # one object for each syntax, so that two formats can be compared


def recognise(sample: str) -> ToolFormat | None:
    sample = sample.replace('\\"', '"')
    return next((name for name, signs in SIGNS.items() if all(sign in sample for sign in signs)), None)


def syntax_for(name: ToolFormat, sample: str) -> CallSyntax:
    return mistral("[ARGS]" in sample, "[CALL_ID]" in sample) if name == "mistral" else SYNTAXES[name]
