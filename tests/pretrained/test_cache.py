"""The resolver's own process, and the cache of its results."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from candelabra.errors import CandelabraError
from candelabra.pretrained import cache
from candelabra.pretrained.cache import resolve_once
from candelabra.pretrained.resolved import digest_of
from candelabra.pretrained.small_files import read_small_files
from candelabra.pretrained.sources import open_source
from testkit.small_models.reading import write_config


def read_resolved(folder, digest=None):
    return open_source(folder).resolve(digest)


@pytest.fixture
def runs(monkeypatch, tmp_path):
    """The resolver's processes so far, with an empty cache."""
    runs, run = [], subprocess.run

    def counted(command, **options):
        runs.append(run([command[0], "-X", "importtime", *command[1:]], **options))
        return runs[-1]

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "resolve_once", resolve_once)
    monkeypatch.setattr(subprocess, "run", counted)
    return runs


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "custom.py").write_text("raise SystemExit('the code of a checkpoint ran')")
    return write_config(tmp_path / "model", auto_map={"AutoConfig": "custom.Config"})


def test_a_checkpoint_is_resolved_once_for_its_content_and_without_torch(runs, folder):
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(read_resolved, [folder] * 3)
    assert others == [first] * 2
    assert first.text_config["head_dim"] == 64
    [run] = runs
    assert b"transformers." in run.stderr
    assert b" torch." not in run.stderr

    moved = folder.rename(folder.with_name("elsewhere"))
    digest = digest_of(read_small_files(moved))
    assert (read_resolved(moved), len(runs)) == (first, 1)
    write_config(moved, head_dim=32)
    assert read_resolved(moved).text_config["head_dim"] == 32
    assert (read_resolved(moved, digest), len(runs)) == (first, 2)


@pytest.mark.slow
def test_a_result_that_cannot_be_trusted_or_kept_is_made_again(runs, folder, tmp_path, monkeypatch):
    first, digest = read_resolved(folder), digest_of(read_small_files(folder))
    [entry] = (tmp_path / "cache").rglob("*.zip")
    entry.write_bytes(entry.read_bytes().replace(b"silu", b"gelu"))
    assert (read_resolved(folder), len(runs)) == (first, 2)
    monkeypatch.setattr(cache, "version", lambda library: "99.0")
    assert (read_resolved(folder), len(runs)) == (first, 3)
    monkeypatch.setenv("XDG_CACHE_HOME", str(entry))  # a file, in which no folder can be made
    assert (read_resolved(folder), len(runs)) == (first, 4)

    write_config(folder, head_dim=32)
    with pytest.raises(CandelabraError, match="differ from those that the server started with"):
        read_resolved(folder, digest)
