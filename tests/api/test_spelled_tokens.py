"""A grammar may spell a tag that the tokenizer has as one token. The reply then holds it as text."""

import json

import numpy as np
import pytest

from candelabra.comm.messages import Admit
from candelabra.daemon.step.grammar_compiler import GrammarCompiler
from candelabra.daemon.step.grammar_mask import GrammarMatcher
from testkit.small_models.folders import agent_tokenizer
from tests.api.dialects import HELLO, Answer, function
from tests.api.fake import CAPACITY, EOS

TAGS = ["</think>", "<think>", "a <tool_call> b", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<|im_end|>"]


@pytest.fixture(scope="module")
def compiler():
    return GrammarCompiler(agent_tokenizer(), CAPACITY.vocab)


@pytest.fixture
def obedient(agent, compiler):
    """A model that ends its reasoning at once, and then takes the last token that a rank's mask allows."""

    def script(request):
        matcher = GrammarMatcher(compiler, Admit(1, 0, request.sampling, [], []))
        token = request.sampling.constraint.reasoning_end
        while token != EOS:
            if token is not None:
                matcher.append(token)
                yield token
            (mask,) = matcher.masks([])
            token = int(np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))[-1])
        yield EOS

    agent.engine.script = script


def test_in_a_schema_and_in_a_choice(obedient, ask, way):
    for number, tag in list(enumerate(TAGS))[way.stream :: 2]:
        thinking = number % 3 == 0
        assert json.loads(ask(schema={"const": tag}, thinking=thinking).text) == tag
        assert ask(guided_choice=[tag], thinking=not thinking) == Answer("", tag)


def test_where_the_model_has_a_choice_of_tags(obedient, ask):
    assert ask(guided_choice=TAGS).text in TAGS
    assert ask(guided_regex="</?(think|tool_call)>").text in TAGS


def test_in_a_calls_arguments(obedient, ask):
    arguments = {f"k{number}": tag for number, tag in enumerate(TAGS)}
    schema = {"properties": {key: {"const": tag} for key, tag in arguments.items()}, "required": [*arguments]}
    assert ask(HELLO, [function("f", schema)], choice="f").calls == [("f", arguments)]
