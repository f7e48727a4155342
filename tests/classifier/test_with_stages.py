"""Stages as links of a classifier."""

import copy

import pytest
import torch
from torch import nn

import torchsets as ts
from samples import distorted, tagged
from torchsets import heads, multilabel, rewards, scores, stages


class Shift(stages.Stage):
    """As a user might write one: with autograd, a tensor that only `fit` makes, and writing in place."""

    def fit(self, logits, labels, features):
        self.seen, self.shift = logits[:, 0].clone(), torch.zeros(logits.shape[1], requires_grad=True)
        for _ in range(20):
            (slope,) = torch.autograd.grad(
                nn.functional.cross_entropy(logits + self.shift, labels), self.shift
            )
            self.shift.data -= 5 * slope

    def forward(self, logits, features):
        return logits.add_(self.shift)


class Apply(stages.Stage):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, logits, features):
        return self.fn(logits)


def sets(*own, model=None, **more):
    return ts.SetClassifier(model, ts.Conformal(scores.LAC(), 0.1), stages=list(own), **more)


def test_stages_run_in_order_before_the_temperature_and_the_allowed_classes():
    z = torch.randn(5, 4)
    both = [Apply(torch.exp), Apply(lambda x: x * torch.arange(4))]
    classifier = ts.SetClassifier(None, rewards.TopK(1), stages=both, temperature=2, allowed=[0, 1, 2])
    torch.testing.assert_close(classifier(z).probs[:, :3], (z.exp() * torch.arange(4) / 2)[:, :3].softmax(1))
    assert "Stage: Apply()." in classifier.summary.text and "Stage 2: Apply()." in classifier.summary.text


def test_each_stage_learns_from_rows_of_its_own_and_no_input_changes():
    rows, classifier = distorted(1800), sets(Shift(), stages.Stacked())
    before = rows.logits.clone()
    with pytest.raises(ts.NotCalibratedError, match="stage is not fitted; call fit"):
        classifier.calibrate(rows)
    with torch.inference_mode():
        classifier.fit(ts.Outputs(logits=rows.logits.clone(), labels=rows.labels))
    summary, threshold = classifier.summary, classifier.rule.threshold
    assert (
        summary.rows == {"stage": 800, "stage 2": 800, "rule": 200} and len(classifier.stages[0].seen) == 800
    )
    assert classifier.calibrate(rows).summary == summary and classifier.rule.threshold == threshold
    classifier(rows.logits)
    assert torch.equal(rows.logits, before)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*is at chance")
def test_coverage_holds_after_a_stage_that_remembers_its_rows():
    new = distorted(4000, informed=True)
    found = [sets(stages.Stacked()).fit(distorted(495, informed=True)).evaluate(new) for _ in range(60)]
    assert sum("experts" in one.summary.text for one in found) > 50
    assert sum(one.coverage for one in found) / 60 == pytest.approx(0.9, abs=0.015)


def test_rows_that_a_stage_saw_set_no_threshold_by_any_route():
    rows = distorted(1500, informed=True)
    shared = sets(stages.Stacked()).fit(rows).stages[0]
    assert sets(shared).calibrate(rows).summary.rows["rule"] == 300
    for features in (rows.features, None):
        by_hand = stages.Stacked().fit(rows.logits, rows.labels, features)
        with pytest.raises(ValueError, match="that the stage was trained on"):
            sets(by_hand).calibrate(rows)
        assert sets(by_hand).calibrate(distorted(500, informed=True)).summary.rows["rule"] == 500


@pytest.mark.parametrize(
    "change",
    [
        lambda stage, rows: stage.fit(rows.logits, rows.labels),
        lambda stage, rows: stage.weights.mul_(2),
        lambda stage, rows: stage.panel.of_logits.bias.data.zero_(),
    ],
)
def test_a_changed_stage_makes_the_threshold_out_of_date(change):
    rows = distorted(3000)
    classifier = sets(stages.Stacked()).fit(rows)
    classifier(rows)
    change(classifier.stages[0], distorted(500))
    with pytest.raises(ts.NotCalibratedError, match="stage's weights changed"):
        classifier(rows)


def test_a_plain_number_that_a_stage_learns_is_saved_and_watched(in_tmp):
    class Divide(stages.Stage):
        def __init__(self):
            super().__init__()
            self.by = 1.0

        def fit(self, logits, labels, features):
            self.by = float(logits.std())

        def forward(self, logits, features):
            return logits / self.by

    rows, fresh = distorted(500), sets(Divide())
    classifier = sets(Divide()).fit(rows).fit(rows)
    ts.save(classifier, "p")
    fresh.load_state_dict(classifier.state_dict())
    for other in (fresh, ts.load("p", stages=[Divide()])):
        assert torch.equal(other(rows).probs, classifier(rows).probs)
        other.stages[0].fit(2 * rows.logits, rows.labels, None)
        with pytest.raises(ts.NotCalibratedError, match="stage's numbers changed"):
            other(rows)


def test_a_threshold_from_without_the_stage_is_refused():
    rows, rule = distorted(500), ts.Conformal(scores.LAC(), 0.1)
    ts.SetClassifier(None, rule).calibrate(rows)
    with pytest.raises(ts.NotCalibratedError, match="another classifier set it"):
        ts.SetClassifier(None, rule, stages=[Apply(torch.tanh)])(rows)


def test_stages_and_the_stacked_head_save_copy_and_keep_their_precision(in_tmp):
    def build():
        more = {"head": heads.Stacked(), "selector": ts.Selector(accept_rate=0.8), "progress": False}
        return sets(Shift(), stages.Affine(), stages.Stacked(), trainer=ts.SeleTrainer(epochs=2), **more)

    rows = distorted(4000, informed=True)
    classifier, fresh = build().fit(rows), build()
    ts.save(classifier, "p")
    with pytest.raises(ValueError, match="your own Shift in its stages"):
        ts.load("p")
    fresh.load_state_dict(classifier.state_dict())
    expected = classifier(rows)
    for other in (ts.load("p", stages=list(build().stages)), fresh, copy.deepcopy(classifier).half()):
        assert other.summary == classifier.summary
        assert torch.equal(other(rows).probs, expected.probs)
        assert torch.equal(other(rows).uncertainty, expected.uncertainty)


def test_a_file_without_stages_takes_none(in_tmp):
    ts.save(sets().calibrate(distorted(100)), "p")
    with pytest.raises(ValueError, match="it has no stages"):
        ts.load("p", stages=[Apply(torch.tanh)])


def test_a_config_builds_stages_and_probabilities_pass_through_them():
    rows = distorted(2000)
    rows = ts.Outputs(probs=rows.logits.double().softmax(1), labels=rows.labels)
    table = {"type": "SetClassifier", "rule": {"type": "rewards.TopK", "k": 1}, "outputs": "probs"}
    classifier = ts.config.build(table | {"stages": [{"type": "stages.Affine"}]}, model=None).fit(rows)
    evaluation = classifier.evaluate(rows)
    assert evaluation.model_nll == pytest.approx(float(ts.metrics.nll(rows.probs, rows.labels)))
    for name in ("nll", "brier", "ece"):
        found = float(getattr(ts.metrics, name)(classifier(rows).probs, rows.labels))
        assert evaluation[name] == pytest.approx(found) and found < evaluation[f"model_{name}"]
    assert "the model's own have" in repr(evaluation)


def test_bad_stages_are_refused():
    with pytest.raises(TypeError, match="list of stages.Stage"):
        ts.SetClassifier(None, rewards.TopK(1), stages=stages.Affine())
    with pytest.raises(ValueError, match="one object twice"):
        sets(*[stages.Affine()] * 2)
    rule = multilabel.Conformal(0.1)
    with pytest.raises(ValueError, match="one true class a row"):
        ts.SetClassifier(None, rule, outputs="multilabel", stages=[stages.Affine()])
    own = ts.SetClassifier(None, rule, outputs="multilabel", stages=[Apply(torch.tanh)]).fit(tagged(100))
    assert own.evaluate(tagged(100)).nll is None
    for fn, message in [(lambda z: z[:, :1], r"must return logits \[2, 2\]"), (torch.log, "NaN.*row 1")]:
        with pytest.raises(ValueError, match=message):
            ts.SetClassifier(None, rewards.TopK(1), stages=[Apply(fn)])([[1.0, 2.0], [-1.0, 3.0]])
