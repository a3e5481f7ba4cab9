"""What users of llama.cpp, Ollama and LM Studio send means here what it means there."""

import pytest
from msgspec.structs import replace
from openai.types.responses import Response

from candelabra.api.biases import BARRED
from candelabra.api.reply.generation_config import read_defaults
from tests.api.test_field_tables import ROUTES

SCHEMA = {"type": "object", "properties": {"km": {"type": "integer"}}}
USUAL_SAMPLERS = ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]
# Every sampling field of llama.cpp's, each with the value that turns it off.
NEUTRAL = {
    **dict.fromkeys(["dynatemp_range", "xtc_probability", "dry_multiplier", "presence_penalty"], 0.0),
    **dict.fromkeys(["dynatemp_exponent", "typical_p", "repeat_penalty"], 1.0),
    **dict.fromkeys(["mirostat", "n_probs", "min_keep", "n_keep", "n_discard", "n_indent"], 0),
    **dict.fromkeys(["top_n_sigma", "adaptive_target", "dry_penalty_last_n", "t_max_predict_ms"], -1),
    **dict.fromkeys(["ignore_eos", "post_sampling_probs", "grammar_lazy", "backend_sampling"], False),
    **{name: [] for name in ["stop", "logit_bias", "lora", "grammar_triggers", "preserved_tokens"]},
    "xtc_threshold": 0.1,
    "repeat_last_n": 64,
    "dry_base": 1.75,
    "mirostat_tau": 5.0,
    "grammar": "",
    "samplers": USUAL_SAMPLERS,
    "cache_prompt": True,
    "reasoning_format": "auto",
    "n_cmpl": 1,
}
SAME = [
    *(({name: -1}, {}) for name in ["max_tokens", "max_completion_tokens", "n_predict", "num_predict"]),
    ({"num_predict": -2}, {}),
    ({"num_predict": 5}, {"max_tokens": 5}),
    ({"top_k": -1}, {"top_k": 0}),
    *(({"stop": nothing}, {}) for nothing in [None, "", [], [""], [None]]),
    (NEUTRAL, {}),
    *(({"samplers": order}, {}) for order in ["edskypmxt", "kpmt", ["Temp", "top-k", "nucleus", "min-p"]]),
    ({"repeat_penalty": 1.2, "presence_penalty": 1, "repeat_last_n": 0}, {}),
    ({"repeat_penalty": 1.2, "repeat_last_n": -1}, {"repetition_penalty": 1.2}),
    ({"logit_bias": [[7, 2], [8, -500], [7, 1]]}, {"logit_bias": {"7": 3, "8": -500}}),
    ({"thinking_token_budget": -1, "thinking_budget": -1}, {}),
    ({"format": SCHEMA}, {"json_schema": SCHEMA}),
    ({"format": "json"}, {"response_format": {"type": "json_object"}}),
    ({"response_format": {"type": "json_object", "schema": SCHEMA}}, {"json_schema": SCHEMA}),
    (
        {"response_format": {"json_schema": {"schema": SCHEMA, "strict": "true"}}},
        {"response_format": {"schema": SCHEMA, "strict": True}},
    ),
    (
        {"format": "", "keep_alive": "5m", "ttl": 300, "draft_model": "small", "options": {"num_ctx": 8192}},
        {},
    ),
    (
        {"options": {"num_predict": 5, "top_k": 3, "repeat_penalty": 1.1, "top_p": 0.5}, "top_p": 0.7},
        {"max_tokens": 5, "top_k": 3, "repetition_penalty": 1.1, "top_p": 0.7},
    ),
]
WHOLE_NUMBERS = {"max_tokens": 12, "min_tokens": 2, "seed": 2**40, "top_k": 3, "truncate_prompt_tokens": 1}


@pytest.fixture(params=ROUTES)
def post(request, agent, clients):
    path, _, least = ROUTES[request.param]
    return lambda fields: clients.http.post(path, json=least | {"max_tokens": None, "seed": 1} | fields)


@pytest.fixture
def run(agent, post):
    """Gives the request that the engine gets for some fields."""

    def run(fields):
        response = post(fields)
        assert response.status_code == 200, response.text
        return replace(agent.engine.requests[-1], job=0)

    return run


def test_each_value_equals_its_counterpart(run):
    plain = run({})
    for theirs, ours in SAME:
        assert run(theirs) == (run(ours) if ours else plain), theirs
    assert run({"top_k": 0}).sampling.top_k == 0 < plain.sampling.top_k


def test_a_seed_of_minus_one_is_random(run):
    for fields in {"seed": -1}, {"seed": None, "options": {"seed": -1}}:
        assert run(fields).sampling.seed != run(fields).sampling.seed
    assert run({"seed": None, "options": {"seed": 1}}) == run({})


def test_a_bias_may_be_for_a_text_and_false_bars(agent, run):
    one, two = agent.tokens("one two")
    for given in [["one two", 2], [9, False], [9, False]], {"one two": 2, "9": False}:
        assert run({"logit_bias": given}).sampling.logit_bias == {one: 2, two: 2, 9: BARRED}
    assert (
        agent.tokenizer.find("<|im_end|>") not in run({"logit_bias": {"<|im_end|>": 1}}).sampling.logit_bias
    )


def test_what_would_change_the_reply_and_cannot_be_honoured_is_named(agent, post):
    words = [agent.tokenizer.spelling(token).replace("Ġ", " ") for token in range(1000, 3000)]
    many = [["".join(words[start : start + 20]), 1] for start in range(0, len(words), 20)]
    for name, fields in [
        ("options.mirostat", {"options": {"mirostat": 2}}),
        ("options.typical_p", {"options": {"typical_p": 0.7}}),
        ("repeat_last_n", {"options": {"repeat_penalty": 1.1, "repeat_last_n": 64}}),
        ("samplers", {"samplers": ["top_k", "temperature"]}),
        ("samplers", {"samplers": "kpmte", "repeat_penalty": 1.1}),
        ("preset", {"preset": "mine"}),
        ("logit_bias", {"logit_bias": many}),
    ]:
        response = post(fields)
        assert response.status_code == 400 and f"`{name}`" in response.text, name
    assert not agent.engine.requests


def test_ollamas_stop_strings_are_in_its_options(agent, ask):
    agent.say("</think>one two three")
    assert ask(options={"stop": [" two"]}).text == "one"


@pytest.mark.parametrize("route", ["chat", "completions"])
def test_llama_cpps_names_for_choices_and_logprobs(agent, clients, route):
    path, _, least = ROUTES[route]
    choices = clients.http.post(path, json=least | {"n_cmpl": 2, "n_probs": 3}).json()["choices"]
    assert len(choices) == 2 and all(choice["logprobs"] for choice in choices)
    assert agent.engine.requests[0].sampling.logprobs == 3


def test_no_limit_lifts_a_completions_default_under_any_name(server, http):
    for fields in {"max_tokens": -1}, {"num_predict": -1}, {"options": {"num_predict": -1}}:
        http.post("/v1/completions", json={"prompt": [5]} | fields)
    assert [request.max_tokens for request in server.engine.requests] == [255] * 3


def test_a_whole_number_may_be_written_as_a_float(run, post):
    floats = {name: float(value) for name, value in WHOLE_NUMBERS.items()}
    others = {"stop_token_ids": [9], "priority": 2, "logit_bias": [[7, 1]]}
    as_floats = {"stop_token_ids": [9.0], "priority": 2.0, "logit_bias": [[7.0, 1]]}
    assert repr(run(floats | as_floats)) == repr(run(WHOLE_NUMBERS | others))
    for name in WHOLE_NUMBERS:
        assert name in post({name: 1.5}).json()["error"]["message"]


def test_so_may_one_in_a_generation_config():
    defaults = read_defaults({"top_k": 20.0}, [], {"max_new_tokens": 12.0})
    assert repr((defaults.sampling.top_k, defaults.cap)) == "(20, 12)"


def test_so_may_those_of_one_dialect_while_a_schemas_stay_as_written(agent, clients):
    post = clients.http.post
    reply = post("/v1/completions", json={"prompt": [5.0, 6.0], "n": 2.0, "logprobs": 1.0}).json()
    assert len(reply["choices"]) == 2 and repr(agent.engine.requests[0].prompt) == "[5, 6]"
    assert (
        post("/detokenize", json={"tokens": [5.0]}).json() == post("/detokenize", json={"tokens": [5]}).json()
    )

    tool = {"type": "function", "name": "f", "parameters": {"properties": {"x": {"default": 1.0}}}}
    thinking = {"type": "enabled", "budget_tokens": 5.0}
    body = {"input": "a", "max_output_tokens": 12.0, "thinking": thinking, "tools": [tool], "reasoning": "on"}
    reply = post("/v1/responses", json=body).json()
    assert repr(reply["max_output_tokens"]) == "12" and Response.model_validate(reply | {"tools": []})
    assert '"default": 1.0' in agent.prompt()
    assert agent.engine.requests[-1].sampling.constraint.reasoning_budget == 5
