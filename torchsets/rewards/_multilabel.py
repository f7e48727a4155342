"""Rewards for rows with any number of true labels. Y is the set of those, and q their probabilities."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from torchsets._core import checks
from torchsets._core.arithmetic import row_product, row_sum, running_min, running_product, to_float64
from torchsets._core.checks import AT_ONCE, Checker
from torchsets._core.chunks import by_class_rows, by_rows
from torchsets._core.ranking import prefixes, sort_descending
from torchsets._parts.part import Part, traceable
from torchsets.rewards._base import SizeTable, WithG, discounts, last_argmax, penalties

_MAX_LABELS = 10000


def distribution(q: Tensor) -> Tensor:
    """The chance of 0…N true labels, [B, N+1]."""
    _check_practical(q)
    chances = q.new_ones(1, q.shape[0])
    for label in q.T.contiguous():
        chances = _with_label(chances, label)
    return chances.T


def f_of_sets(mask: Tensor, q: Tensor) -> Tensor:
    """The expected F-measure [B] of any sets [B, N], leaving out the case where both sets are empty.

    With a true labels inside the set and b outside, it is Σ_a P(a)·2a·E[1/(m + a + b)].
    """
    inside = distribution(q * mask)
    counts = torch.arange(q.shape[1] + 1, device=q.device)
    inverses = 1 / (mask.sum(1) + counts[:, None]).clamp(min=1).to(q)
    for label in (q * ~mask).T.contiguous():
        inverses[:-1] = _averaged(inverses, label)  # The last entry is read only where no label is outside.
    return row_sum(inside * 2 * counts * inverses.T)


def f_of_prefixes(q: Tensor) -> Tensor:
    """The expected F-measure [B, N] of the first 1…N labels.

    With A_m(a) the chance of a true labels among the first m, and T_m(t) = E[1/(t + true labels after m)],
    size m has the expected value Σ_a A_m(a)·2a·T_m(m+a).
    """
    _check_practical(q)
    return by_rows(_f_of_prefixes, 4 * q.shape[1] * (q.shape[1] + 20), q)


def _f_of_prefixes(q: Tensor) -> Tensor:
    labels = q.T.contiguous()
    counts = torch.arange(1, 2 * len(labels) + 1, device=q.device).to(q)[:, None]
    inverses, weights = (1 / counts).expand(-1, q.shape[0]), []
    for size in range(len(labels), 0, -1):
        weights.append(2 * counts[:size] * inverses[size : 2 * size])
        inverses = _averaged(inverses[: 2 * size - 1], labels[size - 1])
    chances, values = q.new_ones(1, q.shape[0]), torch.empty_like(labels)
    for index, label in enumerate(labels):
        chances = _with_label(chances, label)
        values[index] = row_sum((chances[1:] * weights.pop()).T)
    return values.T


def _with_label(chances: Tensor, q: Tensor) -> Tensor:
    """The distribution of a count, [n, B], after one more label of probability `q` [B]: [n+1, B]."""
    after = F.pad(chances * (1 - q), (0, 0, 0, 1))
    after[1:] += chances * q
    return after


def _averaged(values: Tensor, q: Tensor) -> Tensor:
    """A function of a count, [n, B], averaged over one more label of probability `q` [B]: [n−1, B]."""
    return values[:-1] * (1 - q) + values[1:] * q


def _check_practical(q: Tensor) -> None:
    if q.shape[1] > _MAX_LABELS:
        raise ValueError(
            f"FMeasure, and the regret of multilabel.Additive and Multiplicative, take N² steps a row and "
            f"are limited to {_MAX_LABELS} labels; got {q.shape[1]}. Use Hamming as the rule, or loss='miss'"
        )


class LabelReward(Part, ABC):
    """A reward R(I, Y). Calling it gives the set of the highest expected reward if labels are independent.

    The private methods take sets and true labels as booleans [B, N], and q in float64.
    """

    _namespace = "multilabel."
    _multilabel = True

    @abstractmethod
    def _solve(self, q: Tensor) -> Tensor:
        """The Bayes sets [B, N]."""

    @abstractmethod
    def _reward(self, mask: Tensor, labels: Tensor) -> Tensor:
        """R(I, Y) as [B], in float64."""

    @abstractmethod
    def _expected(self, mask: Tensor, q: Tensor) -> Tensor:
        """E[R(I, Y)] as [B]."""

    def _best(self, labels: Tensor) -> Tensor | float:
        """max_I R(I, Y), broadcastable to [B]."""
        return 1.0

    def _expected_best(self, q: Tensor) -> Tensor | float:
        """E[max_I R(I, Y)], broadcastable to [B]."""
        return 1.0

    def _largest_regret(self, classes: int) -> float | None:
        """The largest regret of any set, or None if the regret is always 0 or 1, or has no known bound."""
        return None

    def forward(self, probs: Any) -> Tensor:
        """The Bayes sets, a boolean [B, N], of each label's own probability [B, N]."""
        probs = checks.label_probs(probs).detach()
        return traceable(self, by_class_rows)(lambda q: self._forward_checked(q, AT_ONCE), probs)

    def _forward_checked(self, probs: Tensor, checker: Checker, /) -> Tensor:
        return traceable(self, self._solve)(to_float64(probs))

    def _regret(self, mask: Tensor, truth: Tensor) -> Tensor:
        """The best reward minus that of the sets, [B], at boolean labels or expected under probabilities."""
        if truth.dtype == torch.bool:
            return (self._best(truth) - self._reward(mask, truth)).clamp(min=0)
        return (self._expected_best(truth) - self._expected(mask, truth)).clamp(min=0)

    def reward(self, mask: Any, labels: Any) -> Tensor:
        """R(I, Y) as [B], for any sets [B, N] and multi-hot labels [B, N]."""
        mask = checks.mask(mask)
        rewards = by_class_rows(self._reward, mask, checks.multi_hot(labels, mask))
        return checks.floats("reward", rewards.to(torch.get_default_dtype()))

    def expected_reward(self, mask: Any, probs: Any) -> Tensor:
        """E[R(I, Y)] as [B], for any sets [B, N] and label probabilities [B, N]."""
        probs = checks.label_probs(probs)
        mask = checks.mask(mask, probs)
        return by_class_rows(lambda m, q: self._expected(m, to_float64(q)), mask, probs).to(probs)


class ExactMatch(LabelReward):
    """R = 1(I = Y). The Bayes set is {j : q_j ≥ ½}.

    Examples:
        >>> ts.multilabel.ExactMatch()([[0.9, 0.6, 0.2]])
        tensor([[ True,  True, False]])
    """

    def _solve(self, q: Tensor) -> Tensor:
        return q >= 0.5

    def _reward(self, mask: Tensor, labels: Tensor) -> Tensor:
        return to_float64((mask == labels).all(1))

    def _expected(self, mask: Tensor, q: Tensor) -> Tensor:
        return row_product(torch.where(mask, q, 1 - q))


class Hamming(LabelReward):
    """R = the fraction of the N labels on which I and Y agree. The Bayes set is {j : q_j ≥ ½}.

    Examples:
        >>> ts.multilabel.Hamming()([[0.9, 0.6, 0.2]])
        tensor([[ True,  True, False]])
    """

    def _largest_regret(self, classes: int) -> float:
        return 1

    def _solve(self, q: Tensor) -> Tensor:
        return q >= 0.5

    def _reward(self, mask: Tensor, labels: Tensor) -> Tensor:
        return to_float64(mask == labels).mean(1)

    def _expected(self, mask: Tensor, q: Tensor) -> Tensor:
        return row_sum(torch.where(mask, q, 1 - q)) / q.shape[1]


class FMeasure(LabelReward):
    """R = 2·|I∩Y|/(m + |Y|), and 1 if both are empty.

    The Bayes set is the m most probable labels for the best m, found in O(N²) a row for up to 10000 labels.

    Examples:
        >>> ts.multilabel.FMeasure()([[0.9, 0.45, 0.05]])
        tensor([[ True,  True, False]])
    """

    @property
    def _loops(self) -> bool:
        return True

    def _largest_regret(self, classes: int) -> float:
        return 1

    def _solve(self, q: Tensor) -> Tensor:
        ranked, order = sort_descending(q)
        values = torch.column_stack([row_product(1 - ranked), f_of_prefixes(ranked)])
        return prefixes(order, last_argmax(values))

    def _reward(self, mask: Tensor, labels: Tensor) -> Tensor:
        total = mask.sum(1) + labels.sum(1)
        return torch.where(total > 0, to_float64(2 * (mask & labels).sum(1)) / total, 1)

    def _expected(self, mask: Tensor, q: Tensor) -> Tensor:
        return torch.where(mask.any(1), f_of_sets(mask, q), row_product(1 - q))


class _BySize(LabelReward, WithG):
    _settings = ("g",)
    _check_g: Callable[[Tensor], Tensor]

    def __init__(self, g: Any) -> None:
        super().__init__()
        self._g = SizeTable(g, self._check_g, least_classes=1)
        self.g = self._g.setting

    @abstractmethod
    def _value(self, held: Tensor, g: Tensor) -> Tensor:
        """The expected reward of a set with this g, which holds all true labels with the chance `held`."""

    def _largest_regret(self, classes: int) -> float:
        g = self._g.values(classes)
        g = g[g.isfinite()]
        return float(self._value(torch.ones_like(g), g).max() - self._value(torch.zeros_like(g), g).min())

    def _solve(self, q: Tensor) -> Tensor:
        ranked, order = sort_descending(q)
        held = F.pad(running_product(1 - ranked.flip(1)).flip(1), (0, 1), value=1)
        return prefixes(order, last_argmax(self._value(held, self._g.cast_to(q))))

    def _reward(self, mask: Tensor, labels: Tensor) -> Tensor:
        return self._expected(mask, to_float64(labels))

    def _expected(self, mask: Tensor, q: Tensor) -> Tensor:
        return self._value(chance_of_holding_all(mask, q), self._g.cast_to(q)[mask.sum(1)])

    def _best(self, labels: Tensor) -> Tensor:
        return self._best_by_count(to_float64(labels[:0]))[labels.sum(1)]

    def _expected_best(self, q: Tensor) -> Tensor:
        return row_sum(distribution(q) * self._best_by_count(q))

    def _best_by_count(self, reference: Tensor) -> Tensor:
        """max_I R(I, Y) for |Y| = 0…N: the best size that holds Y or, unless Y is empty, misses it."""
        g = self._g.cast_to(reference)
        holding = -running_min(-self._value(torch.ones_like(g), g).flip(0)[None])[0].flip(0)
        missing = self._value(torch.zeros_like(g), g)[:-1].max()
        return torch.cat([holding[:1], holding[1:].maximum(missing)])


class Additive(_BySize):
    """R = 1(Y⊆I) − g(m). The Bayes set is the m most probable labels, with m maximising U(m) − g(m).

    U(m) = Π_{j>m} (1−q_j). `g` is a function of a float64 tensor of the sizes 0…N, or those N+1 values, and
    +inf forbids a size.

    Examples:
        >>> ts.multilabel.Additive(lambda m: 0.25 * m)([[0.9, 0.6, 0.2]])
        tensor([[ True,  True, False]])
    """

    _check_g = staticmethod(penalties)

    def _value(self, held: Tensor, g: Tensor) -> Tensor:
        return held - g


class Multiplicative(_BySize):
    """R = 1(Y⊆I)·g(m). The Bayes set is the m most probable labels, with m maximising U(m)·g(m).

    `g` is as for `Additive`, but finite and never negative. g(0) counts: the empty set holds an empty Y.

    Examples:
        >>> ts.multilabel.Multiplicative(lambda m: 0.7**m)([[0.9, 0.6, 0.2]])
        tensor([[ True,  True, False]])
    """

    _check_g = staticmethod(discounts)

    def _value(self, held: Tensor, g: Tensor) -> Tensor:
        return held * g


def chance_of_holding_all(mask: Tensor, q: Tensor) -> Tensor:
    """The chance [B] that no label outside each set [B, N] is true."""
    return row_product(1 - q * ~mask)
