"""What becomes of each field of a chat or completion request."""

from typing import Any

from msgspec.structs import replace

from candelabra.api.common.fields import dialect_table
from candelabra.api.common.table import NoFields, Table, names
from candelabra.api.openai import chat_body, chat_messages, chat_tools, parts
from candelabra.api.openai.body import StreamOptions
from candelabra.api.openai.completion_body import CompletionBody
from candelabra.api.tools import InputFormat

STREAM_OPTIONS = Table(StreamOptions, harmless=names("include_obfuscation"))

# An image's size is the server's to choose, whatever `detail` says. No file is kept for a `file_id`.
PART = Table(
    parts.ContentPart,
    harmless=names("annotations cache_control detail file_id logprobs prompt_cache_breakpoint uuid"),
    inner={
        "image_url": Table(parts.ImageUrl, harmless=names("detail")),
        "file": Table(parts.File, harmless=names("file_id")),
    },
    reads=parts.reads_part,
)
PART.inner["thinking"] = PART
FUNCTION_CALL = Table(chat_messages.FunctionCall)
MESSAGE = Table(
    chat_messages.ChatMessage,
    refused={"task": (), "tools": ([],)},
    harmless=names("annotations cache_control"),
    inner={
        "content": PART,
        "images": PART,
        "audio": Table(NoFields, harmless=names("id")),
        "function_call": FUNCTION_CALL,
        "tool_calls": Table(
            chat_messages.ToolCall,
            harmless=names("index type"),
            inner={"function": FUNCTION_CALL, "custom": Table(chat_messages.CustomCall)},
        ),
    },
)
# Every tool is shown at once, so none has to be loaded later.
TOOL = Table(
    chat_tools.ChatTool,
    harmless=names("cache_control defer_loading"),
    inner={
        "function": Table(chat_tools.Function, harmless=names("defer_loading")),
        "custom": Table(
            chat_tools.Custom,
            inner={
                "format": Table(chat_tools.CustomFormat, {}, names("type"), {"grammar": Table(InputFormat)})
            },
        ),
    },
)
TOOL_NAME = Table(chat_tools.ToolName)
TOOL_CHOICE = Table(
    chat_tools.ChatToolChoice,
    inner={"function": TOOL_NAME, "custom": TOOL_NAME, "allowed_tools": Table(chat_tools.Allowed)},
)
CHAT_INNER: dict[str, Table[Any]] = {
    "messages": MESSAGE,
    "system": PART,
    "tools": TOOL,
    "tool_choice": TOOL_CHOICE,
    "stream_options": STREAM_OPTIONS,
}

# A body may have both `messages` and `prompt`. The route chooses between them.
CHAT = dialect_table(chat_body.ChatBody, CHAT_INNER, harmless=names("prompt"))
# A batch's reply has no place for the ids of several prompts.
CHAT_BATCH = replace(
    dialect_table(chat_body.ChatBatchBody, CHAT_INNER, harmless=names("prompt")),
    refused=CHAT.refused | {"return_token_ids": (False,)},
)
COMPLETIONS = dialect_table(
    CompletionBody,
    {"stream_options": STREAM_OPTIONS},
    # These speak to the chat template or to the parser of its replies, and a completion has neither.
    harmless=names("""add_generation_prompt chat_template_kwargs continue_final_message enable_thinking
    include_reasoning messages parallel_tool_calls reasoning reasoning_effort think thinking verbosity"""),
)
