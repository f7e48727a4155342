import math

import pytest
import torch

from torchsets import Taxonomy, rewards, scores

P = torch.tensor([[0.23, 0.10, 0.07, 0.22, 0.20, 0.18]], dtype=torch.float64)
HALVES = Taxonomy.from_blocks([0, 0, 0, 1, 1, 1])
SAME_COSTS = [23 / 60, 0.10, 0.07, 0.55, 0.20, 0.18]
FREE_WITHIN = [23 / 60, 1 / 6, 7 / 60, 0.55, 0.50, 0.45]


def members(rule, row):
    return rule([row])[0].nonzero()[:, 0].tolist()


@pytest.mark.parametrize(
    ("build", "critical"),
    [
        (rewards.Proportional, [math.inf, 0.10, 0.07, 0.22, 0.20, 0.18]),
        (lambda c: rewards.Composite(HALVES, within=c, outside=c), SAME_COSTS),
        (lambda c: rewards.Composite(HALVES, within=0, outside=c), FREE_WITHIN),
    ],
)
def test_worked_example(build, critical):
    for cost in [min(c, 100) + side for c in critical for side in (-1e-9, 1e-9)]:
        assert build(cost)(P)[0].tolist() == [cost <= c for c in critical]


@pytest.mark.parametrize(("ratio", "critical"), [(1, SAME_COSTS), (0, FREE_WITHIN)])
def test_worked_example_as_scores(ratio, critical):
    assert scores.Composite(HALVES, ratio)(P)[0].tolist() == pytest.approx(critical, abs=1e-12)


@pytest.mark.parametrize(
    ("g", "row", "size"),
    [
        ([0, 1, 0, 0.5], [0.8, 0.1, 0.1], 1),
        ([0, 1, 0, 0.5], [0.4, 0.35, 0.25], 3),
        ([0, 1, 0.625, 0.5], [0.52, 0.25, 0.23], 1),
        ([0, 1, 0.625, 0.5], [0.48, 0.27, 0.25], 3),
    ],
)
def test_the_objective_can_dip_and_rise(g, row, size):
    assert members(rewards.Multiplicative(g), row) == list(range(size))


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (rewards.TopK(2), [0, 1]),
        (rewards.Additive(lambda m: m / 4), [0, 1, 2, 3]),
        (rewards.FBeta(0), [0, 1, 2, 3]),
        (rewards.Linear(0.25), [0, 1, 2, 3]),
        (rewards.Linear(0.26), []),
        (rewards.Proportional(0.26), [0]),
        (rewards.Reject(0.25), [0, 1, 2, 3]),
        (rewards.Reject(0.24), [0]),
        (rewards.Relative(1), [0, 1, 2, 3]),
        (rewards.Mass(0.5), [0, 1]),
        (rewards.IndifferenceZone(1), [0]),
        (rewards.IndifferenceZone(1.01), [3]),
        (rewards.CostMatrix(1 - torch.eye(4)), [0]),
        (rewards.Composite(Taxonomy.from_blocks([1, 0, 0, 1]), 1, 0.5), [0, 1]),
        (rewards.Hierarchical(Taxonomy.from_blocks([0, 1, 1, 0]), 0.5, 0.2), [0, 3]),
    ],
)
def test_ties_on_a_uniform_row(rule, expected):
    assert members(rule, [0.25] * 4) == expected


def test_zeros_tie_with_the_size_before_them():
    probs = torch.nn.functional.pad(torch.randn(200, 13).softmax(1), (0, 24))
    assert rewards.FBeta(math.inf)(probs).all()


def test_the_best_block_need_not_hold_the_top_class():
    assert members(rewards.Hierarchical(Taxonomy.from_blocks([0, 1, 1]), 0.8, 0.3), [0.4, 0.3, 0.3]) == [1, 2]


def test_a_mass_of_one():
    assert members(rewards.Mass(1), [0, 1, 0]) == [1]
    assert members(rewards.Mass(1), [0.333, 0.333, 0.333]) == [0, 1, 2]


def test_g_is_tabulated_once():
    calls = []
    rule = rewards.Additive(lambda m: calls.append(m) or 0.1 * m)
    rule.expected_reward(rule(P), P)
    assert [sizes.tolist() for sizes in calls] == [list(range(7))]


def test_a_table_is_copied():
    table = torch.tensor([5.0, 1, 0.5], dtype=torch.float64)
    rewards.Multiplicative(table)
    assert table[0] == 5


@pytest.mark.parametrize("kind", [rewards.Linear, rewards.Proportional])
def test_a_cost_per_row(kind):
    costs, probs = [0.05, 0.19, 0.5], P.expand(3, 6)
    sets = kind(0.1)(probs, cost=costs)
    values = kind(0.1).expected_reward(sets, probs, cost=costs)
    for row, cost in enumerate(costs):
        assert torch.equal(sets[row], kind(cost)(P)[0])
        assert values[row] == kind(cost).expected_reward(sets[row, None], P)


def test_own_reward_with_values_per_row():
    class Charged(rewards.Reward):
        per_row = ("cost",)

        def payoffs(self, members, cost):
            return members - cost[:, None] * members.sum(1, keepdim=True)

    cost, probs = torch.tensor([0.05, 0.19, 1.5], dtype=torch.float64), P.expand(3, 6)
    assert torch.equal(Charged()(probs, cost=cost), rewards.Linear(0)(probs, cost=cost))
    assert Charged().best_payoffs(probs, cost=cost).tolist() == [[0.95] * 6, [0.81] * 6, [0] * 6]
    with pytest.raises(ValueError, match="limited to 12 classes; got 13"):
        Charged()(torch.eye(13), cost=torch.ones(13))


def test_own_reward_that_is_undefined_for_a_set():
    class Precision(rewards.Reward):
        def payoffs(self, members):
            return members / members.sum(1, keepdim=True)

    with pytest.raises(ValueError, match=r"NaN for the set \[\]"):
        Precision()(P)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rewards.Linear(-0.1), "cost must lie in"),
        (lambda: rewards.Proportional(math.nan), "cost must lie in"),
        (lambda: rewards.Linear("0.1"), "cost must be a number"),
        (lambda: rewards.Linear(0.1)(P, cost=[0.1, 0.2]), r"cost must hold one value .* \[1\]; got \[2\]"),
        (lambda: rewards.Linear(0.1)(P, cost=[-1]), "cost must not be negative"),
        (lambda: rewards.TopK(0), "k must be at least 1"),
        (lambda: rewards.TopK(1.5), "k must be an integer"),
        (lambda: rewards.TopK(7)(P), "6; got 7"),
        (lambda: rewards.FBeta(-1), "beta must lie in"),
        (lambda: rewards.Reject(1.1), "r must lie in"),
        (lambda: rewards.Relative(1.1), "rho must lie in"),
        (lambda: rewards.Mass(90), "mass must lie in"),
        (lambda: rewards.Mass(0.9)(P.log()), "logits"),
        (lambda: rewards.Utility(0.6, 1.6), r"b must lie in \[0, 0.6\]"),
        (lambda: rewards.IndifferenceZone(-1), "r must lie in"),
        (lambda: rewards.CostMatrix([[0, 1, 2], [1, 0, 2]]), r"got \[2, 3\]"),
        (lambda: rewards.CostMatrix([[0, 1], [math.inf, 0]]), "costs must be finite, but row 1"),
        (lambda: rewards.CostMatrix([[0, 1], [1, 0]])(P), "got 6 classes, but costs has 2"),
        (lambda: rewards.Additive([0, 1, 2], [1, 1, 1]), "got 3 classes, but g"),
        (lambda: rewards.Additive([0, 1, 2])(P), "got 6 classes, but g, with 3 values .* has 2"),
        (lambda: rewards.Additive([0, math.nan, 2]), r"g\(1\) = nan"),
        (lambda: rewards.Additive([math.inf] * 3), "finite for some size"),
        (lambda: rewards.Additive(0.1), "N\\+1 values"),
        (lambda: rewards.Multiplicative([0, 1, -1]), r"g\(2\) = -1"),
        (lambda: rewards.Multiplicative(lambda m: 1 - m)(P), r"g\(2\) = -1"),
        (lambda: rewards.Multiplicative(lambda m: m, [1, -1]), "weights must not be negative"),
        (lambda: rewards.Additive(lambda m: m, [1, 1])(P), "got 6 classes, but weights has 2"),
        (lambda: rewards.Composite([0, 0, 1], 0, 1), "must be a Taxonomy"),
        (lambda: rewards.Composite(HALVES, 0, 1)(torch.eye(4)), "got 4 classes, but the taxonomy has 6"),
        (lambda: rewards.Hierarchical(HALVES, 0.5, 0.2).reward(torch.eye(4), range(4)), "got 4 classes"),
        (lambda: rewards.Hierarchical(HALVES, -1, 0), "r1 must lie in"),
        (lambda: rewards.TopK(1).reward(P, [0]), "mask must be boolean"),
        (lambda: rewards.TopK(1).expected_reward(torch.eye(6), P), r"shape \[1, 6\], got \[6, 6\]"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
