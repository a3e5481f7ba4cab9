"""A rank compiles a grammar once, and follows large ones to their end."""

import json
import random

import jsonschema
import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from candelabra.api.grammar.lark import Lark
from candelabra.api.reply.grammar_builder import Shape
from candelabra.comm.messages import Admit, Compile, Constraint, GrammarKey, Sampling
from candelabra.daemon.step import grammar_compiler
from candelabra.daemon.step.grammar_mask import GrammarMatcher
from testkit.server.process import GRANITE
from tests.daemon.test_grammar_bytes import END, byte_level, compiler_for

TOKENIZER = byte_level()


def grammar_of(kind, value):
    lark = Lark(lambda text: None, strict=False)
    return lark.finish(Shape(kind, value, "field").grammar(lark))


def write(compiler, grammar, seed):
    constraint, rng = Constraint(grammar=grammar, stop_tokens=(END,)), random.Random(seed)
    matcher, tokens = GrammarMatcher(compiler, Admit(1, 0, Sampling(constraint=constraint), [], [])), []
    while True:
        (mask,) = matcher.masks([])
        token = int(rng.choice(np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))))
        if token == END:
            return TOKENIZER.decode(tokens)
        matcher.append(token)
        tokens.append(token)


def test_a_prepared_grammar_is_compiled_once_and_gives_the_same_replies(monkeypatch):
    compiler, key = compiler_for(TOKENIZER), GrammarKey(b"", grammar_of("regex", "[a-z]{5}"))
    unprepared = [write(compiler, key.grammar, seed) for seed in range(4)]
    compiler.prepare(Compile(key))
    compiled, real = [], grammar_compiler.LLMatcher
    monkeypatch.setattr(grammar_compiler, "LLMatcher", lambda *a, **k: compiled.append(a[1]) or real(*a, **k))
    assert [write(compiler, key.grammar, seed) for seed in range(4)] == unprepared and not compiled

    compiler.prepare(Compile(GrammarKey(b"", 'start: "a"'), forget=key))
    assert write(compiler, key.grammar, 0) == unprepared[0] and compiled == ['start: "a"', key.grammar]


@pytest.mark.parametrize("labels", [["", "a", "a b", "\n"], [f"label {number}" for number in range(10_000)]])
def test_a_choice(labels):
    compiler, key = compiler_for(TOKENIZER), GrammarKey(b"", grammar_of("choice", labels))
    compiler.prepare(Compile(key))
    replies = {write(compiler, key.grammar, seed) for seed in range(60)}
    assert replies <= set(labels) and len(replies) >= 4


def test_an_object_with_as_many_optional_properties_as_the_limit_allows():
    properties = {f"field_{number}": {"type": "boolean"} for number in range(1000)}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    reply = json.loads(write(compiler_for(TOKENIZER), grammar_of("schema", schema), 1))
    jsonschema.validate(reply, schema)
    assert reply


def test_a_pattern_that_counts_words_is_followed_to_its_last():
    tokenizer = Tokenizer.from_file(
        hf_hub_download(GRANITE, "tokenizer.json")
    )  # a small one costs too little
    words = ["international", "understanding", "of", "representatives"] * 125
    constraint = Constraint(grammar=grammar_of("regex", r"^(\w+\s?){1,500}$"), stop_tokens=(END,))
    matcher = GrammarMatcher(compiler_for(tokenizer), Admit(1, 0, Sampling(constraint=constraint), [], []))
    for token in [*tokenizer.encode(" ".join(words)).ids, END]:
        (mask,) = matcher.masks([])
        assert mask[token // 32] >> token % 32 & 1
        matcher.append(token)
