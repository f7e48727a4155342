"""Scores that depend on the ranks of a row's classes."""

from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from torchsets._core import checks
from torchsets._core.arithmetic import at_labels, running_min, running_sum
from torchsets._core.checker import Checker
from torchsets._core.devices import on_host
from torchsets._core.draws import next_draws, row_draws
from torchsets._core.ranking import largest_entries, sort_descending, sorted_values
from torchsets.scores._score import Score


class _Ranked(Score):
    """A score that `randomized` lowers by u times a step, with one uniform u for each row.

    u is a hash of `seed` and the row's probabilities, or else comes from the `generator` given in the call.
    """

    def __init__(self, randomized: bool, seed: int) -> None:
        super().__init__()
        self.randomized = checks.flag("randomized", randomized)
        self.seed = checks.integer("seed", seed, 0)

    @abstractmethod
    def _score(self, mass: Tensor, rank: Tensor) -> Tensor:
        """The deterministic score. It never rises with the rank, or as the mass falls."""

    def _masses(self, ranked: Tensor) -> Tensor:
        """The mass at each place of the sorted probabilities [B, N]. Ties take that of the first of them."""
        # Summing from the small end keeps the precision that 1 − cumsum loses.
        return F.pad(running_sum(ranked[:, 1:].flip(1)).flip(1).clamp(max=1), (1, 0), value=1)

    def _step(self, ranked: Tensor, rank: Tensor) -> Tensor:
        """The most that a draw takes off each place, [B, N]."""
        return ranked

    def forward(self, probs: Any, generator: torch.Generator | None = None) -> Tensor:
        probs = checks.probs(probs)
        return self._all_scores(probs, self._draws(probs, generator))

    def _forward_checked(self, probs: Tensor, checker: Checker, /) -> Tensor:
        return self._all_scores(probs, self._draws(probs))

    def _draws(self, probs: Tensor, generator: torch.Generator | None = None) -> Tensor | None:
        """u as [B, 1], or None unless the score is randomised."""
        if not self.randomized:
            return None
        return (row_draws(probs, self.seed) if generator is None else next_draws(probs, generator))[:, None]

    def _lowered(self, mass: Tensor, ranked: Tensor, rank: Tensor, draws: Tensor | None) -> Tensor:
        scores = self._score(mass, rank)
        return scores if draws is None else scores - draws * self._step(ranked, rank)

    def _all_scores(self, probs: Tensor, draws: Tensor | None) -> Tensor:
        ranked, order = sort_descending(probs)
        repeated = F.pad(ranked[:, 1:] == ranked[:, :-1], (1, 0))
        masses = self._masses(ranked).masked_fill(repeated, 1)
        if on_host(probs):  # The masses of a row without ties fall already.
            tied = repeated.view(torch.uint8).amax(1).nonzero()[:, 0]
            masses[tied] = running_min(masses[tied])
        else:
            masses = running_min(masses)
        scores = self._lowered(masses, ranked, _ranks(ranked), draws)
        return torch.empty_like(scores).scatter_(1, order, scores)

    # On a CPU, the next two give the bits of `forward`, and sort values alone.

    def _at_least(self, probs: Tensor, threshold: Tensor, checker: Checker) -> Tensor:
        if not on_host(probs) or threshold.ndim == 1:
            return super()._at_least(probs, threshold, checker)
        draws, thresholds = self._draws(probs), threshold.expand(len(probs), 1)

        def sizes(ranked: Tensor) -> Tensor:
            kept = (self._lowered(self._masses(ranked), ranked, _ranks(ranked), draws) >= threshold).numpy()
            first_dropped = kept.argmin(1)
            count = np.where(kept[np.arange(len(kept)), first_dropped], kept.shape[1], first_dropped)
            if (
                draws is not None
            ):  # A drawn score can rise with the rank: by rounding, or in a row above a sum of 1.
                count[kept.sum(1, np.int32) != count] = -1
            return torch.from_numpy(count)

        def plain(rows: Tensor | slice) -> Tensor:
            return self._all_scores(probs[rows], None if draws is None else draws[rows]) >= thresholds[rows]

        return largest_entries(probs, sizes, plain)

    def _at_labels(self, probs: Tensor, labels: Tensor, checker: Checker) -> Tensor:
        if not on_host(probs):
            return super()._at_labels(probs, labels, checker)
        own, earlier = (
            at_labels(probs, labels)[:, None],
            torch.arange(probs.shape[1], device="cpu") < labels[:, None],
        )
        above, tied = (x.sum(1, True, dtype=torch.int32) for x in (probs > own, (probs == own) & earlier))
        mass = self._masses(sorted_values(probs)).gather(1, above.long())
        return self._lowered(mass, own, (1 + above + tied).to(probs), self._draws(probs))[:, 0]


class APS(_Ranked):
    """The tail mass Σ_j p_j·1(p_j ≤ p_i), and exactly 1 for the top class. It calibrates `rewards.Mass`.

    With `randomized`, it is lowered by u·p_i. Sets are larger than `LAC`'s, and adapt more to hard rows.

    Examples:
        >>> ts.scores.APS()(torch.tensor([[0.5, 0.3, 0.2]]))
        tensor([[1.0000, 0.5000, 0.2000]])
    """

    _settings: ClassVar[tuple[str, ...]] = ("randomized", "seed")

    def __init__(self, *, randomized: bool = False, seed: int = 0) -> None:
        super().__init__(randomized, seed)

    def _score(self, mass: Tensor, rank: Tensor) -> Tensor:
        return mass


class RAPS(_Ranked):
    """`APS` minus penalty·max(rank − k, 0), which keeps out the long tail. With `randomized`, minus u·p_i.

    The rank counts from 1 from the largest p, the lower index first among ties.

    Examples:
        >>> ts.scores.RAPS(penalty=0.1, k=2)(torch.tensor([[0.5, 0.3, 0.2]]))
        tensor([[1.0000, 0.5000, 0.1000]])
    """

    _settings = ("penalty", "k", "randomized", "seed")

    def __init__(self, penalty: float, k: int, *, randomized: bool = False, seed: int = 0) -> None:
        super().__init__(randomized, seed)
        self.penalty = checks.number("penalty", penalty, 0)
        self.k = checks.integer("k", k, 0)

    def _score(self, mass: Tensor, rank: Tensor) -> Tensor:
        return mass - self.penalty * (rank - self.k).clamp(min=0)


class SAPS(_Ranked):
    """1 at rank 1, and else 1 − max p − weight·(rank − 2): only the top probability and the ranks count.

    With `randomized`, it is lowered by u·max p at rank 1 and by u·weight below.

    Examples:
        >>> ts.scores.SAPS(weight=0.1)(torch.tensor([[0.5, 0.3, 0.2]]))
        tensor([[1.0000, 0.5000, 0.4000]])
    """

    _settings = ("weight", "randomized", "seed")

    def __init__(self, weight: float, *, randomized: bool = False, seed: int = 0) -> None:
        super().__init__(randomized, seed)
        self.weight = checks.number("weight", weight, 0, ends="()")

    def _score(self, mass: Tensor, rank: Tensor) -> Tensor:
        return torch.where(rank == 1, 1, mass - self.weight * (rank - 2))

    def _masses(self, ranked: Tensor) -> Tensor:
        return (1 - ranked[:, :1]).expand_as(ranked)

    def _step(self, ranked: Tensor, rank: Tensor) -> Tensor:
        return torch.where(rank == 1, ranked, self.weight)


def _ranks(reference: Tensor) -> Tensor:
    """1…N, for `reference` [B, N]."""
    return torch.arange(1, reference.shape[1] + 1, device=reference.device, dtype=reference.dtype)
