"""A grammar gives exactly the bytes that it asks for, whatever the tokenizer would make of them."""

import json
import random

import numpy as np
import pytest
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from candelabra.api.grammar.lark import literal
from candelabra.comm.messages import Admit, Constraint, Sampling
from candelabra.daemon.step.grammar_compiler import GrammarCompiler
from candelabra.daemon.step.grammar_mask import GrammarMatcher
from candelabra.errors import RequestError
from testkit.server.process import serve
from testkit.small_models import small
from tests.api.dialects import WAYS, Clients

# NFC splits the first and composes the second. The later ones spell added tokens.
TEXTS = [
    "\u09df",
    "cafe\u0301",
    "\ufb01 \uff21\u212b",
    " Two  Words ",
    "a\u2581b",
    "<think>",
    "a <|im_end|> b",
]
NORMALIZERS = {
    "NFC": normalizers.NFC(),
    "NFKD": normalizers.NFKD(),
    "BERT's": normalizers.BertNormalizer(),
    "nested": normalizers.Sequence(
        [normalizers.Sequence([normalizers.Strip()]), normalizers.Replace(Regex(" {2,}"), " ")]
    ),
}
END = 0


def byte_level(normalizer=None, add_prefix_space=False, alphabet=None):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<|endoftext|>", "<|im_end|>"],
        initial_alphabet=alphabet or pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(["caf\u00e9 cafe Two Words think"], trainer)
    tokenizer.add_tokens(["<think>"])
    tokenizer.normalizer = normalizer
    return tokenizer


def sentencepiece():
    pieces = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "\u2581", "W", "\u2581W"]
    vocab = {piece: token for token, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, [("\u2581", "W")], byte_fallback=True))
    tokenizer.add_special_tokens(["</s>", "<|im_end|>"])
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.NFKC(), normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")]
    )
    tokenizer.decoder = decoders.Sequence([decoders.Replace("\u2581", " "), decoders.ByteFallback()])
    return tokenizer


def bytes_by_normalizer():
    tokenizer = byte_level(normalizers.Sequence([normalizers.NFC(), normalizers.ByteLevel()]))
    tokenizer.pre_tokenizer = None
    return tokenizer


def truncating():
    tokenizer = byte_level()
    tokenizer.enable_truncation(2, direction="left")
    tokenizer.enable_padding(length=9, direction="left")
    return tokenizer


TOKENIZERS = {name: lambda n=normalizer: byte_level(n) for name, normalizer in NORMALIZERS.items()} | {
    "a first space": lambda: byte_level(add_prefix_space=True),
    "SentencePiece": sentencepiece,
    "bytes by normalizer": bytes_by_normalizer,
    "truncating": truncating,
}


def compiler_for(tokenizer):
    return GrammarCompiler(tokenizer.to_str(), tokenizer.get_vocab_size())


def write(compiler, text, rng):
    """The tokens of a reply that must be `text`, each drawn from its mask."""
    constraint = Constraint(grammar=f"start: {literal(text)}", stop_tokens=(END,))
    matcher, tokens = GrammarMatcher(compiler, Admit(1, 0, Sampling(constraint=constraint), [], [])), []
    while True:
        (mask,) = matcher.masks([])
        token = int(rng.choice(np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))))
        if token == END:
            return tokens
        matcher.append(token)
        tokens.append(token)


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_a_forced_text_is_written_byte_for_byte(kind):
    tokenizer, rng = TOKENIZERS[kind](), random.Random(0)
    compiler = compiler_for(tokenizer)
    for text in TEXTS + ["".join(rng.choices(TEXTS, k=3)) for _ in range(40)]:
        assert tokenizer.decode(write(compiler, text, rng)) == text


@pytest.mark.parametrize("kind", ["NFC", "SentencePiece", "bytes by normalizer"])
def test_a_forced_text_keeps_the_tokens_that_the_model_knows_it_by(kind):
    tokenizer = TOKENIZERS[kind]()
    tokens = write(compiler_for(tokenizer), "Two Words think.", random.Random(0))
    assert {"\u0120Words", "\u2581W"} & set(map(tokenizer.id_to_token, tokens))


def test_a_token_that_was_added_past_the_models_vocabulary_is_left_out():
    tokenizer = byte_level()
    vocab, wanted = tokenizer.get_vocab_size(), write(compiler_for(tokenizer), "Two", random.Random(0))
    tokenizer.add_special_tokens(["<pad>"])
    assert write(GrammarCompiler(tokenizer.to_str(), vocab), "Two", random.Random(0)) == wanted


def test_a_byte_that_the_vocabulary_lacks_is_an_error():
    compiler = compiler_for(byte_level(alphabet=["."]))
    for text in "Two? Words", "Two?":
        with pytest.raises(RequestError, match="grammar"):
            write(compiler, text, random.Random(0))


@pytest.mark.slow
def test_the_server_writes_what_qwens_normalizer_would_change(tmp_path):
    folder = small.plain(tmp_path, "llama").folder
    source = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").write_text(json.dumps(source | {"normalizer": {"type": "NFC"}}))
    (folder / "chat_template.jinja").write_text(small.CHATML.removesuffix("<think>\n"))
    with serve(folder) as server, Clients(server.url) as clients:
        for text in TEXTS:
            assert server.complete("a", guided_choice=[text], max_tokens=40)["choices"][0]["text"] == text
            for way in WAYS:
                answer = clients.ask(way, schema={"const": text}, limit=60)
                assert json.loads(answer.text) == text
