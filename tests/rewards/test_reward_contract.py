"""Every reward against its definition, written out slowly, and against a search over all 2^N sets."""
# ruff: noqa: E501

import inspect
import itertools
import math
import random

import pytest
import torch

from samples import all_sets, votes
from torchsets import Taxonomy, rewards


class Case:
    """Random parameters for N classes. Tables are neither monotone nor convex, and have ties and zeros."""

    def __init__(self, seed):
        pick = random.Random(seed).choice
        self.n = n = 2 + seed % 6
        self.g = [pick([0, 0.1, 0.25, 0.3, 0.5, 0.8, 1]) for _ in range(n + 1)]
        self.d = [pick([0, 0.5, 1, 1, 2]) for _ in range(n)]
        self.a, self.b = (pick([0, 0.05, 0.1, 0.25, 0.6, 1]) for _ in range(2))
        self.k = pick(range(1, n + 1))
        self.ids = [pick([7, 2, 4, 0][: 1 + seed % 4]) for _ in range(n)]
        self.taxonomy = Taxonomy.from_blocks(self.ids)
        self.p = pick([0.2, 0.5, 1])
        self.limit = pick(range(1, n + 1))
        generator = torch.Generator().manual_seed(seed)
        # Quarters from 0 to 2, so that under BlockErrors a hit can be worth less than a miss.
        self.table = torch.randint(9, (max(self.ids) + 1, *[n + 1] * 3), generator=generator).double() / 4
        self.costs = (torch.randint(-1, 5, (n, n), generator=generator) / 2).tolist()
        # Any depth, with chains of single children, leaves at the top, and siblings that are not adjacent.
        paths = [(*(pick("xxy") for _ in range(pick(range(4)))), str(i)) for i in range(n)]
        self.tree = Taxonomy.from_paths(paths)
        prefixes = {path[:length] for path in paths for length in range(5)}
        self.nodes = {frozenset(i for i in range(n) if paths[i][: len(p)] == p) for p in prefixes}

    def counts(self, s, i):
        return self.ids[i], len(s & self.block(i)), len(s - self.block(i))

    def fewest(self, s):
        inside = [node for node in self.nodes if node <= s]
        choices = (nodes for k in range(self.n + 1) for nodes in itertools.combinations(inside, k))
        return next(len(nodes) for nodes in choices if set().union(*nodes) == s)

    def block(self, i):
        return {j for j in range(self.n) if self.ids[j] == self.ids[i]}


def composite(c, s, i):
    return (i in s) - c.a * max(len(s & c.block(i)) - 1, 0) - c.b * len(s - c.block(i))


def hierarchical(c, s, i):
    return max(s == {i}, c.a * (s == c.block(i)), c.b * (len(s) == c.n))


def errors(c, s, i):
    return (i in s) - c.table[c.ids[i], len(s & c.block(i) - {i}), len(s - c.block(i)), len(s)].item()


def discounted(c, s, i, within):
    costs = [0 if j == i else within if j in c.block(i) else 1 for j in s]
    return 1 - (sum(cost**c.p for cost in costs) / len(s)) ** (1 / c.p) if s else 0


class Own(rewards.Reward):
    """A user's reward, with nothing but its payoffs."""

    def payoffs(self, members):
        return members - 0.3 * members[:, :1] - 0.05 * members.sum(1, keepdim=True) ** 2


# One line for each reward: how to build it, and R(s, i) for the set s and the true class i.
# fmt: off
CONTRACT = {
    "Additive": (lambda c: rewards.Additive(c.g), lambda c, s, i: (i in s) - c.g[len(s)]),
    "Additive, weights": (lambda c: rewards.Additive(c.g, c.d), lambda c, s, i: c.d[i] * (i in s) - c.g[len(s)]),
    "Additive, function": (lambda c: rewards.Additive(lambda m: c.a * m**2), lambda c, s, i: (i in s) - c.a * len(s) ** 2),
    "Additive, forbidden": (lambda c: rewards.Additive(lambda m: torch.where(m > c.k, math.inf, 0)), lambda c, s, i: -math.inf if len(s) > c.k else i in s),
    "Linear": (lambda c: rewards.Linear(c.a), lambda c, s, i: (i in s) - c.a * len(s)),
    "Proportional": (lambda c: rewards.Proportional(c.a), lambda c, s, i: (i in s) - c.a * max(len(s) - 1, 0)),
    "Multiplicative": (lambda c: rewards.Multiplicative(c.g), lambda c, s, i: (i in s) * c.g[len(s)]),
    "Multiplicative, weights": (lambda c: rewards.Multiplicative(c.g, c.d), lambda c, s, i: c.d[i] * (i in s) * c.g[len(s)]),
    "Multiplicative, function": (lambda c: rewards.Multiplicative(lambda m: 1 / m), lambda c, s, i: i in s and 1 / len(s)),
    "TopK": (lambda c: rewards.TopK(c.k), lambda c, s, i: i in s and len(s) == c.k),
    "FBeta": (lambda c: rewards.FBeta(3 * c.a), lambda c, s, i: i in s and (1 + 9 * c.a**2) / (9 * c.a**2 + len(s))),
    "FBeta, recall": (lambda c: rewards.FBeta(math.inf), lambda c, s, i: i in s),
    "Reject": (lambda c: rewards.Reject(c.a), lambda c, s, i: (s == {i}) + c.a * (len(s) == c.n)),
    "Multiplicative, block weights": (lambda c: rewards.Multiplicative(c.g, c.taxonomy.per_class({k: k for k in c.ids})), lambda c, s, i: c.ids[i] * (i in s) * c.g[len(s)]),
    "FBeta, precision": (lambda c: rewards.FBeta(0), lambda c, s, i: i in s and 1 / len(s)),
    "Utility": (lambda c: rewards.Utility(1 + c.a, c.b), lambda c, s, i: i in s and (1 + c.a) / len(s) - c.b / len(s) ** 2),
    "Discounted": (lambda c: rewards.Discounted(c.p), lambda c, s, i: discounted(c, s, i, 1)),
    "IndifferenceZone": (lambda c: rewards.IndifferenceZone(3 * c.a), lambda c, s, i: (s == {i}) * (3 * c.a if i == c.n - 1 else 1)),
    "CostMatrix": (lambda c: rewards.CostMatrix(c.costs), lambda c, s, i: -c.costs[i][min(s)] if len(s) == 1 else -math.inf),
    "BlockAdditive": (lambda c: rewards.BlockAdditive(c.taxonomy, c.table[..., 0] / 4), lambda c, s, i: (i in s) - c.table[c.counts(s, i)][0].item() / 4),
    "BlockAdditive, function, max_size": (lambda c: rewards.BlockAdditive(c.taxonomy, lambda k, j, o: c.table[k, j, o, 1] - 1, c.limit), lambda c, s, i: (i in s) - c.table[c.counts(s, i)][1].item() + 1),
    "BlockMultiplicative": (lambda c: rewards.BlockMultiplicative(c.taxonomy, c.table[..., 0]), lambda c, s, i: (i in s) * c.table[c.counts(s, i)][0].item()),
    "BlockMultiplicative, function, max_size": (lambda c: rewards.BlockMultiplicative(c.taxonomy, lambda k, j, o: (1 + k).double() / j / (1 + o), c.limit), lambda c, s, i: i in s and (1 + c.ids[i]) / c.counts(s, i)[1] / (1 + c.counts(s, i)[2])),
    "BlockErrors": (lambda c: rewards.BlockErrors(c.taxonomy, c.table), errors),
    "BlockErrors, function, max_size": (lambda c: rewards.BlockErrors(c.taxonomy, lambda *counts: c.table[counts], c.limit), errors),
    "Discounted, blocks": (lambda c: rewards.Discounted(c.p, c.taxonomy, c.a), lambda c, s, i: discounted(c, s, i, c.a)),
    "Discounted, blocks, max_size": (lambda c: rewards.Discounted(c.p, c.taxonomy, c.b, c.limit), lambda c, s, i: discounted(c, s, i, c.b)),
    "Node": (lambda c: rewards.Node(c.tree, c.g), lambda c, s, i: (i in s and s in c.nodes) * c.g[len(s)]),
    "TreeDiscounted": (lambda c: rewards.TreeDiscounted(c.tree, c.a**0.25, c.b**0.25), lambda c, s, i: i in s and c.a ** ((len(s) - 1) / 4) * c.b ** ((c.fewest(s) - 1) / 4)),
    "TreeConstrained": (lambda c: rewards.TreeConstrained(c.tree, c.k, 1 + c.limit // 2), lambda c, s, i: i in s and len(s) <= c.k and c.fewest(s) <= 1 + c.limit // 2),
    "Composite": (lambda c: rewards.Composite(c.taxonomy, c.a, c.b), composite),
    "Hierarchical": (lambda c: rewards.Hierarchical(c.taxonomy, c.a, c.b), hierarchical),
    "Own": (lambda c: Own(), lambda c, s, i: (i in s) - 0.3 * (0 in s) - 0.05 * len(s) ** 2),
}
# Rules whose reward depends on the row p: how to build each, and the value of the set s.
BY_PROBABILITIES = {
    "Relative": (lambda c: rewards.Relative(c.a), lambda c, s, p: sum(p[i] - c.a * max(p) for i in s)),
    "Mass": (lambda c: rewards.Mass(0.125 + 0.75 * c.a), lambda c, s, p: sum(p[i] for i in s) >= 0.125 + 0.75 * c.a and 1 / len(s)),
}
# fmt: on


def rows_for(n):
    smooth = (2 * torch.randn(12, n, dtype=torch.float64)).softmax(1)
    uniform = torch.full((1, n), 1 / n, dtype=torch.float64)
    return torch.cat([smooth, votes(12, n, 8, torch.float64), torch.eye(n, dtype=torch.float64), uniform])


def test_every_reward_is_in_the_contract():
    concrete = {name for name in rewards.__all__ if not inspect.isabstract(getattr(rewards, name))}
    assert concrete <= CONTRACT.keys() | BY_PROBABILITIES.keys()


@pytest.mark.parametrize("name", CONTRACT)
def test_contract(name, device):
    build, definition = CONTRACT[name]
    for seed in range(24):
        case = Case(seed)
        rule, n = build(case), case.n
        masks, sets = all_sets(n, device)
        allowed = masks.sum(1) <= (getattr(rule, "max_size", None) or n)
        table = [[definition(case, s, i) for i in range(n)] for s in sets]
        table = torch.tensor(table, dtype=torch.float64, device=device)
        probs = rows_for(n).to(device)
        values = torch.where(probs[:, None] > 0, probs[:, None] * table, 0).sum(2)
        values[:, table.isinf().all(1)] = -math.inf

        for i in range(n):
            torch.testing.assert_close(rule.reward(masks, [i] * len(masks)), table[:, i].float())
        for row in (0, 12, -2):
            expected = rule.expected_reward(masks, probs[row].expand(len(masks), n))
            torch.testing.assert_close(expected, values[row], atol=1e-12, rtol=0)
        torch.testing.assert_close(rule.best_payoffs(probs).expand_as(probs)[0], table[allowed].amax(0))

        for dtype, tolerance in [(torch.float64, 1e-12), (torch.float32, 1e-5)]:
            chosen = rule(probs.to(dtype))
            assert chosen.dtype == torch.bool and chosen.device == device
            assert chosen.sum(1).max() <= masks[allowed].sum(1).max()
            attained = values[(chosen[:, None] == masks).all(2)]
            torch.testing.assert_close(attained, values[:, allowed].amax(1), atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", BY_PROBABILITIES)
def test_contract_without_a_true_class(name, device):
    build, definition = BY_PROBABILITIES[name]
    for case in map(Case, range(24)):
        rule, (masks, sets) = build(case), all_sets(case.n, device)
        assert not hasattr(rule, "reward")
        for row in rows_for(case.n).to(device):
            values = row.new_tensor([definition(case, s, row.tolist()) for s in sets])
            torch.testing.assert_close(rule.expected_reward(masks, row.expand(len(masks), -1)), values)
            assert values[(rule(row[None]) == masks).all(1)] >= values.max() - 1e-12


@pytest.mark.parametrize("name", CONTRACT | BY_PROBABILITIES)
def test_a_set_does_not_depend_on_the_batch(name, device, monkeypatch):
    rule = (CONTRACT | BY_PROBABILITIES)[name][0](Case(15))
    probs = votes(30, 5).to(device)
    sets = rule(probs)
    values = rule.expected_reward(sets, probs)
    assert torch.equal(rule(probs.clone().requires_grad_()), sets)
    assert torch.equal(torch.cat([rule(row[None]) for row in probs]), sets)
    assert torch.equal(rule(probs.T.contiguous().T), sets)
    assert rule(probs[:0]).shape == (0, 5)
    assert rule.expected_reward(sets[:0], probs[:0]).shape == (0,)
    assert name in BY_PROBABILITIES or rule.reward(sets[:0], []).shape == (0,)
    monkeypatch.setattr("torchsets._core.chunks._BUDGET", 2500)
    monkeypatch.setattr("torchsets.rewards._block._TILE", 30)
    assert torch.equal(rule(probs), sets) and torch.equal(rule.expected_reward(sets, probs), values)
