"""SetClassifier on stored outputs: predictions, losses, summaries and state."""

import copy
import json
import pickle

import pytest
import safetensors.torch
import torch
from torch import nn

import torchsets as ts
from samples import honest, same_state, telling
from torchsets import heads, rewards, scores

PROBS = torch.tensor([[0.125, 0.5, 0.375], [0.25, 0.25, 0.5]])


def everything(head=heads.Residual, **arguments):
    rule, selector = ts.Conformal(scores.LAC(), 0.2), ts.Selector(risk=0.15)
    trainer = ts.SeleTrainer(epochs=15, lr=0.02)
    return ts.SetClassifier(None, rule, selector=selector, head=head(), trainer=trainer, **arguments)


def on_probs(rule, **arguments):
    return ts.SetClassifier(None, rule, outputs="probs", **arguments)


class Plain(nn.Module):
    """A head that is no subclass of Head."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(4))

    def forward(self, evidence):
        return evidence.features @ self.weight


def test_prediction():
    classifier = on_probs(rewards.Linear(0.25), classes=["a", "b", "c"])
    prediction = classifier(PROBS)
    assert prediction.sets() == [[1, 2], [2, 0, 1]]
    assert prediction.names() == [["b", "c"], ["c", "a", "b"]]
    assert prediction.accepted.tolist() == [True, True]
    assert classifier(PROBS[:0]).names() == []
    with pytest.raises(ValueError, match="classes="):
        on_probs(rewards.TopK(1))(PROBS).names()


@pytest.mark.parametrize(
    ("loss", "risks", "mean_loss"),
    [
        ("miss", [0.125, 0.5], 0.5),
        ("top1", [0.5, 0.5], 1),
        (None, [0.125 + 0.3, 0.5], (0.3 + 1) / 2),
        (rewards.FBeta(0), [1 - 0.875 / 2, 0.5], (0.5 + 1) / 2),
    ],
)
def test_losses_and_their_plug_in_risks(loss, risks, mean_loss):
    classifier = on_probs(rewards.Linear(0.3), loss=loss)
    assert classifier(PROBS).uncertainty.tolist() == pytest.approx(risks)
    assert classifier.evaluate(ts.Outputs(probs=PROBS, labels=[2, 0])).mean_loss == pytest.approx(mean_loss)


def test_a_tiny_risk_is_summed_and_not_subtracted():
    prediction = ts.SetClassifier(None, rewards.TopK(1))(torch.tensor([[40.0, 0, 0], [30, 0, 0]]))
    assert 0 < prediction.uncertainty[0] < prediction.uncertainty[1] < 1e-12


def test_an_infinite_loss_is_refused():
    classifier = on_probs(
        rewards.TopK(2), loss=rewards.Additive([0, 0, torch.inf, 0]), selector=ts.Selector(risk=1)
    )
    with pytest.raises(ValueError, match="loss must be finite"):
        classifier.calibrate(ts.Outputs(probs=PROBS, labels=[0, 0]))


def test_values_per_row_reach_only_those_that_declare_them():
    cost = torch.tensor([0.1, 0.6])
    assert on_probs(rewards.Linear(0.3))(PROBS, cost=cost).sets() == [[1, 2, 0], []]
    prediction = on_probs(rewards.TopK(2), loss=rewards.Linear(0))(PROBS, cost=cost)
    assert prediction.uncertainty.tolist() == pytest.approx([0.125 + 0.1, 0.25 + 0.6])
    stored = ts.Outputs(probs=PROBS, labels=[0, 0], per_row={"cost": cost})
    assert on_probs(rewards.TopK(1))(stored).sets() == [[1], [2]]
    with pytest.raises(TypeError, match=r"\['cots'\] .* \['allowed', 'cost'\]"):
        on_probs(rewards.Linear(0.3))(PROBS, cots=cost)
    classifier = on_probs(rewards.Linear(0.3), selector=ts.Selector(accept_rate=0.5)).calibrate(stored)
    with pytest.raises(ValueError, match=r"calibration had the values per row \['cost'\]"):
        classifier(PROBS)


def test_own_rule_and_head_need_no_base_class():
    class Half(nn.Module):
        def forward(self, probs):
            return probs >= 0.5

    class Entropy(nn.Module):
        def forward(self, evidence):
            return torch.special.entr(evidence.probs).sum(1)

    classifier = on_probs(Half(), head=Entropy(), selector=ts.Selector(accept_rate=0.5))
    prediction = classifier.calibrate(ts.Outputs(probs=PROBS, labels=[0, 0]))(PROBS)
    assert prediction.sets() == [[1], [2]] and prediction.accepted.tolist() == [True, False]
    with pytest.raises(TypeError, match="rule LAC must be boolean"):
        on_probs(scores.LAC())(PROBS)


def test_fit_summary_and_evaluation(device):
    def moved(rows):
        return ts.Outputs(logits=rows.logits.to(device), labels=rows.labels, features=rows.features)

    classifier = everything()
    assert str(classifier.summary).count("Not ") == 3 and classifier.summary.coverage is None
    new = moved(telling(5000))
    evaluation, prediction = classifier.fit(moved(telling(6000))).evaluate(new), classifier(new)
    summary = classifier.summary
    assert summary.rows == {"head": 4000, "rule": 1000, "selector": 1000}
    assert summary.head_kept and summary.coverage == 0.8 and "at least 80%" in str(summary)
    missed = ~prediction.mask.gather(1, new.labels[:, None])[:, 0]
    assert (
        evaluation.coverage
        == pytest.approx(1 - missed.double().mean().item())
        == pytest.approx(0.8, abs=0.04)
    )
    assert evaluation.risk == missed[prediction.accepted].double().mean() == pytest.approx(0.15, abs=0.04)
    assert evaluation.accept_rate == pytest.approx(prediction.accepted.double().mean().item())
    assert evaluation.aurc < 0.5 * evaluation.baseline_aurc
    assert json.loads(json.dumps(dict(evaluation)))["rows"] == 5000 and "5000 rows" in str(evaluation)
    assert len(classifier(new[:0])) == 0


def test_a_losing_head_gives_way_to_the_plug_in_risk():
    rows = honest(2000)
    rows = ts.Outputs(logits=rows.logits, labels=rows.labels, features=torch.randn(2000, 4))
    classifier = ts.SetClassifier(None, rewards.TopK(1), head=Plain()).fit(rows)
    assert classifier.summary.head_kept is False and "baseline was kept" in str(classifier.summary)
    assert torch.equal(
        classifier(rows).uncertainty, ts.SetClassifier(None, rewards.TopK(1))(rows).uncertainty
    )


@pytest.mark.parametrize("head", [heads.Residual, Plain])
def test_state_loads_into_a_fresh_classifier(head, tmp_path):
    rows, new = telling(900), telling(200)
    fitted, fresh = everything(head).fit(rows), everything(head)
    safetensors.torch.save_file(fitted.state_dict(), tmp_path / "state")
    fresh.load_state_dict(safetensors.torch.load_file(tmp_path / "state"))
    for other in (fresh, copy.deepcopy(fitted), pickle.loads(pickle.dumps(fitted))):
        for field in ("mask", "uncertainty", "accepted"):
            assert torch.equal(getattr(other(new), field), getattr(fitted(new), field))
        assert other.summary == fitted.summary and other.summary.head_kept
        assert same_state(other.calibrate(rows).state_dict(), fitted.state_dict())
    with pytest.raises(ValueError, match="temperature was 1.0 and is now 2.0"):
        everything(head, temperature=2).load_state_dict(fitted.state_dict())


def test_a_second_fit_starts_an_own_head_afresh():
    rows = telling(900)
    assert same_state(
        everything(Plain).fit(telling(900)).fit(rows).state_dict(), everything(Plain).fit(rows).state_dict()
    )


def test_a_pair_of_tensors_is_not_a_loader():
    with pytest.raises(ValueError, match="pass Outputs"):
        on_probs(rewards.TopK(1)).calibrate((PROBS, torch.tensor([0, 1])))


def test_calibrate_is_harmless_without_thresholds():
    classifier = on_probs(rewards.TopK(1))
    assert classifier.calibrate(ts.Outputs(probs=PROBS)) is classifier.fit([PROBS]) is classifier
    assert classifier(torch.eye(5)).sets() == [[0], [1], [2], [3], [4]]


def test_outputs_that_do_not_match():
    rows = honest(50, 3)
    classifier = ts.SetClassifier(None, rewards.TopK(1), selector=ts.Selector(accept_rate=0.5))
    classifier.calibrate(ts.Outputs(logits=rows.logits, labels=rows.labels, classes=["a", "b", "c"]))
    for outputs, message in [
        (ts.Outputs(probs=PROBS), 'outputs="probs"'),
        (honest(5, 4), "got 4 classes, but the calibration has 3"),
        (ts.Outputs(logits=rows.logits, classes=["b", "a", "c"]), "different orders"),
    ]:
        with pytest.raises(ValueError, match=message):
            classifier(outputs)
    with pytest.raises(ValueError, match="got 3 classes, but the list of class names has 2"):
        on_probs(rewards.TopK(1), classes=["a", "b"])(PROBS)
    with pytest.raises(ValueError, match="features='fc', but the outputs have none"):
        everything(features="fc").fit(rows)


@pytest.mark.parametrize(
    "arguments",
    [
        {"outputs": "softmax"},
        {"loss": "zero-one"},
        {"temperature": 0},
        {"views": torch.neg},
        {"views": []},
        {"selector": 0.05},
        {"head": heads.Residual},
        {"split": 0.5},
        {"split": {"haed": 1}},
        {"split": {"head": 1}},
        {"split": {"rule": 0}},
    ],
)
def test_bad_arguments(arguments):
    with pytest.raises((ValueError, TypeError), match=next(iter(arguments))):
        ts.SetClassifier(None, ts.Conformal(scores.LAC(), 0.1), **arguments)
