"""Each promise is stated once.

The manual's own rule, which uses public names alone, takes part in everything.
"""

import copy
import html
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import torchsets as ts
from samples import honest
from torchsets.torchmetrics import FailureRate

pytestmark = pytest.mark.usefixtures("in_tmp")

PAGE = (Path(__file__).parents[2] / "docs/classifier.md").read_text("utf-8")
OWN = {"ts": ts, "torch": torch}
exec(re.search(r"```python\n(class ThreeIsMissed.*?)```", PAGE, re.DOTALL)[1], OWN)
LAC, TOP = ts.scores.LAC, ts.rewards.TopK

CLASSIFIERS = {
    "own": lambda: ts.SetClassifier(None, OWN["KeepThrees"](0.1)),
    "coverage": lambda: ts.SetClassifier(None, ts.Conformal(LAC(), 0.1, delta=0.1), unknown=ts.Unknown(0.05)),
    "triage": lambda: ts.SetClassifier(
        None, ts.Conformal(LAC(), 0.1, by="accepted"), selector=ts.Selector(risk=0.25), loss="top1"
    ),
    "reward": lambda: ts.SetClassifier(None, ts.rewards.FBeta(1), selector=ts.Selector(risk=0.3)),
}


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_the_summary_verdict_monitor_report_and_metric_say_the_same(name):
    classifier, rows = CLASSIFIERS[name](), honest(3000)
    assert classifier.guarantees == []
    evaluation, prediction = classifier.calibrate(honest(4000)).evaluate(rows), classifier(rows)
    texts = [classifier.summary.text, str(evaluation), ts.Monitor(classifier).update(rows).summary]
    if name == "own":
        ts.report.write(classifier, rows, "report.html")
        texts.append(html.unescape(Path("report.html").read_text("utf-8")))
        assert re.search(r"missed threes.*at most 10.00%", texts[-1], re.DOTALL)
    assert evaluation.verdict == "kept"
    for guarantee, promise in zip(classifier.guarantees, evaluation.promises, strict=True):
        assert promise["promise"] == guarantee.text and all(guarantee.text in text for text in texts)
        groups, failures = guarantee.failures(prediction, rows.labels)
        rate = float(failures[groups >= 0].double().mean()) * guarantee.scale
        assert FailureRate(guarantee)(prediction, rows.labels) == pytest.approx(rate)
        if not guarantee.groups:
            assert promise["measured"] == pytest.approx(1 - rate if guarantee.name == "coverage" else rate)


def test_an_own_guarantee_that_fails_is_broken_and_sounds_the_alarm():
    classifier, rows = CLASSIFIERS["own"]().calibrate(honest(4000)), honest(4000)
    rows.logits[:, 3] -= 2
    assert classifier.evaluate(rows).verdict == "broken"
    assert "missed threes" in [x["what"] for x in ts.Monitor(classifier).update(rows).findings]


def test_an_own_guarantee_is_stored_and_goes_out_of_date():
    model, rows = nn.PReLU(init=1), honest(2000)
    classifier = ts.SetClassifier(model, OWN["KeepThrees"](0.1)).calibrate([(rows.logits, rows.labels)])
    ts.save(classifier, "p")
    loaded, restored = (
        ts.load("p", model, rule=OWN["KeepThrees"](0.1)),
        ts.SetClassifier(model, OWN["KeepThrees"](0.1)),
    )
    restored.load_state_dict(classifier.state_dict())
    assert all(len(x.guarantees) == 1 for x in (loaded, restored, copy.deepcopy(classifier)))
    loaded.rule.threshold.fill_(0.9)
    assert loaded.guarantees == [] and len(classifier.guarantees) == 1
    model.weight.data.fill_(0.5)
    assert classifier.guarantees == [] and "Out of date" in classifier.summary.text
    with pytest.raises(ts.NotCalibratedError, match="model's weights changed"):
        classifier(rows.logits)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda y: y > 0, "must return each row's group and its failure"),
        (lambda y: (y, y > 0), "groups from −1 to 0"),
        (lambda y: (0 * y, y), "failures from 0 to 1"),
        (lambda y: (0 * y, y / 0), "failures from 0 to 1"),
        (lambda y: (0 * y[:5], y > 0), "one value for each row"),
    ],
)
def test_failures_that_mean_nothing_are_refused(result, message, monkeypatch):
    classifier = CLASSIFIERS["own"]().calibrate(honest(500))
    monkeypatch.setattr(OWN["ThreeIsMissed"], "failures", lambda self, prediction, labels: result(labels))
    with pytest.raises((TypeError, ValueError), match=message):
        classifier.evaluate(honest(100))


def test_an_aim_is_tested_but_not_promised():
    classifier = ts.SetClassifier(None, TOP(1), selector=ts.Selector(risk=0.25, delta=None)).calibrate(
        honest(900)
    )
    assert classifier.guarantees == [] and not classifier.evaluate(honest(900)).promises[0]["guaranteed"]


def test_asking_changes_nothing():
    classifier, rows = ts.SetClassifier(nn.PReLU(), ts.Conformal(LAC(), 0.1)), honest(200)
    classifier.rule.calibrate(rows.logits.softmax(1), rows.labels)
    before = copy.deepcopy(classifier.state_dict())
    assert classifier.summary.coverage == 0.9 and len(classifier.guarantees) == 1
    torch.testing.assert_close(classifier.state_dict(), before, equal_nan=True)


def test_a_stored_monitor_of_a_triage_keeps_its_rates_apart():
    stored = Path(__file__).parents[1] / "stored"
    monitor = ts.Monitor.load(
        stored / "monitor_v1_triage.state", ts.load(stored / "monitored_v1.safetensors")
    )
    assert {x["family"] for x in monitor.findings} == {"the certified risk"} and monitor.rows == (3000, 3000)
