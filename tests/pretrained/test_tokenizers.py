"""Each kind of tokenizer file gives the tokens that transformers gives."""

import base64
import io
import json
import random
import shutil

import pytest
import sentencepiece
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from candelabra.api.prompt.model_files import read_model_files
from candelabra.errors import CandelabraError
from candelabra.settings import Settings
from testkit.small_models.folders import GRANITE, SMOLLM, hub_folder

HINDI = "नमस्ते दुनिया किताबें"
WORDS = [*HINDI.split(), "สวัสดีครับ", "ধন্যবাদ", "café", "cafe\u0301", "Hello", "world's", "1234", "你好", "🙂"]
GAPS = [" ", "  ", "\n", "\n\n", "\t", "", ", ", "</s>", "<|endoftext|>"]


def texts(count, seed):
    rng = random.Random(seed)
    return ["".join(rng.choice(GAPS) + rng.choice(WORDS) for _ in range(6)) for _ in range(count)]


def write(folder, files):
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))


def trained_bpe():
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    bpe.train_from_iterator(WORDS * 9, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    model = json.loads(bpe.to_str())["model"]
    return model["vocab"], [tuple(pair) for pair in model["merges"]]


def real(name, *left_out):
    ignore = shutil.ignore_patterns("*.safetensors", *left_out)
    return lambda folder: shutil.copytree(hub_folder(name), folder, ignore=ignore, dirs_exist_ok=True)


def qwen3_5_saved_by_qwen2s_class(folder):
    transformers.Qwen2Tokenizer(*trained_bpe()).save_pretrained(folder)
    write(folder, {"config.json": {"model_type": "qwen3_5"}})


def vocabulary_and_merges(folder):
    vocab, merges = trained_bpe()
    added = {"<|endoftext|>": len(vocab), "Hello,": len(vocab) + 1}
    write(folder, {"config.json": {"model_type": "qwen2"}, "vocab.json": vocab, "added_tokens.json": added})
    (folder / "merges.txt").write_text("#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in merges), "utf-8")


def sentencepiece_model(folder):
    model, options = io.BytesIO(), {"model_type": "bpe", "byte_fallback": True, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts(200, 1)), model_writer=model, vocab_size=400, **options
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    write(folder, {"config.json": {"model_type": "llama"}, "tokenizer_config.json": settings})


def tekken(folder):
    pieces = [bytes([byte]) for byte in range(256)] + [b"He", b"ll", b"Hell", b"Hello", b" w", b"12"]
    content = {
        "config": {"pattern": r" ?\p{L}+|\p{N}+|\s+|.", "default_vocab_size": len(pieces) + 3}
        | {"default_num_special_tokens": 3, "version": "v7"},
        "vocab": [{"rank": i, "token_bytes": base64.b64encode(p).decode()} for i, p in enumerate(pieces)],
        "special_tokens": [
            {"rank": i, "token_str": name, "is_control": True}
            for i, name in enumerate(["<unk>", "<s>", "</s>"])
        ],
    }
    write(folder, {"config.json": {"model_type": "mistral"}, "tekken.json": content})


def token_added_only_in_the_config(folder):
    real(SMOLLM)(folder)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["added_tokens_decoder"]["49152"] = {"content": "world's", "special": False}
    write(folder, {"tokenizer_config.json": settings})


KINDS = {
    "SmolLM2": real(SMOLLM),
    "Granite": real(GRANITE),
    "Qwen3.5 saved again": qwen3_5_saved_by_qwen2s_class,
    "a token only in tokenizer_config.json": token_added_only_in_the_config,
    "vocab.json and merges.txt": vocabulary_and_merges,
    "tokenizer.model": sentencepiece_model,
    "tekken.json": tekken,
}


def ours_in(folder):
    return read_model_files(folder, Settings(model="")).tokenizer


@pytest.mark.parametrize("kind", KINDS)
def test_tokens_are_those_of_transformers(tmp_path, kind):
    KINDS[kind](tmp_path)
    ours, theirs = ours_in(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert len(theirs) > 256
    for text in texts(100, 0):
        for special in True, False:
            assert ours.encode(text, special).ids == theirs.encode(text, add_special_tokens=special)


@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"])
def test_combining_marks_stay_in_their_words_though_the_file_would_split_them(tmp_path, model_type):
    qwen3_5_saved_by_qwen2s_class(tmp_path)
    write(tmp_path, {"config.json": {"model_type": model_type}})
    word, as_saved = HINDI.split()[0], Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert len(ours_in(tmp_path).encode(word, False).ids) == 1 < len(as_saved.encode(word).ids)


@pytest.mark.parametrize(
    ("lost", "cause"),
    [(["merges.txt"], r"merges\.txt: it is missing"), (["merges.txt", "vocab.json"], "holds no tokenizer")],
)
def test_a_tokenizer_is_never_made_up(tmp_path, lost, cause):
    vocabulary_and_merges(tmp_path)
    for name in lost:
        (tmp_path / name).unlink()
    with pytest.raises(CandelabraError, match=cause):
        ours_in(tmp_path)


def test_a_vocabulary_of_another_kind_than_the_architectures_keeps_its_spaces(tmp_path):
    sentencepiece_model(tmp_path)
    as_written = transformers.AutoTokenizer.from_pretrained(tmp_path).backend_tokenizer
    as_written.save(str(tmp_path / "tokenizer.json"))
    write(tmp_path, {"config.json": {"model_type": "qwen2"}})
    assert (
        ours_in(tmp_path).encode("Hello café", False).ids
        == as_written.encode("Hello café", add_special_tokens=False).ids
    )


def test_the_generic_class_takes_a_tokenizer_file_as_it_is(tmp_path):
    real(SMOLLM)(tmp_path)
    text, as_written = "a:\n    1. x", Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    write(tmp_path, {"tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"}})
    assert ours_in(tmp_path).encode(text, False).ids == as_written.encode(text).ids
