"""Have a chat template show how its model writes calls. Its source may hold several ways, or none."""

from candelabra.api.http.transport import Json
from candelabra.api.prompt.abilities import try_render
from candelabra.api.prompt.conversation import Message, past_call
from candelabra.api.prompt.template import ChatTemplate
from candelabra.api.reply.calls.choose import recognise
from candelabra.api.tools import function_tool

TOOL = function_tool("probe_tool", "A tool.", None, False)
QUESTION: Message = {"role": "user", "content": "probe_user"}
CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [past_call("abcdefghi", TOOL.name, {"key": "value"})],
}


def call_sample(template: ChatTemplate, variables: Json) -> str:
    """A past call as the template renders it, or failing that, its instructions for calls."""
    variables = variables | {"tools": [TOOL.spec]}
    _, _, turn = (try_render(template, [QUESTION, CALL], variables) or "").rpartition(QUESTION["content"])
    if recognise(turn):
        return turn
    # The instructions stand beside the JSON of the tools, which must not pass for the sign of a syntax.
    if not recognise(template.tool_source):
        return ""
    prompt = try_render(template, [QUESTION], variables) or ""
    return prompt if recognise(prompt) else template.tool_source
