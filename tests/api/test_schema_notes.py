"""A schema's descriptions reach the model, once."""

import json

from testkit.small_models.trained_conversations import user
from tests.api.dialects import HELLO, body_for
from tests.api.test_grammars import KM

DESCRIPTION = "The way's \"length\" in km, not miles.\nRound it, s'il vous plaît."
SCHEMA = {
    "type": "object",
    "properties": {"way": {"$ref": "#/$defs/Way"}},
    "$defs": {"Way": {"type": "integer", "description": DESCRIPTION}},
}
SHOWN = json.dumps(SCHEMA, ensure_ascii=False)


def test_a_schema_with_descriptions_is_shown(agent, ask):
    ask([{"role": "system", "content": "Be kind."}, *HELLO], schema=SCHEMA)
    assert f"Be kind.\n\nYour answer is JSON with this schema: {SHOWN}<|im_end|>" in agent.prompt()


def test_one_without_is_not(agent, ask):
    named = {
        "title": "T",
        "properties": {"description": {"type": "string", "default": {"description": "A."}}},
    }
    for schema in KM, named:
        ask(schema=schema)
        assert "system" not in agent.prompt()


def test_nor_one_that_the_prompt_holds(agent, ask):
    for text in json.dumps(SCHEMA, indent=2), SHOWN, repr(SCHEMA), f"way: {DESCRIPTION}":
        for role in "system", "user":
            ask([{"role": role, "content": f"Use this. {text}"}, *HELLO], schema=SCHEMA)
            assert agent.prompt().count("not miles") == 1
    ask([user(SHOWN)], schema=SCHEMA | {"description": "A trip."})
    assert "A trip." in agent.prompt()


def test_under_any_fields_name_and_in_a_count_of_tokens(agent, clients):
    for fields in {"guided_json": SCHEMA}, {"structured_outputs": {"json": SHOWN}}:
        body = body_for("chat") | fields
        clients.http.post("/v1/chat/completions", json=body).raise_for_status()
        assert SHOWN in agent.prompt()
        assert clients.http.post("/tokenize", json=body).json()["tokens"] == agent.engine.requests[-1].prompt


def test_a_special_token_in_a_description_stays_text(agent, ask):
    ask(schema={"description": "Never write <|image_pad|>."})
    assert "<|image_pad|>" in agent.prompt()
    assert agent.tokenizer.find("<|image_pad|>") not in agent.engine.requests[-1].prompt
