"""The built-in stages alone."""

import math

import pytest
import torch
from torch.nn import functional as F

import torchsets as ts
from samples import distorted, draw, honest, same_state, votes
from torchsets import stages
from torchsets.stages._stacked import Expert, Scaler
from torchsets.stages._stage import Examples, better_weights, cross_fitted

each_stage = pytest.mark.parametrize("kind", [stages.Affine, stages.Stacked])


def entropy(logits, rows):
    return float(F.cross_entropy(logits, rows.labels.to(logits.device)))


@each_stage
def test_a_stage_undoes_a_distortion(kind, device):
    rows, new = distorted(3000), distorted(5000)
    stage = kind().fit(rows.logits.to(device), rows.labels.to(device))
    best = entropy((new.logits - torch.linspace(-3, 3, 6)) / 3, new)
    assert entropy(stage(new.logits.to(device)), new) < best + 0.02 < entropy(new.logits / 3, new) - 0.05


@each_stage
@pytest.mark.parametrize(
    "rows", [distorted(99), honest(2000), honest(300, 100)], ids=["few", "honest", "wide"]
)
def test_with_nothing_to_learn_a_stage_changes_nothing(kind, rows):
    assert torch.equal(kind().fit(rows.logits, rows.labels)(rows.logits), rows.logits)


@each_stage
def test_few_units_are_few_rows(kind):
    rows = distorted(1000)
    stage = kind().fit(rows.logits, rows.labels, units=torch.arange(1000) % 50)
    assert torch.equal(stage(rows.logits), rows.logits)


def test_a_class_without_rows_keeps_the_models_probability():
    logits = 2 * torch.randn(6000, 6)
    logits[:, 5] -= 12
    labels = draw((logits + torch.tensor([2.0, 0, 0, 0, 0, -99])).softmax(1))
    stage, new = stages.Stacked().fit(logits, labels), 2 * torch.randn(100, 6)
    found = stage(new).softmax(1)
    torch.testing.assert_close(found[:, 5], stage._rescaled(new).exp()[:, 5])
    assert found[:, 5].mean() == pytest.approx(1 / 6, abs=0.06)
    assert stage(logits).softmax(1)[:, 0].mean() == pytest.approx(
        float((labels == 0).float().mean()), abs=0.01
    )


@each_stage
def test_half_the_classes_absent_do_not_lose_their_sets(kind):
    rows, new = honest(6000, 10), honest(3000, 10)
    stage = kind().fit(rows.logits[rows.labels < 5], rows.labels[rows.labels < 5])
    absent = new.labels >= 5
    covered = stage(new.logits).softmax(1)[absent].gather(1, new.labels[absent, None]) > 0.05
    assert covered.float().mean() > 0.8


@each_stage
def test_a_masked_class_stays_masked_and_zeros_make_no_nan(kind):
    probs = votes(3000)
    labels = draw(probs**0.3 * torch.linspace(1, 5, 6) + 0.02)
    found = kind().fit(probs.log(), labels)(probs.log())
    assert not torch.equal(found, probs.log()) and torch.equal(found.isneginf(), probs == 0)
    assert not found.isnan().any()
    rows = distorted(2000)
    logits = torch.cat([rows.logits, torch.full((2000, 1), -1e9)], 1)
    found = kind().fit(logits, rows.labels)(logits)
    assert (found.softmax(1)[:, 6] == 0).all() and entropy(found, rows) < entropy(rows.logits / 3, rows)


@each_stage
@pytest.mark.parametrize("classes, factor", [(2, 1), (6, 100), (6, 0.01)])
def test_two_classes_and_any_scale(kind, classes, factor):
    rows, new = distorted(2000, classes), distorted(3000, classes)
    found = kind().fit(factor * rows.logits, rows.labels)(factor * new.logits)
    assert entropy(found, new) < entropy(new.logits / 3, new) - 0.04


@each_stage
def test_constant_and_flawless_rows_stay_finite(kind):
    labels = torch.arange(600) % 3
    for logits in (torch.zeros(600, 3), 0.5 * F.one_hot(labels).float()):
        assert kind().fit(logits, labels, torch.ones(600, 2))(logits, torch.ones(600, 2)).isfinite().all()


@each_stage
def test_a_row_gets_the_same_bits_in_any_batch_and_fits_repeat(kind):
    rows = distorted(1000, informed=True)
    state = torch.get_rng_state()
    with torch.inference_mode():
        stage = kind().fit(rows.logits, rows.labels, rows.features)
    assert same_state(stage.state_dict(), kind().fit(rows.logits, rows.labels, rows.features).state_dict())
    assert torch.equal(state, torch.get_rng_state())
    parts = [stage(z, x) for z, x in zip(rows.logits.split(37), rows.features.split(37), strict=True)]
    assert torch.equal(torch.cat(parts), stage(rows.logits, rows.features))


def test_features_and_views_are_further_experts():
    rows, new = distorted(3000, informed=True), distorted(3000, informed=True)
    plain = entropy(stages.Stacked().fit(rows.logits, rows.labels)(new.logits), new)
    stage = stages.Stacked().fit(rows.logits, rows.labels, rows.features)
    assert entropy(stage(new.logits, new.features), new) < plain - 0.25
    with pytest.raises(ValueError, match="fitted on 6 features a row, got 0"):
        stage(new.logits)
    views = [torch.stack([x.features, torch.randn_like(x.features)], 1) for x in (rows, new)]
    stage = stages.Stacked().fit(rows.logits, rows.labels, view_logits=views[0])
    assert entropy(stage(new.logits, None, views[1]), new) < plain - 0.25
    with pytest.raises(ValueError, match="fitted on 2 views, got 0"):
        stage(new.logits)


def test_a_small_memory_keeps_the_rare_classes():
    logits = torch.randn(2000, 4)
    labels = draw((logits + torch.tensor([3.0, 0, 0, -2])).softmax(1))
    counts = stages.Stacked(memory=200).fit(logits, labels).panel.of_logits.labels.bincount()
    assert counts.sum() == 200 and counts[3] == (labels == 3).sum() < 50


def test_very_wide_features_keep_their_cosines():
    x, scaler = torch.randn(50, 5000).sign() * torch.randn(1, 5000).abs(), Scaler(False)
    x[1] = torch.where(torch.rand(5000) < 0.8, x[0], -x[0])
    scaler.fit(x)
    found = scaler(x)
    assert found.shape == (50, 2048)
    torch.testing.assert_close(found @ found.T, F.normalize(x) @ F.normalize(x).T, atol=0.12, rtol=0)


@each_stage
def test_cross_fitted_logits_are_as_good_as_new_ones_and_no_better(kind):
    """Each unit has three equal rows, so a fold that split one would give its label away."""
    rows, new = distorted(600, informed=True), distorted(5000, informed=True)
    examples = Examples(rows.logits, rows.labels, rows.features, None, torch.arange(600))[
        torch.arange(1800) % 600
    ]
    stage = kind()
    found = entropy(cross_fitted(stage, examples), examples)
    assert found == pytest.approx(entropy(stage(new.logits, new.features), new), abs=0.1)


def test_an_expert_is_its_definition():
    x, labels, new = torch.randn(60, 4).double(), torch.arange(60) % 3, torch.randn(5, 4).double()
    x += labels[:, None]
    expert = Expert()
    expert.fit(x, labels, torch.arange(60), 3, 1000)
    means = torch.stack([x[labels == c].mean(0) for c in range(3)])
    within, between = (torch.cov(z.T, correction=0) for z in (x - means[labels], means[labels]))
    level = (0.1 * within.trace() + 1e-3 * between.trace()) / 4
    inverse = (0.9 * within + level * torch.eye(4)).inverse()

    def cosine(a, b):
        a, b = a - x.mean(0), b - x.mean(0)
        return (a @ inverse @ b + 4) / ((a @ inverse @ a + 4) * (b @ inverse @ b + 4)).sqrt()

    for row, found in zip(new, expert(new), strict=True):
        expected = [
            [-(row - means[c]) @ inverse @ (row - means[c]) / 2]
            + [math.log(sum((beta * cosine(row, p)).exp() for p in x[labels == c])) for beta in (8, 24)]
            for c in range(3)
        ]
        torch.testing.assert_close(found.log_softmax(0), torch.tensor(expected).double().log_softmax(0))


def test_the_weights_are_those_of_least_cross_entropy():
    terms = torch.randn(4000, 5, 3) * torch.tensor([1, 10, 0.1])
    labels = draw((terms @ torch.tensor([1, 0.1, -5.0])).softmax(1))
    found, gain = better_weights(terms.clone(), labels, torch.zeros(4000, 5), 4000)
    loss = F.cross_entropy(terms @ found.requires_grad_(), labels)
    loss.backward()
    assert (found.grad / torch.tensor([1, 10, 0.1])).abs().max() < 2e-3
    assert gain == pytest.approx(math.log(5) - loss.item(), abs=1e-4)


@each_stage
def test_bad_input_is_refused(kind):
    rows = distorted(200)
    with pytest.raises(ts.NotCalibratedError, match="not fitted"):
        kind()(rows.logits)
    with pytest.raises(ValueError, match="features"):
        kind().fit(rows.logits, rows.labels, torch.full((200, 2), math.nan))
    with pytest.raises(ValueError, match="label"):
        kind().fit(rows.logits, rows.labels + 6)
    with pytest.raises(ValueError, match="stage's training data"):
        kind().fit(rows.logits, rows.labels)(torch.zeros(1, 5))
