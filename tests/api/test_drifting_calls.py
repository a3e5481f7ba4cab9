"""A call that drifts from its form is still a call, with the right types. Talk of a call stays text.

The drifts are those that public bug reports show for Qwen3-Coder, Qwen3.5 to 3.8, Qwen2.5-Coder and Llama 3,
and those that the parsers of vLLM and candle-vllm mend.
"""

import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from candelabra.api.prompt.conversation import past_call
from candelabra.api.reply.calls.choose import syntax_for
from tests.api import test_parsers
from tests.api.dialects import HELLO, Answer, function, xml_call
from tests.api.test_parsers import FORMATS, gist
from tests.api.test_text import cut

INTEGER, STRING, NULL = {"type": "integer"}, {"type": "string"}, {"type": "null"}
EDIT = {"type": "object", "properties": {"line": INTEGER, "old": STRING, "keep": {"type": "boolean"}}}
READ = {"type": "object", "properties": {"path": STRING, "limit": INTEGER}, "required": ["path"]}
SCHEMAS = {"read": READ, "now": {"type": "object", "properties": {}}}

PATH, LIMIT = "<parameter=path>\na\n</parameter>\n", "<parameter=limit>\n5\n</parameter>\n"
OPEN, CLOSE = "<tool_call>\n", "\n</tool_call>"
XML = f"<function=read>\n{PATH}{LIMIT}</function>"
ARGUMENTS = '{"path": "a", "limit": 5}'
JSON = f'{{"name": "read", "arguments": {ARGUMENTS}}}'
CALL = ("read", {"path": "a", "limit": 5})


def parse(name, parts, schemas=SCHEMAS, **options):
    return test_parsers.parse(name, parts, schemas=schemas, **options)


def read(text, name="qwen_xml", **options):
    """What a text comes to, which must be the same if it arrives a character at a time."""
    whole = parse(name, [text], **options)
    assert parse(name, text, **options) == whole
    return gist(whole)


DRIFTS = {
    "no opener": XML + CLOSE,
    "neither opener nor closer": XML,
    "no closer": OPEN + XML,
    "no end of the function": f"{OPEN}<function=read>\n{PATH}{LIMIT}</tool_call>",
    "no closing tags after the last value": f"{OPEN}<function=read>\n{PATH}{LIMIT}",
    "no end of a value": OPEN + XML.replace("</parameter>\n", "") + CLOSE,
    "only the end of the function": f"{OPEN}<function=read>\n{PATH}<parameter=limit>\n5\n</function>\n",
    "only the closer": f"{OPEN}<function=read>\n{PATH}<parameter=limit>\n5{CLOSE}",
    "values closed by their names": f"{OPEN}<function=read>\n<parameter=path>a</path>\n"
    f"<parameter=limit>\n5\n</limit>\n</function>{CLOSE}",
    "closing tags to spare": f"{OPEN}{XML}\n</function>\n</parameter>\n</function_invocation>{CLOSE}{CLOSE}",
    "a value closed twice": OPEN + XML.replace("5\n", "5\n</parameter>\n") + CLOSE,
    "two openers": OPEN + OPEN + XML + CLOSE,
    "one line": (OPEN + XML + CLOSE).replace("\n", ""),
    "lost opening brackets": "<tool_call>function=read>parameter=path>a</parameter>parameter=limit>5"
    "</parameter></function></tool_call>",
    "lost closing brackets": OPEN + XML.replace("read>", "read").replace("path>", "path") + CLOSE,
    "the function as a parameter": OPEN + XML.replace("<function=", "<parameter=") + CLOSE,
    "quotes and spaces in tags": OPEN + XML.replace("=read", '="read"').replace("=limit", " = limit") + CLOSE,
    "attributes": '<tool_call><function name="read"><parameter name="path">a</parameter>'
    '<parameter name="limit">5</parameter></function></tool_call>',
    "Anthropic's tags": '<function_calls>\n<invoke name="read">\n<parameter name="path">a</parameter>\n'
    '<parameter name="limit">5</parameter>\n</invoke>\n</function_calls>',
    "a namespace": OPEN + XML.replace("read", "functions.read") + CLOSE,
    "XML": OPEN + XML + CLOSE,
    "JSON": OPEN + JSON + CLOSE,
    "JSON in a function": f"{OPEN}<function=read>\n{ARGUMENTS}\n</function>{CLOSE}",
    "JSON in a function, as Llama has it": f"<function=read>{ARGUMENTS}</function>",
    "JSON in a parameter": xml_call("read", arguments=ARGUMENTS),
    "XML after a name in JSON": f'{OPEN}{{"name": "read"}}\n{PATH}{LIMIT}</function>{CLOSE}',
    "JSON without its opener": JSON + CLOSE,
    "JSON alone": f"\n{JSON}\n",
    "JSON in a code block": f"```json\n{JSON}\n```",
    "a code block after the opener": f"{OPEN}```json\n{JSON}\n```{CLOSE}",
    "the tags of the tools' list": f"<tools>\n{JSON}\n</tools>",
    "doubled braces": f"{OPEN}{{{JSON}}}{CLOSE}",
    "a brace too many": f"{OPEN}{JSON}}}{CLOSE}",
    "a brace too few": OPEN + JSON[:-1] + CLOSE,
    "an equals sign": OPEN + JSON.replace('"name": ', '"name=') + CLOSE,
    "OpenAI's form": f'{OPEN}{{"type": "function", "function": {JSON}}}{CLOSE}',
    "the name as `function`": OPEN + JSON.replace("name", "function") + CLOSE,
    "parameters beside the name": f'{OPEN}{{"name": "read", {ARGUMENTS[1:]}{CLOSE}',
    "arguments in arguments": f'{OPEN}{{"name": "read", "arguments": {{"arguments": {ARGUMENTS}}}}}{CLOSE}',
    "arguments encoded twice": OPEN + json.dumps({"name": "read", "arguments": ARGUMENTS}) + CLOSE,
    "and thrice": OPEN + json.dumps({"arguments": json.dumps(ARGUMENTS), "name": "read"}) + CLOSE,
    "Python's quotes": OPEN + JSON.replace('"', "'") + CLOSE,
    "bare keys and last commas": f'{OPEN}{{name: "read", arguments: {{path: "a", limit: 5,}},}}{CLOSE}',
}


@pytest.mark.parametrize("name", ["qwen_xml", "hermes"])
def test_each_drift_is_the_same_call(name):
    assert {case: found for case, text in DRIFTS.items() if (found := read(text, name)) != [CALL]} == {}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"I will look.\n\n{XML}{CLOSE}", ["I will look.", CALL]),
        (f"I will look.\n{XML}\n", ["I will look.", CALL]),
        (f"I will look.{XML}{CLOSE}", ["I will look.", CALL]),
        (f"I will look.\n{JSON}{CLOSE}", ["I will look.", CALL]),
        (f"{XML}{CLOSE}\n{XML}{CLOSE}", [CALL, CALL]),
        (f"{XML}{CLOSE}\n{OPEN}{XML}{CLOSE}", [CALL, CALL]),
        (f"{OPEN}{XML}{CLOSE}\n{XML}{CLOSE}", [CALL, CALL]),
        (f"{OPEN}{XML}\n{XML}{CLOSE}", [CALL, CALL]),
        (f"```\n{OPEN}{XML}{CLOSE}\n{OPEN}{XML}{CLOSE}\n```", [CALL, CALL]),
        (f"{OPEN}<function=read>\n{PATH}{LIMIT}{OPEN}{XML}{CLOSE}", [CALL, CALL]),
        (f"{OPEN}<function=now</function>{CLOSE}", [("now", {})]),
        (f"Run:\n```sh\nls\n{OPEN}{XML}{CLOSE}", ["Run:\n```sh\nls", CALL]),
        (f"Run `ls`:\n```\nls\n```\n{OPEN}{XML}{CLOSE}\nSo.", ["Run `ls`:\n```\nls\n```", CALL, "\nSo."]),
        (f"A stray `.\n{OPEN}{XML}{CLOSE}\nSo.", ["A stray `.", CALL, "\nSo."]),
        (f"{XML[:33]} or rather\n{OPEN}{XML}{CLOSE}", [f"{XML[:33]} or rather", CALL]),
        (f"{XML}\nNo, wait.\n{OPEN}{XML}{CLOSE}", [f"{XML}\nNo, wait.", CALL]),
    ],
)
def test_drifting_calls_among_text_and_other_calls(text, expected):
    assert read(text) == expected


TALK = [
    f"A call looks like this:\n\n{XML}{CLOSE}\n\nThe tags must be closed.",
    f"A call looks like this:\n```xml\n{XML}\n```",
    f"A call looks like this:\n```xml\n{OPEN}{XML}{CLOSE}\n```\n",
    f"In Markdown:\n````\n```\n{OPEN}{JSON}{CLOSE}\n{OPEN}{JSON}{CLOSE}\n```\n````",
    f"```\n{OPEN}{XML}{CLOSE}\n{OPEN}{XML}{CLOSE}\n```\nThose are two calls.",
    f"Write `<tool_call>{JSON}</tool_call>`.",
    f"The body is {JSON}",
    f"The body is:\n{JSON}",
    f"It is written as {XML}",
    "Use <function=read> with <parameter=path> inside.",
    "It begins with\n<function=read>",
    'The form is <tool_call>{"name": "read", "arguments": {...}}</tool_call>, in short.',
    "The form is <tool_call><function=read>{...}</function></tool_call>, in short.",
    XML.replace("read", "example") + CLOSE,
    f"<function=read>\n{PATH}<parameter=limit>\n5",
    '{"name": "read", "age": 3}',
    '```json\n{"name": "Ann", "arguments": {}}\n```',
    f"```json\n{JSON}\n```\nThat is the call.",
    "```python\nprint({'name': 1})\n```",
    "[1] is a note, and <tools> a tag.",
]


@pytest.mark.parametrize("name", ["qwen_xml", "hermes"])
def test_talk_of_a_call_stays_text(name):
    assert [text for text in TALK if read(text, name) != [text]] == []


def test_a_call_without_its_opener_is_text_if_a_limit_ended_the_reply():
    assert read(XML, was_cut=True) == [XML]


def test_a_call_without_its_opener_may_end_the_reasoning():
    assert read(f"Hm.\n{XML}{CLOSE}", start="reasoning") == ["Hm.", CALL]
    assert read(f"{XML}\nNo.\n</think>Done.", start="reasoning") == [f"{XML}\nNo.", "Done."]


@pytest.mark.parametrize(
    ("text", "was_cut"),
    [
        (f"{OPEN}<function=read>\n{LIMIT}", False),
        (f'{OPEN}{{"name": "read", "limit": 5}}{CLOSE}', False),
        (f"{OPEN}<function=read>\n{PATH}", True),
        (f"{OPEN}<function=read>\n<parameter=path>\na\n</function>", True),
        (f"{OPEN}<function=read>\n{ARGUMENTS[:-1]}\n</function>{CLOSE}", False),
        (f"{OPEN}{{'name': 'read', 'arguments': {{'path': 'it's'}}}}{CLOSE}", False),
        (f'{OPEN}{{"name": "read", "arguments": {{"path": "a", "limit"}}}}{CLOSE}', False),
        (f'{OPEN}{{"name": "read", "arguments": {{"limit": [1 2]}}}}{CLOSE}', False),
    ],
)
def test_what_leaves_a_doubt_is_not_mended(text, was_cut):
    assert read(text, was_cut=was_cut)[0] == ("read", None)


@pytest.mark.parametrize(
    "value",
    [
        '<parameter name="a">1</parameter>\n<parameter name="b">2</parameter>\n</invoke>',
        "<path>a</path>",
        f"{OPEN}{JSON}{CLOSE}\n{OPEN}{JSON}{CLOSE}",
        "<function>\n</function>\n<function>",
        "a</path> b",
    ],
)
def test_a_value_may_hold_markup(value):
    assert read(xml_call("read", path=value)) == [("read", {"path": value})]
    assert read(xml_call("read", path=value).replace("\n</parameter>\n</f", "\n</f")) == [
        ("read", {"path": value})
    ]


def typed(schema):
    return {"f": {"properties": {"v": schema}, "$defs": {"n": INTEGER, "edit": EDIT}}}


EDITS = {"type": "array", "items": {"$ref": "#/$defs/edit"}}
# The schema, what the model wrote, and what it meant. These hold in XML and in JSON alike.
VALUES = [
    (INTEGER, '"5"', 5),
    ({"type": "number"}, '"-1.5"', -1.5),
    ({"type": "boolean"}, "True", True),
    ({"type": "boolean"}, '"FALSE"', False),
    ({"type": "boolean"}, "1", True),
    ({"type": "int"}, '"5"', 5),
    ({"$ref": "#/$defs/n"}, '"5"', 5),
    ({"allOf": [{"$ref": "#/$defs/n"}], "description": "A count."}, '"5"', 5),
    ({"anyOf": [{"$ref": "#/$defs/n"}, NULL]}, "None", None),
    ({"oneOf": [INTEGER, NULL]}, '"null"', None),
    ({"type": ["integer", "null"]}, '""', None),
    (INTEGER | {"nullable": True}, "None", None),
    ({"enum": [1, 2]}, '"2"', 2),
    (STRING, "1.10", "1.10"),
    ({"type": "STRING"}, "12", "12"),
    ({"enum": ["1", "2"]}, "2", "2"),
    ({"type": ["string", "integer"], "allOf": [STRING]}, "2", "2"),
    (STRING, '{"a": [1, true]}', '{"a": [1, true]}'),
    ({"type": "array"}, """['a"b', "c'd", 'e\\'f', None,]""", ['a"b', "c'd", "e'f", None]),
    ({"type": "array"}, '["a\nb", "C:\\users\\d"]', ["a\nb", "C:\\users\\d"]),
    ({"type": "array"}, json.dumps('["a"]'), ["a"]),
    ({"anyOf": [STRING, {"type": "array"}]}, "['a']", ["a"]),
    (EDITS, """[{'line': '3', old: 4, 'keep': "True"}]""", [{"line": 3, "old": "4", "keep": True}]),
    ({"anyOf": [EDITS, NULL]}, json.dumps(['{"line": "3"}']), [{"line": 3}]),
    ({"prefixItems": [INTEGER], "items": STRING}, '["1", 2]', [1, "2"]),
    ({"items": [INTEGER], "additionalItems": STRING}, '["1", 2]', [1, "2"]),
    ({"additionalProperties": INTEGER}, '{"a": "1"}', {"a": 1}),
    ({"items": INTEGER}, json.dumps(["7"] * 50), [7] * 50),
    # What the schema allows is left alone, and so is what nothing makes fit.
    ({"items": {"anyOf": [INTEGER, STRING]}}, '["1", 1]', ["1", 1]),
    ({"items": {"anyOf": [INTEGER, {}]}}, '["1"]', ["1"]),
    ({"type": "object"}, '{"a": "1", "b": "True"}', {"a": "1", "b": "True"}),
    ({"items": INTEGER}, '["five", "1e999", "[1]", null]', ["five", "1e999", "[1]", None]),
]


def test_values_get_the_types_of_the_schema():
    for schema, written, meant in VALUES:
        in_json = f'{OPEN}{{"name": "f", "arguments": {{"v": {written}}}}}{CLOSE}'
        for text in xml_call("f", v=written), in_json:
            # As JSON, since Python takes True for 1.
            assert json.dumps(read(text, schemas=typed(schema))) == json.dumps([("f", {"v": meant})]), text


@pytest.mark.parametrize("text", ["none", "NULL", "", "[x] done", "'a'", '"a"'])
def test_a_bare_text_stays_text_where_a_string_is_allowed(text):
    for schema in {"type": ["string", "null", "array"]}, {}:
        assert read(xml_call("f", v=text), schemas=typed(schema)) == [("f", {"v": text})]


def test_a_number_past_the_range_of_floats_is_one_only_where_the_schema_says_so():
    call, number = xml_call("f", v="12e4567"), typed({"type": "number"})
    assert parse("qwen_xml", [call], typed({})) == [("f", '{"v": "12e4567"}', True)]
    assert parse("qwen_xml", [call], number, enforced=number) == [("f", '{"v": 12e4567}', True)]


def test_a_schema_whose_references_multiply_does_not_hold_up_a_call():
    links = {str(i): {"anyOf": [{"$ref": f"#/$defs/{i + 1}"}] * 9} for i in range(20)}
    schemas = {"f": {"properties": {"v": {"$ref": "#/$defs/0"}}, "$defs": links | {"20": INTEGER}}}
    assert gist(parse("qwen_xml", [xml_call("f", v=5)], schemas)) == [("f", {"v": 5})]


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | st.text("a'\"\\\n{,: é", max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text("a'\"", max_size=2), inner, max_size=3)
    ),
    max_leaves=8,
)


@given(st.lists(JSON_VALUES, max_size=3))
@settings(max_examples=30, derandomize=True, deadline=None)
def test_whatever_python_prints_reads_back(value):
    schemas, call = typed({"type": "array"}), {"name": "f", "arguments": {"v": value}}
    for text in xml_call("f", v=repr(value)), f"{OPEN}{call!r}{CLOSE}":
        assert gist(parse("qwen_xml", [text], schemas)) == [("f", {"v": value})]


@pytest.mark.parametrize("count", [50, pytest.param(500, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", FORMATS)
def test_a_stream_and_the_whole_reply_agree_at_every_split(name, count):
    rng, calls = random.Random(count), 0
    texts = [*DRIFTS.values(), *TALK, syntax_for(name, "").write([past_call("", *CALL)])]
    for number in range(count):
        parts = [
            rng.choice([*texts, "\n", "`", "```\n", "</think>", "So. "]) for _ in range(rng.randint(1, 3))
        ]
        start, end = sorted(rng.randrange(len(parts[0]) + 1) for _ in range(2))
        parts[0] = rng.choice([parts[0], parts[0][:end], parts[0][:start] + parts[0][end:]])
        text, options = (
            "".join(parts),
            {"start": rng.choice(["reasoning", "text"]), "was_cut": number % 4 == 0},
        )
        whole = parse(name, [text], **options)
        splits = [[text[:at], text[at:]] for at in range(len(text))] if number % 50 == 0 else []
        assert all(parse(name, parts, **options) == whole for parts in [text, cut(text, rng), *splits]), text
        found = [block for block in whole if len(block) == 3]
        assert all((arguments is not None) == block[2] for block in found for _, arguments in gist([block]))
        if not found and options == {"start": "text", "was_cut": False}:
            assert "".join(block[1] for block in whole) == text
        calls += len(found)
    assert calls > count // 20


@pytest.mark.parametrize(
    "repeated", [f"{XML}\nNo. ", f"{XML[:33]}<tool_call>", '{"name": "', f"`{OPEN}", f"\n{XML}", "```\n{"]
)
def test_the_work_on_doubtful_markup_grows_linearly(repeated):
    test_parsers.check_linear_work("qwen_xml", "</think>", repeated, SCHEMAS, 4)


def test_in_each_dialect(agent, ask):
    tools = [function("read", READ)]
    for text in XML + CLOSE, OPEN + JSON.replace("5", '"5"') + CLOSE:
        agent.say(f"Hm.\n</think>\n\nI will look.\n\n{text}")
        assert ask(HELLO, tools) == Answer("Hm.", "I will look.", [CALL], "tool_calls")
    agent.say(f"</think>{TALK[2]}")
    assert ask(HELLO, tools) == Answer("", TALK[2])


def test_no_drift_gets_around_a_strict_tool_or_into_a_shaped_answer(agent, ask):
    agent.say(f"</think>{XML}{CLOSE}")
    assert ask(HELLO, [function("read", READ, strict=True)]) == Answer("", XML + CLOSE)
    assert ask(HELLO, [function("read", READ), function("other", READ, strict=True)]).calls == [CALL]
    agent.say(f"</think>```\n{OPEN}{XML}{CLOSE}")
    assert ask(HELLO, [function("read", READ, strict=True), function("other", READ)]).calls == [CALL]
    agent.say(f"</think>{JSON}")
    assert ask(HELLO, [function("read", READ)], schema={"type": "object"}) == Answer("", JSON)


@pytest.mark.parametrize(
    "text",
    [JSON.replace('"', "'"), f"{{{JSON}}}", JSON.replace("name", "function"), JSON.replace('"name"', "name")],
)
def test_nor_where_calls_have_no_opener(text):
    assert read(text, "llama") == [CALL]
    assert read(text, "llama", enforced={"read": READ}, constrained=True) == [text]
