"""A field has the same effect under each of its names, in every dialect."""

import pytest

from testkit.small_models.trained_conversations import user
from tests.api.dialects import HELLO, PATHS, REFUSAL, Answer, Way, body_for

SCHEMA = {"type": "object", "properties": {"km": {"type": "integer"}}}
LIMITS = ["max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens", "n_predict"]


@pytest.fixture(params=PATHS)
def send(request, agent, clients):
    """Gives the request that the engine gets for some fields."""

    def send(fields, messages=HELLO):
        clients.send(Way(request.param, False), fields, messages)
        return agent.engine.requests[-1]

    return send


def test_every_name_of_the_token_limit(send):
    assert [send({name: 3}).max_tokens for name in LIMITS] == [3] * len(LIMITS)
    assert send({"max_tokens": 5, "max_new_tokens": 4, "n_predict": -1}).max_tokens == 4


def test_in_a_completion_they_all_replace_the_default_limit(server, http):
    for fields in *({name: 30} for name in LIMITS), {"max_completion_tokens": None}, {"n_predict": -1}:
        http.post("/v1/completions", json={"prompt": [5], **fields})
    assert [request.max_tokens for request in server.engine.requests] == [30] * len(LIMITS) + [16, 255]


def test_sampling_fields_of_other_dialects(agent, send):
    agent.engine.script = [9]
    request = send({"logit_bias": {"7": 2}, "repeat_penalty": 1.5, "stop_token_ids": [9], "ignore_eos": True})
    assert (request.sampling.logit_bias, request.sampling.repetition_penalty) == ({7: 2}, 1.5)
    assert request.stop_tokens == {9}
    with pytest.raises(REFUSAL, match="differ"):
        send({"repeat_penalty": 1.5, "repetition_penalty": 1.2})


def test_every_way_to_give_a_schema(send):
    typed = {"type": "json_schema", "schema": SCHEMA}
    for fields in [
        {"response_format": {"schema": SCHEMA}},
        {"response_format": {"json_schema": {"name": "s", "schema": SCHEMA}}},
        {"text": {"format": typed | {"name": "s"}}},
        {"output_config": {"format": typed}},
        {"output_format": typed},
        {"structured_outputs": {"json": SCHEMA}},
        {"json_schema": SCHEMA},
        {"guided_json": SCHEMA, "response_format": typed},
    ]:
        assert '"km"' in send(fields).sampling.constraint.grammar, fields
    for fields in (
        {"response_format": typed | {"type": "text"}},
        {"output_format": typed, "guided_regex": "a"},
    ):
        with pytest.raises(REFUSAL):
            send(fields)


def test_all_that_is_meant_for_the_system_message_reaches_it(agent, send):
    form = {"type": "json_schema", "name": "s", "schema": SCHEMA, "description": "FORMAT"}
    fields = {"system": "ONE", "instructions": "TWO", "text": {"verbosity": "low", "format": form}}
    send(fields, [{"role": "system", "content": "THREE"}, user("Hi")])
    system = agent.prompt().partition("<|im_start|>system\n")[2].partition("<|im_end|>")[0]
    assert system.startswith("ONE\n\nTWO\n\nTHREE\n\nKeep your answers brief.") and "FORMAT" in system


@pytest.mark.parametrize(
    "fields",
    [
        {"images": ["AAAA"]},
        {"images": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]},
        {"content": [{"type": "image_base64", "image_base64": "AAAA"}]},
    ],
)
def test_other_servers_ways_to_send_an_image_are_read_as_images(agent, clients, fields):
    def refusal(message):  # this model is blind
        return clients.http.post(PATHS["chat"], json={"messages": [message]}).json()["error"]["message"]

    usual = user([{"type": "image_url", "image_url": "data:image/png;base64,AAAA"}])
    assert refusal(user("Hi") | fields) == refusal(usual)


def test_every_switch_for_thinking(agent, send):
    def spellings(on):
        return [
            {"enable_thinking": on},
            {"thinking": on},
            {"thinking": {"type": "enabled" if on else "disabled"}},
            {"reasoning": {"enabled": on}},
            {"reasoning": {"effort": "high" if on else "none"}},
            {"reasoning_effort": "high" if on else "none"},
        ]

    for on in True, False:
        for fields in spellings(on):
            send(fields)
            assert agent.prompt().endswith("<think>\n" if on else "</think>\n\n"), fields
    send({"enable_thinking": False, "reasoning_effort": "high"})
    assert agent.prompt().endswith("</think>\n\n")


def test_the_switches_turn_on_a_template_that_is_off_by_default(server, http):
    for fields in {"enable_thinking": True}, {"thinking": True}, {"reasoning": {"enabled": True}}:
        for dialect, path in PATHS.items():
            http.post(path, json=body_for(dialect) | fields)
            assert server.prompt().endswith("<think>\n"), (dialect, fields)


def test_every_name_of_the_thinking_budget(send):
    for fields in [
        {"thinking_token_budget": 5, "reasoning_budget_tokens": -1},
        {"thinking_budget_tokens": 5},
        {"reasoning_budget_tokens": 5},
        {"thinking": {"type": "enabled", "budget_tokens": 5}},
        {"reasoning": {"max_tokens": 5}},
    ]:
        assert send(fields).sampling.constraint.reasoning_budget == 5, fields


def test_reasoning_can_be_kept_out_of_the_reply(agent, clients, way):
    agent.say("Hm.</think>Yes.")
    for fields in {"include_reasoning": False}, {"reasoning": {"exclude": True}}:
        assert clients.send(way, fields) == Answer("", "Yes.")


@pytest.mark.parametrize("name", ["stop", "stop_sequences"])
def test_a_stop_string_leaves_the_reasoning_alone(agent, ask, name):
    agent.say("First.\n\nSecond.\n</think>\n\nYes.\n\nMore.")
    assert ask(**{name: ["\n\n"]}) == Answer("First.\n\nSecond.", "Yes.")
    assert ask(**{name: ["Second", "</think>"]}) == Answer("First.\n\nSecond.", "")


def test_in_a_completion_a_stop_string_applies_everywhere(server, http):
    server.say("<think>First.\n\nSecond.")
    reply = http.post("/v1/completions", json={"prompt": "a", "stop_sequences": ["\n\n"]}).json()
    assert reply["choices"][0]["text"] == "<think>First."
