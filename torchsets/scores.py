"""Scores for `Conformal`. Each is a critical cost: a class is in the set when its score ≥ the threshold."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from torchsets import _checks
from torchsets._arithmetic import at_labels, running_min, running_sum
from torchsets._blocks import Blocks
from torchsets._devices import on_host, uniform
from torchsets._part import Part
from torchsets._ranking import falling, falling_values, leading
from torchsets.taxonomy import Taxonomy, checked

__all__ = ["APS", "LAC", "RAPS", "SAPS", "Ancestor", "Composite", "Score"]


class Score(Part, ABC):
    """A subclass defines `forward`. A row's scores must not depend on the other rows."""

    _namespace = "scores."

    @abstractmethod
    def forward(self, probs: Tensor) -> Tensor:
        """Scores [B, N], larger for a more plausible class, of probabilities [B, N]."""


class LAC(Score):
    """The probability p_i itself: the largest cost at which `rewards.Linear` holds class i.

    Where the probabilities are right, it gives the smallest sets on average for a given coverage.
    """

    def forward(self, probs: Any) -> Tensor:
        return _checks.probs(probs)


class Composite(Score):
    """The largest b at which `rewards.Composite(taxonomy, ratio·b, b)` holds class i.

    With P the mass of its block, that is p_i/(1−P) for the block's top class and p_i/(1−P + ratio·P) for any
    other; inf where the denominator is 0. A small `ratio` keeps sets inside the likely blocks.
    """

    _settings = ("taxonomy", "ratio")

    def __init__(self, taxonomy: Taxonomy, ratio: float) -> None:
        super().__init__()
        self._blocks = Blocks(taxonomy)
        self.taxonomy = taxonomy
        self.ratio = _checks.number("ratio", ratio, 0)

    def forward(self, probs: Any) -> Tensor:
        probs = _checks.probs(probs)
        inside, outside = self._blocks.masses(probs)
        cost = torch.where(self._blocks.leaders(probs), outside, outside + self.ratio * inside)
        return torch.where(cost > 0, probs / cost, torch.inf)


class _Ranked(Score):
    """A score that `randomized` lowers by u times a step, with one uniform u for each row.

    The draws come from the score's own `seed`, or from the `generator` given in the call.
    """

    def __init__(self, randomized: bool, seed: int) -> None:
        super().__init__()
        self.randomized = _checks.flag("randomized", randomized)
        self.seed = _checks.integer("seed", seed, 0)
        self._generator = torch.Generator().manual_seed(self.seed)

    @abstractmethod
    def _score(self, mass: Tensor, rank: Tensor) -> Tensor:
        """The deterministic score. It never rises with the rank, or as the mass falls."""

    def _masses(self, ranked: Tensor) -> Tensor:
        """The mass at each place of the falling probabilities [B, N]. Ties take that of the first of them."""
        # Summing from the small end keeps the precision that 1 − cumsum loses.
        return F.pad(running_sum(ranked[:, 1:].flip(1)).flip(1).clamp(max=1), (1, 0), value=1)

    def _step(self, ranked: Tensor, rank: Tensor) -> Tensor:
        """The most that a draw takes off each place, [B, N]."""
        return ranked

    def forward(self, probs: Any, generator: torch.Generator | None = None) -> Tensor:
        ranked, order = falling(_checks.probs(probs))
        repeated, rank = F.pad(ranked[:, 1:] == ranked[:, :-1], (1, 0)), _ranks(ranked)
        scores = self._score(running_min(self._masses(ranked).masked_fill(repeated, 1)), rank)
        if self.randomized:
            draws = uniform(scores, generator or self._generator)
            scores = scores - draws[:, None] * self._step(ranked, rank)
        return torch.empty_like(scores).scatter(1, order, scores)

    def _has_shortcuts(self, probs: Tensor) -> bool:
        """Whether the next two methods apply. They give the bits of `forward`, and sort values alone."""
        return on_host(probs) and not self.randomized and type(self).forward is _Ranked.forward

    def _at_least(self, probs: Tensor, threshold: Tensor) -> Tensor:
        """The sets [B, N] for a scalar `threshold`."""

        def sizes(ranked: Tensor) -> Tensor:
            return (
                (self._score(self._masses(ranked), _ranks(ranked)) >= threshold)
                .sum(1, dtype=torch.int32)
                .long()
            )

        return leading(probs, sizes, lambda probs: self(probs) >= threshold)

    def _at_labels(self, probs: Tensor, labels: Tensor) -> Tensor:
        """The scores [B] of the classes in `labels` [B]."""
        own = at_labels(probs, labels)[:, None]
        above = (probs > own).sum(1, dtype=torch.int32)
        tied = ((probs == own) & (torch.arange(probs.shape[1], device=probs.device) < labels[:, None])).sum(
            1, dtype=torch.int32
        )
        return self._score(
            at_labels(self._masses(falling_values(probs)), above.long()), (1 + above + tied).to(probs)
        )


class APS(_Ranked):
    """The tail mass Σ_j p_j·1(p_j ≤ p_i), and exactly 1 for the top class. It calibrates `rewards.Mass`.

    With `randomized`, it is lowered by u·p_i. Sets are larger than `LAC`'s, and adapt more to hard rows.
    """

    _settings: ClassVar[tuple[str, ...]] = ("randomized", "seed")

    def __init__(self, *, randomized: bool = False, seed: int = 0) -> None:
        super().__init__(randomized, seed)

    def _score(self, mass: Tensor, rank: Tensor) -> Tensor:
        return mass


class RAPS(_Ranked):
    """`APS` minus penalty·max(rank − k, 0), which keeps out the long tail. With `randomized`, minus u·p_i.

    The rank counts from 1 in falling order of p, the lower index first among ties.
    """

    _settings = ("penalty", "k", "randomized", "seed")

    def __init__(self, penalty: float, k: int, *, randomized: bool = False, seed: int = 0) -> None:
        super().__init__(randomized, seed)
        self.penalty = _checks.number("penalty", penalty, 0)
        self.k = _checks.integer("k", k, 0)

    def _score(self, mass: Tensor, rank: Tensor) -> Tensor:
        return mass - self.penalty * (rank - self.k).clamp(min=0)


class SAPS(_Ranked):
    """1 at rank 1, and else 1 − max p − weight·(rank − 2): only the top probability and the ranks count.

    With `randomized`, it is lowered by u·max p at rank 1 and by u·weight below.
    """

    _settings = ("weight", "randomized", "seed")

    def __init__(self, weight: float, *, randomized: bool = False, seed: int = 0) -> None:
        super().__init__(randomized, seed)
        self.weight = _checks.number("weight", weight, 0, ends="()")

    def _score(self, mass: Tensor, rank: Tensor) -> Tensor:
        return torch.where(rank == 1, 1, mass - self.weight * (rank - 2))

    def _masses(self, ranked: Tensor) -> Tensor:
        return (1 - ranked[:, :1]).expand_as(ranked)

    def _step(self, ranked: Tensor, rank: Tensor) -> Tensor:
        return torch.where(rank == 1, ranked, self.weight)


class Ancestor(Score):
    """The mass outside the largest node that holds the top class but not i, and 1 for the top class.

    Every set is then one node above the top class, in a tree of any depth.
    """

    _settings = ("taxonomy",)

    def __init__(self, taxonomy: Taxonomy) -> None:
        super().__init__()
        self.taxonomy = checked(taxonomy)
        self._tree = taxonomy._tree

    def forward(self, probs: Any) -> Tensor:
        probs = _checks.probs(probs)
        # The mass outside a node falls on the way up, so the largest node that lacks i has the least.
        return self._tree.least_without(self._tree.outsides(probs), probs.argmax(1)).clamp(max=1)


def _ranks(like: Tensor) -> Tensor:
    """1…N, for `like` [B, N]."""
    return torch.arange(1, like.shape[1] + 1, device=like.device, dtype=like.dtype)
