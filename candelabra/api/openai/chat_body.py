"""The body of a chat request, and its translation into a conversation."""

from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import replace

from candelabra.api.common.conversation_body import ConversationBody
from candelabra.api.http.transport import Json
from candelabra.api.openai.body import Alternatives, Choices, StreamOptions
from candelabra.api.openai.chat_messages import ChatMessage, for_template
from candelabra.api.openai.chat_tools import ChatTool, ChatToolChoice
from candelabra.api.openai.parts import Content, joined, words_of
from candelabra.api.options import Options
from candelabra.api.prompt.conversation import Conversation
from candelabra.api.tools import ToolChoice, ToolMode, note_hosted_tools
from candelabra.errors import RequestError

ChatMessages = Annotated[list[ChatMessage], Meta(min_length=1)]


class ChatFields(ConversationBody, kw_only=True):
    """All of a chat request but `messages`, which a batch has in another shape."""

    system: Content = None
    n: Choices | None = None
    n_cmpl: Choices | None = None  # llama.cpp's names for `n` and `top_logprobs`
    n_probs: Alternatives | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    echo: bool | None = None
    return_token_ids: bool | None = None
    return_progress: bool | None = None
    timings_per_token: bool | None = None
    stream_options: StreamOptions | None = None
    tools: list[ChatTool] | None = None
    tool_choice: ToolMode | ChatToolChoice | None = None
    web_search_options: Json | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def options(self) -> Options:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs` to be true", "top_logprobs")
        logprobs = (self.top_logprobs or 0) if self.logprobs else None
        return replace(super().options(), n=self.n_cmpl or self.n or 1, logprobs=self.n_probs or logprobs)

    def conversation(self, messages: list[ChatMessage]) -> Conversation:
        if self.continue_final_message and self.add_generation_prompt:
            message = "`continue_final_message` and `add_generation_prompt` exclude each other"
            raise RequestError(message, "continue_final_message")
        if self.web_search_options is not None:
            note_hosted_tools(frozenset({"web_search_options"}))
        choice = self.tool_choice or "auto"
        ending: Literal["reply", "none"] = "none" if self.add_generation_prompt is False else "reply"
        return self.assemble(
            joined(self.system),
            for_template(messages),
            [tool.tool() for tool in self.tools or ()],
            ToolChoice(choice) if isinstance(choice, str) else choice.choice(),
            "continue" if self.continue_final_message else ending,
        )

    def echoed(self, messages: list[ChatMessage]) -> str:
        """As in vLLM, `echo` repeats the last message only if it is the assistant's."""
        last = messages[-1]
        return words_of(last.content) if self.echo and last.role == "assistant" else ""


class ChatBody(ChatFields, kw_only=True):
    messages: ChatMessages

    def histories(self) -> list[list[ChatMessage]]:
        return [self.messages]


class ChatBatchBody(ChatFields, kw_only=True):
    messages: Annotated[list[ChatMessages], Meta(min_length=1)]

    def histories(self) -> list[list[ChatMessage]]:
        return self.messages
