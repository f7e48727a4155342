"""A risk is certified unless the user says otherwise, and it is that of the answer which is given."""

import re

import pytest
import torch

import torchsets as ts
from samples import all_sets, draw, honest
from torchsets import multilabel, rewards
from torchsets.selection._losses import loss_of

TREE = ts.Taxonomy.from_blocks([0, 0, 0, 1, 1, 1])
COSTS = 1 - torch.eye(6) + 7 * (torch.arange(6) == 0)[:, None] * (1 - torch.eye(6))


def test_delta_has_a_default_only_for_a_risk():
    assert (ts.Selector(risk=0.1).delta, ts.Selector(risk=0.1, delta=None).delta) == (0.05, None)
    assert ts.Selector(cost=0.1).delta is ts.Selector(risk=0.1, true_risk=True).delta is None
    assert repr(ts.Selector(cost=0.1)) == "Selector(cost=0.1)"
    assert repr(ts.Selector(risk=0.1, delta=None)) == "Selector(risk=0.1, delta=None)"
    assert ts.config.build({"type": "Selector", "risk": 0.1, "delta": "none"}).delta is None


def test_a_stored_plain_threshold_keeps_its_setting(tmp_path):
    def build(**options):
        return ts.SetClassifier(None, rewards.TopK(1), selector=ts.Selector(risk=0.3, **options))

    plain, loaded = build(delta=None).fit(honest(500)), build()
    loaded.load_state_dict(plain.state_dict())
    ts.save(plain, tmp_path / "p")
    for one in (loaded, ts.load(tmp_path / "p")):
        assert one.summary == plain.summary and one.summary.risk is None
    with pytest.raises(ValueError, match="delta was None"):
        build(delta=0.05).load_state_dict(plain.state_dict())


class Own(rewards.Reward):
    def payoffs(self, members):
        return members - 0.1 * members.sum(1, keepdim=True) ** 2


@pytest.mark.parametrize(
    "reward",
    [
        rewards.FBeta(1),
        rewards.Linear(0.2),
        rewards.Proportional(0.4),
        rewards.Additive(lambda m: 0.3 * m**2, weights=[1, 2, 1, 1, 3, 1]),
        rewards.IndifferenceZone(2),
        rewards.CostMatrix(COSTS),
        rewards.Composite(TREE, 0.6, 0.9),
        rewards.Hierarchical(TREE, 0.7, 0.3),
        rewards.Node(TREE, lambda m: 2 / m),
        rewards.TreeDiscounted(TREE, 0.9, 0.8),
        rewards.BlockAdditive(TREE, lambda k, j, o: 0.1 * j + 0.3 * o),
        rewards.Discounted(0.5),
        Own(),
    ],
    ids=lambda reward: type(reward).__name__,
)
def test_the_largest_loss_bounds_that_of_every_set(reward):
    loss, probs = loss_of(reward, None, False), (torch.randn(3000, 6) * 3 * torch.rand(3000, 1)).softmax(1)
    assert loss.by_class(reward(probs), probs, {}).max() <= loss.largest(6, own_sets=True)
    any_set = loss.by_class(all_sets(6)[0], probs[:64], {})
    assert any_set[any_set.isfinite()].max() <= loss.largest(6, own_sets=False) <= 3 * any_set.max()


@pytest.mark.parametrize(
    "reward",
    [
        multilabel.Hamming(),
        multilabel.FMeasure(),
        multilabel.Additive(lambda m: 0.3 * m),
        multilabel.Multiplicative(lambda m: 2 - m / 4),
    ],
)
def test_the_largest_loss_of_several_labels(reward):
    loss, sets = loss_of(reward, None, True), all_sets(4)[0]
    found = loss.observed(sets.repeat(16, 1), None, sets.repeat_interleave(16, 0), {})
    assert found.max() <= loss.largest(4, own_sets=False) <= 1.5 * found.max()


def test_a_certificate_takes_the_largest_loss_from_its_reward(tmp_path):
    def fitted(**options):
        selector = ts.Selector(risk=0.5, **options)
        return ts.SetClassifier(None, rewards.CostMatrix(COSTS), selector=selector).fit(rows)

    rows = honest(6000)
    ts.save(fitted(), tmp_path / "p")
    found = ts.load(tmp_path / "p")
    assert found.selector.threshold == fitted(max_loss=8).selector.threshold and found.summary.risk == 0.5
    assert found.evaluate(honest(20000)).verdict == "kept"
    assert not ts.Monitor(found).update(honest(2000)).alarm


def test_top1_is_the_error_of_a_cost_matrixs_answer():
    rule, new = rewards.CostMatrix(COSTS), honest(30000)
    classifier = ts.SetClassifier(None, rule, selector=ts.Selector(risk=0.3), loss="top1").fit(honest(8000))
    prediction = classifier(new)
    wrong = (prediction.mask.byte().argmax(1) != new.labels)[prediction.accepted].double().mean()
    assert classifier.evaluate(new).risk == pytest.approx(wrong) and 0.2 < wrong < 0.3
    assert (prediction.mask.byte().argmax(1) != new.logits.argmax(1))[prediction.accepted].any()


def test_what_a_failed_certificate_advises_is_true():
    def calibrated(risk, rows):
        s = torch.arange(rows) / rows
        return ts.Selector(risk=risk).calibrate(s, torch.arange(rows) % 25 == 24)

    with pytest.warns(UserWarning, match="They can certify risk") as caught:
        calibrated(0.05, 300)
    risk, rows = re.search(
        r"certify risk=([\d.]+)\. .* about (\d+) such rows", str(caught[0].message)
    ).groups()
    assert calibrated(float(risk), 300)([0.0]) and calibrated(0.05, 2 * int(rows))([0.0]) and int(rows) < 5000


def test_the_default_is_seldom_exceeded():
    exceeded = 0
    for _ in range(100):
        s = torch.rand(1000) / 2
        theta = ts.Selector(risk=0.15).calibrate(s, draw(torch.column_stack([1 - s, s]))).threshold
        exceeded += theta / 2 > 0.15
    assert exceeded <= 8
