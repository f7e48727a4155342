import copy
import math
from dataclasses import replace

import pytest
import torch
from torch import nn

import torchsets as ts
from samples import evidence_for, honest, same_state, telling
from torchsets import heads, metrics

PHI = {
    "logistic": lambda t: math.log1p(math.exp(t)),
    "hinge": lambda t: max(0, 1 + t),
    "step": lambda t: t >= 0,
}


@pytest.mark.parametrize("surrogate", PHI)
def test_loss_against_the_double_sum(surrogate, device):
    s, losses = [0.3, -2.0, 0.3, 25.0, 1.0], [1, 0, 0.5, 1, 2]
    expected = sum(losses[i] * PHI[surrogate](s[j] - s[i]) for i in range(5) for j in range(5)) / 25
    found = ts.sele_loss(torch.tensor(s, dtype=torch.float64, device=device), losses, surrogate)
    assert found.item() == pytest.approx(expected, rel=1e-13)


def test_loss_gradient_and_range():
    s = torch.randn(7, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(ts.sele_loss, (s, torch.rand(7).double().requires_grad_()))
    wide = torch.tensor([-1e4, 1e4], requires_grad=True)
    ts.sele_loss(wide, [1, 0]).backward()
    assert wide.grad.tolist() == [-0.25, 0.25]


SHAPES = {
    "normal": lambda r: r,
    "tied": lambda r: r.round(),
    "equal": lambda r: 0 * r + 3,
    "narrow": lambda r: r / 1000,
    "shifted": lambda r: r + 1e5,
    "wide": lambda r: 50 * r,
    "very wide": lambda r: 1e12 * r,
    "heavy tails": lambda r: 30 * r / r.flip(0),
    "far clusters": lambda r: r + 1e6 * (r > 0),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("rows", [40, 700])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_value_and_gradient_against_all_pairs(shape, rows, dtype, device):
    r = torch.randn(rows, dtype=dtype, device=device)
    s, losses = SHAPES[shape](r).requires_grad_(), (torch.rand_like(r) < r.sigmoid()) * torch.rand_like(r)
    t = s.double()[None] - s.double()[:, None]
    for surrogate, phi in {
        "logistic": t.logaddexp(t.new_zeros(())),
        "hinge": (1 + t).relu(),
        "step": t >= 0,
    }.items():
        found, expected = ts.sele_loss(s, losses, surrogate), (losses * phi.double().mean(1)).mean()
        assert found.dtype == dtype and found.item() == pytest.approx(expected.item(), rel=2e-5)
        if surrogate != "step":
            own, exact = (torch.autograd.grad(x, s, retain_graph=True)[0] for x in (found, expected))
            assert (own - exact).abs().max() <= 2e-5 * exact.abs().max()


@pytest.mark.parametrize("spread", [1, 1e6])
def test_too_many_rows_for_pairs(spread):
    # Each score is there 500 times, which changes neither the loss nor the summed gradient.
    s, losses = (spread * torch.randn(300)).requires_grad_(), torch.rand(300)
    many, few = ts.sele_loss(s.repeat(500), losses.repeat(500)), ts.sele_loss(s, losses)
    torch.testing.assert_close(many, few)
    torch.testing.assert_close(*(torch.autograd.grad(x, s)[0] for x in (many, few)))


def test_step_loss_and_aurc():
    assert ts.sele_loss([1, 2, 3, 4], [1, 0, 0, 0], "step") == 1 / 4
    assert metrics.aurc([1, 2, 3, 4], [1, 0, 0, 0]) == pytest.approx(25 / 48)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2], [0, 1], "square"), "surrogate must be one of"),
        (([1, 2], [0, -1]), "negative"),
        (([1, math.inf], [0, 1]), "finite"),
        (([], []), "no rows"),
    ],
)
def test_loss_refusals(arguments, message):
    with pytest.raises(ValueError, match=message):
        ts.sele_loss(*arguments)


def test_an_untrained_residual_is_the_baseline():
    evidence, _ = evidence_for(telling(50))
    head = heads.Residual()
    assert torch.equal(head(evidence), evidence.risk.log())
    head.prepare(evidence, torch.Generator())
    assert torch.equal(head(evidence), evidence.risk.log())
    assert head(replace(evidence, risk=torch.zeros(50))).isfinite().all()


@pytest.mark.slow
def test_the_head_learns_what_the_features_tell(device):
    (evidence, losses), (new, new_losses) = evidence_for(telling(2000)), evidence_for(telling(4000))
    head = heads.Residual()
    result = ts.SeleTrainer().fit(head, evidence.to(device), losses)
    assert result.beat_baseline and result.aurc == min(result.history) < result.baseline_aurc
    assert metrics.aurc(head(new.to(device)), new_losses).item() < 0.7 * metrics.aurc(new.risk, new_losses)
    with pytest.raises(ValueError, match="trained on 4 features a row, got 0"):
        head(replace(new, features=None).to(device))


def test_a_head_that_is_no_better_is_undone():
    (evidence, losses), head = evidence_for(honest(1500)), heads.Residual()
    evidence = replace(evidence, risk=0.4 + 0.001 * losses)  # A perfect ranking.
    result = ts.SeleTrainer(patience=2).fit(head, evidence, losses)
    assert not result.beat_baseline and len(result.history) == 3
    assert torch.equal(head(evidence), evidence.risk.log())


def test_validation_rows_choose_the_weight_decay():
    evidence, losses = evidence_for(telling(1000))
    for decays in [(0.1, 300), (300, 0.1)]:  # The larger all but erases the weights at every step.
        head = heads.Residual()
        result = ts.SeleTrainer(weight_decay=decays, epochs=30).fit(head, evidence, losses)
        assert result.weight_decay == 0.1 and head.output_weight.abs().max() > 0.02


@pytest.mark.slow
def test_a_win_by_noise_is_seldom_kept():
    trainer = ts.SeleTrainer(epochs=10, weight_decay=0.1)
    results = [trainer.fit(heads.Residual(), *evidence_for(honest(500))) for _ in range(16)]
    assert sum(r.beat_baseline for r in results) < sum(r.aurc < r.baseline_aurc for r in results)
    assert all(
        r.beat_baseline == (r.cross_aurc < r.cross_baseline_aurc - 2 * r.standard_error) for r in results
    )


def test_another_objective():
    calls = []
    trainer = ts.SeleTrainer(
        epochs=2, weight_decay=0, objective=lambda s, y: calls.append(len(s)) or (s - y).square().mean()
    )
    trainer.fit(heads.Residual(), *evidence_for(telling(100)))
    assert calls == [80, 80]


def test_no_errors_to_learn_from():
    evidence, head = evidence_for(telling(100))[0], heads.Residual()
    with pytest.warns(UserWarning, match="baseline is kept"):
        result = ts.SeleTrainer().fit(head, evidence, torch.zeros(100))
    assert not result.beat_baseline and torch.equal(head(evidence), evidence.risk.log())


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Dropout(0.2), nn.Linear(4, 1))

    def forward(self, evidence):
        return self.layers(evidence.features)


@pytest.mark.parametrize("kind", [heads.Residual, Noisy])
def test_training_is_seeded_whatever_the_caller_set(kind):
    evidence, losses = evidence_for(telling(400))
    first, trainer = kind(), ts.SeleTrainer(epochs=5)
    second, state = copy.deepcopy(first), torch.get_rng_state()
    result = trainer.fit(first, evidence, losses)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(5)
    with torch.inference_mode(), torch.autocast("cpu"):
        assert trainer.fit(second, evidence[torch.arange(400)], losses.clone()) == result
    assert same_state(first.state_dict(), second.state_dict())


def test_trainer_refusals():
    evidence, losses = evidence_for(honest(20))
    with pytest.raises(ValueError, match="too few"):
        ts.SeleTrainer().fit(heads.Residual(), evidence[:2], losses[:2])
    with pytest.raises(ValueError, match="no parameter"):
        ts.SeleTrainer().fit(nn.Identity(), evidence, losses)
    with pytest.raises(ValueError, match="validation must lie"):
        ts.SeleTrainer(validation=1)
    with pytest.raises(ValueError, match="B rows throughout"):
        replace(evidence, risk=evidence.risk[:3])
