"""A mix of classes from unlabelled rows, and sets that keep their coverage under it."""

import numpy as np
import pytest
import torch

import torchsets as ts
from benchmarks import priors
from torchsets import rewards, scores

LAC = scores.LAC()


def shifted(mix, count):
    labels = torch.tensor(mix).multinomial(count, True)
    logits = 1.5 * (1.5 * torch.eye(len(mix))[labels] + torch.randn(count, len(mix)))
    return ts.Outputs(logits=logits, labels=labels)


def test_many_rows_give_their_mix(device):
    old = torch.tensor([1.0, 2, 5])
    probs = (shifted([0.7, 0.3, 0.0], 5000).logits + old.log()).softmax(1)
    found = ts.estimate_priors(probs.to(device), old).cpu()
    assert found.tolist() == pytest.approx([0.7, 0.3, 0], abs=0.04)
    assert float(found.sum()) == pytest.approx(1) and found.min() > 0
    with pytest.raises(ValueError, match="above 0"):
        ts.estimate_priors(probs, [1, 0, 1])


@pytest.mark.parametrize("rows", [1, 10, 100, 300])
def test_without_a_shift_the_estimate_stays_at_the_old_mix(rows):
    found = ts.estimate_priors(shifted([1.0] * 100, rows).logits.softmax(1), [1] * 100)
    assert found.tolist() == pytest.approx([0.01] * 100, rel=0.1)


@pytest.mark.parametrize(("decay", "gain"), [(1.0, 0.2), (0.99, 0.9)])
def test_the_old_mix_is_nearer_to_the_truth_than_the_mean_row(decay, gain, device):
    truth = decay ** torch.arange(300.0)
    probs = torch.eye(300)[truth.multinomial(600, True)]
    errors = [
        (x.cpu() - truth / truth.sum()).norm() for x in (ts.estimate_priors(probs.to(device)), probs.mean(0))
    ]
    assert errors[0] < gain * errors[1]


@pytest.mark.parametrize("rows", [1, 2, 50])
def test_equal_rows_with_a_class_that_never_occurs_give_a_mix(rows):
    probs = [[1.0, 0.0, 0.0]] * rows
    old = ts.estimate_priors(probs)
    assert old.argmax() == 0 and old.min() > 0 and ts.estimate_priors(probs, old).min() > 0


def test_the_margin_is_as_documented():
    # By rising score, the rows are of the classes 0, 0, 1, 1, …, and class 0 has no others.
    true, labels = torch.linspace(0.01, 0.99, 100).double(), torch.tensor([0] * 2 + [1] * 98)
    probs = torch.where(labels[:, None] == torch.arange(2), true[:, None], 1 - true[:, None])
    rule = ts.WeightedConformal(LAC, 0.1, class_weights=[1, 1], estimated_from=8).calibrate(probs, labels)
    missed, variance = 0.05, 0.02 * 1 + 0.98 * (3 * 2) / (98 * 97) - 0.05**2
    bound = missed + (1.5**2 * variance / 9 + missed * (1 - missed) / 100) ** 0.5
    assert float(rule.p_values(probs)[4, 1]) == pytest.approx((1 + 100 * bound) / 101)
    assert torch.equal(rule.with_alpha(0.3)(probs), rule.p_values(probs) > 0.3)
    with pytest.raises(ValueError, match="give those, or leave it out"):
        ts.WeightedConformal(LAC, 0.1, estimated_from=8)


@pytest.fixture(scope="module")
def population():
    return priors.simulated(100, 3.0)


@pytest.mark.parametrize(
    ("old", "new", "rows", "size"),
    [
        ("even", "even", 100, 1.25),
        ("even", "few", 1, 2.5),
        ("even", "few", 100, 0.5),
        ("even", "tail", 2000, 0.9),
        ("tail", "even", 100, 2),
    ],
)
def test_the_command_keeps_its_coverage(population, old, new, rows, size, in_tmp):
    """`benchmarks/priors.py` has more of each, and real outputs."""
    runs = np.array([priors.one_run(population, 3000, old, new, rows, seed) for seed in range(2)])
    _, plain_size, coverage, own_size = runs.T
    assert coverage.min() >= 0.88 and coverage.mean() >= 0.895
    assert own_size.mean() < size * plain_size.mean()


def test_the_command_calls_its_coverage_no_guarantee(run, refused, in_tmp, capsys):
    new = shifted([0.85, 0.1, 0.05], 5000)
    shifted([1.0, 1, 1], 5000).save("old.npz"), ts.Outputs(logits=new.logits).save("new.npz")
    run("fit old.npz -o plain")
    printed, saved = run("fit old.npz --priors-from new.npz -o p"), ts.load("p").summary
    assert "No coverage is guaranteed, since the mix of classes is an estimate from 5000" in printed
    assert saved.text in printed and "Guarantee" not in printed and saved.coverage is None
    plain, found = (ts.load(name).evaluate(new) for name in ("plain", "p"))
    assert 0.89 < found.coverage < 0.93 and found.mean_size < 0.85 * plain.mean_size
    refused("fit old.npz --priors-from new.npz --risk 0.1 -o p", "--priors-from is for")
    with pytest.raises(SystemExit):
        run("fit old.npz --priors-from new.npz --set allowed=[0] -o p")
    assert "only one class can occur" in capsys.readouterr().err
    run("""fit old.npz --priors-from new.npz --set 'rule={type="rewards.TopK",k=1}' -o p""")
    top = ts.SetClassifier(None, rewards.TopK(1))
    assert ts.load("p").evaluate(new).coverage > top.evaluate(new).coverage + 0.08


def test_a_unit_counts_once_and_classes_that_are_not_allowed_take_no_share(run, in_tmp):
    mix, units = [1.0] * 50 + [0] * 50, torch.arange(40).repeat(10)
    shifted(mix, 2000).save("old.npz")
    ts.Outputs(logits=shifted(mix, 40).logits[units], units=units).save("new.npz")
    printed = run(f"fit old.npz --priors-from new.npz --set 'allowed={list(range(50))}' -o p")
    assert "an estimate from 40 unlabelled rows" in printed
    assert ts.load("p").priors == pytest.approx([0.02] * 50 + [0] * 50, abs=0.004)
