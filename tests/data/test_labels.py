"""Labels as users bring them, and outputs of another model."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import torchsets as ts
from samples import honest

NAMES = ["owl", "007", "NA", "sea cow", "=1+1", "é"]


def lac(model=None, **more):
    return ts.SetClassifier(model, ts.Conformal(ts.scores.LAC(), 0.1), progress=False, **more)


def test_labels_by_name():
    rows = honest(50)
    names = [NAMES[label] for label in rows.labels]
    for labels in (
        names,
        np.array(names, dtype=object),
        pd.Series(names),
        pd.Categorical(names),
        pl.Series(names),
    ):
        assert torch.equal(ts.Outputs(logits=rows.logits, labels=labels, classes=NAMES).labels, rows.labels)
    assert torch.equal(lac(classes=NAMES).collect([(rows.logits, names)]).labels, rows.labels)
    two = torch.zeros(2, 2)
    assert ts.Outputs(logits=two, labels=["Sea_Cow ", "a"], classes=["a", "sea cow"]).labels.tolist() == [
        1,
        0,
    ]
    assert ts.Outputs(logits=two, labels=["A", "a"], classes=["a", "A"]).labels.tolist() == [1, 0]
    for labels, classes, message in [
        (["a", "b"], ["a", "c"], "'b' fits no class"),
        (["a", "a"], ["a", "a"], r"fits the classes 0 \(a\) and 1"),
        (["0", "1"], ["1", "2"], "'0' fits no class"),
    ]:
        with pytest.raises(ValueError, match=message):
            ts.Outputs(logits=two, labels=labels, classes=classes)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_the_columns_of_a_frame_are_matched_by_name(frame):
    rows = honest(200)
    table = frame(dict(zip(NAMES, rows.logits.T.numpy(), strict=True), label=[NAMES[y] for y in rows.labels]))
    classifier, expected = lac().calibrate(table), lac().calibrate(rows)
    assert classifier.rule.threshold == expected.rule.threshold
    shuffled = table[[*reversed(NAMES), "label"]]
    assert torch.equal(classifier(shuffled).mask, expected(rows).mask) and classifier(
        shuffled
    ).classes == tuple(NAMES)
    assert classifier.evaluate(shuffled).coverage == expected.evaluate(rows).coverage
    for labels in (rows.labels, 5 - rows.labels):
        with pytest.raises(ValueError, match="could count either.*by name"):
            classifier.evaluate(ts.Outputs(logits=table[NAMES[::-1]], labels=labels))


def test_one_hot_and_soft_labels():
    rows = honest(50)
    hot = F.one_hot(rows.labels, 6)
    unsaid = ts.Outputs(logits=rows.logits, labels=hot)
    assert not unsaid.multilabel and torch.equal(unsaid.labels, rows.labels)
    tags = ts.SetClassifier(None, ts.multilabel.Conformal(0.2), outputs="multilabel")
    said = tags.calibrate(ts.Outputs(logits=rows.logits, labels=hot, multilabel=True)).rule.threshold.clone()
    assert tags.calibrate(unsaid[:]).rule.threshold == said
    assert torch.equal(
        ts.Outputs(logits=rows.logits, labels=hot.float(), multilabel=False).labels, rows.labels
    )
    assert ts.Outputs(logits=rows.logits, labels=hot, multilabel=True).labels.shape == (50, 6)
    for multilabel in (None, False, True):
        with pytest.raises(TypeError, match="soft labels"):
            ts.Outputs(logits=rows.logits, labels=0.9 * hot + 0.01, multilabel=multilabel)


@pytest.mark.parametrize("route", ["outputs", "loader", "evaluate"])
@pytest.mark.parametrize("fault", ["renumbered", "another order", "other rows"])
def test_labels_at_chance(fault, route):
    classes = 1000 if fault == "renumbered" else 10
    truth = torch.randint(6, (300,)) + classes - 6
    logits = torch.randn(300, classes) + (9 if fault == "other rows" else 3) * F.one_hot(truth, classes)
    wrong = {
        "renumbered": truth - 994,
        "another order": (truth + 3) % 10,
        "other rows": torch.randint(10, (300,)),
    }
    calls = {
        "outputs": lambda y: lac().calibrate(ts.Outputs(logits=logits, labels=y)),
        "loader": lambda y: lac().calibrate(list(zip(logits.split(7), y.split(7), strict=True))),
        "evaluate": lambda y: ts.SetClassifier(None, ts.rewards.TopK(1)).evaluate([(logits, y)]),
    }
    calls[route](truth)
    with pytest.raises(ValueError, match="other rows" if fault == "other rows" else "another order"):
        calls[route](wrong[fault])


def test_ids_paths_and_the_origin_are_kept(tmp_path):
    model, x = nn.Linear(3, 4), torch.randn(4, 3)
    found = lac(model).collect([x])
    rows = ts.Outputs(logits=found.logits, ids=["007", "NA", "é", 4], paths=list("abcd"), origin=found.origin)
    rows[torch.tensor([False, True, True, True])][[2, 0]].save(tmp_path / "rows.npz")
    again = ts.Outputs.load(tmp_path / "rows.npz")
    assert (list(again.ids), list(again.paths), again.origin) == (["4", "NA"], ["d", "b"], found.origin)


def test_outputs_of_another_model_are_noticed(tmp_path):
    model, other, loader = nn.Linear(3, 4), nn.Linear(3, 4), [(torch.randn(99, 3), torch.randint(4, (99,)))]
    own, foreign = (lac(one).collect(loader) for one in (model, other))
    ts.save(lac().calibrate(own), tmp_path / "file")
    for classifier in (lac(model).calibrate(loader), lac().calibrate(own), ts.load(tmp_path / "file")):
        classifier(own)
        with pytest.raises(ValueError, match="another model"):
            classifier(foreign)
    with pytest.raises(ValueError, match="another model"):
        lac(model).calibrate(foreign)
    assert [ts.load(tmp_path / "file", one).summary.coverage for one in (model, other)] == [0.9, None]
