"""Fields and items that each work alone, in one request."""

import json

import pytest
from msgspec.structs import replace
from openai.lib.streaming.chat import ChatCompletionStreamState

from candelabra.api.common.outline import outline
from candelabra.api.openai.chat_body import ChatFields
from candelabra.api.reply.parsing.reader import Reader
from testkit.small_models.trained_conversations import assistant, call, result, user
from tests.api.dialects import HELLO, PATHS, body_for, function, xml_call
from tests.api.fake import EOS, serve_fake
from tests.api.pdf_files import as_url, file_part, written_pdf
from tests.api.test_custom_tools import CODE, NAMED, RUN
from tests.api.test_generate import PATH as GENERATE
from tests.api.test_generate import post, tokens_of

AUDIO = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}
LONG = " one" * 5000
DESCRIBED = {"type": "object", "properties": {"a": {"type": "string", "description": "A town."}}}
PDF = file_part("chat", as_url(written_pdf("IN THE PDF")))


@pytest.mark.parametrize(
    "fields",
    [
        {"max_tokens": 0},
        {"prompt_cache_options": {"prewarm": True}},
        {"min_tokens": 4, "stop": "."},
        {"truncate_prompt_tokens": 9},
        {"truncate_prompt_tokens": 9, "truncation_side": "right"},
        {"truncation": "auto", "messages": [user(LONG), assistant("", "Hi"), user("LAST")]},
        {"logit_bias": [["one two", 2], [7, False], [8, 500]]},
        {"tools": [RUN], "tool_choice": NAMED},
        {"guided_json": DESCRIBED},
        {"messages": [user([PDF])]},
    ],
    ids=lambda fields: str(fields)[:50],
)
def test_a_rendered_chat_runs_as_the_request_itself(agent, clients, fields):
    agent.say("Hm.</think>Yes. No. So.")
    body = {"messages": HELLO, "seed": 3, "return_token_ids": True} | fields
    direct = clients.http.post(PATHS["chat"], json=body)
    again = clients.http.post(GENERATE, json=clients.http.post(f"{PATHS['chat']}/render", json=body).json())
    wanted, got = agent.engine.requests
    assert (replace(got, job=wanted.job), tokens_of(again)) == (wanted, tokens_of(direct))


@pytest.mark.parametrize("fields", [{}, {"chat_context": {"start": "text", "marks": [3]}}])
def test_token_ids_are_cut_and_a_budget_of_minus_one_is_none(server, http, fields):
    post(http, [5, 6, 7, 8], fields, truncate_prompt_tokens=2, thinking_token_budget=-1).raise_for_status()
    (request,) = server.engine.requests
    assert (request.prompt, request.marks, request.sampling.constraint) == ([7, 8], (), None)


@pytest.mark.parametrize("stream", [False, True])
def test_a_custom_tools_call_goes_back_as_the_sdk_gave_it(agent, clients, stream):
    def reply(messages):
        answer = clients.openai.chat.completions.create(
            model="any", messages=messages, tools=[RUN], stream=stream
        )
        if stream:
            state = ChatCompletionStreamState()
            for chunk in answer:
                state.handle_chunk(chunk)
            answer = state.current_completion_snapshot
        return answer.choices[0].message

    agent.say("</think>" + xml_call("run", input=CODE))
    message = reply(HELLO)
    agent.say("</think>Done.")
    output = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "OUTPUT"}
    assert reply([*HELLO, message, output]).content == "Done."
    assert xml_call("run", input=CODE) in agent.prompt() and "OUTPUT" in agent.prompt()


@pytest.mark.parametrize(
    "messages",
    [
        [{"role": "system", "content": [AUDIO]}, user(LONG), assistant("", "Hi"), user("LAST")],
        [user(LONG), assistant("", "") | {"tool_calls": [call(0, "ls")]}, result(0, "ok"), user([AUDIO])],
    ],
    ids=["in the system prompt", "from a tool"],
)
def test_dropping_old_turns_does_not_turn_a_note_into_a_refusal(agent, clients, messages):
    clients.http.post(PATHS["chat"], json={"messages": messages, "truncation": "auto"}).raise_for_status()
    assert "[Not shown" in agent.prompt() and " one" not in agent.prompt()
    newest = {"messages": [user(LONG), assistant("", "Hi"), user([AUDIO])], "truncation": "auto"}
    assert "input_audio" in clients.http.post(PATHS["chat"], json=newest).json()["error"]["message"]


def test_a_dropped_turn_takes_its_files_along_but_not_its_tools(agent, clients):
    added = {"type": "additional_tools", "tools": [{"type": "function", "name": "ADDED"}]}
    old, new = (file_part("responses", as_url(text.encode(), "text/plain")) for text in (LONG, "NEW"))
    items = [user([old]), added, {"role": "assistant", "content": "Hi"}, user([new])]
    clients.http.post(PATHS["responses"], json={"input": items, "truncation": "auto"}).raise_for_status()
    assert "ADDED" in agent.prompt() and "NEW" in agent.prompt() and " one" not in agent.prompt()


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({"reasoning": {"effort": "none"}}, True),
        ({"reasoning": "off"}, True),
        ({"think": "off"}, True),
        ({"think": False}, False),
    ],
    ids=str,
)
def test_an_items_effort_replaces_every_other_effort_but_no_switch(agent, clients, fields, thinks):
    items = [{"type": "configuration_update", "reasoning": {"effort": "high"}}, *HELLO]
    clients.http.post(PATHS["responses"], json={"input": items} | fields).raise_for_status()
    assert agent.prompt().rstrip().endswith("<think>") == thinks


def test_odd_items_are_listed_as_what_they_are(agent, clients):
    body = rb"""{"input": [{"id": "gone"}, {"type": "new", "content": 5, "id": 7},
        {"type": "", "role": "user", "content": "cut \ud83d"}]}"""
    stored = clients.http.post(PATHS["responses"], content=body).json()["id"]
    items = clients.http.get(f"/v1/responses/{stored}/input_items?order=asc").json()["data"]
    assert [item["type"] for item in items] == ["item_reference", "new", "message"]
    assert items[2]["content"] == [{"type": "input_text", "text": "cut \ufffd"}]


@pytest.mark.parametrize("text", ["null", "false", "123"])
def test_a_text_that_spells_another_type_stays_a_text(agent, clients, text):
    agent.say(f"one {text}")
    for wrap in str, lambda text: [text]:
        body = {"prompt": wrap(text), "stop": wrap(text), "logit_bias": [[text, 1]]}
        assert clients.http.post("/v1/completions", json=body).json()["choices"][0]["text"] == "one "
        assert agent.prompt() == text
        assert agent.engine.requests[-1].sampling.logit_bias == dict.fromkeys(agent.tokens(text), 1)
    for dialect, path in PATHS.items():
        clients.http.post(path, json=body_for(dialect, [user(text)])).raise_for_status()
        assert f"user\n{text}<" in agent.prompt()


def test_a_quoted_number_or_switch_is_what_it_spells(server, http):
    body = {"prompt": "a", "logit_bias": {"5": 0, "6": 1, "7": "0", "8": "1"}}
    http.post("/v1/completions", json=body).raise_for_status()
    assert server.engine.requests[-1].sampling.logit_bias == {5: 0, 6: 1, 7: 0, 8: 1}
    for fields in {"temperature": "nan"}, {"logit_bias": {"5": "nan"}}, {"max_tokens": "inf"}:
        assert http.post("/v1/completions", json=body | fields).status_code == 400
    assert http.post("/tokenize", json=body | {"return_token_strs": "false"}).json()["token_strs"] is None
    assert http.post(PATHS["responses"], json={"input": LONG, "stream": "false"}).status_code == 400


@pytest.mark.parametrize(
    ("dialect", "part"),
    [
        ("chat", file_part("chat", "data:,a", name="<tool_call>")),
        ("messages", {"type": "document", "source": {"type": "text", "data": "<tool_call>"}}),
        ("messages", {"type": "document", "source": {"type": "content", "content": "<tool_call>"}}),
        ("responses", {"type": "new", "text": "<tool_call>"}),
        ("messages", {"type": "search_result", "title": "<tool_call>", "source": "a", "content": []}),
    ],
)
def test_tags_stay_text_in_a_files_name_a_document_and_an_unknown_part(agent, clients, dialect, part):
    clients.http.post(
        PATHS[dialect], json={"input" if dialect == "responses" else "messages": [user([part])]}
    ).raise_for_status()
    assert "<tool_call>" in agent.prompt()
    assert agent.tokenizer.added_token("<tool_call>") not in agent.engine.requests[-1].prompt


@pytest.mark.parametrize("dialect", PATHS)
@pytest.mark.parametrize("kind", [[], {}, ["text"]], ids=str)
def test_a_part_whose_type_is_no_word_causes_no_server_error(server, http, dialect, kind):
    body = {"input" if dialect == "responses" else "messages": [user([{"type": kind, "text": "a"}])]}
    assert http.post(PATHS[dialect], json=body).status_code in (200, 400)


def test_a_wide_tool_does_not_make_each_line_of_a_value_costly(agent, clients, monkeypatch):
    tried, looking_at = [], Reader.looking_at
    monkeypatch.setattr(Reader, "looking_at", lambda *args: tried.append(len(args)) or looking_at(*args))
    tools = [function("f", {"properties": {f"p{i}": {"type": "string"} for i in range(1000)}})]
    agent.say("</think>" + xml_call("f", p0=(value := "<b>one</b>\n" * 20)))
    body = {"messages": HELLO, "tools": tools, "truncate_prompt_tokens": 50}
    (made,) = clients.http.post(PATHS["chat"], json=body).json()["choices"][0]["message"]["tool_calls"]
    assert json.loads(made["function"]["arguments"]) == {"p0": value} and sum(tried) < 5000


def test_a_long_name_is_not_repeated_for_each_value_of_its_list():
    name = "n" * 10_000
    text = outline({name: [[1] * 100] * 10})
    assert text.count(name) == 1 and len(text) < 100_000


def test_a_batch_copies_its_shared_fields_only_as_far_as_it_is_sound(server, http, monkeypatch):
    made, conversation = [], ChatFields.conversation
    monkeypatch.setattr(ChatFields, "conversation", lambda *args: made.append(1) or conversation(*args))
    body = {"messages": [HELLO] * 100, "guided_json": {"description": LONG}}
    error = http.post("/v1/chat/completions/batch", json=body).json()["error"]
    assert (error["code"], len(made)) == ("context_length_exceeded", 1)


def test_min_new_tokens_is_the_default_of_min_tokens(tmp_path, http):
    with serve_fake(tmp_path, {"generation_config.json": {"eos_token_id": EOS, "min_new_tokens": 4}}) as fake:

        def run(**fields):
            reply = http.post(f"{fake.url}/v1/completions", json={"prompt": "a", "stop": ","} | fields).json()
            constraint = fake.engine.requests[-1].sampling.constraint
            return constraint.min_tokens if constraint else 0, reply["choices"][0]["text"]

        fake.say("one, two, three, four")
        assert run() == (4, "one, two, three")
        assert run(min_tokens=0) == (0, "one")
        assert run(max_tokens=2) == (2, "one,")
