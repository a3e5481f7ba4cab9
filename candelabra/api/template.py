"""Render a checkpoint's chat template as transformers does. A template is a stranger's code: sandbox it."""

import json
from datetime import datetime
from functools import partial
from typing import NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from candelabra.api.conversation import OPEN, Message
from candelabra.api.transport import Json
from candelabra.errors import CandelabraError, RequestError


class GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only renders its body."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        parser.stream.skip()
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def compile_template(source: str, origin: str, special_tokens: dict[str, str]) -> Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, loopcontrols]
    )
    sandbox.filters["tojson"] = partial(json.dumps, ensure_ascii=False)  # Jinja's own escapes HTML
    names = {
        "raise_exception": refuse,
        "strftime_now": lambda pattern: datetime.now().strftime(pattern),
        "tools": None,
        "documents": None,
    }
    try:
        return sandbox.from_string(source, names | special_tokens)
    except TemplateSyntaxError as error:
        raise CandelabraError(
            f"the chat template in {origin} is broken at its line {error.lineno}: {error.message}"
        ) from None


class ChatTemplate:
    """Some checkpoints have a second template, `tool_source`, for conversations with tools."""

    def __init__(
        self, source: str, origin: str, special_tokens: dict[str, str], tool_source: str | None = None
    ) -> None:
        self.source, self.tool_source = source, tool_source or source
        self.can_think = "enable_thinking" in source and OPEN in source
        self._plain = compile_template(source, origin, special_tokens)
        self._with_tools = (
            compile_template(tool_source, origin, special_tokens) if tool_source else self._plain
        )

    def render(self, messages: list[Message], variables: Json, add_generation_prompt: bool) -> str:
        template = self._with_tools if variables.get("tools") else self._plain
        try:
            return template.render(
                variables | {"messages": messages, "add_generation_prompt": add_generation_prompt}
            )
        except Exception as error:  # odd messages can make a template fail in any way
            cause = str(error).encode(errors="replace").decode()  # it may repeat a quoted special token
            raise RequestError(f"the chat template refused these messages: {cause}", "messages") from None
