"""No item ends a conversation: its text is shown, or a note stands in its place."""

import json
import socket

import pytest

from testkit.small_models.pictures import content, data_url, noise
from testkit.small_models.trained_conversations import assistant, call, result, user
from tests.api.dialects import HELLO, PATHS, body_for, xml_call
from tests.api.pdf_files import as_url, file_part, written_pdf
from tests.api.test_histories import plain
from tests.api.test_images import BAD, URL, refusal, see

LATER = [assistant("", "So?"), user("Go on.")]
CIPHER = "gAAAAAB" + "o0-_Zq" * 40
THINK = "assistant: <think>\n\n</think>\n\n"


def text(words, kind="text"):
    return {"type": kind, "text": words}


def said(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def system(*blocks):
    return {"role": "system", "content": list(blocks)}


@pytest.fixture
def post(agent, clients):
    def post(dialect, *history, **fields):
        key = "input" if dialect == "responses" else "messages"
        return clients.http.post(PATHS[dialect], json={key: history, **fields})

    return post


@pytest.fixture
def turns(agent, post):
    """Those of the prompt, after a first one of the user's."""

    def turns(dialect, *history, **fields):
        response = post(dialect, *HELLO, *history, **fields)
        assert response.is_success, response.text
        found = plain(agent.prompt())
        return found[[turn.startswith("user: Hello") for turn in found].index(True) + 1 : -1]

    return turns


@pytest.fixture(params=PATHS)
def dialect(request):
    return request.param


# What is refused, and where


def test_only_the_users_newest_input_is_refused(agent, post, dialect):
    def answer(*history):
        return post(dialect, **body_for(dialect, list(history))).status_code

    image, calling = content(dialect, "See", URL, "this"), assistant("", "", call(1, "look"))
    instructions = {"role": "system", "content": image}
    for new in [user(image)], [*HELLO, *LATER, user(image)], [instructions, *HELLO]:
        assert answer(*new) == 400
    for old in (
        [user(image), *LATER],
        [user(image), user("Never mind.")],
        [user(image + content(dialect, "Never mind."))],
        [instructions, *HELLO, *LATER],
        [*HELLO, calling, result(1, image)],
        [*HELLO, calling, result(1, "Attached:"), user(image)],
    ):
        assert answer(*old) == 200
        assert "See\n\n[Not shown: images are not supported: this is a text model]\n\nthis" in agent.prompt()


def test_a_prefill_or_a_reminder_does_not_make_it_old(post):
    image = content("messages", URL, "What is this?")
    assert post("messages", user(image), assistant("", "It is")).status_code == 400
    assert post("messages", user([*image, text("<system-reminder>A")]), system(text("B"))).status_code == 400


DOCUMENT = {"type": "document", "source": {"type": "text", "data": "Otters"}}
UNSHOWN = [
    ("chat", {"type": "input_audio", "input_audio": {"data": CIPHER, "format": "wav"}}, "`input_audio`"),
    ("chat", {"type": "video_url", "video_url": {"url": "data:,"}}, "`video_url`"),
    ("chat", {"audio_url": "data:,"}, "`audio_url`"),
    ("chat", {"type": "image_embeds", "image_embeds": CIPHER}, "`image_embeds`"),
    ("chat", {"type": "image_url", "image_url": None, "uuid": "1"}, "an image must come"),
    ("chat", {"type": "file", "file": {"file_id": "1", "filename": "a.pdf"}}, '"a.pdf" must come'),
    ("responses", {"type": "input_file", "file_id": "1"}, "must come in the request"),
    ("responses", {"type": "input_image", "file_id": "1"}, "an image must come"),
    ("messages", {"type": "document", "source": {"type": "file", "file_id": "1"}}, "must come"),
    ("messages", {"type": "container_upload", "file_id": "1"}, "`container_upload`"),
]


@pytest.mark.parametrize(("dialect", "part", "words"), UNSHOWN)
def test_what_cannot_be_shown_is_named_in_the_error_and_then_in_a_note(agent, post, dialect, part, words):
    cause = refusal(post(dialect, user([part])))
    assert words in cause
    assert post(dialect, user([part]), *LATER).is_success
    assert f"user\n[Not shown: {cause}]<" in agent.prompt()


def test_an_old_request_for_citations_asks_for_nothing(turns):
    assert turns("messages", user([DOCUMENT | {"citations": {"enabled": True}}]), *LATER)[0] == "user: Otters"


def test_no_files_url_is_fetched(agent, post):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.pdf"
        for dialect, part in [
            ("responses", {"type": "input_file", "file_url": url}),
            ("messages", {"type": "document", "source": {"type": "url", "url": url}}),
            ("chat", file_part("chat", url)),
        ]:
            assert "fetches nothing" in refusal(post(dialect, user([part])))
            assert post(dialect, user([part]), *LATER).is_success
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    with see(tmp_path_factory.mktemp("seeing"), max_images=2) as server:
        yield server


def test_old_images_that_are_bad_leave_notes_and_the_good_one_is_seen(seeing, http, dialect):
    for first, second in zip(list(BAD)[::2], list(BAD)[1::2], strict=True):
        history = [user(content(dialect, BAD[first][0])), result(1, content(dialect, BAD[second][0]))]
        body = body_for(dialect, [*history, LATER[0], user(content(dialect, URL))])
        assert http.post(seeing.url + PATHS[dialect], json=body).is_success
        assert seeing.prompt().count("[Not shown: ") == 2 and "too many" not in seeing.prompt()
        assert len(seeing.engine.requests[-1].images) == 1


def test_past_the_most_images_the_oldest_give_way(seeing, http, dialect):
    shots = [result(n, content(dialect, data_url(noise(64, 32 * n)))) for n in (2, 3, 4)]
    assert http.post(seeing.url + PATHS[dialect], json=body_for(dialect, [*HELLO, *shots])).is_success
    assert [image.rows for image, _ in seeing.engine.requests[-1].images] == [3, 4]
    assert "[Not shown: too many images" in seeing.prompt()


def test_an_image_that_comes_as_a_file_or_from_a_vendors_tool_is_seen(seeing, http):
    drawn = {"type": "image_generation_call", "id": "1", "result": URL.partition(",")[2]}
    items = [*HELLO, drawn, user([file_part("responses", URL)])]
    assert http.post(seeing.url + PATHS["responses"], json={"input": items}).is_success
    assert len(seeing.engine.requests[-1].images) == 2


# Types that are newer than this server


def test_a_new_type_of_part_shows_its_fields_whatever_their_shape(turns, dialect):
    part = {"type": "poll", "id": "7", "text": {"question": "Why?"}, "content": [1, "Two"], "blob": CIPHER}
    assert turns(dialect, user([part])) == [
        "user: [Content of type `poll`]\nquestion: Why?\ncontent: 1\ncontent: Two\n"
        "blob: [Not shown: encoded data]"
    ]


def test_new_types_of_item(turns):
    items = [
        {"type": "oracle_call", "call_id": "1", "status": 5, "action": ["ask"]},
        {"type": "oracle_call_output", "call_id": "1", "output": {"answer": 42}},
        {"type": "weather", "role": "sky", "content": "Rain"},
    ]
    assert turns("responses", *items) == [
        THINK + xml_call("oracle", action='["ask"]'),
        "tool: answer: 42\n\n<system>\n[Content of type `weather`]\nrole: sky\ncontent: Rain\n</system>",
    ]


# Chat


@pytest.mark.parametrize(
    "content",
    [
        ["A", "B"],  # vLLM's
        {"type": "text", "text": "A\n\nB"},  # candle-vllm's
        [text("A", "Text"), {"text": "B"}],
    ],
)
def test_other_servers_forms_of_text(turns, content):
    assert turns("chat", user(content)) == ["user: A\n\nB"]


@pytest.mark.parametrize(
    "message",
    [
        said({"type": "thinking", "thinking": "Hm."}, text("A")),
        said({"type": "thinking", "thinking": [text("Hm.")]}, text("A")),
        said(text("Hm.", "reasoning"), text("A")) | {"reasoning_content": "Hm."},
        said(text("A")) | {"reasoning_details": [text("Hm.", "reasoning.text"), {"data": CIPHER}]},
    ],
)
def test_other_servers_forms_of_reasoning(turns, message):
    assert turns("chat", message) == ["assistant: <think>\nHm.\n</think>\n\nA"]


def test_odd_calls_and_results_in_chat(turns):
    calls = [
        {"id": "1", "type": "custom", "custom": {"name": "run", "input": "ls"}},
        {"id": "2", "function": {"name": "add", "arguments": [1, 2]}},
    ]
    reply = {"role": "assistant", "tool_calls": calls, "audio": {"id": "a"}}
    assert turns("chat", reply, {"role": "tool", "content": {"name": "Otter", "age": 3}}) == [
        f"{THINK}[Not shown: a message's `audio` is not supported]\n\n"
        f"{xml_call('run', input='ls')}\n{xml_call('add', arguments='[1, 2]')}",
        "tool: name: Otter\nage: 3",
    ]


# Responses


def test_codexs_own_items(turns):
    secrets = [{"type": "encrypted_content", "encrypted_content": each} for each in ("Plain", CIPHER)]
    letter = {"type": "agent_message", "author": "/root", "recipient": "/root/a"}
    action = {"type": "exec", "command": ["ls"], "timeout_ms": None, "env": None}
    items = [
        letter | {"content": [text("Task", "input_text"), *secrets]},
        {"type": "local_shell_call", "call_id": None, "status": "completed", "action": action},
        {"type": "function_call_output", "call_id": "1", "output": [secrets[1]]},
        {"type": "tool_search_call", "call_id": None, "execution": "client", "arguments": None},
        {"type": "tool_search_output", "call_id": None, "tools": []},
        {"type": "compaction_trigger"},
        {"type": "compaction", "encrypted_content": CIPHER},
    ]
    assert turns("responses", *items) == [
        "user: Message from /root to /root/a:\n\nTask\n\nPlain\n\n[Not shown: an encrypted text]",
        THINK + xml_call("local_shell", command='["ls"]'),
        "tool: [Not shown: an encrypted text]",
        THINK + xml_call("tool_search"),
        "tool: No tool was found.\n\n<system>\n"
        "[Not shown: a summary of the conversation up to here, which another server encrypted]\n</system>",
    ]


def test_openais_own_tools_look_like_any_other(turns):
    items = [
        {
            "type": "mcp_call",
            "id": "1",
            "server_label": "s",
            "name": "f",
            "arguments": '{"n": 1}',
            "output": "A",
        },
        {"type": "code_interpreter_call", "id": "2", "code": "1", "outputs": [{"type": "logs", "logs": "B"}]},
        {"type": "web_search_call", "id": "3", "status": "completed"},
    ]
    assert turns("responses", *items) == [
        THINK + xml_call("s__f", n=1),
        "tool: A",
        THINK + xml_call("code_interpreter", code="1"),
        "tool: type: logs\nlogs: B",
        THINK + xml_call("web_search"),
        "tool: status: completed",
    ]


def test_a_reference_that_is_lost_leaves_a_note_once_the_user_goes_on(post, turns):
    lost = {"type": "item_reference", "id": "msg_1"}
    assert post("responses", *HELLO, lost).status_code == 404
    assert "no longer stored]" in turns("responses", LATER[0], lost, LATER[1])[1]


def offered(agent):
    first = plain(agent.prompt())[0]
    tools = json.loads(first.removeprefix("tools: ")) if first.startswith("tools: ") else []
    return [tool["function"]["name"] for tool in tools]


def function(name):
    return {"type": "function", "name": name}


def update(**fields):
    return {"type": "configuration_update", **fields}


def test_configuration_updates_change_the_tools(agent, turns):
    group = {"type": "namespace", "name": "n"}
    tools = [function("a"), function("b"), group | {"tools": [function("c")]}]
    steps = [
        (update(tools={"add": [{"definition": function("d")}], "remove": [function("a")]}), "b n__c d"),
        (update(tools={"remove": [group]}), "b d"),
        (update(tools={"replace": [{"reference": function("c") | {"namespace": "n"}}]}), "n__c"),
        ({"type": "additional_tools", "tools": [function("e"), function("no name")]}, "n__c e"),
    ]
    for count, (_, names) in enumerate(steps, 1):
        turns("responses", *(item for item, _ in steps[:count]), tools=tools)
        assert offered(agent) == names.split()
    assert "[Not shown: a tool that was added, as the tool name 'no name' must" in agent.prompt()


def test_the_last_update_of_a_setting_holds_also_in_a_stored_history(agent, post):
    schema = {"format": {"type": "json_schema", "name": "s", "schema": {"const": "otter"}}}
    items = [update(reasoning={"effort": "high"}, text=schema), *HELLO, update(reasoning={"effort": "none"})]
    first = post("responses", *items, reasoning={"effort": "high"}).json()
    assert post("responses", *HELLO, previous_response_id=first["id"]).is_success
    assert all("otter" in request.sampling.constraint.grammar for request in agent.engine.requests)
    assert agent.prompt().endswith("</think>\n\n")
    assert post("responses", *items[:2], reasoning={"effort": "none"}).is_success
    assert agent.prompt().endswith("<think>\n")


def test_a_stored_history_keeps_its_files_and_its_odd_items(agent, post):
    items = [
        {"type": "weather", "sky": "Rain"},
        user([file_part("responses", as_url(b"Otters", "text/plain"))]),
    ]
    first = post("responses", *items).json()
    assert post("responses", *HELLO, previous_response_id=first["id"]).is_success
    assert "sky: Rain" in agent.prompt() and "Otters" in agent.prompt()


# Messages


def test_anthropics_own_tools_look_like_any_other(turns):
    pdf = file_part("messages", as_url(written_pdf("Otters")), "T")
    found = {"type": "web_search_result", "title": "T", "url": "U", "encrypted_content": "x"}
    reply = said(
        {"type": "server_tool_use", "id": "1", "name": "web_search", "input": {"query": "Q"}},
        {"type": "web_search_tool_result", "tool_use_id": "1", "content": [found]},
        {"type": "fallback", "from": {"model": "a"}, "to": {"model": "b"}},
        {"type": "mcp_tool_use", "id": "2", "server_name": "s", "name": "f", "input": {}},
        {"type": "mcp_tool_result", "tool_use_id": "2", "content": "No", "is_error": True},
        text("So"),
        {"type": "web_fetch_tool_result", "tool_use_id": "3", "content": {"url": "U", "content": pdf}},
    )
    assert turns("messages", reply) == [
        THINK + xml_call("web_search", query="Q"),
        "tool: type: web_search_result\ntitle: T\nurl: U\nencrypted_content: [Not shown: encoded data]",
        THINK + xml_call("s__f"),
        "tool: Error: No",
        THINK + "So",
        'tool: url: U\ntype: document\ntitle: T\n<file name="untitled">\n[Page 1]\nOtters\n</file>',
    ]


def test_search_results_and_summaries(agent, turns):
    found = {"type": "search_result", "title": "T", "source": "U", "content": [text("A")]}
    history = said({"type": "compaction", "content": "S"}, {"type": "compaction"}, text("So")), user([found])
    assert turns("messages", *history) == ["assistant: So", "user: T\n\nU\n\nA"]
    assert "<system>\nA summary of the conversation up to here:\n\nS\n</system>" in agent.prompt()


def test_blocks_change_the_tools(agent, turns):
    def change(kind, **tool):
        return {"type": f"tool_{kind}", "tool": {"type": "tool_reference"} | tool}

    a, b, c = ({"name": name, "input_schema": {}} for name in "abc")
    removal = change("removal", name="a")
    steps = [
        (system(removal, change("addition", type="tool_definition", definition=c)), "b c"),
        (
            system(change("addition", name="a"), change("removal", type="mcp_tool_reference", name="b")),
            "a b c",
        ),
        (said({"type": "compaction", "content": "S", "tool_changes": [removal]}), "b c"),
        (system(change("addition", definition={"type": "browser_toolset_20260801"})), "b c"),
    ]
    for count, (_, names) in enumerate(steps, 1):
        turns("messages", *(turn for turn, _ in steps[:count]), tools=[a, b])
        assert offered(agent) == names.split()
    assert "The tool a is no longer available.\n\nThe tool c is available." in agent.prompt()
    assert "[Not shown: a tool that was added, as a tool of type `browser_toolset" in agent.prompt()
