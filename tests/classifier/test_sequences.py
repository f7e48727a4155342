"""After any sequence of public operations, a classifier refuses, warns, or keeps what its summary promises.

The judge is a large sample of the population, and knows nothing of fingerprints.
"""

import copy
import pickle
import random
import warnings
from collections import Counter
from contextlib import suppress

import pytest
import torch
from torch import nn

import torchsets as ts
from samples import draw
from torchsets import heads, rewards, scores, stages
from torchsets.classifier._pipeline import Pipeline

TEACHER = 1.5 * torch.randn(5, 6, generator=torch.Generator().manual_seed(0))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(6, 5, bias=False)
        self.fc.weight.data = TEACHER.clone()

    def forward(self, x):
        return self.fc(x.to(self.fc.weight))


def rows(count):
    x = torch.randn(count, 6)
    return [(x, draw((x @ TEACHER.T).softmax(1)))]


def build(kind, model):
    frozen = nn.Linear(6, 1).requires_grad_(False)
    frozen.weight.zero_(), frozen.bias.zero_()
    certified = {"selector": ts.Selector(risk=0.15, delta=0.01), "loss": "top1", "features": "fc"}
    more = {
        "plain": {},
        "temperature": {"temperature": 0.3},
        "fitted temperature": {"temperature": "fit", **certified},
        "frozen head": {"head": heads.FromFeatures(frozen, residual=True), **certified},
        "trained head": {"head": heads.Residual(memory=0), "temperature": 2, **certified},
        "top-1": certified,
        "triage": certified,
        "stage": {"stages": [stages.Stacked(memory=200)], **certified},
    }[kind]
    rule = (
        rewards.TopK(1)
        if kind == "top-1"
        else ts.Conformal(scores.LAC(), 0.1, by="accepted" if kind == "triage" else None)
    )
    trainer = ts.SeleTrainer(epochs=1, weight_decay=0.1, progress=False)
    return ts.SetClassifier(model, rule, trainer=trainer, progress=False, **more)


class User:
    """Each method whose name starts with `do` is one operation."""

    def __init__(self, kind, path):
        self.kind, self.path, self.classifier = kind, path, build(kind, Model())
        self.do_fit()

    def do_fit(self):
        self.seen = rows(4000)
        self.classifier.fit(self.seen)

    def do_calibrate(self):
        self.classifier.calibrate(rows(1500))

    def do_calibrate_on_the_rows_of_fit(self):
        self.classifier.calibrate([(x.half()[3:], y[3:]) for x, y in self.seen])

    def plain_outputs(self):
        [(x, y)] = rows(1500)
        return self.classifier.model(x).detach().float().softmax(1), y

    def do_calibrate_the_rule(self):
        if isinstance(self.classifier.rule, ts.Conformal):
            probs, labels = self.plain_outputs()
            sides = dict.fromkeys(self.classifier.rule.per_row, probs.amax(1) > 0.99)
            self.classifier.rule.calibrate(probs, labels, **sides)

    def do_calibrate_the_selector(self):
        if self.classifier.selector is not None:
            probs, y = self.plain_outputs()
            self.classifier.selector.calibrate(1 - probs.amax(1), (probs.argmax(1) != y).float())

    def do_lend_the_rule(self):
        ts.SetClassifier(self.classifier.model, self.classifier.rule, temperature=9).calibrate(rows(1500))

    def do_sharpen_the_model(self):
        self.classifier.model.fc.weight.data.mul_(3)

    def do_load_other_weights(self):
        self.classifier.model.load_state_dict({"fc.weight": TEACHER + 0.5 * torch.randn(5, 6)})

    def do_change_the_head(self):
        for weight in [] if self.classifier.head is None else self.classifier.head.parameters():
            weight.detach().sub_(2)

    def do_change_the_precision(self):
        self.classifier.to([torch.float16, torch.bfloat16, torch.float64][torch.randint(3, ())])

    def do_change_alpha(self):
        if isinstance(self.classifier.rule, ts.Conformal):
            self.classifier = self.classifier.with_alpha(0.25 - self.classifier.rule.alpha)

    def do_copy(self):
        self.classifier = copy.deepcopy(self.classifier)

    def do_pickle(self):
        self.classifier = pickle.loads(pickle.dumps(self.classifier))

    def do_save_and_load(self):
        ts.save(self.classifier, self.path)
        head = build(self.kind, None).head if self.kind == "frozen head" else None
        self.classifier = ts.load(self.path, self.classifier.model, head=head, check_weights=False)

    def do_restore_the_state(self):
        fresh = build(self.kind, Model())
        fresh.load_state_dict(self.classifier.state_dict())
        self.classifier = fresh


def verdict(classifier, test, warned):
    try:
        prediction = classifier(test[0])
    except ts.NotCalibratedError:
        return "refused"
    summary, truth = classifier.summary, test[1]
    if "Out of date" in summary.text:
        return "warned" if any("out of date" in str(warning.message) for warning in warned) else "silent"
    # Four standard errors of the calibration and of the test together.
    if summary.coverage is not None:
        error = (
            summary.coverage * (1 - summary.coverage) * (1 / summary.rows["rule"] + 1 / len(truth))
        ) ** 0.5
        if ts.metrics.coverage(prediction.mask, truth) < summary.coverage - 4 * error:
            return "broken"
    if summary.risk is not None:
        wrong = (prediction.probs.argmax(1) != truth)[prediction.accepted].double()
        if wrong.mean() > summary.risk + 4 * (summary.risk / len(wrong)) ** 0.5:
            return "broken"
    return "kept"


def histories(kind, path):
    """The verdict after each of many sequences. None is looked at halfway, which might mend it."""
    pick, [test] = random.Random(kind), rows(8000)
    operations = [name for name in vars(User) if name.startswith("do")]
    for _ in range(30):
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            user, history = User(kind, path), pick.choices(operations, k=pick.randint(1, 5))
            for name in history:
                with suppress(ValueError):  # A refusal must leave things as they were.
                    getattr(user, name)()
            yield verdict(user.classifier, test, warned), history


KINDS = [
    "plain",
    "temperature",
    "fitted temperature",
    "frozen head",
    "trained head",
    "top-1",
    "stage",
    "triage",
]


@pytest.mark.parametrize("kind", KINDS)
def test_no_promise_breaks_in_silence(kind, tmp_path):
    found = list(histories(kind, tmp_path / "file"))
    assert [one for one in found if one[0] in ("broken", "silent")] == []
    counts = Counter(outcome for outcome, _ in found)
    assert counts["kept"] >= 5 and counts["warned"] + counts["refused"] >= 5


@pytest.mark.parametrize("kind", ["temperature", "top-1"])
def test_the_judge_notices_when_nothing_is_ever_stale(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(Pipeline, "stale", lambda *_: {})
    assert "broken" in (outcome for outcome, _ in histories(kind, tmp_path / "file"))
