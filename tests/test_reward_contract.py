"""Every reward against its definition, written out slowly, and against a search over all 2^N sets."""
# ruff: noqa: E501

import inspect
import itertools
import math
import random

import pytest
import torch

from samples import votes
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

    def block(self, i):
        return {j for j in range(self.n) if self.ids[j] == self.ids[i]}


def composite(c, s, i):
    return (i in s) - c.a * max(len(s & c.block(i)) - 1, 0) - c.b * len(s - c.block(i))


def hierarchical(c, s, i):
    return max(s == {i}, c.a * (s == c.block(i)), c.b * (len(s) == c.n))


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
    "Composite": (lambda c: rewards.Composite(c.taxonomy, c.a, c.b), composite),
    "Hierarchical": (lambda c: rewards.Hierarchical(c.taxonomy, c.a, c.b), hierarchical),
    "Own": (lambda c: Own(), lambda c, s, i: (i in s) - 0.3 * (0 in s) - 0.05 * len(s) ** 2),
}
# fmt: on


def rows_for(n):
    smooth = (2 * torch.randn(12, n, dtype=torch.float64)).softmax(1)
    uniform = torch.full((1, n), 1 / n, dtype=torch.float64)
    return torch.cat([smooth, votes(12, n, 8, torch.float64), torch.eye(n, dtype=torch.float64), uniform])


def test_every_reward_is_in_the_contract():
    concrete = {name for name in rewards.__all__ if not inspect.isabstract(getattr(rewards, name))}
    assert concrete <= CONTRACT.keys()


@pytest.mark.parametrize("name", CONTRACT)
def test_contract(name, device):
    build, definition = CONTRACT[name]
    for seed in range(24):
        case = Case(seed)
        rule, n = build(case), case.n
        masks = torch.tensor(list(itertools.product([False, True], repeat=n)), device=device)
        sets = [{i for i in range(n) if mask[i]} for mask in masks.tolist()]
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
        torch.testing.assert_close(rule.best_payoffs(probs).expand_as(probs)[0], table.amax(0))

        for dtype, tolerance in [(torch.float64, 1e-12), (torch.float32, 1e-5)]:
            chosen = rule(probs.to(dtype))
            assert chosen.dtype == torch.bool and chosen.device == device
            attained = values[(chosen[:, None] == masks).all(2)]
            torch.testing.assert_close(attained, values.amax(1), atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", CONTRACT)
def test_a_set_does_not_depend_on_the_batch(name, device):
    rule = CONTRACT[name][0](Case(3))
    probs = votes(30, 5).to(device)
    sets = rule(probs)
    assert torch.equal(torch.cat([rule(row[None]) for row in probs]), sets)
    assert torch.equal(rule(probs.T.contiguous().T), sets)
    assert rule(probs[:0]).shape == (0, 5)
    assert rule.reward(sets[:0], []).shape == rule.expected_reward(sets[:0], probs[:0]).shape == (0,)
