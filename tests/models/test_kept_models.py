"""Revisions, tokens, and caches however they were filled: the real huggingface_hub, on a mock of the hub."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
from huggingface_hub import constants, hf_hub_download, snapshot_download
from safetensors.numpy import save
from tokenizers import Tokenizer, models

from candelabra import hub as candelabra_hub
from candelabra import hub_download
from candelabra.cli import model_source
from candelabra.errors import CandelabraError
from candelabra.pretrained.sources import open_source
from testkit.small_models.reading import CONFIG
from tests.models.mock_hub import commit_of, hub_for_this_process, settings_of

NAME, OTHER, FOLDER = "a/model-1.5", "a/other", "models--a--model-1.5"
SHARDS = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
INDEX, TOKEN = "model.safetensors.index.json", "hf_NotARealToken"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def upload(mark):
    """Its config, tokenizer and weights each hold `mark`."""
    return {
        "config.json": json.dumps({"model_type": "granitemoe", "hidden_act": mark}).encode(),
        "tokenizer.json": Tokenizer(models.WordLevel({"a": 0, mark: 1}, "a")).to_str().encode(),
        "chat_template.jinja": mark.encode(),
        "generation_config.json": b'{"eos_token_id": 1}',
        INDEX: json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))}).encode(),
        **{shard: save({}, {"mark": f"<{mark}> {shard}"}) for shard in SHARDS},
        "README.md": b"spare",
    }


MAIN, TAGGED, PROPOSED = upload("main"), upload("v1"), upload("proposed")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with hub_for_this_process({NAME: MAIN, OTHER: upload("other")}, tmp_path, monkeypatch) as hub:
        hub.refs[NAME] = {"v1": TAGGED, "refs/pr/2": PROPOSED}
        yield hub


@pytest.fixture
def go_offline(hub, monkeypatch):
    return lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def marks(found):
    """Of the config, the tokenizer with its template, and the weights."""
    source = open_source(Path(found.model), found.overrides)
    resolved = source.resolve(found.digest)
    template = resolved.templates["default"].source
    assert f'"{template}"' in resolved.tokenizer
    [weights] = {bytes(file.data).partition(b"<")[2].partition(b">")[0] for file in source.tensor_files}
    assert len(source.tensor_files) == 2
    return resolved.text_config["hidden_act"], template, weights.decode()


def start(line):
    return marks(model_source.locate(settings_of(line), weights=True))


def served(line):
    [mark] = set(start(line))
    return mark


def write_folder(folder, files):
    folder.mkdir(parents=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder


def listing(folder):
    return {path: path.lstat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("revision", "mark"), [("''", "main"), ("v1", "v1"), ("refs/pr/2", "proposed"), (commit_of(TAGGED), "v1")]
)
def test_a_revision_is_fetched_and_then_found_offline(hub, go_offline, caplog, revision, mark):
    snapshot_download(NAME)
    assert served(f"{NAME} --revision {revision}") == mark
    go_offline()
    before = listing(hub.cache)
    assert served(f"{NAME} --revision {revision}") == mark
    assert served(NAME) == "main"
    assert listing(hub.cache) == before  # so the cache may be read-only
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_a_commit_that_is_cached_needs_no_request(hub):
    line = f"{NAME} --revision {commit_of(TAGGED)}"
    served(line)
    hub.requests.clear()
    assert (served(line), hub.requests) == ("v1", [])


def test_a_revision_that_is_absent_is_never_replaced_by_another(hub, go_offline):
    snapshot_download(NAME)
    with pytest.raises(CandelabraError, match="has no branch, tag or commit `v2`"):
        served(f"{NAME} --revision v2")
    go_offline()
    with pytest.raises(
        CandelabraError, match=rf"at v1 is not whole.*OFFLINE.*holds {commit_of(MAIN)} \(main\)"
    ):
        served(f"{NAME} --revision v1")
    assert served(f"{NAME} --revision {commit_of(MAIN)[:7]}") == "main"


def file_by_file(revision=None):
    """As transformers does it, which leaves no list of the commit's files."""
    for name in MAIN.keys() - {"README.md"}:
        hf_hub_download(NAME, name, revision=revision)


def as_vllm_does(download_dir):
    """Only the weights and their index go to its --download-dir."""
    snapshot_download(NAME, allow_patterns=["*config.json", "tokenizer.json", "*.jinja"])
    snapshot_download(NAME, allow_patterns=["*.safetensors", INDEX], cache_dir=download_dir)


def with_main_moved_on(hub):
    snapshot_download(NAME)
    hub.repos[NAME] = upload("newer")
    hf_hub_download(NAME, "config.json")


def without_links(hub):
    snapshot_download(NAME, cache_dir=hub.cache.parent / "first")
    shutil.copytree(hub.cache.parent / "first", hub.cache, ignore=shutil.ignore_patterns("blobs"))
    shutil.rmtree(hub.cache.parent / "first")


def with_an_edited_ref(hub):
    snapshot_download(NAME, revision="v1")
    snapshot_download(NAME, revision=commit_of(MAIN))
    (hub.cache / FOLDER / "refs/main").write_text(f"\ufeff{commit_of(MAIN)}\r\n", "utf-8")


FILLINGS = {
    "by tag": (lambda hub: snapshot_download(NAME, revision="v1"), "v1"),
    "by commit": (lambda hub: snapshot_download(NAME, revision=commit_of(TAGGED)), "v1"),
    "file by file": (lambda hub: file_by_file(), "main"),
    "file by file, by commit": (lambda hub: file_by_file(commit_of(MAIN)), "main"),
    "without the index": (lambda hub: snapshot_download(NAME, ignore_patterns=[INDEX, "*.md"]), "main"),
    "in HF_HOME itself": (lambda hub: snapshot_download(NAME, cache_dir=hub.cache.parent), "main"),
    "main moved on": (with_main_moved_on, "main"),
    "without links": (without_links, "main"),
    "an edited ref": (with_an_edited_ref, "main"),
}


@pytest.mark.parametrize("filling", FILLINGS)
def test_a_cache_serves_offline_however_it_was_filled(hub, go_offline, caplog, filling):
    fill, mark = FILLINGS[filling]
    fill(hub)
    go_offline()
    assert served(NAME) == mark
    is_a_stand_in = "by " in filling.removeprefix("file by file") or filling == "main moved on"
    assert ("from the cache" in caplog.text) == is_a_stand_in
    assert "lacks" not in caplog.text


def test_vllms_two_caches_make_one_model(hub, go_offline, tmp_path):
    as_vllm_does(tmp_path / "weights")
    go_offline()
    assert served(f"{NAME} --download-dir {tmp_path}/weights") == "main"
    with pytest.raises(CandelabraError, match=r"\(main\) without its weights"):
        served(NAME)


def test_downloads_go_to_the_download_dir(hub, tmp_path):
    assert start(f"{NAME} --tokenizer {OTHER} --download-dir {tmp_path}/new") == ("main", "other", "main")
    assert not list(hub.cache.glob("models--*"))
    assert len(list(tmp_path.glob("new/models--*/snapshots/*/*.safetensors"))) == 2  # none of the tokenizer's


def test_of_several_snapshots_none_is_guessed(hub, go_offline):
    for revision in "v1", commit_of(MAIN):
        snapshot_download(NAME, revision=revision)
    go_offline()
    for model in NAME, hub.cache / FOLDER:
        with pytest.raises(CandelabraError, match=r"\(v1\).*Choose one with --revision"):
            served(model)
        assert served(f"{model} --revision v1") == "v1"


def test_a_hub_that_answers_decides_what_main_is(hub):
    snapshot_download(NAME, revision="v1")
    assert served(NAME) == "main"


@pytest.mark.parametrize(
    ("left_out", "cause"),
    [
        ([SHARDS[1]], f"without {SHARDS[1]}"),
        ([SHARDS[1], INDEX], "without 1 of its 2 shards"),
        (["tokenizer.json"], "without tokenizer.json"),
        (["*.json"], "without config.json and tokenizer.json"),
    ],
)
def test_a_partial_cache_says_what_it_lacks_and_is_completed_online(hub, monkeypatch, left_out, cause):
    snapshot_download(NAME, ignore_patterns=left_out)
    with monkeypatch.context() as patch, pytest.raises(CandelabraError, match=cause):
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        served(NAME)
    assert served(NAME) == "main"


def test_a_small_file_that_was_left_out_is_named(hub, go_offline, caplog):
    snapshot_download(NAME, ignore_patterns="generation_config.json")
    go_offline()
    assert served(NAME) == "main"
    assert "the cache lacks generation_config.json" in caplog.text


@pytest.mark.parametrize("trouble", ["refusing", "silent", "busy", "private"])
def test_the_cache_stands_in_for_the_hub_after_one_request(hub, monkeypatch, caplog, trouble):
    file_by_file()
    hub.requests.clear()
    monkeypatch.setattr(hub_download, "PATIENCE_WITH_A_COPY", 0.2)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        if trouble == "refusing":
            monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{closed.getsockname()[1]}")
        hub.silent, hub.busy_once = trouble == "silent", "/api/" if trouble == "busy" else "(?!)"
        hub.tokens = {NAME: TOKEN} if trouble == "private" else {}
        assert served(NAME) == "main"
    assert f"using {commit_of(MAIN)} (main) from the cache, as asking the hub failed" in caplog.text
    assert len(hub.requests) <= 1


def test_a_silent_hub_and_an_empty_cache_end_the_start(hub, monkeypatch):
    monkeypatch.setattr(hub_download, "PATIENCE", 0.2)
    hub.silent = True
    with pytest.raises(CandelabraError, match=f"not in the cache {hub.cache}.*no answer"):
        served(NAME)


def test_a_cache_that_cannot_be_written_serves_what_it_has(hub, caplog):
    snapshot_download(NAME)
    hub.repos[NAME] = upload("newer")
    (hub.cache / FOLDER / "snapshots" / commit_of(hub.repos[NAME])).touch()  # root heeds no permissions
    assert served(NAME) == "main"
    assert "cannot be written" in caplog.text


@pytest.mark.parametrize("inner", ["", "snapshots", f"snapshots/{commit_of(MAIN)}"])
def test_a_folder_of_the_cache_may_be_the_path(hub, inner):
    for revision in "v1", "main":
        snapshot_download(NAME, revision=revision)
    hub.requests.clear()
    assert (served(hub.cache / FOLDER / inner), hub.requests) == ("main", [])
    assert settings_of(hub.cache / FOLDER / inner).name == (commit_of(MAIN) if "/" in inner else NAME)


def test_a_local_dir_is_a_folder_that_no_revision_changes(hub, tmp_path, caplog):
    snapshot_download(NAME, local_dir=tmp_path / "own")
    assert served(f"{tmp_path}/own --revision v1") == "main"
    assert "--revision has no effect on the folder" in caplog.text


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", SHARDS[1]])
@pytest.mark.parametrize(
    ("stand_in", "cause"),
    [
        (POINTER, "git lfs pull"),
        (b"../../blobs/4d7a", "link that was copied as text"),
        (None, "is a link to"),
    ],
)
def test_a_file_that_only_points_to_its_content_is_named(tmp_path, file, stand_in, cause):
    folder = write_folder(tmp_path / "clone", MAIN | {file: stand_in or b""})
    if not stand_in:
        (folder / file).unlink()
        (folder / file).symlink_to("../../blobs/4d7a")
    with pytest.raises(CandelabraError, match=f"{file}.*{cause}"):
        served(folder)


@pytest.mark.parametrize("lost", ["blobs/*", "snapshots/*/*"])
def test_a_copy_that_lost_its_links_says_so(hub, go_offline, lost):
    snapshot_download(NAME)
    for path in (hub.cache / FOLDER).glob(lost):
        path.unlink()
    go_offline()
    with pytest.raises(CandelabraError, match="lost its links"):
        served(NAME)


@pytest.mark.parametrize(
    "inner", ["models/a--model-1.5/snapshots/master", "hub/models/a/model-1___5", "a/model-1.5"]
)
def test_modelscopes_cache_is_used_when_vllm_would_use_it(hub, tmp_path, monkeypatch, inner):
    write_folder(tmp_path / "modelscope" / inner, upload("modelscope"))
    monkeypatch.setenv("MODELSCOPE_CACHE", str(tmp_path / "modelscope"))
    assert settings_of(NAME).model == NAME
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "True")
    assert (served(NAME), settings_of(NAME).name, hub.requests) == ("modelscope", NAME, [])


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        (f"--tokenizer {OTHER}", ("main", "other", "main")),
        (f"--tokenizer {NAME} --revision v1", ("v1", "v1", "v1")),
        ("--tokenizer-revision v1", ("main", "v1", "main")),
        (f"--hf-config-path {OTHER} --revision {commit_of(TAGGED)}", ("other", "v1", "v1")),
        (f"--hf-config-path OWN/config.json --tokenizer {OTHER}", ("own", "other", "main")),
        ("--tokenizer OWN --revision v1", ("v1", "own", "v1")),
        ("""--hf-overrides '{"hidden_act": "given"}'""", ("given", "main", "main")),
    ],
)
def test_another_machine_gets_the_same_files_later(hub, tmp_path, monkeypatch, flags, wanted):
    own = write_folder(tmp_path / "own", upload("own"))
    asked = settings_of(f"{NAME} {flags}".replace("OWN", str(own)))
    sent = msgspec.json.encode(candelabra_hub.pin(asked, model_source.locate(asked, weights=False)))
    assert not set(SHARDS) & set(hub.fetched)

    hub.repos, hub.refs = dict.fromkeys(hub.repos, upload("newer")), {NAME: {"v1": upload("moved")}}
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "node"))
    assert marks(candelabra_hub.fetch(msgspec.json.decode(sent, type=type(asked)))) == wanted


def test_another_machines_folder_must_have_the_same_files(hub, tmp_path):
    own = write_folder(tmp_path / "own", upload("at first"))
    asked = settings_of(f"{NAME} --tokenizer {own}")
    pinned = candelabra_hub.pin(asked, model_source.locate(asked, weights=False))
    (own / "chat_template.jinja").write_text("edited")
    with pytest.raises(CandelabraError, match="differ from those that the server started with"):
        marks(candelabra_hub.fetch(pinned))


def test_a_repository_of_weights_alone_takes_the_rest_from_another(hub):
    hub.repos["a/bare"] = {name: MAIN[name] for name in SHARDS}
    assert start(f"a/bare --tokenizer {OTHER} --hf-config-path {OTHER}") == ("other", "other", "main")


@pytest.mark.parametrize(
    "flags",
    [f"--hf-token {TOKEN}", "--hf-token MY_TOKEN", "--hf-token-path FILE", "--hf-token", "--hf-token ''"],
)
def test_a_token_reaches_the_hub_and_nothing_else(hub, tmp_path, monkeypatch, caplog, flags):
    hub.tokens[NAME] = TOKEN
    with pytest.raises(CandelabraError, match="nor a model that the hub shows you"):
        served(NAME)
    monkeypatch.setenv("MY_TOKEN", TOKEN)
    (tmp_path / "token.txt").write_text(f"{TOKEN}\r\n", "utf-16")
    is_saved_login = flags in ("--hf-token", "--hf-token ''")
    hub.cache.parent.mkdir(exist_ok=True)
    Path(constants.HF_TOKEN_PATH).write_text(TOKEN if is_saved_login else "hf_Another")
    line = f"{NAME} {flags}".replace("FILE", str(tmp_path / "token.txt"))
    with caplog.at_level("DEBUG"):
        assert served(line) == "main"
    assert TOKEN not in caplog.text + repr(settings_of(line))
    inherited_by_ranks = [name for name, value in os.environ.items() if value == TOKEN]
    assert inherited_by_ranks == ["MY_TOKEN"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--hf-token 'hf_SECRET\nx'", "one word"),
        ("--hf-token hf_SECRETé", "one word"),
        ("--hf-token UNSET_SECRET", "variable, which is not set"),
        ("--hf-token-path hf_SECRET", "no such file"),
    ],
)
def test_a_bad_token_is_not_shown(hub, flags, cause):
    with pytest.raises(CandelabraError, match=cause) as error:
        settings_of(f"{NAME} {flags}")
    assert "SECRET" not in str(error.value)


@pytest.mark.slow  # each tool is a process
def test_the_real_commands_fill_a_cache_that_check_reads(hub, tmp_path):
    hub.refs[NAME]["v1"] = TAGGED | {"config.json": json.dumps(CONFIG).encode()}
    others = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment = others | {"HF_ENDPOINT": hub.url}
    environment["HF_HUB_DISABLE_UPDATE_CHECK"] = environment["HF_HUB_DISABLE_TELEMETRY"] = "1"
    fill = ["huggingface_hub.cli.hf", "download", NAME, "--revision", "v1", "--include", "*.json"]
    subprocess.run([sys.executable, "-m", *fill], env=environment | {"HF_HOME": str(tmp_path)}, check=True)
    check = ["candelabra", "check", NAME, "--cpu"]
    done = subprocess.run(
        [sys.executable, "-m", *check],
        env=environment | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")},
        capture_output=True,
        text=True,
    )
    assert "(v1) from the cache" in done.stderr and "lacks chat_template.jinja" in done.stderr
    assert f"{NAME} fits" in done.stdout
