"""The syntax of calls is the one that the template renders, with the server's and a request's variables."""

import json

import pytest

from candelabra.api.prompt.call_sample import call_sample
from candelabra.api.prompt.template import ChatTemplate
from candelabra.api.reply.calls.choose import recognise
from testkit.configs.template import CHAT_TEMPLATE
from testkit.small_models.folders import GRANITE, agent_tokenizer, hub_folder
from testkit.small_models.trained_conversations import tool
from tests.api import test_grammars
from tests.api.dialects import HELLO, WAYS, Clients, xml_call
from tests.api.fake import serve_fake
from tests.api.templates import GEMMA, LLAMA, NEMO
from tests.api.test_grammars import accepts
from tests.qwen_files import TEMPLATES, qwen_template

vocabulary = test_grammars.vocabulary

BOTH = """\
{% if tools %}{{ tools | tojson }}
{% endif %}{% for m in messages %}{{ m.role }}: {{ m.content }}{% for call in m.tool_calls %}<tool_call>
{% if form == 'json' %}{{ call.function | tojson }}
{% else %}<function={{ call.function.name }}>
{% for key, value in call.function.arguments | items %}<parameter={{ key }}>
{{ value }}
</parameter>
{% endfor %}</function>
{% endif %}</tool_call>{% endfor %}

{% endfor %}"""
# It drops past calls, so only its instructions tell.
TOLD = """\
{% if tools %}{{ tools | tojson }} Write <tool_call>{{ '{"name": ...' if form == 'json' else
'<function=f><parameter=k>' }}{% endif %}{% for m in messages %}{{ m.content }}{% endfor %}"""
# Like GLM's: the opener of Hermes, with a form that this server does not know.
UNKNOWN = """\
{{ tools | tojson }} Write <tool_call>f<arg_key>.{% for m in messages %}{{ m.content }}
{% for call in m.tool_calls %}<tool_call>{{ call.function.name }}<arg_key>{% endfor %}{% endfor %}"""
CALLS = {
    "xml": xml_call("count", n=4),
    "json": '<tool_call>\n{"name": "count", "arguments": {"n": 4}}\n</tool_call>',
}


def syntax_of(source, **variables):
    return recognise(call_sample(ChatTemplate(source, "a test", {}), variables))


def test_each_template_shows_its_syntax():
    for source in BOTH, TOLD:
        assert (syntax_of(source), syntax_of(source, form="json")) == ("qwen_xml", "hermes")
    sources = CHAT_TEMPLATE, LLAMA, NEMO, GEMMA, UNKNOWN
    assert list(map(syntax_of, sources)) == ["qwen_xml", "llama", "mistral", None, None]
    assert syntax_of("{{ raise_exception('set a variable') }}" + BOTH) == "qwen_xml"


def test_granites_template():
    config = json.loads((hub_folder(GRANITE) / "tokenizer_config.json").read_text("utf-8"))
    assert syntax_of(config["chat_template"]) == "granite"


@pytest.mark.parametrize("upload", TEMPLATES)
def test_qwens_templates(upload):
    assert syntax_of(qwen_template(upload)) == "qwen_xml"


@pytest.mark.parametrize(
    ("settings", "forms"),
    [
        ({"chat_template_kwargs": {"form": "json"}}, {None: "json", "xml": "xml", "json": "json"}),
        pytest.param({"tool_format": "qwen_xml"}, {None: "xml", "json": "xml"}, marks=pytest.mark.slow),
    ],
)
def test_a_forced_call_has_the_form_that_the_prompt_shows(tmp_path, vocabulary, settings, forms):
    files = {"chat_template.jinja": BOTH, "tokenizer.json": agent_tokenizer()}
    with serve_fake(tmp_path, files, **settings) as server, Clients(server.url) as clients:
        for way in WAYS:
            for asked, form in forms.items():
                server.say(CALLS[form])
                options = {"choice": "count", "chat_template_kwargs": asked and {"form": asked}}
                answer = clients.ask(way, HELLO, [tool("count", "", n="integer")], **options)
                grammar = server.engine.requests[-1].sampling.constraint.grammar
                assert answer.calls == [("count", {"n": 4})]
                assert [key for key in CALLS if accepts(vocabulary, grammar, server.tokens(CALLS[key]))] == [
                    form
                ]
