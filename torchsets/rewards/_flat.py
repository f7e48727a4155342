"""Rewards that need no taxonomy, and their solvers."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchsets._core import checks, devices
from torchsets._core.arithmetic import reaches, row_sum, running_sum, to_float64, top_class
from torchsets._core.checks import AT_ONCE, Checker
from torchsets._core.chunks import in_cache
from torchsets._core.ranking import largest_entries, prefixes, sorted_values, top_few
from torchsets._parts.part import Part
from torchsets.rewards._base import Reward, SizeTable, WithG, discounts_of_hits, last_argmax, penalties

_PREFIX = 8
_MANY_CLASSES = 256  # With fewer, sorting all values is as quick.


class Flat(Reward, WithG):
    """A reward whose Bayes set is the m classes of the largest d_i·p_i, for the best m.

    `g` is a function of a float64 tensor of the sizes 0…N, or those N+1 values. `weights` are the d_i.
    """

    _settings: ClassVar[tuple[str, ...]] = ("g", "weights")
    _check_g: Callable[[Tensor], Tensor]

    def __init__(self, g: Any, weights: Any = None) -> None:
        super().__init__()
        self._weights = None if weights is None else checks.per_class("weights", weights)
        self.weights = None if self._weights is None else checks.frozen(self._weights)
        self._g = SizeTable(g, self._check_g)
        self.g = self._g.setting
        if self.weights is not None and not callable(g):
            checks.same_classes(len(self.weights), len(self.g) - 1, f"g, with {len(self.g)} values,")

    @abstractmethod
    def _value(self, mass: Tensor, g: Tensor) -> Tensor:
        """The expected reward of each size, [B, N+1], from the mass v(m) [B, N+1] and g [N+1]."""

    def solve(self, probs: Tensor) -> Tensor:
        g, x = self._g.cast_to(probs), self._weighted(probs)

        def among_all(x: Tensor) -> Tensor:
            # The value can dip and rise again, so every size is tried.
            return largest_entries(x, lambda ranked: last_argmax(self._values(ranked, g)))

        if not devices.on_host(x) or x.shape[1] < _MANY_CLASSES:
            return among_all(x)
        # On a CPU, the top few classes settle each row in which no larger set can be as good.
        top, order = top_few(x, _PREFIX)
        values = self._values(top, g)
        mask = prefixes(order, last_argmax(values), x.shape[1])
        # No running sum exceeds this, whatever the order in which either is rounded.
        total = x.sum(1, keepdim=True) * (1 + 2 * x.shape[1] * torch.finfo(x.dtype).eps)
        unsettled = self._value(total, torch.stack(g[_PREFIX + 1 :].aminmax())).amax(1) >= values.amax(1)
        if unsettled.any():
            mask[unsettled] = among_all(x[unsettled])
        return mask

    def _values(self, ranked: Tensor, g: Tensor) -> Tensor:
        """The expected reward [B, k+1] of the sizes 0…k, from the k largest weighted probabilities [B, k]."""
        return self._value(torch.nn.functional.pad(running_sum(ranked), (1, 0)), g[: ranked.shape[1] + 1])

    def _weighted(self, x: Tensor) -> Tensor:
        """d_i·x_i for `x` [B, N]."""
        if self._weights is None:
            return x
        checks.same_classes(x.shape[1], len(self._weights), "weights")
        return x * devices.cast_to(self._weights, x)


class Additive(Flat):
    """R = d_i·1(i∈I) − g(m): a hit earns its class's weight, and a set of m classes costs g(m).

    `g` is a function of a float64 tensor of the sizes 0…N, or those N+1 values. It need not be monotone or
    convex, and +inf forbids a size. `weights` [N] are the d_i, 1 by default.

    Examples:
        >>> ts.rewards.Additive([0, 0, 0.1, 0.5])([[0.5, 0.3, 0.2]])
        tensor([[ True,  True, False]])
    """

    _check_g = staticmethod(penalties)

    def _value(self, mass: Tensor, g: Tensor) -> Tensor:
        return mass - g

    def payoffs(self, members: Tensor) -> Tensor:
        return self._weighted(members) - self._g.of_sets(members)

    def _worst_payoff(self, like: Tensor, own_sets: bool) -> Tensor:
        g = self._g.cast_to(like)
        # A best set earns at least as much as one of the cheapest size. Rounded rows may sum to over 1.
        most = g.min() + 1.5 * self._weighted(torch.ones_like(like)).max() if own_sets else torch.inf
        return -g[g.isfinite() & (g <= most)].max()

    def best_payoffs(self, like: Tensor) -> Tensor:
        g = self._g.cast_to(like)
        hit = self._weighted(like.new_ones(1, like.shape[1])) - g[1:].min()
        return torch.maximum(hit, -g[:-1].min())


class _PerClassCost(Reward):
    _settings = ("cost",)
    per_row = ("cost",)

    def __init__(self, cost: float) -> None:
        super().__init__()
        self.cost = checks.number("cost", cost, 0)

    @abstractmethod
    def _charged(self, size: Tensor) -> Tensor:
        """How many classes of a set are paid for."""

    def _checked_values(self, rows: Tensor, given: Mapping[str, Any], checker: Checker) -> Mapping[str, Any]:
        if given.get("cost") is None:
            return given
        return {**given, "cost": checks.non_negative("cost", given["cost"], rows, checker)}

    def _cost(self, reference: Tensor, cost: Any) -> Tensor:
        """The cost of each row of `reference`, broadcastable to [B, 1]."""
        if cost is None:
            return reference.new_full((1, 1), self.cost)
        return checks.column("cost", cost, reference.shape[0]).to(reference)[:, None]

    def payoffs(self, members: Tensor, cost: Any = None) -> Tensor:
        return members - self._cost(members, cost) * self._charged(members.sum(1, keepdim=True))

    def _largest_regret(self, like: Tensor, own_sets: bool) -> float:
        # In a Bayes set, each class that is paid for has p ≥ cost, so the total cost is at most 1.
        return 2 if own_sets else 1 + self.cost * like.shape[1]

    def best_payoffs(self, like: Tensor, cost: Any = None) -> Tensor:
        return (1 - self._cost(like, cost) * self._charged(like.new_ones(1))).clamp(min=0)


class Linear(_PerClassCost):
    """R = 1(i∈I) − cost·m. The Bayes set is {i : p_i ≥ cost}, and may be empty.

    `rule(probs, cost=costs)` replaces the cost with one for each row, [B].

    Examples:
        >>> ts.rewards.Linear(cost=0.25)([[0.5, 0.3, 0.2]])
        tensor([[ True,  True, False]])
    """

    def _charged(self, size: Tensor) -> Tensor:
        return size

    def solve(self, probs: Tensor, cost: Any = None) -> Tensor:
        return reaches(probs, self._cost(probs, cost))


class Proportional(_PerClassCost):
    """R = 1(i∈I) − cost·max(m−1, 0). The Bayes set is the top class and {i : p_i ≥ cost}.

    `rule(probs, cost=costs)` replaces the cost with one for each row, [B].

    Examples:
        >>> ts.rewards.Proportional(cost=0.6)([[0.5, 0.3, 0.2]])
        tensor([[ True, False, False]])
    """

    def _charged(self, size: Tensor) -> Tensor:
        return (size - 1).clamp(min=0)

    def solve(self, probs: Tensor, cost: Any = None) -> Tensor:
        return reaches(probs, self._cost(probs, cost)) | top_class(probs)


class Multiplicative(Flat):
    """R = d_i·1(i∈I)·g(m): a hit earns its class's weight, discounted by the size of the set.

    `g` is a function of a float64 tensor of the sizes 0…N, or those N+1 values, none negative. It need not
    be monotone or convex. g(0) is ignored: the Bayes set is never empty. `weights` [N] are the d_i.

    Examples:
        >>> ts.rewards.Multiplicative(lambda m: 0.7**m)([[0.5, 0.3, 0.2]])
        tensor([[ True,  True, False]])
    """

    _check_g = staticmethod(discounts_of_hits)

    def _value(self, mass: Tensor, g: Tensor) -> Tensor:
        return mass * g

    def payoffs(self, members: Tensor) -> Tensor:
        return self._weighted(members) * self._g.of_sets(members)

    def _worst_payoff(self, like: Tensor, own_sets: bool) -> float | None:
        return 0

    def best_payoffs(self, like: Tensor) -> Tensor:
        return self._weighted(like.new_ones(1, like.shape[1])) * self._g.cast_to(like).max()


class TopK(Multiplicative):
    """R = 1(i∈I)·1(m=k). The Bayes set is the k most probable classes, the lower index first among ties.

    Examples:
        >>> ts.rewards.TopK(2)([[0.5, 0.3, 0.2]])
        tensor([[ True,  True, False]])
    """

    _settings = ("k",)

    def __init__(self, k: int) -> None:
        super().__init__(self._discount)
        self.k = checks.integer("k", k, 1)

    def _discount(self, sizes: Tensor) -> Tensor:
        if self.k >= len(sizes):
            raise ValueError(f"k must be at most the number of classes, {len(sizes) - 1}; got {self.k}")
        return sizes == self.k

    def _largest_regret(self, like: Tensor, own_sets: bool) -> None:
        return None

    def solve(self, probs: Tensor) -> Tensor:
        return top_class(probs) if self.k == 1 else super().solve(probs)


class FBeta(Multiplicative):
    """R = 1(i∈I)·(1+β²)/(β²+m), the F-measure of the set. `beta` = 0 is precision, and inf is recall.

    Examples:
        >>> ts.rewards.FBeta(1)([[0.5, 0.3, 0.2]])
        tensor([[ True,  True, False]])
    """

    _settings = ("beta",)

    def __init__(self, beta: float) -> None:
        super().__init__(self._discount)
        self.beta = checks.number("beta", beta, 0, math.inf, "[]")

    def _discount(self, sizes: Tensor) -> Tensor:
        square = self.beta * self.beta
        return torch.ones_like(sizes) if math.isinf(square) else (1 + square) / (square + sizes)


class Utility(Multiplicative):
    """R = 1(i∈I)·(a/m − b/m²), with 0 ≤ b ≤ a. (1.6, 0.6) is known as u65, and (2.2, 1.2) as u80.

    Examples:
        >>> ts.rewards.Utility(1.6, 0.6)([[0.5, 0.3, 0.2]])
        tensor([[ True,  True, False]])
    """

    _settings = ("a", "b")

    def __init__(self, a: float, b: float) -> None:
        super().__init__(self._discount)
        self.a = checks.number("a", a, 0, ends="()")
        self.b = checks.number("b", b, 0, self.a, "[]")

    def _discount(self, sizes: Tensor) -> Tensor:
        return self.a / sizes - self.b / sizes**2


class IndifferenceZone(Multiplicative):
    """The true class alone earns 1, or `r` if it is the last class. Any other set earns 0.

    The last class is the zone of indifference. The Bayes set is the most probable other class if its
    probability is at least r times the zone's, and otherwise the zone.

    Examples:
        >>> ts.rewards.IndifferenceZone(3)([[0.5, 0.3, 0.2]])
        tensor([[False, False,  True]])
    """

    _settings = ("r",)

    def __init__(self, r: float) -> None:
        super().__init__(self._discount)
        self.r = checks.number("r", r, 0)

    def _discount(self, sizes: Tensor) -> Tensor:
        return sizes == 1

    def _weighted(self, x: Tensor) -> Tensor:
        return torch.cat([x[:, :-1], self.r * x[:, -1:]], 1)

    def solve(self, probs: Tensor) -> Tensor:
        return top_class(self._weighted(probs))


class Reject(Multiplicative):
    """The right class alone earns 1, all classes earn r, and any other set 0.

    The Bayes set is the top class if max p > r, and else all classes.

    Examples:
        >>> ts.rewards.Reject(0.6)([[0.5, 0.3, 0.2]])
        tensor([[True, True, True]])
    """

    _settings = ("r",)

    def __init__(self, r: float) -> None:
        super().__init__(self._discount)
        self.r = checks.number("r", r, 0, 1, "[]")

    def _discount(self, sizes: Tensor) -> Tensor:
        return (sizes == 1) + self.r * (sizes == sizes[-1]).double()

    def solve(self, probs: Tensor) -> Tensor:
        return top_class(probs) | (probs.amax(1, keepdim=True) <= self.r)


class _WithoutLabels(Part):
    """A rule whose objective depends on the probabilities alone, so that it has no `reward`."""

    _namespace = "rewards."

    def forward(self, probs: Any) -> Tensor:
        """The sets, a boolean [B, N], of probabilities [B, N]."""
        return in_cache(lambda rows: self._forward_checked(rows, AT_ONCE), checks.probs(probs))


class Relative(_WithoutLabels):
    """The set {i : p_i ≥ rho·max p}, which is that of `Linear` at the cost rho·max p. It has no `reward`.

    Examples:
        >>> ts.rewards.Relative(0.5)([[0.5, 0.3, 0.2]])
        tensor([[ True,  True, False]])
    """

    _settings = ("rho",)

    def __init__(self, rho: float) -> None:
        super().__init__()
        self.rho = checks.number("rho", rho, 0, 1, "[]")

    def _forward_checked(self, probs: Tensor, checker: Checker, /) -> Tensor:
        return probs >= self.rho * probs.amax(1, keepdim=True)

    def expected_reward(self, mask: Any, probs: Any) -> Tensor:
        """Σ_I p − rho·max p·m as [B], for any sets [B, N] and probabilities [B, N]."""
        probs = checks.probs(probs)
        mask = checks.mask(mask, probs)
        return row_sum(probs * mask) - self.rho * probs.amax(1) * mask.sum(1)


class Mass(_WithoutLabels):
    """The fewest most probable classes that hold `mass` together, or all if rounding leaves a row short.

    That set maximises 1(Σ_I p ≥ mass)/m. It has no `reward`, and `mass` is no guarantee of coverage.

    Examples:
        >>> ts.rewards.Mass(0.75)([[0.5, 0.3, 0.2]])
        tensor([[ True,  True, False]])
    """

    _settings = ("mass",)

    def __init__(self, mass: float) -> None:
        super().__init__()
        self.mass = checks.number("mass", mass, 0, 1, "(]")

    def expected_reward(self, mask: Any, probs: Any) -> Tensor:
        """1(Σ_I p ≥ mass)/m as [B], for any sets [B, N] and probabilities [B, N]."""
        probs = checks.probs(probs)
        mask = checks.mask(mask, probs)
        # Summed from the largest, as for the sets, so that both agree where the mass is met exactly.
        held = running_sum(sorted_values(probs * mask))[:, -1]
        return torch.where(held >= self.mass, 1 / mask.sum(1).to(probs), 0)

    def _forward_checked(self, probs: Tensor, checker: Checker, /) -> Tensor:
        return largest_entries(probs, lambda ranked: 1 + (running_sum(ranked)[:, :-1] < self.mass).sum(1))


class CostMatrix(Reward):
    """Answering the one class j when the truth is i earns −costs[i, j]; any other set earns −inf.

    `costs` is [N, N] and finite. The Bayes set is argmin_j Σ_i p_i·costs[i, j], the lowest j among ties.

    Examples:
        >>> ts.rewards.CostMatrix([[0, 1], [10, 0]])([[0.8, 0.2]])
        tensor([[False,  True]])
    """

    _settings = ("costs",)

    def __init__(self, costs: Any) -> None:
        super().__init__()
        table = checks.table("costs", costs)
        if table.ndim != 2 or not 2 <= table.shape[0] == table.shape[1]:
            raise ValueError(
                "costs must have shape [N, N] with N >= 2, a row for each true class and a column for each "
                f"answer; got {list(table.shape)}"
            )
        self._costs = checks.finite("costs", table)
        self._least, self._sizes = table.amin(1), table.abs()
        self.costs = checks.frozen(table)

    def payoffs(self, members: Tensor) -> Tensor:
        costs = self._costs_for(members).T[members.argmax(1)]
        return torch.where(members.sum(1, keepdim=True) == 1, -costs, -torch.inf)

    def best_payoffs(self, like: Tensor) -> Tensor:
        checks.same_classes(like.shape[1], len(self._costs), "costs")
        return -devices.cast_to(self._least, like)

    def _largest_regret(self, like: Tensor, own_sets: bool) -> float | None:
        regrets = self._costs - self._least[:, None]
        return None if ((regrets == 0) | (regrets == 1)).all() else float(regrets.max())

    def solve(self, probs: Tensor) -> Tensor:
        return self._cheapest(probs)

    def _cheapest(self, probs: Tensor, allowed: Tensor | None = None) -> Tensor:
        """The best answer, as a mask [B, N], among all classes or among those `allowed` [B, N]."""
        probs = to_float64(probs)
        costs = self._costs_for(probs)
        # A matrix product adds in an order that depends on the batch. So that this never decides a tie,
        # answers count as tied if their difference is within the bound on its rounding.
        expected = probs @ costs if allowed is None else (probs @ costs).masked_fill(~allowed, torch.inf)
        rounding = (probs @ devices.cast_to(self._sizes, probs)) * (len(costs) * torch.finfo(probs.dtype).eps)
        return top_class((expected - rounding <= (expected + rounding).amin(1, keepdim=True)).float())

    def _costs_for(self, x: Tensor) -> Tensor:
        checks.same_classes(x.shape[1], len(self._costs), "costs")
        return devices.cast_to(self._costs, x)
