import copy
import math

import pytest
import torch

import torchsets as ts
from samples import same_state
from torchsets import metrics


def tied_rows():
    uncertainty = torch.randint(8, (40,)).float()
    return uncertainty, (torch.rand(40) < uncertainty / 10).float() * torch.randint(1, 3, (40,))


def most_accepted(uncertainty, losses, risk):
    """The largest expected count over every θ and a fine grid of τ."""
    tau = torch.linspace(0, 1, 2001, dtype=torch.float64)[:, None]
    chances = torch.cat(
        [(uncertainty < theta) + tau * (uncertainty == theta) for theta in uncertainty.unique()]
    )
    return chances.sum(1)[chances @ (losses.double() - risk) <= 1e-9].max().item()


@pytest.mark.filterwarnings("ignore:no threshold meets")
@pytest.mark.parametrize("risk", [0, 0.1, 0.3, 2])
def test_risk_against_a_search(risk, device):
    for _ in range(20):
        uncertainty, losses = tied_rows()
        selector = ts.Selector(risk=risk, delta=None).calibrate(uncertainty.to(device), losses)
        chance = selector.acceptance(uncertainty.to(device)).cpu()
        assert chance.sum() == pytest.approx(most_accepted(uncertainty, losses, risk), abs=0.01)
        assert chance @ (losses - risk) <= 1e-5
        assert torch.equal(selector(uncertainty), chance == 1)


@pytest.mark.parametrize("rate", [0.01, 0.3, 0.55, 1])
def test_accept_rate(rate, device):
    uncertainty, losses = (x.to(device) for x in tied_rows())
    selector = ts.Selector(accept_rate=rate).calibrate(uncertainty, losses)
    chance = selector.acceptance(uncertainty)
    assert chance.mean().item() == pytest.approx(rate)
    assert (chance[uncertainty.argsort()].diff() <= 0).all()
    assert torch.equal(selector(uncertainty), chance > 0)


def test_targets_are_met_in_exact_arithmetic():
    uncertainty = torch.arange(200.0)
    losses = ((uncertainty < 29) | (uncertainty >= 100)).float()
    assert ts.Selector(risk=0.29, delta=None).calibrate(uncertainty, losses)(uncertainty).sum() == 100
    assert ts.Selector(accept_rate=0.07).calibrate(uncertainty, losses)(uncertainty).sum() == 14


@pytest.mark.parametrize("selector", [ts.Selector(risk=0.05), ts.Selector(accept_rate=1)])
def test_the_search_goes_past_an_early_error(selector):
    selector.calibrate(torch.arange(1000.0), torch.arange(1000) == 0)
    assert selector(torch.arange(2000.0)).all()


def test_nothing_meets_the_risk():
    with pytest.warns(UserWarning, match="nothing will be accepted"):
        selector = ts.Selector(risk=0.1).calibrate([1, 2, 3], [1, 0, 0])
    assert not selector([-math.inf, 0, 1]).any()


def test_targets_hold_on_new_rows():
    uncertainty = torch.rand(2, 40000)
    losses = (torch.rand(2, 40000) < uncertainty).float()
    accepted = ts.Selector(risk=0.2).calibrate(uncertainty[0], losses[0])(uncertainty[1])
    assert losses[1, accepted].mean() == pytest.approx(0.2, abs=0.015)
    accepted = ts.Selector(accept_rate=0.7).calibrate(uncertainty[0], losses[0])(uncertainty[1])
    assert accepted.float().mean() == pytest.approx(0.7, abs=0.01)


def test_all_uncertainties_equal():
    losses = torch.tensor([1.0, 0, 0, 0, 1, 0, 0, 0, 0, 0])
    assert ts.Selector(accept_rate=0.3).calibrate(torch.ones(10), losses).tau == 0.3
    assert metrics.aurc(torch.ones(10), losses) == pytest.approx(0.2)
    assert metrics.aurc(torch.ones(10), losses.flip(0)) == pytest.approx(0.2)


def test_draws_are_seeded_and_leave_the_global_generator(device):
    def build(seed):
        return ts.Selector(accept_rate=0.3, randomized=True, seed=seed).calibrate([1.0], [0])

    ties, state = torch.ones(10000, device=device), torch.get_rng_state()
    drawn = build(1)(ties)
    assert drawn.float().mean().item() == pytest.approx(0.3, abs=0.02)
    assert torch.equal(drawn, build(1)(ties)) and not torch.equal(drawn, build(2)(ties))
    assert torch.equal(drawn, build(2)(ties, torch.Generator().manual_seed(1)))
    assert build(1)([0.5, 1.5] * 50).tolist() == [True, False] * 50
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("uncertainty", "losses", "message"),
    [
        ([1, 2], [0, -1], "losses must not be negative, but row 1"),
        ([1, 2], [math.inf, 0], "losses must be finite, but row 0"),
        ([1, math.nan], [0, 0], "NaN in row 1"),
        ([1, 2], [0], r"shape \[2\]; got \[1\]"),
        ([], [], "no rows"),
    ],
)
def test_bad_rows_leave_the_calibration(uncertainty, losses, message):
    selector = ts.Selector(risk=0.3, delta=None).calibrate(*tied_rows())
    before = copy.deepcopy(selector.state_dict())
    with pytest.raises(ValueError, match=message):
        selector.calibrate(uncertainty, losses)
    assert same_state(selector.state_dict(), before)


@pytest.mark.parametrize(
    "arguments",
    [{}, {"risk": 0.1, "accept_rate": 0.5}, {"risk": -1}, {"accept_rate": 0}, {"accept_rate": 80}],
)
def test_bad_targets(arguments):
    with pytest.raises(ValueError, match="risk|accept_rate"):
        ts.Selector(**arguments)


def test_selecting_before_calibrating():
    with pytest.raises(ts.NotCalibratedError, match="call calibrate"):
        ts.Selector(risk=0.1)([0.5])


@pytest.mark.filterwarnings("ignore:no threshold pays off")
@pytest.mark.parametrize("cost", [0, 0.25, 0.5, 0.75])
def test_cost_against_a_search(cost, device):
    for _ in range(20):
        uncertainty, losses = (x.to(device) for x in tied_rows())
        totals = {theta: losses.where(uncertainty < theta, cost).sum().item() for theta in range(9)}
        best = max(theta for theta, total in totals.items() if total == min(totals.values()))
        selector = ts.Selector(cost=cost).calibrate(uncertainty, losses)
        assert torch.equal(selector(uncertainty), uncertainty < best) and selector.equivalent_cost == cost


def test_a_cost_above_every_loss():
    for call in (
        lambda: ts.Selector(cost=2).calibrate(*[torch.tensor([0.0, 1])] * 2),
        lambda: ts.Selector(cost=2, true_risk=True, max_loss=1),
        lambda: (
            ts.SetClassifier(None, ts.rewards.TopK(1), selector=ts.Selector(cost=2, true_risk=True)).selector
        ),
    ):
        with pytest.warns(UserWarning, match="nothing will be rejected"):
            assert call()([0, 1]).all()


def test_known_risks():
    risks = [0.1] * 2 + [0.4] * 4 + [0.9] * 4
    selector = ts.Selector(risk=0.2, true_risk=True).calibrate(risks)
    # τ = E[(λ − r)·1(r < θ)]/((θ − λ)·P(r = θ)) = 0.02/0.08.
    assert (selector.threshold.item(), selector.tau) == (0.4, pytest.approx(0.25))
    assert selector.equivalent_cost == pytest.approx(0.4)
    assert ts.Selector(cost=0.4, true_risk=True)(torch.tensor([0.39, 0.4, 0.41])).tolist() == [
        True,
        True,
        False,
    ]
    with pytest.raises(TypeError, match="losses are missing"):
        ts.Selector(risk=0.2).calibrate(risks)


def test_known_risks_through_the_classifier():
    def build(head=None, **target):
        selector = ts.Selector(**target, true_risk=True)
        return ts.SetClassifier(None, ts.rewards.TopK(1), selector=selector, head=head, outputs="probs")

    rows = ts.Outputs(probs=[[0.9, 0.1], [0.75, 0.25], [0.6, 0.4]])
    assert (
        build(cost=0.3)(rows).accepted.tolist() == [True, True, False] and build(cost=0.3).summary.rows == {}
    )
    assert build(risk=0.12).calibrate(rows)(rows).accepted.tolist() == [True, False, False]
    with pytest.raises(ValueError, match="a head only ranks"):
        build(ts.heads.Residual(), cost=0.3)


def test_the_equivalent_cost_gives_the_same_cut():
    # The uncertainty is no risk, but the risk is its square root, and a mean of 0.15 is reached at 0.3.
    u = torch.rand(40000)
    losses = torch.rand(40000) < u
    by_risk = ts.Selector(risk=0.15).calibrate(u**2, losses)
    assert by_risk.equivalent_cost == pytest.approx(0.3, abs=0.03)
    below, above = (
        ts.Selector(cost=by_risk.equivalent_cost + side).calibrate(u**2, losses) for side in (-1e-9, 1e-9)
    )
    assert below.threshold <= by_risk.threshold <= above.threshold < below.threshold + 0.03
