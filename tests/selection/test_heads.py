"""Each head against its formula, or on rows where only it can see the errors."""

import math
from dataclasses import replace

import pytest
import torch
from torch import nn

import torchsets as ts
from samples import distorted, draw, evidence_for, honest, keep_head, same_state, telling, votes
from torchsets import config, heads, metrics, rewards

QUICK = ts.SeleTrainer(epochs=15, weight_decay=0.1, lr=0.01)


def norm_score(z, p):
    z = [x for x in z if x > -math.inf]
    centered = [x - sum(z) / len(z) for x in z]
    return -max(centered) / sum(abs(x) ** p for x in centered) ** (1 / p)


@pytest.mark.parametrize(
    ("head", "definition"),
    [
        (heads.PlugIn(), lambda z, p: 1 - max(p)),
        (heads.Margin(), lambda z, p: 1 - (sorted(p)[-1] - sorted(p)[-2])),
        (heads.Entropy(), lambda z, p: -sum(x * math.log(x) for x in p if x)),
        (heads.MaxLogit(), lambda z, p: -max(z)),
        (heads.MaxLogit(3), lambda z, p: norm_score(z, 3)),
    ],
)
def test_baselines(head, definition, device):
    logits = 3 * torch.randn(20, 5, device=device)
    logits[:5, 1] = -math.inf
    classifier = ts.SetClassifier(None, rewards.TopK(1), head=config.build(config.describe(head)))
    expected = list(map(definition, logits.tolist(), logits.softmax(1).tolist()))
    assert classifier(logits).uncertainty.tolist() == pytest.approx(expected, abs=1e-5)
    assert classifier([[40, 0, 0], [0, 0, 0], [1, -math.inf, -math.inf]]).uncertainty.isfinite().all()


def test_the_margin_keeps_confident_rows_apart():
    s = ts.SetClassifier(None, rewards.TopK(1), head=heads.Margin())([[40.0, 0], [30, 0]]).uncertainty
    assert 0 < s[0] < s[1]


def planted(rows, wrong):
    """Two classes whose logits say nothing about the errors, which fall where `wrong(x, predicted)`."""
    x, predicted = 50 + 5 * torch.randn(rows, 2), torch.randint(2, (rows,))
    labels = predicted ^ wrong((x - 50) / 5, predicted).long()
    return ts.Outputs(logits=torch.eye(2)[predicted] * 2, labels=labels, features=x)


def by_side(x, predicted):
    return x[:, 0] * (2 * predicted - 1) > 0.5


def by_ring(x, predicted):
    return (x.square().sum(1) > 1.5) ^ predicted.bool()


@pytest.mark.parametrize(
    ("head", "wrong", "solved"),
    [(heads.Linear, by_side, True), (heads.Linear, by_ring, False), (heads.Quadratic, by_ring, True)],
)
def test_a_function_for_each_predicted_class(head, wrong, solved, device):
    (evidence, losses), (new, new_losses) = (evidence_for(planted(1500, wrong)) for _ in range(2))
    head, fresh = head(), head()
    QUICK.fit(head, evidence.to(device), losses)
    assert (metrics.excess_aurc(head(new.to(device)), new_losses) < 0.01) == solved
    fresh.load_state_dict(head.state_dict())
    torch.testing.assert_close(fresh.half()(new), head(new.to(device)).cpu())


def test_per_class_heads_without_features_and_with_too_many():
    classifier = ts.SetClassifier(None, rewards.TopK(2), head=heads.Quadratic(), trainer=QUICK).fit(
        honest(300)
    )
    assert classifier.head.weight.shape == (6, 27)
    evidence, losses = evidence_for(telling(50))
    with pytest.raises(ValueError, match="above the limit"):
        QUICK.fit(heads.Quadratic(), replace(evidence, features=torch.randn(50, 2048)), losses)
    with pytest.raises(ts.NotCalibratedError, match="not trained"):
        heads.Linear()(evidence)


@pytest.mark.parametrize("residual", [False, True])
def test_any_module_on_features(residual):
    module, rows = nn.Linear(4, 1), telling(1500)
    head = heads.FromFeatures(module, residual=residual)
    evidence = evidence_for(rows)[0]
    torch.testing.assert_close(head(evidence), module(rows.features)[:, 0] + residual * evidence.risk.log())
    trainer = ts.SeleTrainer(lr=0.03, weight_decay=0.1)
    assert ts.SetClassifier(None, rewards.TopK(1), head=head, trainer=trainer).fit(rows).summary.head_kept
    assert module.weight[0].abs().argmax() == 0
    with pytest.raises(ValueError, match="got no features"):
        head(replace(evidence, features=None))


def clustered(rows, centers):
    """The features show the true class by its cluster. The logits are right by chance, 60% of the time."""
    labels = torch.randint(len(centers), (rows,))
    predicted = torch.where(torch.rand(rows) < 0.6, labels, torch.randint(len(centers), (rows,)))
    features = centers[labels] + 0.5 * torch.randn(rows, centers.shape[1])
    return ts.Outputs(
        logits=torch.randn(rows, len(centers)) + 8 * torch.eye(len(centers))[predicted],
        labels=labels,
        features=features,
    )


@pytest.mark.parametrize("width", [16, 1100])
def test_neighbours_tell_what_nothing_else_can(width, device):
    centers = torch.randn(30, width)
    heldout, test = clustered(900, centers), clustered(1000, centers)
    near, alone = (
        ts.SetClassifier(
            nn.PReLU().to(device),
            rewards.TopK(1),
            head=heads.Residual(memory=memory),
            features="",
            trainer=QUICK,
        )
        for memory in (500, 0)
    )
    assert near.fit(heldout).evaluate(test).aurc < 0.12 and alone.fit(heldout).evaluate(test).aurc > 0.25
    assert len(near.head.neighbors.points) == 500 and len(alone.head.neighbors.points) == 0
    fresh = heads.Residual(memory=500)
    fresh.load_state_dict(near.head.state_dict())
    assert same_state(fresh.to(device).state_dict(), near.head.state_dict())


def test_a_row_is_never_its_own_neighbour_nor_are_its_twins():
    # With honest probabilities there is nothing to learn, but a twin's label would give the error away.
    rows = honest(1000)[torch.arange(1000).repeat(3)]
    evidence, losses = evidence_for(rows)
    leaky = QUICK.fit(heads.Residual(), evidence, losses, labels=rows.labels)
    sound = QUICK.fit(
        heads.Residual(), evidence, losses, labels=rows.labels, units=torch.arange(1000).repeat(3)
    )
    assert leaky.aurc < 0.6 * leaky.baseline_aurc and sound.aurc > 0.8 * sound.baseline_aurc


@pytest.mark.parametrize("head", [heads.Residual, heads.Quadratic])
def test_equal_rows_stay_tied_in_any_batch(head):
    probs = votes(600, 4, 5)
    evidence, losses = evidence_for(
        rows := ts.Outputs(logits=probs.log(), labels=draw(probs.roll(1, 1) + 0.1))
    )
    head = head()
    assert QUICK.fit(head, evidence, losses, labels=rows.labels).beat_baseline
    whole = head(evidence)
    assert torch.equal(torch.cat([head(evidence[part]) for part in torch.arange(600).split(7)]), whole)
    assert len(whole.unique()) <= len(probs.unique(dim=0))


def test_features_from_several_layers():
    model = nn.Sequential(
        nn.Conv2d(3, 4, 1), nn.Flatten(2), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(24, 5)
    )
    x = torch.randn(7, 3, 2, 3)
    features = ts.SetClassifier(model, rewards.TopK(1), features=["1", "2", "4"]).collect([x]).features
    torch.testing.assert_close(
        features, torch.cat([model[0](x).mean((2, 3)), model[:2](x).mean(1), model[:4](x)], 1)
    )
    assert not any(layer._forward_pre_hooks for layer in model)
    for features, message in [([], "a list of names"), (["1", "fc"], "'fc' is not a layer")]:
        with pytest.raises((ValueError, TypeError), match=message):
            ts.SetClassifier(model, rewards.TopK(1), features=features)


@pytest.mark.parametrize(
    "rule, loss",
    [(rewards.TopK(1), None), (rewards.FBeta(1), None), (rewards.TopK(2), None), (rewards.TopK(3), "top1")],
)
def test_the_stacked_head_serves_any_rule_and_loss(rule, loss):
    classifier = ts.SetClassifier(None, rule, loss=loss, head=heads.Stacked(), trainer=QUICK)
    new = distorted(2000, informed=True)
    found = classifier.fit(distorted(1500, informed=True)).evaluate(new)
    assert found.summary.head_kept and found.aurc < 0.85 * found.baseline_aurc
    parts = [
        ts.Outputs(logits=z, features=x)
        for z, x in zip(new.logits.split(333), new.features.split(333), strict=True)
    ]
    assert torch.equal(
        torch.cat([classifier(part).uncertainty for part in parts]), classifier(new).uncertainty
    )


def test_the_stacked_head_without_labels_with_masks_and_with_many_labels(device):
    (evidence, losses), (new, new_losses) = (evidence_for(telling(1500)) for _ in range(2))
    head = heads.Stacked()
    assert QUICK.fit(head, evidence.to(device), losses).beat_baseline
    assert metrics.aurc(head(new.to(device)), new_losses) < 0.7 * metrics.aurc(new.risk, new_losses)
    probs = votes(600)
    tags = ts.Outputs(logits=torch.randn(600, 6), labels=torch.rand(600, 6) < 0.2)
    for rows, rule, outputs in [
        (ts.Outputs(probs=probs, labels=draw(probs + 0.05)), rewards.Mass(0.99), "probs"),
        (tags, ts.multilabel.FMeasure(), "multilabel"),
    ]:
        classifier = ts.SetClassifier(None, rule, head=heads.Stacked(), outputs=outputs, trainer=QUICK)
        keep_head(classifier.fit(rows))
        assert classifier(rows).uncertainty.isfinite().all()


def test_every_row_is_judged_by_a_head_that_was_not_trained_on_it():
    judged = []

    class Witness(heads.Head):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(()))

        def prepare(self, evidence, generator):
            self.rows = evidence.features[:, 1]

        def forward(self, evidence):
            is_known = torch.isin(evidence.features[:, 1], self.rows)
            assert is_known.all() if self.training else not is_known.any()
            judged.extend([] if self.training else evidence.features[:, 1].tolist())
            return self.weight * evidence.features[:, 0]

    evidence, losses = evidence_for(telling(500))
    result = QUICK.fit(Witness(), evidence, losses)
    assert set(judged) == set(evidence.features[:, 1].tolist()) and result.folds == 5
    assert result.cross_baseline_aurc == pytest.approx(float(metrics.aurc(evidence.risk, losses)), rel=0.03)


@pytest.mark.slow
def test_the_stacked_head_is_seldom_kept_where_nothing_can_beat_the_plug_in_risk():
    rows = [honest(600) for _ in range(10)]
    assert sum(QUICK.fit(heads.Stacked(), *evidence_for(x), labels=x.labels).beat_baseline for x in rows) <= 1
