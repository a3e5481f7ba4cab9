"""Half an emoji or a byte-order mark in a body is no error."""

import codecs
import json
import random
import re

import pytest

from candelabra.api.http import surrogates
from testkit.small_models.trained_conversations import assistant, call, result, tool, user
from tests.api.dialects import PATHS, body_for, xml_call


@pytest.mark.parametrize("escaped", [True, False])
def test_half_an_emoji_in_any_text_is_a_replacement_character(agent, clients, way, escaped):
    cut = "😀 cut \ud83d"
    history = [{"role": "system", "content": cut}, user(cut), assistant(cut, cut), result(1, cut)]
    body = body_for(way.dialect, history, [tool("f", cut)], stream=way.stream, metadata={cut: "\udc00"})
    data = json.dumps(body, ensure_ascii=escaped).encode(errors="surrogatepass")
    assert clients.http.post(PATHS[way.dialect], content=data).status_code == 200
    prompt = agent.prompt()
    assert prompt.count("😀 cut \ufffd") == 6


@pytest.mark.parametrize("dialect", PATHS)
def test_so_it_is_in_a_calls_arguments_where_it_is_escaped_twice(agent, clients, dialect):
    history = [user("Hi"), assistant("", "", call(1, "f", a="\ud83d", b=1))]
    assert clients.http.post(PATHS[dialect], content=json.dumps(body_for(dialect, history))).is_success
    assert xml_call("f", a="\ufffd", b=1) in agent.prompt()


@pytest.mark.parametrize("stretch", [1, 5, 7, 1 << 15])
def test_only_lone_halves_change_wherever_a_stretch_ends(monkeypatch, stretch):
    monkeypatch.setattr(surrogates, "STRETCH", stretch)
    rng = random.Random(0)
    pieces = [r"\ud83d", r"\ude00", r"\uD83D", r"\uDE00", r"\ud7ff", r"\\", r"\n", "ud83d", "퀀", "😀"]
    for _ in range(500):
        text = '"' + "".join(rng.choices(pieces, k=rng.randint(0, 8))) + '"'
        list(surrogates.mend_surrogates(data := bytearray(text.encode())))
        assert json.loads(data) == re.sub("[\ud800-\udfff]", "\ufffd", json.loads(text))


@pytest.mark.parametrize("dialect", PATHS)
def test_a_byte_order_mark(agent, clients, dialect):
    text = json.dumps(body_for(dialect, [user("\ufeffCrème")]), ensure_ascii=False)
    assert clients.http.post(PATHS[dialect], content=codecs.BOM_UTF8 + text.encode()).is_success
    assert "\ufeffCrème" in agent.prompt()
    for encoding in "utf-16", "utf-32":
        response = clients.http.post(PATHS[dialect], content=text.encode(encoding))
        assert response.status_code == 400 and "send it as UTF-8" in response.text
