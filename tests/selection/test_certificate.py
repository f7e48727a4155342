"""The certified risk: its edge cases, its tests against exact sums, and its guarantee by simulation."""

import math
from fractions import Fraction

import pytest
import torch

import torchsets as ts
from samples import honest, telling
from torchsets import heads, rewards, scores

pytestmark = pytest.mark.filterwarnings("ignore:no threshold can be certified")


def certified(risk=0.05, delta=0.05, **arguments):
    return ts.Selector(risk=risk, delta=delta, **arguments)


@pytest.mark.parametrize("rows", [300, 1000])
def test_an_early_error_does_not_stop_the_search(rows, device):
    s = torch.arange(float(rows), device=device)
    assert certified().calibrate(s, s == 0)(s).all()


def test_flawless_rows():
    with pytest.warns(UserWarning, match="it takes 59 accepted rows"):
        assert not certified().calibrate(range(58), [0] * 58)([-math.inf, 0]).any()
    assert certified().calibrate(range(59), [0] * 59)([1e9]).all()


@pytest.mark.parametrize("errors", range(3, 7))
def test_one_tie_is_one_exact_binomial_test(errors):
    # Three flawless rows would pass, so 29 rows get nine ranks. Only the last accepts any of a single tie.
    tail = sum(
        math.comb(29, k) * Fraction(3, 10) ** k * Fraction(7, 10) ** (29 - k) for k in range(errors + 1)
    )
    losses = [1] * errors + [0] * (29 - errors)
    assert certified(0.3, 0.4).calibrate([1] * 29, losses)([1]).item() == (tail <= Fraction(4, 10) / 9)


@pytest.mark.parametrize(("rows", "least"), [(12, 0.06), (150, 0.005), (600, 0.04)])
@pytest.mark.parametrize("levels", [2, 10**6])
def test_the_bound_where_every_threshold_breaks_it(rows, least, levels):
    # Each row loses with a chance just above λ, so accepting anything is wrong. The least rate shows that the
    # tests are not idle: for 12 rows it is 0.8^12, which a rank off by one would quadruple.
    selector, wrong = certified(0.2, 0.1), 0
    for _ in range(500):
        selector.calibrate(torch.randint(levels, (rows,)), torch.rand(rows) < 0.2001)
        wrong += bool(selector([0]))
    assert least / 2 < wrong / 500 <= 0.115


@pytest.mark.parametrize("rows", [300, 3000])
@pytest.mark.parametrize("max_loss", [None, 4])
@pytest.mark.parametrize("levels", [5, 1000])
@pytest.mark.slow
def test_the_bound_by_simulation(rows, max_loss, levels):
    # The loss at level s has the mean 0.6·s, times `max_loss`.
    pool, scale = torch.arange(levels) / levels, max_loss or 1
    selector, broken, rates = certified(0.1 * scale, 0.1, max_loss=max_loss), 0, []
    for _ in range(200):
        s = pool[torch.randint(levels, (rows,))]
        losses = (torch.rand(rows) < 0.6 * s) * 1.0
        if max_loss:
            losses = (torch.rand(rows) < 0.8 * s) * (2 + 2 * torch.rand(rows))
        accepted = selector.calibrate(s, losses)(pool)
        assert selector.tau in (0, 1)
        broken += bool(0.6 * pool[accepted].sum() > 0.1 * accepted.sum())
        rates.append(accepted.float().mean())
    assert broken <= 20 and torch.stack(rates).mean() > (0.24 if rows == 3000 else 0.005)


def test_max_loss_chooses_the_test_and_the_data_never_does():
    losses = [1] * 13 + [0] * 187
    assert certified(0.13).calibrate([1] * 200, losses)([1])
    assert not certified(0.13, max_loss=1).calibrate([1] * 200, losses)([1])
    assert certified(3, max_loss=2).calibrate([1], [2])([1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: certified().calibrate([1, 2], [0, 0.5]),
            "row 1 has a loss of 0.5.*must be 0 or 1.*max_loss",
        ),
        (lambda: certified(max_loss=2).calibrate([1, 2], [3, 0]), "row 0 has a loss of 3, above max_loss=2"),
        (lambda: certified().calibrate([1, 2], [0, -1]), "negative"),
        (lambda: certified(risk=0), "a risk above 0"),
        (lambda: certified(delta=1), "delta must lie"),
        (lambda: certified(true_risk=True), "no true_risk"),
        (lambda: ts.Selector(accept_rate=0.5, delta=0.1), "delta certifies a risk"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_loss_that_the_rows_happen_to_lack():
    rows = ts.Outputs(probs=[[0.99, 0.01]] * 200, labels=[0] * 200)
    rule = rewards.CostMatrix([[0, 1], [20, 0]])
    with pytest.raises(ValueError, match="could have a loss of 20"):
        ts.SetClassifier(None, rule, selector=certified(max_loss=5), outputs="probs").fit(rows)
    classifier = ts.SetClassifier(None, rule, selector=certified(), outputs="probs")
    with pytest.warns(UserWarning, match="no threshold can be certified"):
        assert classifier.fit(rows).selector.largest_loss == pytest.approx(20, rel=1e-4)


def test_a_tie_at_the_threshold_is_refused_in_another_dtype():
    s = torch.arange(800).double() // 200
    assert certified(0.2).calibrate(s, [0] * 800)(torch.zeros(1))
    selector = certified(0.2).calibrate(s, s > 1)
    with pytest.raises(ValueError, match="tied uncertainties in torch.float64"):
        selector(torch.zeros(1))


@pytest.mark.parametrize(
    ("rule", "loss", "max_loss"),
    [
        (rewards.TopK(1), None, None),
        (ts.Conformal(scores.LAC(), 0.3), None, None),
        (rewards.FBeta(1), None, 1),
        (rewards.Mass(0.8), rewards.Linear(0.05), 1.2),
        (rewards.CostMatrix(1.5 * (1 - torch.eye(6))), None, 1.5),
    ],
)
def test_on_any_rule_and_loss(rule, loss, max_loss):
    classifier = ts.SetClassifier(
        None,
        rule,
        selector=certified(0.2, max_loss=max_loss),
        loss=loss,
        head=heads.Residual(),
        temperature="fit",
        trainer=ts.SeleTrainer(epochs=10, weight_decay=0.1, lr=0.03),
        split={"head": 3, "rule": 1, "selector": 4, "temperature": 1},
    )
    result = classifier.fit(telling(3000)).evaluate(telling(4000))
    assert result.risk < 0.2 < result.mean_loss and result.accept_rate > 0.3
    assert sum(result.summary.rows.values()) == 3000 and result.summary.risk == 0.2
    assert "with 95% confidence" in str(result.summary)


def test_nothing_is_certified_where_nothing_passes():
    summary = ts.SetClassifier(None, rewards.TopK(1), selector=certified(0.001)).fit(honest(100)).summary
    assert summary.risk is None and "nothing is accepted" in str(summary)
