"""Tell from a chat template how its model writes calls."""

from candelabra.api.reply.calls.json_calls import Granite, Hermes, Llama, Mistral
from candelabra.api.reply.calls.syntax import CallSyntax
from candelabra.api.reply.calls.xml_calls import XmlCalls
from candelabra.settings import ToolFormat

# A template has the first syntax whose signs are all in its source.
SIGNS: dict[ToolFormat, tuple[str, ...]] = {
    "qwen_xml": ("<tool_call>", "<function=", "<parameter="),
    "granite": ("<|tool_call|>",),
    "mistral": ("[TOOL_CALLS]",),
    "hermes": ("<tool_call>", '"name'),
    "llama": ("<|start_header_id|>", '"parameters"'),
}


def recognise(template: str) -> ToolFormat | None:
    template = template.replace('\\"', '"')
    return next((name for name, signs in SIGNS.items() if all(sign in template for sign in signs)), None)


def syntax_for(name: ToolFormat, template: str) -> CallSyntax:
    syntaxes = {
        "qwen_xml": XmlCalls(),
        "hermes": Hermes(),
        "granite": Granite(),
        "llama": Llama(),
        "mistral": Mistral(template),
    }
    return syntaxes[name]
