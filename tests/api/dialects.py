"""One conversation through the official clients, in any dialect, with the replies in one form.

Conversations and tools are given as for chat. A stream is read by the client's own accumulator.
"""

import json
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

import anthropic
import httpx
import openai
from anthropic.types import Message
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from testkit.small_models.trained_conversations import user

PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
REFUSAL = openai.BadRequestError, anthropic.BadRequestError
FINISHES = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "tool_use": "tool_calls",
}
HELLO = [user("Hello")]


class ResponseFailed(Exception):
    """The client raises nothing for the event `response.failed`."""


FAILURE = openai.APIError, anthropic.APIError, ResponseFailed


class Way(NamedTuple):
    dialect: str
    stream: bool

    def __str__(self):
        return f"{self.dialect}-{'stream' if self.stream else 'plain'}"


WAYS = [Way(dialect, stream) for dialect in PATHS for stream in (False, True)]


@dataclass
class Answer:
    reasoning: str = ""
    text: str = ""
    calls: list = field(default_factory=list)  # (name, arguments); None for arguments that are no JSON
    finish: str = "stop"
    ids: list = field(default_factory=list, compare=False)
    usage: tuple = field(default=(), compare=False)  # prompt, cached, reply
    fragments: list = field(default_factory=list, compare=False)  # of a stream's arguments


def parsed(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return None


def as_text(arguments):
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


def chat_body(messages, tools, limit, choice, parallel, schema, thinking, budget):
    def turn(message):
        calls = [
            call | {"function": call["function"] | {"arguments": as_text(call["function"]["arguments"])}}
            for call in message.get("tool_calls", ())
        ]
        return message | {"tool_calls": calls} if calls else message

    named = {"type": "function", "function": {"name": choice}}
    return {
        "messages": list(map(turn, messages)),
        "tools": tools,
        "max_completion_tokens": limit,
        "tool_choice": choice if choice in (None, "none", "required") else named,
        "parallel_tool_calls": parallel,
        "response_format": schema and {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}},
        "reasoning_effort": None if thinking else "none",
        "thinking_token_budget": budget,
    }


def responses_body(messages, tools, limit, choice, parallel, schema, thinking, budget):
    def items(message):
        if message["role"] == "tool":
            yield {
                "type": "function_call_output",
                "call_id": message["tool_call_id"],
                "output": message["content"],
            }
            return
        if reasoning := message.get("reasoning_content"):
            yield {
                "type": "reasoning",
                "summary": [],
                "content": [{"type": "reasoning_text", "text": reasoning}],
            }
        yield {key: message[key] for key in ("role", "content") if key in message}
        for call in message.get("tool_calls", ()):
            name, arguments = call["function"]["name"], as_text(call["function"]["arguments"])
            yield {"type": "function_call", "call_id": call["id"], "name": name, "arguments": arguments}

    return {
        "input": [item for message in messages for item in items(message)],
        "tools": tools and [{"type": "function", **tool["function"]} for tool in tools],
        "max_output_tokens": limit,
        "tool_choice": choice
        if choice in (None, "none", "required")
        else {"type": "function", "name": choice},
        "parallel_tool_calls": parallel,
        "text": schema and {"format": {"type": "json_schema", "name": "s", "schema": schema}},
        "reasoning": None if thinking else {"effort": "none"},
        "thinking_token_budget": budget,
    }


def messages_body(messages, tools, limit, choice, parallel, schema, thinking, budget):
    def turn(message):
        role, content = message["role"].replace("developer", "system"), message.get("content")
        if role == "tool":
            result = {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": content}
            return {"role": "user", "content": [result]}
        blocks = [{"type": "text", "text": content}] if content else []
        if reasoning := message.get("reasoning_content"):
            blocks.insert(0, {"type": "thinking", "thinking": reasoning, "signature": "any"})
        for call in message.get("tool_calls", ()):
            name, arguments = call["function"]["name"], parsed(as_text(call["function"]["arguments"]))
            blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments or {}})
        return {"role": role, "content": blocks if blocks and role == "assistant" else content}

    kind = {None: "auto", "none": "none", "required": "any"}.get(choice, "tool")
    on = {"type": "adaptive"} if budget is None else {"type": "enabled", "budget_tokens": budget}
    return {
        "messages": list(map(turn, messages)),
        "tools": [
            tool["function"] | {"input_schema": tool["function"]["parameters"]} for tool in tools or ()
        ],
        "max_tokens": limit or 4000,
        "tool_choice": {"type": kind, "name": choice or "", "disable_parallel_tool_use": parallel is False},
        "output_config": schema and {"format": {"type": "json_schema", "schema": schema}},
        "thinking": on if thinking else {"type": "disabled"},
    }


def body_for(
    dialect,
    messages=HELLO,
    tools=None,
    *,
    limit=None,
    choice=None,
    parallel=None,
    schema=None,
    thinking=True,
    budget=None,
    **extra,
):
    translate = {"chat": chat_body, "responses": responses_body, "messages": messages_body}[dialect]
    return translate(messages, tools, limit, choice, parallel, schema, thinking, budget) | extra


class Clients(ExitStack):
    def __init__(self, url, key="none"):
        super().__init__()
        options = {"api_key": key, "max_retries": 0, "timeout": 600}
        self.openai = self.enter_context(openai.OpenAI(base_url=f"{url}/v1", **options))
        self.anthropic = self.enter_context(anthropic.Anthropic(base_url=url, **options))
        self.http = self.enter_context(httpx.Client(base_url=url, trust_env=False, timeout=600))

    def ask(self, way, *conversation, **options):
        return getattr(self, way.dialect)(body_for(way.dialect, *conversation, **options), way.stream)

    def send(self, way, fields, *conversation):
        """As `ask`, with fields that go into the body as they are."""
        return getattr(self, way.dialect)(body_for(way.dialect, *conversation) | fields, way.stream)

    def chat(self, body, stream):
        request, fragments = {"model": "any", "messages": [], "extra_body": body}, []
        if stream:
            state = ChatCompletionStreamState()
            usage = {"include_usage": True}
            for chunk in self.openai.chat.completions.create(**request, stream=True, stream_options=usage):
                state.handle_chunk(chunk)
                calls = [call for choice in chunk.choices for call in choice.delta.tool_calls or ()]
                fragments += [call.function.arguments for call in calls]
            reply = state.current_completion_snapshot
        else:
            reply = ChatCompletion.model_validate(self.openai.chat.completions.create(**request).to_dict())
        (choice,), usage = reply.choices, reply.usage
        calls = choice.message.tool_calls or []
        return Answer(
            getattr(choice.message, "reasoning_content", ""),
            choice.message.content or "",
            [(call.function.name, parsed(call.function.arguments)) for call in calls],
            choice.finish_reason,
            [call.id for call in calls],
            (usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens),
            fragments,
        )

    def responses(self, body, stream):
        request, events = {"model": "any", "input": "", "extra_body": body}, []
        if stream:
            with self.openai.responses.stream(**request) as running:
                events = list(running)
            reply = events[-1].response
            check_response_events(events)
        else:
            reply = Response.model_validate(self.openai.responses.create(**request).to_dict())
        if reply.error:
            raise ResponseFailed(f"{reply.error.code}: {reply.error.message}")
        calls, usage = [item for item in reply.output if item.type == "function_call"], reply.usage
        return Answer(
            "".join(item.content[0].text for item in reply.output if item.type == "reasoning"),
            reply.output_text,
            [(call.name, parsed(call.arguments)) for call in calls],
            "length" if reply.status == "incomplete" else "tool_calls" if calls else "stop",
            [call.call_id for call in calls],
            (usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens),
            [event.delta for event in events if event.type == "response.function_call_arguments.delta"],
        )

    def messages(self, body, stream):
        request, fragments = {"model": "any", "messages": [], "max_tokens": 1, "extra_body": body}, []
        if stream:
            with self.anthropic.messages.stream(**request) as running:
                fragments = [event.partial_json for event in running if event.type == "input_json"]
                reply = running.get_final_message()
        else:
            reply = Message.model_validate(self.anthropic.messages.create(**request).to_dict())
        calls, usage = [block for block in reply.content if block.type == "tool_use"], reply.usage
        cached = usage.cache_read_input_tokens
        return Answer(
            "".join(block.thinking for block in reply.content if block.type == "thinking"),
            "".join(block.text for block in reply.content if block.type == "text"),
            [(call.name, call.input) for call in calls],
            FINISHES[reply.stop_reason],
            [call.id for call in calls],
            (usage.input_tokens + cached + usage.cache_creation_input_tokens, cached, usage.output_tokens),
            fragments,
        )


def check_response_events(events):
    """The last event holds the whole response, so the accumulator alone would not notice wrong deltas."""
    assert [event.sequence_number for event in events] == list(range(len(events)))
    output = events[-1].response.output
    done = [event.item.id for event in events if event.type == "response.output_item.done"]
    assert done == [item.id for item in output]
    for index, item in enumerate(output):
        deltas = [e.delta for e in events if e.type.endswith(".delta") and e.output_index == index]
        whole = item.content[0].text if hasattr(item, "content") else getattr(item, "input", "")
        assert "".join(deltas) == (item.arguments if item.type == "function_call" else whole)


def xml_call(name, **values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def function(name, parameters, **more):
    return {
        "type": "function",
        "function": {"name": name, "description": "", "parameters": parameters, **more},
    }
