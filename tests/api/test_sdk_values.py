"""Every top-level field that the SDKs' types offer, with every value of its enums, gets the right answer.

A value either changes what the engine is asked, or is listed here as refused or as having no such effect. A
new SDK's new field or value therefore fails until somebody has decided what becomes of it.
"""

import json
import re
from collections.abc import Iterable, Sequence
from types import NoneType, UnionType
from typing import Literal, Required, Union, get_args, get_origin

import pytest
from anthropic.types import Message
from msgspec.structs import replace
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response
from typing_extensions import get_type_hints, is_typeddict

from candelabra.api.generation import reply_token_bytes
from candelabra.api.http import limits
from tests.api.test_field_tables import ROUTES, SDKS

REPLIES = {"chat": ChatCompletion, "completions": Completion, "responses": Response, "messages": Message}
PARAMETERS = {"type": "object", "properties": {}}
FUNCTION = {"name": "f", "parameters": PARAMETERS, "strict": False}
TOOLS = {
    "chat": [{"type": "function", "function": FUNCTION}],
    "responses": [{"type": "function", **FUNCTION}],
    "messages": [{"name": "f", "input_schema": PARAMETERS}],
}
# What a conversation is made of has its own tests, and so have streams and stored responses.
ELSEWHERE = {"messages", "input", "tools", "model", "stream", "background", "previous_response_id"}
PLAIN = {str: "f", int: 2, float: 0.5, object: "f"}
BY_NAME = {
    "logit_bias": [{"7": 1}],
    "schema": [PARAMETERS],
    "tools": [[{"type": "function", "name": "f", "function": {"name": "f"}}]],  # those of `allowed_tools`
    "citations": [None],
    "max_tokens": [0, 2],
}

# Both are patterns for "FIELD=JSON".
REFUSED = r"""
    (audio|best_of|compaction|container|conversation|functions|mcp_servers|moderation|suffix)=
    | function_call=\{ | modalities=.*audio | prompt=\{ | thread=.*continue
    | background_options=.*continuation_id | resumption=.*token | output_config=.*task_budget
    | reasoning=.*("pro"|"mode":\ "f"|persistent)
    # A tool that the request lacks
    | tool_choice=\{(?!.*"(function|allowed_tools|auto|any|tool|none|custom)")
"""
NO_EFFECT = r"""
    # Accounts, records, speed and caching
    (access_programs|betas|billing_policy|cache_control|diagnostics|fallback\w+|inference_geo|metadata|prediction
    |prompt_cache_(key|retention)|safety_identifier|server_timeout_minutes|service_tier|speed|storage_routing
    |store|user|user_profile_id|workspace_id|background_options|resumption|thread|image)=
    | prompt_cache_options=(?!.*true)
    # A vendor's own tools, and ways to shorten a history, which fits here
    | (web_search_options|max_tool_calls|context_management|truncation)= | include=(?!.*logprobs)
    # These act on the reply's text, and not on the engine
    | (stop|stop_sequences|stream_options|parallel_tool_calls|echo)=
    # These ask for what happens anyway
    | (function_call|modalities)= | logprobs=false | tool_choice=("auto"|\{(?!.*allowed).*"auto")
    | (response_format|text)=.*"type":\ "text" | (verbosity|text)=.*"medium"
    | (text|reasoning|output_config)=\{\} | reasoning=\{"(generate_summary|summary|mode|experimental)"
    # This template has no levels and keeps no old reasoning, and the budget of `medium` exceeds its context
    | reasoning(_effort)?=.*"(medium|high|xhigh|max)" | reasoning=\{"context"
    # Messages does not think unless it is asked to
    | thinking=.*(disabled|between_tools) | output_config=\{"effort"
"""


def samples(hint, name=""):
    """Values of a type, which between them hold each value of each of its enums."""
    origin, arguments = get_origin(hint), get_args(hint)
    if name in BY_NAME:
        return BY_NAME[name]
    if origin is Literal:
        return list(arguments)
    if origin in (Union, UnionType):
        return [value for argument in arguments if argument is not NoneType for value in samples(argument)]
    if origin in (list, Iterable, Sequence):
        return [[value] for value in samples(arguments[0])]
    if origin is dict:
        return [{"f": samples(arguments[1])[0]}]
    if is_typeddict(hint):
        values = {key: samples(inner, key) for key, inner in get_type_hints(hint).items()}
        marked = get_type_hints(hint, include_extras=True)
        needed = (key for key in values if get_origin(marked[key]) is Required or key == "schema")
        least = {key: values[key][0] for key in needed}
        others = (least | {key: value} for key in values for value in values[key])
        return [least, *(other for other in others if other != least)]
    return [True, False] if hint is bool else [PLAIN[hint]]


@pytest.mark.slow
@pytest.mark.parametrize(("route", "params"), SDKS)
def test_no_value_gets_a_wrong_answer(agent, clients, route, params):
    path, _, least = ROUTES[route]
    least = least | {"seed": 1} | ({"tools": TOOLS[route]} if route in TOOLS else {})

    def outcome(name, value):
        agent.engine.requests.clear()
        needs = {"logprobs": True} if (route, name) == ("chat", "top_logprobs") else {}
        response = clients.http.post(path, json=least | needs | {name: value})
        if response.status_code == 400:
            return "refused" if f"`{name}" in response.text else response.text
        REPLIES[route].model_validate(response.json())
        return [replace(request, job=0) for request in agent.engine.requests]

    plain, wrong = outcome("model", "any"), []
    for name, hint in get_type_hints(params).items():
        for value in samples(hint, name) if name not in ELSEWHERE else ():
            case, got = f"{name}={json.dumps(value)}", outcome(name, value)
            if re.match(REFUSED, case, re.VERBOSE):
                is_right = got == "refused"
            else:
                is_right = isinstance(got, list) and (got == plain) == bool(
                    re.match(NO_EFFECT, case, re.VERBOSE)
                )
            if not is_right:
                wrong.append(
                    (case, got if isinstance(got, str) else "no effect" if got == plain else "an effect")
                )
    assert not wrong, "\n".join(map(str, wrong))


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_has_the_logprobs_of_its_text(agent, clients, stream):
    agent.say("Hm.\n</think>\n\nYes,\nit is.")
    request = {"model": "any", "input": "a", "include": ["message.output_text.logprobs"], "top_logprobs": 2}
    if stream:
        with clients.openai.responses.stream(**request) as running:
            events = list(running)
        reply = events[-1].response
        deltas = [event for event in events if event.type == "response.output_text.delta"]
        assert [event.delta for event in deltas] == ["".join(s.token for s in e.logprobs) for e in deltas]
    else:
        reply = Response.model_validate(clients.openai.responses.create(**request).to_dict())
    scores, tokens = reply.output[1].content[0].logprobs, agent.tokens("Yes,\nit is.")
    assert [score.logprob for score in scores] == [-token / 1024 for token in tokens]
    assert "".join(score.token for score in scores) == reply.output_text
    assert {len(score.top_logprobs) for score in scores} == {2}


def test_a_streams_logprobs_count_against_the_limit_on_replies(agent, clients, monkeypatch):
    monkeypatch.setattr(limits.REPLY, "most", 5 * reply_token_bytes(2))
    for words, is_refused in (3, False), (9, True):
        agent.say("</think>" + " one" * words)
        response = clients.http.post("/v1/responses", json={"input": "a", "top_logprobs": 2, "stream": True})
        assert (limits.REPLY.what in response.text) == is_refused
