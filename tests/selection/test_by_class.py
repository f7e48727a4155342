"""A selector with a threshold for each predicted class or group."""

import math

import pytest
import torch
from scipy.stats import binom

import torchsets as ts
from samples import honest
from torchsets import rewards

quietly = pytest.mark.filterwarnings("ignore:nothing will be accepted")


@pytest.mark.parametrize(
    "target",
    [{"risk": 0.3, "delta": None}, {"cost": 0.4}, {"accept_rate": 0.55}, {"risk": 0.3, "true_risk": True}],
)
def test_each_group_gets_the_cut_of_a_selector_of_its_own(target, device):
    s, predicted = torch.randint(20, (600,), device=device) / 20, torch.randint(4, (600,), device=device)
    losses, ids = torch.rand(600, device=device) < s, torch.tensor([7, 3, 7, 5], device=device)
    selector = ts.Selector(**target, by=ids.tolist()).calibrate(s, losses, predicted=predicted)
    for group in (3, 5, 7):
        rows = ids[predicted] == group
        alone = ts.Selector(**target).calibrate(s[rows], losses[rows])
        assert torch.equal(selector(s, predicted=predicted)[rows], alone(s[rows]))
        assert torch.equal(selector.acceptance(s, predicted=predicted)[rows], alone.acceptance(s[rows]))
    assert [group["name"] for group in selector.groups] == ["group 3", "group 5", "group 7"]


def breaks(frequencies, rates, rows, runs, risk=0.2, levels=40, **settings):
    """How often some promise fails, and the mean acceptance, for the error `rates` [K, levels]."""
    count, accepted, risks = 0, 0.0, torch.as_tensor(risk).expand(len(frequencies))
    grid = torch.cartesian_prod(torch.arange(len(frequencies)), torch.arange(levels))
    for seed in range(runs):
        predicted, s = frequencies.multinomial(rows, True), torch.randint(levels, (rows,))
        selector = ts.Selector(risk=risk, delta=0.2, by="class", seed=seed, **settings)
        selector.calibrate(s.float(), torch.rand(rows) < rates[predicted, s], predicted=predicted)
        mass = (
            selector.acceptance(grid[:, 1].float(), predicted=grid[:, 0]).view_as(rates)
            * frequencies[:, None]
        )
        excess = (mass * (rates - risks[:, None])).sum(1)
        alone = torch.tensor(
            [any(x["name"] == f"class {k}" for x in selector.groups) for k in range(len(rates))]
        )
        count += bool((excess[alone] > 0).any() or excess[~alone].sum() > 0)
        accepted += float(mass.sum()) / levels
    return count / runs, accepted / runs


@quietly
@pytest.mark.slow
@pytest.mark.parametrize("rows", [150, 2000])
@pytest.mark.parametrize("shape", ["just above", "rising", "not monotone"])
def test_all_certificates_hold_at_once_with_ties(rows, shape):
    s = torch.linspace(0, 1, 40)
    rates = {"just above": 0.201 + 0 * s, "rising": 0.6 * s, "not monotone": 0.19 + 0.19 * (14 * s).cos()}[
        shape
    ]
    broken, accepted = breaks(torch.tensor([0.5, 0.3, 0.15, 0.05]), rates.expand(4, -1), rows, 200)
    assert broken <= 0.2 + 2 * (0.16 / 200) ** 0.5
    assert shape != "rising" or accepted > {150: 0.01, 2000: 0.45}[rows]


@quietly
@pytest.mark.slow
def test_a_risk_for_each_and_a_pool_hold_too():
    rates = torch.linspace(0, 0.6, 40).expand(3, -1)
    broken, accepted = breaks(torch.ones(3) / 3, rates, 1500, 150, risk=[0.1, 0.2, 0.4])
    assert broken <= 0.2 and accepted > 0.5
    # The rarer a class, the worse: a pool formed from the tested rows' own counts would look too good.
    frequencies = torch.tensor([0.6] + [0.03] * 10 + [0.005] * 20)
    rates = torch.tensor([0.05] + [0.1] * 10 + [0.6] * 20)[:, None].expand(-1, 40)
    assert breaks(frequencies, rates, 600, 150, min_rows=20)[0] <= 0.2
    assert breaks(frequencies, rates * 0 + 0.03, 600, 20, min_rows=50)[1] > 0.9


def test_a_class_with_too_few_rows_says_how_many_more_it_needs():
    predicted = torch.tensor([0] * 500 + [1] * 30 + [2] * 80)
    s, losses = torch.arange(610.0), torch.arange(610) == 530
    with pytest.warns(UserWarning, match="2 of the 3 .*class 1, class 2.*coarser groups"):
        selector = ts.Selector(risk=0.05, delta=0.05, by="class").calibrate(s, losses, predicted=predicted)
    with_one_error = next(n for n in range(999) if binom.cdf(1, n, 0.05) <= 0.05 / 3)
    assert [group["more_rows"] for group in selector.groups] == [None, 80 - 30, with_one_error - 80]
    assert selector.threshold.tolist() == [math.inf, -math.inf, -math.inf]
    assert selector([0.0] * 3, predicted=[0, 1, 9]).tolist() == [True, False, False]


def test_a_pool_takes_the_small_classes_the_unseen_ones_and_their_least_risk():
    predicted = torch.tensor([0] * 100 + [1] * 10 + [2] * 10)
    selector = ts.Selector(risk=[0.5, 0.3, 0.2, 0.4], by="class", min_rows=20, delta=None)
    selector.calibrate(torch.rand(120), torch.zeros(120), predicted=predicted)
    assert [(x["name"], x["rows"], x["risk"]) for x in selector.groups] == [
        ("class 0", 100, 0.5),
        ("the pool of class 1, class 2, class 3", 20, 0.2),
    ]
    assert selector([0.5], predicted=[3])


def test_a_classifier_passes_its_top_class_names_each_and_skips_what_is_not_allowed():
    selector = ts.Selector(risk=0.3, delta=0.1, by="class")
    classifier = ts.SetClassifier(
        None, rewards.TopK(1), selector=selector, classes=list("abcdef"), allowed=list("abc")
    )
    rows = honest(6000)
    rows = ts.Outputs(logits=rows.logits[rows.labels < 3], labels=rows.labels[rows.labels < 3])
    found = classifier.fit(rows)(rows)
    assert torch.equal(found.accepted, found.uncertainty <= selector.threshold[found.probs.argmax(1)])
    text = classifier.summary.text
    assert "confidence for all at once" in text and classifier.summary.risk == 0.3
    assert [line.split(":")[0].strip() for line in text.splitlines() if "accepts" in line] == list("abc")


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: ts.Selector(risk=0.1, by="cluster"), "by must be 'class'"),
        (lambda: ts.Selector(risk=0.1, min_rows=5), "needs by="),
        (lambda: ts.Selector(risk=[0.1, 0.2]), "risk"),
        (lambda: ts.Selector(risk=[0.1, 0.2], by=[0, 1, 2]), "2 values, but by= makes 3 groups"),
        (lambda: ts.Selector(risk=[0.1, 0], delta=0.1, by="class"), "a risk above 0"),
        (lambda: ts.Selector(risk=0.1, by="class").calibrate([0.1], [0]), "predicted="),
        (lambda: ts.Selector(risk=0.1, by=[0, 1]).calibrate([0.1], [0], predicted=[2]), r"0\.\.1, got"),
        (lambda: ts.Selector(risk=0.1, by="class").calibrate([0.1], [0], predicted=[-1]), "from 0"),
        (
            lambda: (
                ts.Selector(cost=0.1, by="class")
                .calibrate([0.1, 0.2], [0, 1], predicted=[0, 0])
                .equivalent_cost
            ),
            "own",
        ),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@quietly
def test_ten_certificates_on_cifar10_accept_most_rows(data):
    rows = ts.Outputs.load(data / "cifar10_probs.npz")
    first, second = (
        ts.Outputs(probs=p, labels=y)
        for p, y in zip(rows.probs.split(5000), rows.labels.split(5000), strict=True)
    )
    selector = ts.Selector(risk=0.05, delta=0.05, by="class")
    found = (
        ts.SetClassifier(None, rewards.TopK(1), selector=selector, outputs="probs")
        .fit(first)
        .evaluate(second)
    )
    assert found.accept_rate > 0.71 and all(
        x["risk_interval"][0] < 0.05 for x in found.predicted_classes if x["accepted"]
    )
