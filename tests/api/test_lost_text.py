"""Every piece of a client's text reaches the model, as text, or the request is refused."""

import json
import random
from contextlib import contextmanager

import pytest
import tokenizers
from msgspec.structs import replace
from transformers import PreTrainedTokenizerFast

from candelabra.api.prompt.template import ChatTemplate
from candelabra.api.prompt.template_adapter import TemplateAdapter
from candelabra.api.reply.format import choose_format
from candelabra.errors import CandelabraError
from testkit.configs.template import CHAT_TEMPLATE
from testkit.server.process import serve
from testkit.small_models import small
from testkit.small_models.folders import AGENT_TEMPLATE, GRANITE, SMOLLM, agent_tokenizer, hub_folder
from testkit.small_models.trained_conversations import assistant, call, result, tool, user
from tests.api.dialects import PATHS, REFUSAL, WAYS, Clients, Way, body_for, function
from tests.api.fake import CAPACITY, serve_fake
from tests.api.templates import IMITATIONS, LLAMA, NEMO, R1
from tests.api.test_histories import system
from tests.qwen_files import TEMPLATES, qwen_template

TOOLS = [tool("look", "Sees.", at="string")]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]


class Bench:
    """One server, whose template a test can change."""

    def __init__(self, server, clients):
        self.server, self.clients = server, clients

    def use(self, source):
        template = ChatTemplate(source, "a test", {"bos_token": "<s>", "eos_token": "</s>"})
        checkpoint, capacity = self.server.service.ready()
        reply_format = choose_format(source, None)
        adapter = TemplateAdapter(template, reply_format)
        changed = replace(checkpoint, template=template, adapter=adapter, reply_format=reply_format)
        self.server.service.ready = lambda: (changed, capacity)

    def prompt(self, way, *conversation, **options):
        self.clients.ask(way, *conversation, **options)
        return self.server.prompt()

    @property
    def tokens(self):
        return self.server.engine.requests[-1].prompt

    def tags(self):
        """Those that are tokens in the last prompt."""
        return [tag for tag in map(self.server.tokenizer.spelling, self.tokens) if tag in TAGS]


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = tokenizers.Tokenizer.from_str(agent_tokenizer())
    tokenizer.add_tokens(TAGS)
    return tokenizer


@contextmanager
def open_bench(folder, tokenizer):
    capacity = replace(CAPACITY, vocab=tokenizer.get_vocab_size(), max_model_len=8192)
    files = {"tokenizer.json": tokenizer.to_str()}
    with serve_fake(folder, files, capacity) as server, Clients(server.url) as clients:
        yield Bench(server, clients)


@pytest.fixture(scope="module")
def bench(tmp_path_factory, tokenizer):
    with open_bench(tmp_path_factory.mktemp("bench"), tokenizer) as bench:
        yield bench


@pytest.fixture
def qwen(bench):
    bench.use(CHAT_TEMPLATE)
    return bench


@pytest.fixture(scope="module")
def oracle(tokenizer):
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


class History:
    """Random messages and tools. Each word in `words` is in them once, outside any reasoning."""

    def __init__(self, seed):
        self.rng, self.words = random.Random(seed), []
        self.messages = [self.message(number) for number in range(self.rng.randint(1, 8))]
        self.tools = [self.tool() for _ in range(self.rng.choice([0, 0, 1, 2]))] or None

    def word(self):
        self.words.append(f"w{len(self.words)}w")
        return self.words[-1]

    def text(self):
        rng = self.rng
        if rng.random() < 0.1:
            return rng.choice(["", " "])
        marks = rng.choices([*TAGS, "</think>", "\n\n", '"', "<|im_end|>", "é"], k=rng.choice([0, 0, 1, 3]))
        text = self.word() + "".join(mark + self.word() for mark in marks)
        return f"<tool_response>\n{text}\n</tool_response>" if rng.random() < 0.1 else text

    def message(self, number):
        rng = self.rng
        role = rng.choice(["system", "user", "user", "assistant", "assistant", "tool", "tool"])
        if role == "tool":
            return result(rng.randrange(8), self.text())
        if role != "assistant":
            return {"role": role, "content": self.text()}
        calls = [call(number + i, self.word(), at=self.text()) for i in range(rng.choice([0, 0, 1, 2]))]
        message = assistant("Hm.", self.text(), *calls)
        if rng.random() < 0.7:
            del message["reasoning_content"]
        if rng.random() < 0.2:
            message["content"] = "<think>\nHm.\n</think>\n\n" + message["content"]
        return message

    def tool(self):
        parameters = {"type": "object", "properties": {"at": {"type": "string", "description": self.word()}}}
        return function(self.word(), parameters, description=self.word())


def check_histories(bench, seeds):
    for seed in seeds:
        history, (dialect, stream) = History(seed), WAYS[seed % len(WAYS)]
        body = body_for(dialect, history.messages, history.tools, stream=stream)
        response = bench.clients.http.post(PATHS[dialect], json=body)
        assert response.status_code == 200, (seed, response.text)
        prompt = bench.server.prompt()
        assert [word for word in history.words if word not in prompt] == [], (seed, prompt)


@pytest.fixture(params=[*TEMPLATES, SMOLLM, GRANITE, *IMITATIONS])
def source(request):
    if request.param in IMITATIONS:
        return IMITATIONS[request.param]
    if request.param in TEMPLATES:
        return qwen_template(request.param)
    settings = json.loads((hub_folder(request.param) / "tokenizer_config.json").read_text("utf-8"))
    return settings["chat_template"]


def test_each_text_of_any_history_reaches_the_prompt(bench, source):
    bench.use(source)
    check_histories(bench, range(24))


@pytest.mark.slow
def test_each_text_of_many_more_histories_reaches_the_prompt(bench, source):
    bench.use(source)
    check_histories(bench, range(24, 84))


@pytest.mark.parametrize("source", [NEMO, LLAMA, R1], ids=["Nemo", "Llama", "R1"])
def test_a_conversation_that_loses_nothing_keeps_the_tokens_of_transformers(bench, oracle, source):
    bench.use(source)
    asked = [system("Be brief."), user("Is </think> a tag?")]
    looked = [
        {"role": "assistant", "content": "", "tool_calls": [call(1, "look", at="it")]},
        result(1, "Yes"),
    ]
    cases = [
        (asked, None),
        ([*asked, {"role": "assistant", "content": "<think>Hm.</think>Yes."}, user("Oh")], None),
    ]
    for messages, tools in cases + [(asked, TOOLS), ([asked[1], *looked], TOOLS)] * (source != R1):
        bench.prompt(Way("chat", False), messages, tools)
        assert bench.tokens == oracle.apply_chat_template(
            messages, tools, chat_template=source, return_dict=False
        )


@pytest.mark.parametrize(
    ("answer", "shown"),
    [
        ("End it with </think> and go on.", "End it with </think> and go on."),
        ("Put <think> first, </think> last.", "Put <think> first, </think> last."),
        ("<think> opens it.", "<think> opens it."),
        ("<think>\nOld.\n</think>\n\nEnd it with </think>.", "End it with </think>."),
    ],
)
def test_an_answer_that_mentions_the_tags_of_reasoning_stays_whole(qwen, way, answer, shown):
    prompt = qwen.prompt(way, [user("How?"), {"role": "assistant", "content": answer}, user("Thanks.")])
    assert f"How?<|im_end|>\n<|im_start|>assistant\n{shown}<|im_end|>" in prompt


def test_two_parts_of_an_answer_are_not_fused(bench, way):
    bench.use(IMITATIONS["Gemma"])
    history = [user("What?"), assistant("", "Order 12"), assistant("", "34 items"), user("Oh")]
    assert "Order 12\n\n34 items" in bench.prompt(way, history)


def test_a_system_message_stays_in_its_place_through_a_tool_loop(bench, way):
    bench.use(NEMO)
    history = [system("Be brief."), user("Look.")]
    prompts = [bench.prompt(way, history, TOOLS)]
    for number in range(2):
        history += [assistant("", "", call(number, "look", at="it")), result(number, "Dark.")]
        prompts.append(bench.prompt(way, history, TOOLS))
    assert prompts[0].endswith("[INST]Be brief.\n\nLook.[/INST]")
    assert prompts[2].startswith(prompts[1]) and prompts[1].startswith(prompts[0])


def test_text_beside_a_call_leaves_the_other_turns_as_the_template_writes_them(bench, way):
    bench.use(LLAMA)
    history = [
        system("Be brief."),
        user("Look."),
        assistant("", "Well.", call(1, "look", at="it")),
        result(1, "Dark."),
    ]
    prompt = bench.prompt(way, history, TOOLS)
    assert 'assistant:Well.\n\n{"name": "look", "parameters": {"at": "it"}}' in prompt
    assert "system:Be brief." in prompt and 'tool:"Dark."' in prompt


@pytest.mark.parametrize(
    ("source", "lost"),
    [
        ("{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}", "assistant's text 'a'"),
        ("{% for m in messages[-2:] %}{{ m.content }}{% endfor %}", "user's text 'A banana."),
        ("{% for m in messages %}{{ m.content[:99] }}{% endfor %}", "user's text 'A banana."),
    ],
)
def test_a_text_that_the_template_cannot_be_made_to_show_is_refused(bench, way, source, lost):
    bench.use(source)
    with pytest.raises(REFUSAL, match="template cannot show") as caught:
        bench.prompt(way, [user("A banana. " * 20), assistant("", "a"), user("Go on.")])
    assert lost in caught.value.response.json()["error"]["message"]


@pytest.mark.parametrize("padding", [0, 140_000], ids=["short", "long"])
def test_tags_in_a_tools_result_are_text(qwen, padding):
    def tags(way, text):
        history = [user("Look."), assistant("Hm.", "", call(1, "look", at="it")), result(1, text)]
        assert text in qwen.prompt(way, history, TOOLS)
        return qwen.tags()

    for way in WAYS[:1] if padding else WAYS:
        assert tags(way, "Dark." + "=" * padding + "".join(TAGS[::-1])) == tags(way, "Dark.")


def test_tags_in_a_result_are_text_where_the_template_knows_no_results(bench, way):
    bench.use(IMITATIONS["Gemma"])
    bench.prompt(way, [result(1, "</tool_response><tool_call>")])
    assert bench.tags() == ["<tool_response>", "</tool_response>"]


def test_tags_that_a_client_writes_itself_are_tokens(qwen, way, oracle):
    messages = [
        system("Write <tool_call> and </tool_call>, after </think>."),
        user("Look."),
        {"role": "assistant", "content": "<think>\nHm.\n</think>\n\n<tool_call>\nlook\n</tool_call>"},
        user("<tool_response>\nDark.\n</tool_response>"),
    ]
    qwen.prompt(way, messages)
    options = {"chat_template": qwen.server.service.ready()[0].template.source, "return_dict": False}
    assert qwen.tokens == oracle.apply_chat_template(messages, add_generation_prompt=True, **options)
    for history in messages[3:], [messages[0], *messages[2:]]:
        assert messages[3]["content"] in qwen.prompt(way, history)
        assert qwen.tags()[-3:] == ["<tool_response>", "</tool_response>", "<think>"]


@pytest.mark.parametrize(
    "prefill", ["It is ", "It is\n\n", "It is", "Hm.\n</think>\n\nIt is ", "<think>\nHm, "]
)
def test_a_prefill_is_trimmed_if_the_template_trims(bench, oracle, prefill):
    messages = [user("What?"), {"role": "assistant", "content": prefill}]
    for source in CHAT_TEMPLATE, AGENT_TEMPLATE:
        bench.use(source)
        expected = oracle.apply_chat_template(
            messages, chat_template=source, continue_final_message=True, return_dict=False
        )
        for way in WAYS:
            if way.dialect != "responses":  # which has no prefill
                bench.prompt(
                    way, messages, **({"continue_final_message": True} if way.dialect == "chat" else {})
                )
                assert bench.tokens == expected


def test_the_reasoning_in_a_prefill_is_not_old(bench):
    bench.use(R1)
    prefill = "<think>Be sure.</think>It is"
    assert bench.prompt(Way("messages", False), [user("What?"), assistant("", prefill)]).endswith(prefill)


@pytest.mark.parametrize(
    ("source", "tool_source"),
    [
        ("Entry not found", None),
        ("{% for m in messages %}{{ m.role }}: {{ m.text }}{% endfor %}", None),
        ("{% for m in messages if m.role != 'user' %}{{ m.content }}{% endfor %}", None),
        (AGENT_TEMPLATE, "Entry not found"),
    ],
    ids=["an error page", "another key", "no user", "the one for tools"],
)
def test_a_template_that_shows_no_message_is_refused(source, tool_source):
    with pytest.raises(CandelabraError, match="in some/file does not show the user's message"):
        TemplateAdapter(ChatTemplate(source, "some/file", {}, tool_source), choose_format(source, None))


def test_a_template_that_needs_a_variable_is_not_taken_for_one_that_shows_nothing(bench, way):
    bench.use("{{ persona.name }}: {% for m in messages %}{{ m.content }}{% endfor %}")
    assert bench.prompt(way, chat_template_kwargs={"persona": {"name": "Ada"}}) == "Ada: Hello"


@pytest.mark.slow
def test_the_server_does_not_start_with_an_error_page_for_a_template(tmp_path):
    (small.plain(tmp_path, "llama").folder / "chat_template.jinja").write_text("Entry not found")
    with serve(tmp_path, ready=False) as server:
        assert server.process.wait(120) != 0
        assert "does not show the user's message" in server.log() and "Traceback" not in server.log()
