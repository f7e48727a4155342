"""Replacing a file keeps its permissions, and a save that was killed leaves nothing for long."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import torchsets as ts
from samples import honest

TOP = ts.SetClassifier(None, ts.rewards.TopK(1))
WRITERS = {
    "predictor": lambda path: ts.save(TOP, path),
    "outputs": lambda path: honest(5).save(path),
    "report": lambda path: ts.report.write(TOP, honest(5), path),
}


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
