"""Whether and how hard a model thinks, for every kind of template and every server's way of asking."""

from functools import partial

import pytest

from candelabra.api.prompt.conversation import Thinking
from candelabra.api.prompt.template import ChatTemplate
from candelabra.api.prompt.thinking import EFFORTS, ThinkingControls
from candelabra.api.reply.format import THINK_TAGS
from testkit.small_models.folders import AGENT_TEMPLATE
from tests.api.dialects import HELLO, PATHS, Answer, Clients, Way
from tests.api.fake import serve_agent

TURNS = "{% for m in messages %}{{ m.content }}{% endfor %}"
# Like Qwen3.8's, it takes three efforts and raises an error for any other, but only while thinking is on.
THREE_LEVELS = """\
{% if enable_thinking is not false %}{% set level = reasoning_effort | default('xhigh') %}
{% if level not in ['low', 'medium', 'xhigh'] %}{{ raise_exception('no such effort') }}{% endif %}
[{{ level }}]{% endif %}"""
ON, OFF = "<think>\n", "<think>\n\n</think>\n\n"


def controls(source):
    return ThinkingControls(ChatTemplate(source + TURNS, "a test", {}), THINK_TAGS)


@pytest.fixture(scope="module")
def levelled(tmp_path_factory):
    with serve_agent(
        tmp_path_factory.mktemp("levelled"), chat_template=THREE_LEVELS + AGENT_TEMPLATE
    ) as server:
        yield server


@pytest.fixture
def prompt_of(http):
    """The prompt for some fields, and nothing but a greeting besides."""

    def prompt_of(server, dialect, **fields):
        greeting = {"input" if dialect == "responses" else "messages": HELLO}
        response = http.post(server.url + PATHS[dialect], json=greeting | fields)
        assert response.status_code == 200, response.text
        return server.prompt()

    return prompt_of


@pytest.mark.parametrize(
    ("source", "given"),  # for minimal, low, medium, high, xhigh and max
    [
        (THREE_LEVELS, "low low medium medium xhigh xhigh"),
        ("Reasoning: {{ reasoning_effort }}", "minimal low medium high xhigh max"),
        ("{{ 'A' if reasoning_effort == 'max' }}", "medium medium medium medium max max"),
        ("{{ {'low': 'A', 'high': 'B'}.get(reasoning_effort, 'C') }}", "low low medium high high high"),
        ("{{ 'high' if reasoning_effort == 'high' else 'max' }}", "high high high high high max"),
        ("{{ {'none': 'A', 'high': 'B'}[reasoning_effort | default('none')] + '' }}", "high " * 6),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(source, given):
    variables = controls(source).variables
    efforts = [variables({}, Thinking(True, effort), {})["reasoning_effort"] for effort in EFFORTS[1:]]
    assert efforts == given.split()


def test_a_template_without_a_switch_is_turned_off_by_its_lowest_effort():
    for lowest in "none", "low":
        source = "{{ {'LOWEST': 'A', 'high': 'B'}[reasoning_effort | default('high')] + '' }}"
        variables = controls(source.replace("LOWEST", lowest)).variables({}, Thinking(False), {})
        assert variables["reasoning_effort"] == lowest


def test_a_templates_own_word_for_an_effort_is_passed_on():
    variables = controls(THREE_LEVELS).variables({}, Thinking(), {"reasoning_effort": ["deep"]})
    assert variables == {"reasoning_effort": ["deep"]}


def test_the_switch_is_also_named_thinking_if_that_opens_the_reasoning():
    for ending, expected in [
        ("'<think>' if thinking else '</think>'", {"thinking": True}),
        ("'<think></think>' if thinking is false else '<think>'", {"thinking": True}),
        ("'Think in <think></think>, then answer.' if thinking", {}),
    ]:
        template = ChatTemplate(TURNS + "{{ " + ending + " }}", "a test", {})
        variables = ThinkingControls(template, THINK_TAGS).variables({}, Thinking(True), {})
        assert variables == {"enable_thinking": True} | expected


@pytest.mark.parametrize("dialect", PATHS)
def test_no_effort_is_refused_wherever_it_is_given(levelled, prompt_of, dialect):
    for effort, level in {"minimal": "low", "high": "medium", "max": "xhigh"}.items():
        for fields in [
            {"reasoning_effort": effort},
            {"reasoning": {"effort": effort}},
            {"reasoning": effort},
            {"think": effort},
            {"thinking": {"type": "adaptive"}, "output_config": {"effort": effort}},  # as Claude Code asks
            {"chat_template_kwargs": {"enable_thinking": True, "reasoning_effort": effort}},
        ]:
            prompt = prompt_of(levelled, dialect, **fields)
            assert prompt.startswith(f"[{level}]") and prompt.endswith(ON), fields
            assert levelled.engine.requests[-1].sampling.constraint is None  # no budget stands in for it
    assert prompt_of(levelled, dialect, reasoning_effort="ultra").startswith("[xhigh]")


@pytest.mark.parametrize("dialect", PATHS)
def test_the_switches_of_other_servers(levelled, prompt_of, dialect):
    for fields in [
        {"think": False},
        {"reasoning": "off"},
        {"reasoning": False},
        {"reasoning_effort": "off"},
        {"thinking": {"type": "between_tools"}},
        {"chat_template_kwargs": {"thinking": False}},
        {"chat_template_kwargs": {"enable_thinking": "false"}},
        {"chat_template_kwargs": {"reasoning_effort": "none"}},
    ]:
        assert prompt_of(levelled, dialect, **fields).endswith(OFF), fields
    for fields in [
        {"think": True},
        {"reasoning": "on"},
        {"reasoning": {"max_tokens": 50}},
        {"thinking": {"type": "enabled", "budget_tokens": -1}},
        {"chat_template_kwargs": {"thinking": True}},
    ]:
        prompt = prompt_of(levelled, dialect, **fields)
        assert prompt.startswith("[xhigh]") and prompt.endswith(ON), fields


@pytest.mark.parametrize(
    ("server", "asked", "variables", "expected"),
    [
        ({}, Thinking(), {}, {}),
        ({}, Thinking(enabled_by_default=False), {}, {"enable_thinking": False}),
        ({"enable_thinking": True}, Thinking(enabled_by_default=False), {}, {"enable_thinking": True}),
        ({"enable_thinking": True}, Thinking(False, "none"), {}, {"enable_thinking": False}),
        ({"reasoning_effort": "none"}, Thinking(), {}, {"enable_thinking": False}),
        ({"reasoning_effort": "none"}, Thinking(True), {}, {"enable_thinking": True}),
        ({}, Thinking(False, "none"), {"enable_thinking": True}, {"enable_thinking": True}),
        ({}, Thinking(False), {"enable_thinking": None}, {"enable_thinking": False}),
        ({"reasoning_effort": "high"}, Thinking(), {}, {"reasoning_effort": "medium"}),
        ({"reasoning_effort": "high"}, Thinking(None, "low"), {}, {"reasoning_effort": "low"}),
        ({}, Thinking(None, "low"), {"reasoning_effort": "max"}, {"reasoning_effort": "xhigh"}),
    ],
)
def test_variables_overrule_fields_then_the_server_then_the_api(server, asked, variables, expected):
    assert controls(THREE_LEVELS).variables(server, asked, variables) == expected


def test_among_a_requests_fields_off_wins(levelled, prompt_of):
    for off in {"think": False}, {"reasoning": {"effort": "none"}}, {"thinking": {"type": "disabled"}}:
        assert prompt_of(levelled, "chat", enable_thinking=True, reasoning_effort="low", **off).endswith(OFF)


def test_only_messages_is_off_when_a_request_says_nothing(levelled, prompt_of):
    for nothing in (
        {},
        {"reasoning_effort": ""},
        {"output_config": {"effort": "high"}},
        {"thinking_budget": 9},
    ):
        endings = {dialect: prompt_of(levelled, dialect, **nothing).endswith(OFF) for dialect in PATHS}
        assert endings == {"chat": False, "responses": False, "messages": True}, nothing


def test_a_plain_messages_call_has_its_text_first_and_is_counted_alike(agent, clients):
    agent.say("Yes.")
    request = {"model": "any", "messages": HELLO}
    assert clients.anthropic.messages.create(max_tokens=9, **request).content[0].text == "Yes."
    counted = clients.anthropic.messages.count_tokens(**request).input_tokens
    assert counted == len(agent.engine.requests[0].prompt) and agent.prompt().endswith(OFF)


def test_a_template_that_always_thinks_can_be_turned_off_and_the_server_can_turn_messages_on(
    tmp_path, prompt_of
):
    settings = {"chat_template": TURNS + ":<think>\n\n", "chat_template_kwargs": {"enable_thinking": True}}
    with serve_agent(tmp_path, **settings) as server:
        assert prompt_of(server, "messages") == "Hello:" + ON
        server.say("Yes.")
        with Clients(server.url) as clients:
            for dialect in PATHS:
                assert clients.ask(Way(dialect, False), thinking=False) == Answer("", "Yes.")
                assert server.prompt() == "Hello:" + OFF


def test_chat_has_the_reasoning_under_both_names(agent, clients):
    agent.say("Let me see.</think>Yes.")
    create = partial(clients.openai.chat.completions.create, model="any", messages=HELLO)
    for parts in [create().choices[0].message], [chunk.choices[0].delta for chunk in create(stream=True)]:
        for name in "reasoning", "reasoning_content":
            assert "".join(getattr(part, name, "") for part in parts) == "Let me see."


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("A.\n\nB.</think>\n\n\n\nYes.\n\nNo.", Answer("A.\n\nB.", "Yes.")),
        ("A.\n</think>\nYes.", Answer("A.", "Yes.")),
        ("A.\n\nB.", Answer("A.\n\nB.", "")),
    ],
)
def test_the_newlines_around_the_closing_tag_are_no_stop_string(agent, ask, reply, expected):
    agent.say(reply)
    assert ask(stop=["\n\n"]) == expected
