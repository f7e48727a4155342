"""A file replaces only its own kind and keeps its permissions, and a killed save leaves nothing for long."""

import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import torchsets as ts
from samples import honest
from torchsets._core import files

STORED = Path(__file__).parents[1] / "stored"
TOP = ts.SetClassifier(None, ts.rewards.TopK(1))
WRITERS = {
    "predictor": lambda path: ts.save(TOP, path),
    "outputs": lambda path: honest(5).save(path),
    "report": lambda path: ts.report.write(TOP, honest(5), path),
    "monitor": lambda path: ts.Monitor(
        ts.SetClassifier(None, ts.Conformal(ts.scores.LAC(), 0.1)).calibrate(honest(200))
    ).save(path),
}


@pytest.fixture(scope="module")
def contents(tmp_path_factory):
    """The bytes of a file of each kind, and of files that are the user's own."""
    folder = tmp_path_factory.mktemp("kinds")
    for kind, write in WRITERS.items():
        write(folder / kind)
    np.savez(folder / "own.npz", logits=np.eye(2), labels=[0, 1])
    np.savez(folder / "versioned.npz", format_version=1, weights=np.eye(2))
    about = {"format": "pt", "note": '{"format":"torchsets predictor"}'}
    safetensors.numpy.save_file({"weight": np.eye(2)}, folder / "model.safetensors", about)
    (folder / "own.html").write_text("<!doctype html><title>Notes</title><p>On the torchsets report")
    (folder / "own.txt").write_text("12345678{")
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("kind", WRITERS)
def test_a_file_of_another_kind_is_not_replaced(kind, contents, tmp_path):
    path = tmp_path / "file"
    for content in (x for name, x in contents.items() if name != kind):
        path.write_bytes(content)
        for call in (WRITERS[kind], lambda path: files.writable(path, kind)):
            with pytest.raises(ValueError, match="would be lost; write to another file, or remove"):
                call(path)
        assert path.read_bytes() == content and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("kind", WRITERS)
def test_an_empty_file_or_a_truncated_one_of_its_kind_is_replaced(kind, contents, tmp_path):
    path = tmp_path / "file"
    for content in (b"", contents[kind], contents[kind][:-40]):
        path.write_bytes(content)
        files.write_whole(path, lambda file: file.write(contents[kind] + b"new"))
        assert path.read_bytes() == contents[kind] + b"new"


def test_the_files_of_earlier_releases_are_of_their_kind():
    patterns = {
        "predictor": ["*_v1.safetensors", "*/*.predictor.safetensors"],
        "outputs": ["*.npz"],
        "monitor": ["*.state"],
    }
    others = {"features_v1.npz", "labelling_v1.npz"}  # Expected answers, and a labeller's state.
    paths = [(path, kind) for kind in patterns for x in patterns[kind] for path in STORED.glob(x)]
    found = [files.writable(path, kind) for path, kind in paths if path.name not in others]
    assert len(found) > 80


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot sync a folder")
def test_the_file_is_synced_before_it_takes_its_name_and_the_folder_after(tmp_path, monkeypatch):
    path, synced = tmp_path / "file", []

    def fsync(handle):
        synced.append((os.fstat(handle).st_ino, path.exists()))
        if stat.S_ISDIR(os.fstat(handle).st_mode):
            raise OSError("Some file systems cannot, which must not fail the save.")

    monkeypatch.setattr(os, "fsync", fsync)
    ts.save(TOP, path)
    assert synced == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such modes")
@pytest.mark.parametrize("writer", WRITERS)
def test_the_mode_stays(writer, tmp_path):
    path, plain = tmp_path / "file.npz", tmp_path / "plain"
    plain.touch()
    WRITERS[writer](path)
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o600)
    WRITERS[writer](path)
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.slow
def test_the_save_after_a_killed_one_leaves_no_litter(tmp_path):
    path = tmp_path / "file"
    ts.save(TOP, path)
    code = (
        "import os, sys, torchsets as ts; os.fsync = lambda _: os._exit(9);"
        "ts.save(ts.SetClassifier(None, ts.rewards.TopK(2)), sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", code, path]).returncode == 9
    assert ts.load(path).rule.k == 1 and len(list(tmp_path.iterdir())) == 2
    ts.save(TOP, path)
    assert list(tmp_path.iterdir()) == [path]


def test_writers_at_the_same_time_all_succeed(tmp_path):
    path = tmp_path / "file"
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: ts.save(TOP, path), range(40)))
    assert ts.load(path).rule.k == 1 and list(tmp_path.iterdir()) == [path]
