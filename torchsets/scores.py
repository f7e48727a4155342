"""Scores for `Conformal`. Each is a critical cost: a class is in the set when its score ≥ the threshold."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from torchsets import _checks
from torchsets._arithmetic import running_sum
from torchsets._blocks import Blocks
from torchsets._part import Part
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
    def _scores_and_steps(self, probs: Tensor) -> tuple[Tensor, Tensor]:
        """The deterministic scores and the most that a draw takes off each, both [B, N]."""

    def forward(self, probs: Any, generator: torch.Generator | None = None) -> Tensor:
        scores, steps = self._scores_and_steps(_checks.probs(probs))
        if not self.randomized:
            return scores
        generator = generator or self._generator
        return (
            scores
            - torch.rand(len(scores), 1, generator=generator, device=generator.device).to(scores) * steps
        )


class APS(_Ranked):
    """The tail mass Σ_j p_j·1(p_j ≤ p_i), and exactly 1 for the top class. It calibrates `rewards.Mass`.

    With `randomized`, it is lowered by u·p_i. Sets are larger than `LAC`'s, and adapt more to hard rows.
    """

    _settings: ClassVar[tuple[str, ...]] = ("randomized", "seed")

    def __init__(self, *, randomized: bool = False, seed: int = 0) -> None:
        super().__init__(randomized, seed)

    def _scores_and_steps(self, probs: Tensor) -> tuple[Tensor, Tensor]:
        return _tails_and_ranks(probs)[0], probs


class RAPS(_Ranked):
    """`APS` minus penalty·max(rank − k, 0), which keeps out the long tail. With `randomized`, minus u·p_i.

    The rank counts from 1 in falling order of p, the lower index first among ties.
    """

    _settings = ("penalty", "k", "randomized", "seed")

    def __init__(self, penalty: float, k: int, *, randomized: bool = False, seed: int = 0) -> None:
        super().__init__(randomized, seed)
        self.penalty = _checks.number("penalty", penalty, 0)
        self.k = _checks.integer("k", k, 0)

    def _scores_and_steps(self, probs: Tensor) -> tuple[Tensor, Tensor]:
        tails, ranks = _tails_and_ranks(probs)
        return tails - self.penalty * (ranks - self.k).clamp(min=0), probs


class SAPS(_Ranked):
    """1 at rank 1, and else 1 − max p − weight·(rank − 2): only the top probability and the ranks count.

    With `randomized`, it is lowered by u·max p at rank 1 and by u·weight below.
    """

    _settings = ("weight", "randomized", "seed")

    def __init__(self, weight: float, *, randomized: bool = False, seed: int = 0) -> None:
        super().__init__(randomized, seed)
        self.weight = _checks.number("weight", weight, 0, ends="()")

    def _scores_and_steps(self, probs: Tensor) -> tuple[Tensor, Tensor]:
        ranks, top = (
            _ranks(probs.argsort(dim=1, descending=True, stable=True), probs),
            probs.amax(1, keepdim=True),
        )
        return torch.where(ranks == 1, 1, 1 - top - self.weight * (ranks - 2)), torch.where(
            ranks == 1, top, self.weight
        )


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


def _ranks(order: Tensor, like: Tensor) -> Tensor:
    ranks = torch.arange(1, like.shape[1] + 1, device=like.device).to(like).expand_as(like)
    return torch.empty_like(like).scatter(1, order, ranks)


def _tails_and_ranks(probs: Tensor) -> tuple[Tensor, Tensor]:
    """Both [B, N]. Summing from the small end keeps the precision that 1 − cumsum loses."""
    ranked, order = probs.sort(dim=1, descending=True, stable=True)
    tails = running_sum(ranked.flip(1)).flip(1).clamp(max=1)
    tails[:, 0] = 1
    # Tied classes take the tail of the first of them, which holds them all.
    repeated = F.pad(ranked[:, 1:] == ranked[:, :-1], (1, 0))
    tails = tails.masked_fill(repeated, 1).cummin(1).values
    return torch.empty_like(probs).scatter(1, order, tails), _ranks(order, probs)
