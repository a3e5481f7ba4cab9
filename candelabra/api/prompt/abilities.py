"""Find out, by trying it at start-up, which kinds of conversation a chat template can show."""

from msgspec import Struct

from candelabra.api.prompt.conversation import Message, past_call
from candelabra.api.prompt.template import ChatTemplate, Runaway
from candelabra.api.tools import function_tool
from candelabra.errors import CandelabraError, RequestError


class TemplateAbilities(Struct, frozen=True, kw_only=True):
    """What a template shows, as opposed to dropping, moving or refusing it.

    With the defaults it shows only a user and an assistant who take turns.
    """

    tools: bool = False
    calls: int = 0  # in one turn: none, one, or any number (2)
    text_with_calls: bool = False
    results: bool = False
    user_after_result: bool = False  # with no answer of the assistant's between them
    system: bool = False
    lasting_system: bool = False  # also when the last message is not the user's
    late_system: bool = False
    reply_first: bool = False
    repeats: bool = False  # two turns of one side in a row
    no_user: bool = False


def probe(template: ChatTemplate, with_tools: bool) -> TemplateAbilities:
    """Tools change what a template does with the messages, or select another template."""
    variables = {"tools": [function_tool("probe_tool", "A tool.", None, False).spec] if with_tools else None}

    def render(*messages: Message) -> str | None:
        try:
            return template.render(list(messages), variables, add_generation_prompt=True)
        except Runaway:
            raise
        except RequestError:
            return None

    def shows(*messages: Message, words: str = "") -> bool:
        """Whether the words, or else the contents, appear in their order."""
        text = render(*messages) or ""
        places = [
            text.find(word) for word in words.split() or [m["content"] for m in messages if m["content"]]
        ]
        return min(places) >= 0 and places == sorted(places)

    def calling(*names: str, text: str = "") -> Message:
        calls = [past_call("abcdefghi", name, {"key": "value"}) for name in names]
        return {"role": "assistant", "content": text, "tool_calls": calls}

    system, user, assistant = ({"role": r, "content": f"probe_{r}"} for r in ("system", "user", "assistant"))
    again = user | {"content": "probe_again"}
    result = {"role": "tool", "content": "probe_result", "tool_call_id": "abcdefghi"}
    # One that raises an error may only need a request's variables, and it tells each client so.
    if render(user) is not None and not shows(user) and not shows(system, user, words=user["content"]):
        raise CandelabraError(
            f"the chat template in {template.origin} does not show the user's message, so the model would "
            "never see it: replace the file, or give another with --chat-template"
        )
    return TemplateAbilities(
        tools=shows(user, words="probe_tool"),
        calls=shows(user, calling("probe_one"), words="probe_one")
        + shows(user, calling("probe_one", "probe_two"), words="probe_one probe_two"),
        text_with_calls=shows(user, calling("probe_one", text="probe_text")),
        results=shows(user, calling("probe_one"), result),
        user_after_result=shows(user, calling("probe_one"), result, again),
        system=shows(system, user),
        lasting_system=shows(system, user, assistant),
        late_system=shows(user, assistant, system, again) and shows(user, system),
        # Given tools, Llama's template takes the first message for the user's, and shows only its text.
        reply_first=shows(assistant, user)
        and shows(calling("probe_one"), user, words="probe_one")
        == shows(user, calling("probe_one"), words="probe_one"),
        repeats=shows(user, again),
        no_user=shows(system),
    )
