"""GGUF models from a mock of the hub, through the real huggingface_hub."""

import json
from pathlib import Path

import msgspec
import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir

from candelabra import hub as candelabra_hub
from candelabra import hub_gguf
from candelabra.cli import model_source
from candelabra.errors import CandelabraError
from candelabra.pretrained.sources import open_source
from testkit.small_models import small
from testkit.small_models.gguf_sources import source_model
from testkit.small_models.gguf_writer import write_gguf, write_mmproj
from tests.models.mock_hub import commit_of, hub_for_this_process, settings_of

REPO, LLAMA = "a/Small-GGUF", "a/Llama-GGUF"
WHOLE, WITH_MTP, MTP = "Small-UD-Q4_K_XL.gguf", "Small-Q6_K.gguf", "mtp-Small-Q8_0.gguf"
MMPROJ, OTHER_MMPROJ = "mmproj-BF16.gguf", "mmproj-F16.gguf"
SPLITS = [f"Q8_0/Small-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.fixture(scope="module")
def uploads(tmp_path_factory):
    """REPO is laid out as Unsloth's are. LLAMA has one quant, with settings in a tensor."""
    root = tmp_path_factory.mktemp("gguf")
    qwen, out = source_model(root / "small", "qwen3_5").folder, root / "upload"
    (out / "Q8_0").mkdir(parents=True)
    for name, mtp in (WHOLE, "none"), (WITH_MTP, "inside"), (MTP, "only"):
        write_gguf(qwen, out / name, mtp=mtp)
    write_gguf(qwen, out / "Q8_0/Small-Q8_0.gguf", split=len(open_source(out / WITH_MTP).tensors) - 1)
    for name in MMPROJ, OTHER_MMPROJ:
        write_mmproj(qwen, out / name, keys={"general.description": name})
    files = {path.relative_to(out).as_posix(): path.read_bytes() for path in out.rglob("*.gguf")}
    files |= {"config.json": (qwen / "config.json").read_bytes(), "imatrix_unsloth.gguf": b"spare"}
    llama = small.plain(root / "llama", "llama", rope_parameters=LLAMA3).folder
    alien = write_gguf(llama, root / "alien.gguf", keys={"general.architecture": "rwkv7"}).read_bytes()
    llama_gguf = {"llama.Q8_0.gguf": write_gguf(llama, root / "llama.gguf").read_bytes()}
    return {
        REPO: files,
        LLAMA: llama_gguf | {MMPROJ: files[MMPROJ]},
        "a/both": llama_gguf | {path.name: path.read_bytes() for path in llama.iterdir()},
        "a/alien": {"alien-Q4_0.gguf": alien},
        "a/unfinished": {SPLITS[0]: files[SPLITS[0]], WHOLE: files[WHOLE][:-100], "Small-Q2_K.gguf": b""},
    }


@pytest.fixture
def hub(uploads, tmp_path, monkeypatch):
    monkeypatch.setattr(hub_gguf, "FIRST_RANGE", 1000)  # so that these small headers take several requests
    with hub_for_this_process(uploads, tmp_path, monkeypatch) as hub:
        hub.go_offline = lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        yield hub


def locate(line, weights=True):
    return model_source.locate(settings_of(line), weights)


def opened(found):
    return open_source(Path(found.model), found.overrides)


def loaded(found):
    """The files that a rank would read, by their names in the repository."""
    return [str(file.path).partition("/snapshots/")[2][41:] for file in opened(found).tensor_files]


@pytest.mark.parametrize(
    ("line", "files"),
    [
        (f"{REPO}:q4_k_xl", [WHOLE, MMPROJ, MTP]),
        (f"{REPO}:UD-Q4_K_XL --mtp 0 --no-mmproj", [WHOLE]),
        (f"--m {REPO} --f {WITH_MTP} --mmproj {OTHER_MMPROJ}", [WITH_MTP, OTHER_MMPROJ]),
        (f"--m {REPO} --f Q8_0", [*SPLITS, MMPROJ]),
        (LLAMA, ["llama.Q8_0.gguf"]),
        ("a/both:Q8_0", ["llama.Q8_0.gguf"]),
    ],
)
def test_only_what_is_loaded_is_fetched_and_is_then_found_offline(hub, caplog, line, files):
    found = locate(line)
    assert (loaded(found), sorted(hub.fetched)) == (files, sorted(files))
    hub.fetched, hub.ranges = [], []
    assert (locate(line), hub.fetched, hub.ranges) == (found, [], [])
    hub.go_offline()
    assert locate(line) == found
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize("ignores_ranges", [False, True])
@pytest.mark.parametrize("line", [f"{REPO}:Q8_0", f"{REPO}:Q4_K_XL", LLAMA])
def test_headers_alone_give_the_same_config_and_tensors(hub, line, ignores_ranges):
    hub.ignores_ranges = ignores_ranges
    planned = locate(line, weights=False)
    assert not hub.fetched and not scan_cache_dir(hub.cache).warnings
    ranges = sum(length for _, length in hub.ranges)
    with pytest.raises(CandelabraError, match="only the header"):
        opened(planned).splits[0].bytes_of("token_embd.weight")
    whole = locate(line)
    assert ranges < sum(file.size for file in opened(whole).tensor_files) / 4
    assert planned.digest == whole.digest
    assert [each.tensors for each in opened(planned).tensor_files] == [
        each.tensors for each in opened(whole).tensor_files
    ]


def test_headers_serve_check_offline_but_no_server(hub):
    planned = locate(f"{REPO}:Q6_K", weights=False)
    hub.go_offline()
    assert locate(f"{REPO}:Q6_K", weights=False) == planned
    with pytest.raises(CandelabraError, match="not whole in the cache"):
        locate(f"{REPO}:Q6_K")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (REPO, r"holds 3 GGUF models.*UD-Q4_K_XL \(\d"),
        (f"{REPO}:Q4_K_M", r"no GGUF model `Q4_K_M`.*Q6_K \(\d"),
        (f"{REPO} --f {MMPROJ}", "is an mmproj"),
        (f"{REPO}:Q6_K --mmproj typo.gguf", f"neither a file here nor in {REPO}, which has mmproj-"),
        (f"{REPO}:Q6_K --revision v9", "no branch, tag or commit"),
        (f"{REPO}:Q6_K --tokenizer {LLAMA}", f"{LLAMA} has no tokenizer.json"),
        ("a/alien", "rwkv7"),
        ("a/unfinished:Q8_0", f"lacks the split {SPLITS[1]}"),
        ("a/unfinished:Q4_K_XL", "truncated"),
        ("a/unfinished:Q2_K", "truncated"),
        ("a/absent:Q8_0", "nor a model that the hub shows you"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused_before_its_download(hub, line, cause):
    with pytest.raises(CandelabraError, match=cause):
        locate(line)
    assert not hub.fetched


def test_safetensors_come_first_even_if_only_the_gguf_is_cached(hub):
    hf_hub_download("a/both", "llama.Q8_0.gguf")
    assert Path(locate("a/both").model, "model.safetensors").exists()
    assert loaded(locate("a/both --load-format gguf")) == ["llama.Q8_0.gguf"]
    with pytest.raises(CandelabraError, match="--mmproj is for GGUF"):
        locate(f"a/both --mmproj {MMPROJ}")


def test_a_cache_that_another_tool_filled(hub):
    """File by file, which leaves no list of the commit's files."""
    for name in WITH_MTP, OTHER_MMPROJ, SPLITS[0]:
        hf_hub_download(REPO, name)
    hub.go_offline()
    assert loaded(locate(f"{REPO}:Q6_K")) == [WITH_MTP, OTHER_MMPROJ]
    with pytest.raises(CandelabraError, match=f"without {SPLITS[1]}"):
        locate(f"{REPO}:Q8_0")
    with pytest.raises(CandelabraError, match=r"without Q2_K; give --f one of these: .*Q6_K"):
        locate(f"{REPO}:Q2_K")


def test_a_vision_tower_that_was_left_out_is_named_offline(hub, caplog):
    locate(f"{REPO}:Q6_K --no-mmproj")
    hub.go_offline()
    assert loaded(locate(f"{REPO}:Q6_K")) == [WITH_MTP]
    assert f"the cache lacks {MMPROJ}" in caplog.text


def test_a_download_that_broke_off_keeps_its_whole_splits(hub):
    Path(locate(f"{REPO}:Q8_0").model).resolve().unlink()
    hub.fetched.clear()
    locate(f"{REPO}:Q8_0")
    assert hub.fetched == SPLITS[:1]


def test_a_private_revision_in_a_download_dir_needs_no_request_once_cached(hub, uploads, tmp_path):
    hub.tokens[LLAMA], hub.refs[LLAMA] = "hf_secret", {"v1": {WITH_MTP: uploads[REPO][WITH_MTP]}}
    line = f"{LLAMA} --hf-token hf_secret --download-dir {tmp_path}/new --revision"
    found = locate(f"{line} v1")
    assert loaded(found) == [WITH_MTP] and Path(found.model).is_relative_to(tmp_path / "new")
    hub.requests.clear()
    assert (locate(f"{line} {commit_of(hub.refs[LLAMA]['v1'])}").model, hub.requests) == (found.model, [])


def test_a_tokenizer_may_come_from_a_repository_of_safetensors(hub, uploads):
    hub.repos["a/both"] = uploads["a/both"] | {"chat_template.jinja": b"mine"}
    found = locate(f"{LLAMA}:Q8_0 --tokenizer a/both")
    assert opened(found).resolve(found.digest).templates["default"].source == "mine"
    assert "model.safetensors" not in hub.fetched


@pytest.mark.parametrize("has_local_tower", [False, True])
def test_another_machine_gets_the_same_files_later(hub, uploads, tmp_path, monkeypatch, has_local_tower):
    (tower := tmp_path / "tower.gguf").write_bytes(uploads[REPO][MMPROJ])
    asked = settings_of(f"{REPO}:Q8_0" + (f" --mmproj {tower}" if has_local_tower else ""))
    planned = model_source.locate(asked, weights=False)
    sent = msgspec.json.encode(candelabra_hub.pin(asked, planned))
    assert not hub.fetched and bool(json.loads(sent)["digest"]) == has_local_tower

    hub.repos[REPO] = uploads[LLAMA]
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "node"))
    found = candelabra_hub.fetch(msgspec.json.decode(sent, type=type(asked)))
    assert sorted(hub.fetched) == SPLITS + ([] if has_local_tower else [MMPROJ])
    assert opened(found).digest() == planned.digest
