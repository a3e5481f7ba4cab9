"""Which GGUF model a command line means. Only names count here, so the files are empty."""

import pytest

from candelabra.errors import CandelabraError
from candelabra.gguf_choice import Quant
from tests.cli.stopped import Stopped

GIB = 1 << 30


def splits(stem, count):
    return [f"{stem}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]


UPLOADS = {
    "unsloth": [
        *("README.md", "config.json", "imatrix_unsloth.gguf_file", "mmproj-BF16.gguf", "mmproj-F16.gguf"),
        *(
            f"Qwen3.5-27B-{quant}.gguf"
            for quant in ("Q3_K_M", "UD-Q3_K_M", "UD-Q4_K_M", "UD-Q4_K_XL", "Q6_K")
        ),
        *splits("BF16/Qwen3.5-27B-BF16", 2),
        *splits("UD-Q8_K_XL/Qwen3.5-27B-UD-Q8_K_XL", 3),
    ],
    "bartowski": [
        *(
            f"Qwen_Qwen3-32B-{quant}.gguf"
            for quant in ("IQ4_XS", "Q4_0", "Q4_0_4_8", "Q6_K", "Q6_K_L", "imatrix")
        ),
        *("Qwen_Qwen3-32B-Q4_K_M_XL.gguf", "mmproj-Qwen_Qwen3-32B-f16.gguf"),
        *splits("Qwen_Qwen3-32B-bf16/Qwen_Qwen3-32B-bf16", 2),
    ],
    "lmstudio": ["Qwen3.5-9B-Q4_K_M.gguf", "mmproj-Qwen3.5-9B-BF16.gguf", "._Qwen3.5-9B-Q8_0.gguf"],
    "qwen": [
        *("qwen2.5-7b-instruct-q2_k.gguf", "qwen2.5-7b-instruct-q4_k_m.gguf"),
        *splits("qwen2.5-7b-instruct-q4_k_m", 2),
        *splits("qwen2.5-7b-instruct-fp16", 4),
    ],
    "mixed": [
        "a-Q8_0.gguf",
        "b-Q8_0.gguf",
        "a.i1-Q5_K_S.gguf",
        "a-Compact.gguf",
        "a-Q4_0.gguf",
        "a-Q4_0-v2.gguf",
    ],
}


def choose(upload, name):
    return Quant(name).choose(dict.fromkeys(UPLOADS[upload], GIB), upload)


@pytest.mark.parametrize(
    ("upload", "name", "file"),
    [
        ("unsloth", "Q3_K_M", "Qwen3.5-27B-Q3_K_M.gguf"),
        ("unsloth", "ud-q3_k_m", "Qwen3.5-27B-UD-Q3_K_M.gguf"),
        ("unsloth", "q4_k_m", "Qwen3.5-27B-UD-Q4_K_M.gguf"),
        ("unsloth", "Q8_K_XL", "UD-Q8_K_XL/Qwen3.5-27B-UD-Q8_K_XL-00001-of-00003.gguf"),
        ("unsloth", "./BF16/", "BF16/Qwen3.5-27B-BF16-00001-of-00002.gguf"),
        (
            "unsloth",
            r"BF16\Qwen3.5-27B-BF16-00002-of-00002.gguf",
            "BF16/Qwen3.5-27B-BF16-00001-of-00002.gguf",
        ),
        ("unsloth", "qwen3.5-27b-bf16-00001-of-00002.gguf", "BF16/Qwen3.5-27B-BF16-00001-of-00002.gguf"),
        ("bartowski", "Q6_K", "Qwen_Qwen3-32B-Q6_K.gguf"),
        ("bartowski", "Q4_0", "Qwen_Qwen3-32B-Q4_0.gguf"),
        ("bartowski", "Qwen_Qwen3-32B-IQ4_XS", "Qwen_Qwen3-32B-IQ4_XS.gguf"),
        ("bartowski", "BF16", "Qwen_Qwen3-32B-bf16/Qwen_Qwen3-32B-bf16-00001-of-00002.gguf"),
        ("lmstudio", "", "Qwen3.5-9B-Q4_K_M.gguf"),
        ("qwen", "Q4_K_M", "qwen2.5-7b-instruct-q4_k_m-00001-of-00002.gguf"),
        ("qwen", "qwen2.5-7b-instruct-q4_k_m.gguf", "qwen2.5-7b-instruct-q4_k_m.gguf"),
        ("qwen", "F16", "qwen2.5-7b-instruct-fp16-00001-of-00004.gguf"),
        ("mixed", "i1-Q5_K_S", "a.i1-Q5_K_S.gguf"),
        ("mixed", "compact", "a-Compact.gguf"),
        ("mixed", "Q4_0", "a-Q4_0.gguf"),
    ],
)
def test_a_name_finds_its_file(upload, name, file):
    assert choose(upload, name) == file


@pytest.mark.parametrize(
    ("upload", "name", "message"),
    [
        ("qwen", "", r"3 GGUF models\..*: Q2_K \(1.00 GiB\), Q4_K_M \(2.00 GiB\), FP16 \(4.00 GiB\)$"),
        ("unsloth", "F16", r"no GGUF model `F16`.* BF16 \(2.00 GiB\), UD-Q8_K_XL \(3.00 GiB\)$"),
        ("unsloth", "Q4_K", "no GGUF model"),
        ("unsloth", "README.md", "no GGUF model"),
        ("bartowski", "Q4_K_M", "no GGUF model .* Q4_K_M_XL"),
        ("bartowski", "imatrix", "no GGUF model"),
        ("lmstudio", "Q8_0", r"these: Q4_K_M \(1.00 GiB\)$"),
        ("mixed", "Q8_0", r"2 GGUF models `Q8_0`.*: a-Q8_0.gguf \(1.00 GiB\), b-Q8_0.gguf \(1.00 GiB\)$"),
    ],
)
def test_a_name_that_fits_none_or_several_lists_them(upload, name, message):
    with pytest.raises(CandelabraError, match=message):
        choose(upload, name)


@pytest.fixture
def folders(tmp_path):
    """One for each upload, in the working folder of `launch`."""
    more = {"both": ["config.json", "model.safetensors", "m-Q8_0.gguf"], "aria": ["m.gguf", "m.gguf.aria2"]}
    more["tower"] = ["config.json", "mmproj-F16.gguf"]
    more["models--a--b/snapshots/c0ffee"] = ["b-Q4_0.gguf"]
    for upload, names in (UPLOADS | more).items():
        for name in names:
            (tmp_path / upload / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / upload / name).touch()
    (tmp_path / "sha256-4d7a").write_bytes(b"GGUF")
    (tmp_path / "link.gguf").symlink_to("sha256-4d7a")
    (tmp_path / "dead.gguf").symlink_to("nowhere")


NINE, BF16 = "lmstudio/Qwen3.5-9B-Q4_K_M.gguf", "unsloth/BF16/Qwen3.5-27B-BF16-00001-of-00002.gguf"


@pytest.mark.parametrize(
    ("lines", "path", "name"),
    [
        (
            [f"--w {NINE}", f"-m {NINE}", NINE, f"--f {NINE}", "lmstudio", "--f lmstudio"],
            NINE,
            "Qwen3.5-9B-Q4_K_M",
        ),
        (
            [BF16.replace("01-", "02-"), "--w unsloth --f BF16", "--w unsloth:bf16", "DIR/unsloth:BF16"],
            BF16,
            "Qwen3.5-27B-BF16",
        ),
        (["both"], "both", "both"),
        (["both:Q8_0", "both -q gguf", "both --load-format gguf"], "both/m-Q8_0.gguf", "m-Q8_0"),
        (["models--a--b", "models--a--b:q4_0"], "models--a--b/snapshots/c0ffee/b-Q4_0.gguf", "b-Q4_0"),
        (["sha256-4d7a"], "sha256-4d7a", "sha256-4d7a"),
        (["link.gguf"], "link.gguf", "link"),
    ],
)
def test_a_local_model_in_each_spelling(launch, folders, tmp_path, lines, path, name):
    for line in lines:
        settings = launch(line)
        assert (settings.model, settings.gguf, settings.name) == (str(tmp_path / path), None, name), line


@pytest.mark.parametrize(
    ("line", "gguf", "name"),
    [
        ("a/b:Q4_K_M", "Q4_K_M", "a/b:Q4_K_M"),
        ("-hf a/b:ud-q4_k_xl", "ud-q4_k_xl", "a/b:ud-q4_k_xl"),
        ("--m a/b --f Q3_K_S", "Q3_K_S", "a/b"),
        ("--hf-repo a/b --hf-file c/d.gguf", "c/d.gguf", "a/b"),
        ("a/b/c/d.gguf", "c/d.gguf", "a/b/c/d.gguf"),
        ("a/b --quantization gguf", "", "a/b"),
    ],
)
def test_a_model_on_the_hub_in_each_spelling(launch, line, gguf, name):
    settings = launch(line)
    assert (settings.model, settings.gguf, settings.name) == ("a/b", gguf, name)


def test_the_vision_tower_is_a_file_here_or_in_the_repository(launch, folders, tmp_path):
    tower = "unsloth/mmproj-F16.gguf"
    assert launch(f"{NINE} --mmproj {tower}").overrides.mmproj == str(tmp_path / tower)
    assert launch(f"a/b:Q8_0 -mm {tower}").overrides.mmproj == str(tmp_path / tower)
    assert launch("a/b:Q8_0 --mmproj mmproj-F32.gguf").overrides.mmproj == "mmproj-F32.gguf"
    for flag in "--no-mmproj", "--language-model-only", "--limit-mm-per-prompt image=0":
        settings = launch(f"{NINE} {flag}")
        assert (settings.max_images, settings.overrides.mmproj) == (0, "")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--cpu", "name a model"),
        ("unsloth", "holds 7 GGUF models"),
        ("typo.gguf", "typo.gguf does not exist"),
        ("lmstudio/typo.gguf", "typo.gguf does not exist"),
        ("--w a/b/typo.gguf", "typo.gguf does not exist"),
        ("tower", "holds no GGUF model, only mmproj-F16.gguf"),
        (f"{NINE} --mmproj tower", "tower is a folder"),
        ("dead.gguf", "is a link to nowhere"),
        ("aria", "still being downloaded"),
        (f"{NINE} --f Q8_0", "is a file, so `Q8_0` cannot"),
        ("a/b:Q8_0 --f c.gguf", "leave out --f"),
        (f"{NINE} --mmproj typo.gguf", "typo.gguf does not exist"),
        (f"{NINE} --tokenizer link.gguf", "is a file"),
        (f"{NINE} --quantization gptq", "is in GGUF"),
    ],
)
def test_a_model_that_cannot_be_found_says_why(launch, folders, line, cause):
    with pytest.raises(Stopped, match=cause):
        launch(line)
