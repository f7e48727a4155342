"""Scores: their contract, the built-in ones, and how a rule gets sets from any."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torchsets._core import checks
from torchsets._core.arithmetic import at_labels, running_min, running_sum
from torchsets._core.checks import AT_ONCE, Checker
from torchsets._core.devices import FEW_ENTRIES, cast_to, on_device_of, on_host
from torchsets._core.draws import next_draws, row_draws
from torchsets._core.errors import RowError
from torchsets._core.modules import without_autocast
from torchsets._core.ranking import largest_entries, sort_descending, sorted_values
from torchsets._parts.part import Part, call_checked
from torchsets.taxonomy._blocks import Blocks
from torchsets.taxonomy._taxonomy import Taxonomy, require_taxonomy


class Score(Part, ABC):
    """A subclass defines `forward`. A row's scores must not depend on the other rows.

    Examples:
        >>> class Gap(ts.scores.Score):
        ...     def forward(self, probs):
        ...         return probs - probs.amax(1, keepdim=True)
        >>> Gap()(torch.tensor([[0.5, 0.3, 0.2]]))
        tensor([[ 0.0000, -0.2000, -0.3000]])
    """

    _namespace = "scores."

    @abstractmethod
    def forward(self, probs: Tensor) -> Tensor:
        """Scores [B, N], larger for a more plausible class, of probabilities [B, N]."""

    def _at_least(self, probs: Tensor, threshold: Tensor, checker: Checker) -> Tensor:
        scores = self._forward_checked(probs, checker)
        if on_host(scores) and scores.numel() > FEW_ENTRIES and scores.dtype == threshold.dtype:
            return torch.from_numpy(scores.numpy(force=True) >= threshold.numpy())  # Several times faster.
        return scores >= threshold

    def _at_labels(self, probs: Tensor, labels: Tensor, checker: Checker) -> Tensor:
        return at_labels(self._forward_checked(probs, checker), labels)


def scores_of(score: nn.Module, probs: Tensor, checker: Checker = AT_ONCE) -> Tensor:
    """`score(probs)` for checked probabilities, as [B, N] in their dtype. A user's score is checked."""
    if isinstance(score, Score) and score._is_plain():
        return call_checked(score, probs, checker, {})
    with without_autocast(probs.device):
        scores = score(probs)
    name = type(score).__name__
    if scores.shape != probs.shape or not scores.is_floating_point():
        raise TypeError(
            f"score must return floats of shape {list(probs.shape)}, but {name} gave {scores.dtype} of "
            f"shape {list(scores.shape)}; use one of torchsets.scores, not a reward"
        )
    if (row := checker.bad_row(lambda: scores.amax(1).isnan())) is not None:
        raise RowError(row, f"the score {name} is NaN in row {{row}}; define it for every row")
    return scores.to(probs.dtype)


def scores_at(score: nn.Module, probs: Tensor, labels: Tensor) -> Tensor:
    """The scores [B] of the classes in `labels` [B]."""
    if isinstance(score, Score) and score._is_plain():
        return score._at_labels(probs, labels, AT_ONCE)
    return at_labels(scores_of(score, probs), labels)


def at_least(score: nn.Module, probs: Tensor, threshold: Tensor, checker: Checker) -> Tensor:
    """The sets [B, N] of the classes whose score reaches `threshold`: a scalar, [B, 1] or [N]."""
    if isinstance(score, Score) and score._is_plain():
        return score._at_least(probs, on_device_of(threshold, probs), checker)
    return scores_of(score, probs, checker) >= on_device_of(threshold, probs)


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


class _Unsorted(Score):
    def forward(self, probs: Any) -> Tensor:
        return self._forward_checked(checks.probs(probs), AT_ONCE)


class LAC(_Unsorted):
    """The probability p_i itself: the largest cost at which `rewards.Linear` holds class i.

    Where the probabilities are right, it gives the smallest sets on average for a given coverage.

    Examples:
        >>> ts.scores.LAC()([[0.5, 0.3, 0.2]]).tolist()
        [[0.5, 0.3, 0.2]]
    """

    def _forward_checked(self, probs: Tensor, checker: Checker, /) -> Tensor:
        return probs


class Prevalence(_Unsorted):
    """ω_i·p_i/π_i. With `Conformal(…, average="macro")`, it gives the smallest sets if p is right.

    Args:
        model_priors: π [N], each class's frequency as the probabilities have it: in the model's training data
            or, after a stage that learns, in the held-out rows. Counts will do.
        class_weights: ω [N], those of the rule. They are scaled to a mean of 1.

    Examples:
        >>> ts.scores.Prevalence([3, 1])([[0.75, 0.25], [0.375, 0.625]]).tolist()
        [[1.0, 1.0], [0.5, 2.5]]
    """

    _settings = ("model_priors", "class_weights")

    def __init__(self, model_priors: Any, class_weights: Any = None) -> None:
        super().__init__()
        priors = checks.per_class("model_priors", model_priors)
        weights = (
            torch.ones_like(priors)
            if class_weights is None
            else checks.per_class("class_weights", class_weights)
        )
        checks.same_classes(len(weights), len(priors), "model_priors")
        if not (priors.all() and weights.any()):
            raise ValueError(
                "model_priors must be above 0 for every class, and class_weights for at least one"
            )
        self.model_priors = checks.frozen(priors)
        self.class_weights = None if class_weights is None else checks.frozen(weights)
        self._divisors = priors / priors.sum() / (weights / weights.mean())

    def _forward_checked(self, probs: Tensor, checker: Checker, /) -> Tensor:
        checks.same_classes(probs.shape[1], self._divisors.shape[0], "model_priors")
        return probs / cast_to(self._divisors, probs)


class Composite(_Unsorted):
    """The largest b at which `rewards.Composite(taxonomy, ratio·b, b)` holds class i.

    With P the mass of its block, that is p_i/(1−P) for the block's top class and p_i/(1−P + ratio·P) for any
    other; inf where the denominator is 0. A small `ratio` keeps sets inside the likely blocks.

    Examples:
        >>> blocks = ts.Taxonomy.from_blocks([0, 0, 1, 1])
        >>> ts.scores.Composite(blocks, ratio=0.5)(torch.tensor([[0.4, 0.1, 0.3, 0.2]]))
        tensor([[0.8000, 0.1333, 0.6000, 0.2667]])
    """

    _settings = ("taxonomy", "ratio")

    def __init__(self, taxonomy: Taxonomy, ratio: float) -> None:
        super().__init__()
        self._blocks = Blocks(taxonomy)
        self.taxonomy = taxonomy
        self.ratio = checks.number("ratio", ratio, 0)

    def _forward_checked(self, probs: Tensor, checker: Checker, /) -> Tensor:
        inside, outside = self._blocks.masses(probs)
        cost = torch.where(self._blocks.leaders(probs), outside, outside + self.ratio * inside)
        return torch.where(cost > 0, probs / cost, torch.inf)


class Ancestor(_Unsorted):
    """The mass outside the largest node that holds the top class but not i, and 1 for the top class.

    Every set is then one node above the top class, in a tree of any depth.

    Examples:
        >>> tree = ts.Taxonomy.from_paths(["bird/owl", "bird/crow", "fish/cod", "fish/eel"])
        >>> ts.scores.Ancestor(tree)(torch.tensor([[0.4, 0.1, 0.3, 0.2]]))
        tensor([[1.0000, 0.6000, 0.5000, 0.5000]])
    """

    _settings = ("taxonomy",)

    def __init__(self, taxonomy: Taxonomy) -> None:
        super().__init__()
        self.taxonomy = require_taxonomy(taxonomy)
        self._tree = taxonomy._tree

    def _forward_checked(self, probs: Tensor, checker: Checker, /) -> Tensor:
        # The mass outside a node falls on the way up, so the largest node that lacks i has the least.
        return self._tree.least_without(self._tree.outsides(probs), probs.argmax(1)).clamp(max=1)
