"""The choice of a cost, against forming every set at every cost."""

import math
from fractions import Fraction

import pytest
import torch

import torchsets as ts
from samples import draw, votes
from torchsets import rewards, scores

BLOCKS = [0, 1, 0, 2, 1, 0]
TAXONOMY = ts.Taxonomy.from_blocks(BLOCKS)
PRIORS = [0.5, 0.25, 0.125, 0.0625, 0.03125, 0.03125]
CRITERIA = {
    "only_class": lambda s, y: s == {y},
    "only_block": lambda s, y: y in s and {BLOCKS[i] for i in s} == {BLOCKS[y]},
    "has_class": lambda s, y: y in s,
    "has_block": lambda s, y: BLOCKS[y] in {BLOCKS[i] for i in s},
}


@pytest.mark.parametrize("criterion", CRITERIA)
@pytest.mark.parametrize("weighting", ["sample", "class", "rarity"])
def test_against_every_set(criterion, weighting):
    probs = votes(40, dtype=torch.float64)
    labels = draw(probs).clamp(max=4).tolist()  # The last class has no rows.
    critical = scores.Composite(TAXONOMY, 0.5)(probs)
    curve = ts.CostCurve(critical, labels, criterion, taxonomy=TAXONOMY, weighting=weighting, priors=PRIORS)
    shares = {"sample": labels.count, "class": lambda y: 1, "rarity": lambda y: 1 / Fraction(PRIORS[y])}
    weights = [Fraction(shares[weighting](y), labels.count(y)) for y in labels]

    def failure(cost):
        sets = [{i for i in range(6) if row[i] >= cost} for row in critical.tolist()]
        return sum(
            w for w, s, y in zip(weights, sets, labels, strict=True) if not CRITERIA[criterion](s, y)
        ) / sum(weights)

    rates = {cost: failure(cost) for cost in sorted({*critical.flatten().tolist(), 1e9, math.inf})}
    assert curve.failure_rate(list(rates)).tolist() == list(map(float, rates.values()))
    best = curve.best_cost()
    assert best.failure_rate == float(min(rates.values())) == failure(best.cost).__float__()
    assert best.low < best.cost <= best.high and failure(best.high) == failure(best.cost)
    assert best.low == -math.inf or failure(best.low) > failure(best.cost)
    for delta in ("0", "0.05", "0.3", "0.65", "0.9"):
        if met := [cost for cost, rate in rates.items() if rate <= Fraction(delta)]:
            assert curve.largest_cost(float(delta)) == max(met)
        else:
            with pytest.raises(ValueError, match="no cost has"):
                curve.largest_cost(float(delta))


def test_the_chosen_cost_serves_the_reward():
    probs = (2 * torch.randn(200, 6)).double().softmax(1)
    labels = draw(probs)
    best = ts.CostCurve(scores.Composite(TAXONOMY, 2)(probs), labels, "only_class").best_cost()
    sets = rewards.Composite(TAXONOMY, 2 * best.cost, best.cost)(probs)
    assert (sets != torch.eye(6)[labels]).any(1).sum() == round(200 * best.failure_rate)


def test_a_rate_that_is_met_exactly():
    curve = ts.CostCurve([[k, 0] for k in range(1, 101)], [0] * 100, "has_class")
    assert curve.largest_cost(0.29) == 30 and curve.largest_cost(0.289) == 29


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"criterion": "R1"}, "criterion must be one of"),
        ({"criterion": "has_block"}, "must be a Taxonomy"),
        ({"criterion": "has_block", "taxonomy": TAXONOMY}, "got 2 classes"),
        ({"weighting": "rarity"}, "needs priors"),
        ({"weighting": "rarity", "priors": [1, 0]}, "above 0"),
        ({"weighting": "bird"}, "weighting must be"),
        ({"scores": [[math.nan, 0]]}, "no NaN"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ts.CostCurve(**{"scores": [[1, 0]], "labels": [0], "criterion": "has_class"} | arguments)
