import math

import numpy as np
import pytest
import torch

from samples import honest
from torchsets import Conformal, Outputs, SetClassifier
from torchsets.scores import LAC


def full():
    return Outputs(
        logits=torch.randn(4, 3).half(),
        labels=[0, 2, 1, 1],
        features=torch.randn(4, 2, 1, 1).bfloat16(),
        view_logits=torch.randn(4, 2, 3),
        classes=["crème brûlée", "猫", "<b>"],
        units=["b", "a", "b", "c"],
        per_row={"cost": [0.1, 0.2, 0.3, 0.4]},
    )


@pytest.mark.parametrize("name", ["outputs.npz", "outputs.pt", "outputs"])
def test_round_trip(tmp_path, name):
    saved = full()
    saved.save(tmp_path / name)
    loaded = Outputs.load(tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == [name]
    for field in ("logits", "labels", "features", "view_logits", "units"):
        assert getattr(loaded, field).tolist() == getattr(saved, field).tolist()
    assert (loaded.classes, loaded.kind, loaded.logits.dtype) == (saved.classes, "logits", torch.float16)
    assert loaded.per_row["cost"].tolist() == [0.1, 0.2, 0.3, 0.4]


def test_format_1(tmp_path):
    arrays = {"probs": [[0.25, 0.75]], "labels": [1], "classes": ["a", "b"], "per_row.cost": [0.5]}
    np.savez(tmp_path / "a.npz", format_version=1, **arrays)
    loaded = Outputs.load(tmp_path / "a.npz")
    assert (loaded.probs.tolist(), loaded.labels.tolist(), loaded.classes) == (
        [[0.25, 0.75]],
        [1],
        ("a", "b"),
    )
    assert loaded.per_row["cost"].tolist() == [0.5]


def test_rows():
    outputs = full()
    some = outputs[[2, 0]]
    assert (len(some), some.labels.tolist(), some.units.tolist()) == (2, [1, 0], [1, 1])
    assert some.per_row["cost"].tolist() == [0.3, 0.1] and some.features.shape == (2, 2)
    assert len(outputs[:0]) == 0


def test_a_failed_save_leaves_the_earlier_file(tmp_path, monkeypatch):
    path = tmp_path / "outputs.npz"
    honest(5).save(path)

    def fail(file, **_):
        file.write(b"half")
        raise OSError("disk full")

    monkeypatch.setattr(np, "savez", fail)
    with pytest.raises(OSError, match="disk full"):
        honest(9).save(path)
    assert len(Outputs.load(path)) == 5 and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:200]), "truncated"),
        (lambda path: path.write_text("a,b"), "not an .npz"),
        (lambda path: torch.save(torch.eye(2), path), "no array named logits or probs"),
        (lambda path: np.savez(path, logits=np.array([{}])), "'logits' has the dtype object"),
        (lambda path: np.savez(path, format_version=2), "newer format 2"),
    ],
)
def test_bad_files(tmp_path, spoil, message):
    honest(5).save(path := tmp_path / "outputs.npz")
    spoil(path)
    with pytest.raises(ValueError, match=message):
        Outputs.load(path)


def test_unknown_arrays_are_named(tmp_path):
    np.savez(tmp_path / "a.npz", logits=np.zeros((2, 2)), unit=[0, 0])
    with pytest.warns(UserWarning, match=r"ignoring the arrays \['unit'\]"):
        Outputs.load(tmp_path / "a.npz")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"probs": torch.eye(3)}, "exactly one"),
        ({"labels": [1, 2, 3]}, r"got 1\.\.3"),
        ({"features": torch.zeros(2, 5)}, r"each of 3 rows, got \[2, 5\]"),
        ({"features": [[0], [math.nan], [0]]}, "features must be finite, but row 1"),
        ({"view_logits": torch.zeros(3, 3)}, r"\[3, V, 3\]"),
        ({"classes": ["a", "b"]}, "got 3 classes, .* has 2"),
        ({"classes": "abc"}, "list of names"),
        ({"units": [1]}, "units must hold one value"),
        ({"per_row": {"cost": [1]}}, "cost must have one entry"),
    ],
)
def test_refusals(fields, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Outputs(logits=torch.zeros(3, 3), **fields)


def test_features_need_no_logits(tmp_path):
    features = torch.randn(4, 5)
    rows = Outputs(features=features, labels=["b", "a", "c", "b"], classes=["a", "b", "c"], ids=[*"wxyz"])
    rows.save(tmp_path / "rows.npz")
    some = Outputs.load(tmp_path / "rows.npz")[1:3]
    assert (some.kind, some.logits, some.probs, some.classes) == ("features", None, None, ("a", "b", "c"))
    assert some.features.equal(features[1:3])
    assert (len(some), some.labels.tolist(), some.ids.tolist()) == (2, [0, 2], ["x", "y"])
    assert Outputs(features=features, labels=[0, 9, 1, 2]).labels[1] == 9
    with pytest.raises(ValueError, match=r"labels must lie in 0\.\.1"):
        Outputs(features=features, labels=[0, 2, 1, 1], classes=["a", "b"])
    with pytest.raises(ValueError, match=r"shape \[n, D\]"):
        Outputs(features=features[0])
    with pytest.raises(ValueError, match="hold only features"):
        SetClassifier(None, Conformal(LAC(), 0.1)).fit(rows)
