"""Render a checkpoint's chat template as transformers does. A template is a stranger's code: sandbox it."""

import json
from datetime import datetime
from functools import partial
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from candelabra.errors import CandelabraError, RequestError

Message = dict[str, Any]


class GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only renders its body."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        parser.stream.skip()
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def refuse(message: str) -> NoReturn:
    raise TemplateError(message)


class ChatTemplate:
    def __init__(self, source: str, origin: str, special_tokens: dict[str, str]) -> None:
        self.source = source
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
            self._template = sandbox.from_string(source, names | special_tokens)
        except TemplateSyntaxError as error:
            raise CandelabraError(
                f"the chat template in {origin} is broken at its line {error.lineno}: {error.message}"
            ) from None

    def render(self, messages: list[Message], variables: dict[str, Any], add_generation_prompt: bool) -> str:
        try:
            return self._template.render(
                variables | {"messages": messages, "add_generation_prompt": add_generation_prompt}
            )
        except Exception as error:  # odd messages can make a template fail in any way
            raise RequestError(f"the chat template refused these messages: {error}", "messages") from None
