"""The contract of a reward, and functions g of the size of a set."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchsets._core import checks, devices
from torchsets._core.arithmetic import at_labels, weighted_sum
from torchsets._core.checks import AT_ONCE, Checker
from torchsets._core.chunks import by_class_rows, in_cache
from torchsets._parts.part import Part, traceable

_SEARCH_LIMIT = 12


class Reward(Part, ABC):
    """A reward R(I, i) for answering the set I when the true class is i.

    Calling it gives the Bayes set, which maximises V(I) = Σ_i p_i·R(I, i) over all 2^N sets.

    A subclass defines `payoffs`. That is enough for up to 12 classes; for more it also defines `solve`.
    If it names values in `per_row`, those methods receive them as keyword arguments.

    Examples:
        >>> class Precision(ts.rewards.Reward):
        ...     def payoffs(self, members):
        ...         return members / members.sum(1, keepdim=True).clamp(min=1)
        >>> Precision()([[0.5, 0.3, 0.2]])
        tensor([[ True, False, False]])
    """

    _namespace = "rewards."
    per_row: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def payoffs(self, members: Tensor) -> Tensor:
        """R(I, i) for every class i, as [B, N]. `members` [B, N] holds the sets as floats, 0 or 1."""

    def solve(self, probs: Tensor, /, *_: Any, **per_row: Any) -> Tensor:
        """The Bayes sets [B, N] of checked probabilities [B, N]. By default it tries every set."""
        classes = probs.shape[1]
        if classes > _SEARCH_LIMIT:
            raise ValueError(
                f"{type(self).__name__} tries all 2^N sets, which is limited to {_SEARCH_LIMIT} classes; "
                f"got {classes}. Give it a solve(probs) method"
            )
        sets = torch.cartesian_prod(*[torch.tensor([True, False], device=probs.device)] * classes)
        best, chosen = probs.new_full((len(probs),), -torch.inf), torch.ones_like(probs, dtype=torch.bool)
        for candidate in sets[sets.sum(1).argsort(descending=True, stable=True)]:
            value = weighted_sum(probs, self.payoffs(candidate.to(probs).expand_as(probs), **per_row))
            if value.isnan().any():
                raise ValueError(
                    f"{type(self).__name__}.payoffs is NaN for the set {candidate.nonzero()[:, 0].tolist()}; "
                    "define it for every set"
                )
            chosen = torch.where((value > best)[:, None], candidate, chosen)
            best = torch.maximum(best, value)
        return chosen

    def best_payoffs(self, like: Tensor, /, *_: Any, **per_row: Any) -> Tensor:
        """max_I R(I, i) for every class i, broadcastable to `like` [B, N] and of its dtype and device.

        By default it solves for each class as if that class were certain.
        """
        rows, classes = like.shape
        certain = torch.eye(classes, dtype=like.dtype, device=like.device)
        if not per_row:
            return self.payoffs(self.solve(certain).to(like)).diagonal()
        sets = (self.solve(row.expand(rows, -1), **per_row).to(like) for row in certain)
        return torch.stack([self.payoffs(members, **per_row)[:, i] for i, members in enumerate(sets)], 1)

    def _largest_regret(self, like: Tensor, own_sets: bool) -> float | None:
        """The largest regret of any set or, with `own_sets`, of any set that this reward can choose.

        It is None if the regret is always 0 or 1, or if no bound is known. `like` [1, N] gives the number of
        classes, the dtype and the device.
        """
        worst = self._worst_payoff(like, own_sets)
        return None if worst is None else float((self.best_payoffs(like) - worst).max())

    def _worst_payoff(self, like: Tensor, own_sets: bool) -> Tensor | float | None:
        """A lower bound on R(I, i), for all classes or each. By default it tries every set."""
        if like.shape[1] > _SEARCH_LIMIT or self.per_row:
            return None
        payoffs = self.payoffs(torch.cartesian_prod(*[like.new_tensor([0, 1])] * like.shape[1]))
        return payoffs.nan_to_num(neginf=torch.inf).amin(0)

    def forward(self, probs: Any, **per_row: Any) -> Tensor:
        """The Bayes sets, a boolean [B, N], of probabilities [B, N]."""
        probs = checks.probs(probs).detach()
        chunked = traceable(self, by_class_rows if self._loops else in_cache)
        return chunked(self.solve, probs, **self._checked_values(probs, per_row, AT_ONCE))

    def _forward_checked(self, probs: Tensor, checker: Checker, /, **per_row: Any) -> Tensor:
        return traceable(self, self.solve)(probs, **per_row)

    @property
    def _loops(self) -> bool:
        return type(self).solve is Reward.solve

    def reward(self, mask: Any, labels: Any, **per_row: Any) -> Tensor:
        """R(I, i) as [B], for any sets [B, N] and true classes [B]."""
        mask = checks.mask(mask)
        values = self._checked_values(mask, per_row, AT_ONCE)
        return by_class_rows(self._reward, mask, checks.labels(labels, mask), **values)

    def expected_reward(self, mask: Any, probs: Any, **per_row: Any) -> Tensor:
        """V(I) = Σ_i p_i·R(I, i) as [B], for any sets [B, N] and probabilities [B, N]."""
        probs = checks.probs(probs)
        values = self._checked_values(probs, per_row, AT_ONCE)
        return by_class_rows(self._expected_reward, checks.mask(mask, probs), probs, **values)

    def _reward(self, mask: Tensor, labels: Tensor, **per_row: Any) -> Tensor:
        members = checks.floats("mask", mask.to(torch.get_default_dtype()))
        return at_labels(self.payoffs(members, **per_row), labels)

    def _expected_reward(self, mask: Tensor, probs: Tensor, **per_row: Any) -> Tensor:
        return weighted_sum(probs, self.payoffs(mask.to(probs), **per_row))


class SizeTable:
    """The values of a function g of the set's size.

    `g` is a function of a float64 tensor of the sizes 0…N, called once for each N, or those N+1 values.
    `check` refuses values that the reward does not allow. `setting` is g in a form that cannot change.
    """

    def __init__(self, g: Any, check: Callable[[Tensor], Tensor], least_classes: int = 2) -> None:
        self._check, self._least_classes = check, least_classes
        self._tables: dict[int, Tensor] = {}
        self.setting = g if callable(g) else tuple(self._tabulate(g).tolist())

    def values(self, classes: int) -> Tensor:
        """g(0)…g(N), in float64 on the CPU."""
        if classes in self._tables:
            return self._tables[classes]
        sizes = torch.arange(classes + 1, dtype=torch.float64, device="cpu")
        g = self.setting
        values = checks.result_of_g(g, sizes) if callable(g) else sizes.new_tensor(g)
        table = self._tabulate(values.expand_as(sizes) if values.ndim == 0 else values)
        checks.same_classes(classes, len(table) - 1, f"g, with {len(table)} values for the sizes 0..N,")
        if not devices.tracing():  # A traced tensor has no values, so it must not be kept.
            self._tables[classes] = table
        return table

    def cast_to(self, x: Tensor) -> Tensor:
        """g(0)…g(N) in the dtype and on the device of `x` [B, N]."""
        return devices.cast_to(self.values(x.shape[1]), x)

    def of_sets(self, members: Tensor) -> Tensor:
        """g(m) as [B, 1], for sets [B, N] held as floats."""
        return self.cast_to(members)[members.sum(1, keepdim=True).long()]

    def _tabulate(self, values: Any) -> Tensor:
        table = checks.table("g", values)
        if table.ndim != 1 or len(table) <= self._least_classes:
            raise ValueError(f"g must give N+1 values, for the sizes 0..N; got the shape {list(table.shape)}")
        return self._check(table)


class WithG:
    """A reward with a setting `g`. A file holds the table of a function g in its place."""

    _g: SizeTable

    def _table_of_g(self, classes: int, searched: bool) -> Tensor | None:
        """g as a table, or None if there is none. `classes` is 0 if their number is unknown.

        A reward that is not `searched` judges another rule's sets, so its table must hold for any size.
        """
        return self._g.values(classes) if classes else next(iter(self._g._tables.values()), None)


def penalties(table: Tensor) -> Tensor:
    """Check an additive g, where +inf forbids a size."""
    _refuse(~(table > -torch.inf), table, "a number or +inf")
    _refuse(table.isinf().all()[None], table, "finite for some size")
    return table


def discounts(table: Tensor) -> Tensor:
    """Check a multiplicative g."""
    _refuse(~table.isfinite() | (table < 0), table, "finite and not negative")
    return table


def discounts_of_hits(table: Tensor) -> Tensor:
    """Check a multiplicative g whose g(0) plays no part, since the empty set never holds the true class."""
    return discounts(torch.nn.functional.pad(table[1:], (1, 0)))


def last_argmax(values: Tensor) -> Tensor:
    """The last best column of each row, [B]. Where columns are sizes, ties go to the larger."""
    return values.shape[1] - 1 - values.flip(1).argmax(1)


def _refuse(bad: Tensor, table: Tensor, requirement: str) -> None:
    if not devices.tracing() and bad.any():
        size = checks.first(bad)
        raise ValueError(f"g must be {requirement}, got g({size}) = {table[size]:g}")
