"""The tables of fields against the installed SDKs, and against the server."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import UnionType
from typing import Literal, Union, get_args, get_origin

import pytest
from anthropic.types import message_create_params as messages
from anthropic.types.beta import message_create_params as beta_messages
from msgspec.structs import replace
from openai.types import completion_create_params as completions
from openai.types.chat import completion_create_params as chat
from openai.types.responses import response_create_params as responses
from typing_extensions import get_type_hints, is_typeddict

from candelabra.api.anthropic.fields import MESSAGES
from candelabra.api.common.table import NoFields, Table
from candelabra.api.openai.fields import CHAT, COMPLETIONS
from candelabra.api.responses.fields import RESPONSES
from tests.api.dialects import HELLO

# The route, its table, and the least that it needs.
ROUTES = {
    "chat": ("/v1/chat/completions", CHAT, {"messages": HELLO}),
    "completions": ("/v1/completions", COMPLETIONS, {"prompt": "Hello"}),
    "responses": ("/v1/responses", RESPONSES, {"input": "Hello"}),
    "messages": ("/v1/messages", MESSAGES, {"messages": HELLO}),
}
SDKS = [
    ("chat", chat.CompletionCreateParamsStreaming),
    ("completions", completions.CompletionCreateParamsStreaming),
    ("responses", responses.ResponseCreateParamsStreaming),
    ("messages", messages.MessageCreateParamsStreaming),
    ("messages", beta_messages.MessageCreateParamsStreaming),
]
# The types of the tools that only a vendor's servers run, and of their containers. These are left out whole.
VENDOR_RUN = re.compile(
    r"(advisor|code_execution|tool_search_tool_\w+?|web_fetch|web_search(_preview)?)[_\d]*|clock|code_interpreter"
    r"|container_(auto|reference)|file_search|image_generation|mcp|mcp_toolset|programmatic_tool_calling"
)
# The objects that are passed on as they are, or whose only effect has a test of its own.
WHOLE = {"action", "actions", "citations", "definition", "input_schema", "operation", "web_search_options"}


def known(table):
    return {*table.honoured.__struct_encode_fields__, *table.refused, *table.harmless, *table.inner}


def objects(hint, listed=False):
    """The kinds of object that a field may hold, and for each whether it stands in a list."""
    origin = get_origin(hint)
    if is_typeddict(hint):
        yield hint, listed
    elif origin in (Union, UnionType, list, Iterable, Sequence):
        for argument in get_args(hint):
            yield from objects(argument, listed or origin not in (Union, UnionType))


def constants(hints):
    literal = (name for name in ("type", "role") if get_origin(hints.get(name)) is Literal)
    return {name: get_args(hints[name])[0] for name in literal}


def missing(kind, table, wrap, is_refused, outer=()):
    """The SDK's fields that the table lacks. `wrap` makes a body that holds such an object."""
    hints = get_type_hints(kind)
    base = constants(hints)
    if table.reads and "type" in base and not table.reads(base):  # shown whole: see test_any_history.py
        return set()
    if kind in outer or VENDOR_RUN.fullmatch(base.get("type", "")):
        return set()
    found = {f"{kind.__name__}.{name}" for name in hints.keys() - known(table)}
    for name in hints.keys() - table.refused.keys() - table.harmless - WHOLE:
        for inner, listed in objects(hints[name]):

            def wrap_inner(value, name=name, listed=listed):
                return wrap(base | {name: [value] if listed else value})

            inner_table = table.inner.get(name, Table(NoFields))
            found |= missing(inner, inner_table, wrap_inner, is_refused, (*outer, kind))
    if found and "type" in base:  # a document is refused for its source, so give it one that is read
        return set() if is_refused(wrap(base | {"source": {"type": "text"}}), base["type"]) else found
    return found


@pytest.mark.parametrize(("route", "params"), SDKS)
def test_the_table_has_every_field_of_the_sdk(agent, clients, route, params):
    path, table, least = ROUTES[route]

    def is_refused(body, kind):
        return f"`{kind}` is not supported" in clients.http.post(path, json=body).text

    assert not missing(params, table, least.__or__, is_refused)


@pytest.mark.parametrize(("route", "params"), SDKS[2:])
def test_a_tool_of_the_sdk_is_shown_or_refused_unless_a_vendor_runs_it(agent, clients, route, params):
    path, _, least = ROUTES[route]
    for kind, _ in objects(get_type_hints(params)["tools"]):
        name = constants(get_type_hints(kind)).get("type", "custom")
        members = [{"type": "function", "name": "f"}]
        tool = {"type": name, "name": "f", "input_schema": {}, "tools": members}
        tool |= {"execution": "client"} if "execution" in get_type_hints(kind) else {}
        response = clients.http.post(path, json=least | {"tools": [tool]})
        if response.status_code == 200:
            assert ("<|im_start|>tools" in agent.prompt()) != bool(VENDOR_RUN.fullmatch(name)), name
        else:
            assert response.status_code == 400 and name in response.text


def test_a_field_of_one_dialect_is_known_to_all():
    everywhere = set.union(*(known(table) for _, table, _ in ROUTES.values()))
    for route, (_, table, _) in ROUTES.items():
        assert not everywhere - known(table), route


@pytest.mark.parametrize("route", ROUTES)
def test_a_refused_field_is_named_unless_it_asks_for_nothing(agent, clients, route):
    path, table, least = ROUTES[route]
    for name in table.refused:
        error = clients.http.post(path, json=least | {name: 7, "stream": True}).json()["error"]
        assert error["message"] == f"`{name}` is not supported"
        assert route == "messages" or (error["param"], error["code"]) == (name, "unsupported_parameter")
    assert not agent.engine.requests

    idle = {name: (*values, None)[0] for name, values in table.refused.items()}
    for fields in {}, idle | dict.fromkeys(table.harmless, 7) | {"a_new_field": 7}:
        assert clients.http.post(path, json=fields | least | {"seed": 1}).status_code == 200
    plain, laden = agent.engine.requests
    assert plain == replace(laden, job=plain.job)


@pytest.mark.parametrize(
    ("route", "fields", "name"),
    [
        ("chat", {"messages": [HELLO[0] | {"task": "a"}]}, "messages[0].task"),
        (
            "chat",
            {"structured_outputs": {"json": {}, "disable_any_whitespace": True}},
            "structured_outputs.disable_any_whitespace",
        ),
        ("completions", {"structured_outputs": {"grammar": "start: x"}}, "structured_outputs.grammar"),
        ("completions", {"repeat_penalty": 1.1, "repeat_last_n": 64}, "repeat_last_n"),
        ("responses", {"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        ("responses", {"tools": [{"type": "shell", "allowed_callers": ["programmatic"]}]}, "allowed_callers"),
        ("messages", {"output_config": {"task_budget": {"total": 9}}}, "output_config.task_budget"),
    ],
)
def test_a_refusal_gives_the_path_of_its_field(agent, clients, route, fields, name):
    path, _, least = ROUTES[route]
    response = clients.http.post(path, json=least | fields)
    assert response.status_code == 400 and f"`{name}`" in response.json()["error"]["message"]


def test_every_body_in_the_openapi_document_has_cache_salt(http):
    document = http.get("/openapi.json").json()
    for path, _, _ in ROUTES.values():
        body = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
        assert (
            "cache_salt" in document["components"]["schemas"][body["$ref"].rpartition("/")[2]]["properties"]
        )


def test_the_manual_names_every_field():
    manual = (Path(__file__).parents[2] / "docs/api.md").read_text()
    names = set.union(*(known(table) for _, table, _ in ROUTES.values()))
    assert sorted(name for name in names if not re.search(f"`{name}[`.:]", manual)) == []
