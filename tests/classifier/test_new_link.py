"""The link that docs/architecture.md adds, with one class and one line, takes part in everything."""

import re
from pathlib import Path

import pytest
import torch

import torchsets as ts
from samples import honest
from torchsets._parts.record import TrainingRecord

PAGE = (Path(__file__).parents[2] / "docs/architecture.md").read_text("utf-8")


@pytest.fixture
def link(monkeypatch):
    names = {}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], names)
    module, steps = torch.nn.Module(), ts.SetClassifier._steps
    module.register_buffer("mean", torch.zeros(6))
    step = names["CenterStep"](module, TrainingRecord())
    monkeypatch.setattr(ts.SetClassifier, "_steps", lambda *x: [(own := steps(*x))[0], step, *own[1:]])
    return step


def biased(rows):
    outputs = honest(rows)
    return ts.Outputs(logits=outputs.logits + torch.arange(6), labels=outputs.labels)


def test_a_new_link_gets_a_split_a_line_and_a_fingerprint(link):
    classifier, rows = ts.SetClassifier(None, ts.Conformal(ts.scores.LAC(), 0.1)), biased(3000)
    with pytest.raises(ts.NotCalibratedError, match="call fit"):
        classifier.calibrate(rows)
    evaluation = classifier.fit(rows).evaluate(biased(9000))
    assert link.module.mean.tolist() == pytest.approx(range(6), abs=0.25)
    assert evaluation.coverage == pytest.approx(0.9, abs=0.03)
    assert classifier.summary.rows == {"center": 1000, "rule": 2000} and "Centred" in classifier.summary.text
    assert classifier.calibrate(rows).summary.rows["rule"] == 2000
    link.module.mean.zero_()
    with pytest.raises(ts.NotCalibratedError, match="center's weights changed"):
        classifier(rows)
