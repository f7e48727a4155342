"""A `Prediction` as a container, results in a notebook, and progress bars."""

import copy
import io
import pickle
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from torch import nn

import torchsets as ts
from samples import honest, same_state, telling

NAMES = ["<b>", "$x$", "c", "d", "e", "f"]


@pytest.fixture
def classifier():
    rule, selector = ts.Conformal(ts.scores.LAC(), 0.1), ts.Selector(accept_rate=0.5)
    return ts.SetClassifier(None, rule, selector=selector, unknown=ts.Unknown(0.2), classes=NAMES).fit(
        honest(900)
    )


def same(one, other):
    one, other = one.to_dict(), other.to_dict()
    return one.pop("classes", None) == other.pop("classes", None) and same_state(one, other)


def test_rows_are_those_of_predicting_them_alone(classifier, device):
    logits = honest(7).logits.to(device)
    prediction = classifier(logits)
    for rows in (
        slice(1, 6, 2),
        slice(0),
        [4, 0, 0],
        np.array([2]),
        prediction.accepted,
        torch.tensor([6, 1]),
    ):
        assert same(prediction[rows], classifier(logits[rows]))
    assert same(prediction[-1], prediction[6:]) and same(prediction[torch.tensor(2)], prediction[2:3])
    assert same(ts.Prediction.cat(prediction), prediction) and same(
        ts.Prediction(**prediction.to_dict()), prediction
    )
    with pytest.raises(IndexError):
        prediction[7]
    with pytest.raises(TypeError, match="rows alone"):
        prediction[0, 1]


def test_moving_keeps_masks_boolean(classifier):
    prediction = classifier(honest(3))
    moved = prediction.to("meta", torch.float16).to_dict()
    assert moved.pop("classes") == tuple(NAMES) and all(x.is_meta for x in moved.values())
    assert [x.dtype for x in moved.values()] == [torch.bool, torch.half, torch.half, torch.bool, torch.bool]
    assert same(prediction.cpu().detach(), prediction)


def test_only_like_predictions_are_joined(classifier):
    rows, top = honest(3), ts.SetClassifier(None, ts.rewards.TopK(1))
    with pytest.raises(ValueError, match="differ in their classes"):
        ts.Prediction.cat([classifier(rows), top(rows)])
    with pytest.raises(TypeError, match="one or more"):
        ts.Prediction.cat([])


def test_dataframe():
    logits = torch.tensor([[0.2, 0.5, 0.3], [0.7, 0.2, 0.1]]).log()
    frame = ts.SetClassifier(None, ts.rewards.TopK(2), classes=list("abc"))(logits).to_dataframe()
    assert frame.round(5).to_dict("list") == {
        "top": ["b", "a"],
        "probability": [0.5, 0.7],
        "set": [["b", "c"], ["a", "b"]],
        "size": [2, 2],
        "uncertainty": [0.2, 0.1],
        "accepted": [True, True],
    }
    unnamed = ts.SetClassifier(None, ts.rewards.TopK(2))(logits)
    assert unnamed.to_dataframe()["set"].tolist() == [[1, 2], [0, 1]] and unnamed[:0].to_dataframe().empty


def test_results_show_as_tables_in_which_names_stay_text(classifier):
    def cells(result):
        page = ElementTree.fromstring(result._repr_html_())
        assert page.find(".//b") is None
        return [[cell.text or "" for cell in row] for row in page.iter("tr")]

    rows = honest(500)
    shown = cells(classifier(rows))
    assert len(shown) == 21 and [row[3] for row in shown[1:]] == [
        ", ".join(x) for x in classifier(rows)[:20].names()
    ]
    evaluation = classifier.evaluate(rows)
    assert ["coverage", f"{evaluation.coverage:.4g}"] in cells(evaluation)
    assert [row[0] for row in cells(evaluation)[1:3]] == [x["verdict"] for x in evaluation.promises]
    parts = dict(cells(classifier.summary))
    assert (
        list(parts) == ["part", "Unknown rows", "Rule", "Loss", "Head", "Selector", "Data"]
        and "90%" in parts["Rule"]
    )
    assert ["rows", "500"] in cells(classifier.drift(rows)) and cells(ts.plan(alpha=0.1))[1][1] == "9"


@pytest.mark.parametrize(
    "attach",
    [
        lambda model, own: setattr(model, "sets", own),
        lambda model, own: setattr(model[0], "sets", own),
        lambda model, own: model.append(own),
        lambda model, own: setattr(model, "all", nn.ModuleDict({"sets": own})),
        lambda model, own: setattr(own, "model", nn.Sequential(own)),
    ],
)
def test_a_classifier_within_its_own_model_is_refused(attach):
    model = nn.Sequential(nn.Linear(2, 3))
    own = ts.SetClassifier(model, ts.rewards.TopK(1))
    attach(model, own)
    for use in (own.train, own.state_dict, own.double, lambda: own.calibrate([torch.ones(9, 2)])):
        with pytest.raises(ValueError, match=r"part of its own model.*SetClassifier\(self.network"):
            use()
    assert not nn.modules.module._global_module_registration_hooks


def test_the_risk_that_waits_to_be_read_is_the_one_computed_at_once():
    logits = torch.randn(40, 6)
    classifier = ts.SetClassifier(None, ts.rewards.TopK(2))
    expected = ts.SetClassifier(None, ts.rewards.TopK(2), outputs="probs")(logits.softmax(1))
    for passed in (lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), lambda x: x[:]):
        found = classifier(buffer := logits.clone())
        buffer.zero_()
        with torch.autocast("cpu"):
            torch.testing.assert_close(passed(found).to_dict(), expected.to_dict(), rtol=0, atol=0)
    with pytest.raises(AttributeError):
        classifier(logits).size  # noqa: B018


@pytest.mark.parametrize(("terminal", "progress"), [(True, True), (True, False), (False, True)])
def test_progress_bars_are_for_terminals(terminal, progress, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
    stream.isatty = lambda: terminal
    rows, trainer = telling(300), ts.SeleTrainer(epochs=1, weight_decay=0.1, progress=progress)
    loader, model = [(rows.logits, rows.labels)], nn.Sequential(nn.Identity(), nn.Linear(6, 6))
    ts.SetClassifier(
        model[0], ts.rewards.TopK(1), head=ts.heads.Residual(), trainer=trainer, progress=progress
    ).fit(loader)
    ts.probe(model, loader, layer="1", penalties=[0.1, 1], progress=progress)
    text = stream.getvalue()
    assert all(name in text for name in ("model", "head", "probe")) if terminal and progress else not text
