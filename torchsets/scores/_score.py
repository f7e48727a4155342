"""Scores: their contract, the built-in ones, and how a rule gets sets from any."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from torchsets._core import checks
from torchsets._core.arithmetic import array_running_sum, at_labels, reaches, running_min, running_sum
from torchsets._core.checks import AT_ONCE, Checker
from torchsets._core.devices import cast_to, on_device_of, on_host
from torchsets._core.draws import next_draws, row_draws
from torchsets._core.errors import RowError
from torchsets._core.modules import without_autocast
from torchsets._core.ranking import sort_descending
from torchsets._parts.part import Part, call_checked
from torchsets.taxonomy._taxonomy import Blocks, Taxonomy, require_taxonomy


class Score(Part, ABC):
    """Rates each class of a row. A subclass defines `forward`, and must treat each row on its own.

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
        return reaches(self._forward_checked(probs, checker), threshold)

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
    """A score that depends on a class's rank, and on a mass such as that of the less probable classes.

    With `randomized`, it is lowered by u times a step, with one uniform draw u for each row. That draw is a
    hash of `seed` and the row's probabilities, unless the call gives a `generator`.

    `_score`, `_masses` and `_step` take tensors or NumPy arrays, and give the same bits for both.
    """

    def __init__(self, randomized: bool, seed: int) -> None:
        super().__init__()
        self.randomized = checks.flag("randomized", randomized)
        self.seed = checks.integer("seed", seed, 0)

    @abstractmethod
    def _score(self, mass: Any, rank: Any) -> Any:
        """The deterministic score. It never rises with the rank, or as the mass falls."""

    def _masses(self, rising: Any) -> Any:
        """The mass at each place of the probabilities [B, N], which are sorted from the smallest."""
        # Summing from the small end keeps the precision that 1 − cumsum loses.
        if isinstance(rising, np.ndarray):
            masses = array_running_sum(rising)
            masses[:, -1] = 1
            return np.minimum(masses, 1, out=masses)
        return F.pad(running_sum(rising[:, :-1]).clamp(max=1), (0, 1), value=1)

    def _step(self, probs: Any, rank: Any) -> Any:
        """The most that a draw takes off the score of each of the sorted `probs` [B, N]."""
        return probs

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

    def _lowered(self, mass: Any, probs: Any, rank: Any, draws: Any) -> Any:
        scores = self._score(mass, rank)
        return scores if draws is None else scores - draws * self._step(probs, rank)

    def _all_scores(self, probs: Tensor, draws: Tensor | None) -> Tensor:
        ranked, order = sort_descending(probs)
        repeated = F.pad(ranked[:, 1:] == ranked[:, :-1], (1, 0))
        masses = self._masses(ranked.flip(1)).flip(1).masked_fill(repeated, 1)
        if on_host(probs):  # The masses of a row without ties fall already.
            tied = repeated.view(torch.uint8).amax(1).nonzero()[:, 0]
            masses[tied] = running_min(masses[tied])
        else:
            masses = running_min(masses)
        ranks = torch.arange(1, probs.shape[1] + 1, device=probs.device, dtype=probs.dtype)
        scores = self._lowered(masses, ranked, ranks, draws)
        return torch.empty_like(scores).scatter_(1, order, scores)

    # On a CPU, the next two methods sort only the values, which is several times faster than sorting the
    # classes too. Their results equal those of `forward` bit for bit.

    def _at_least(self, probs: Tensor, threshold: Tensor, checker: Checker) -> Tensor:
        if not on_host(probs) or threshold.ndim == 1:
            return super()._at_least(probs, threshold, checker)
        values, draws = probs.numpy(force=True), self._draws(probs)
        rising, ranks = np.sort(values), np.arange(values.shape[1], 0, -1, dtype=values.dtype)
        scores = self._lowered(self._masses(rising), rising, ranks, None if draws is None else draws.numpy())
        kept = scores >= (threshold.numpy(force=True) if threshold.ndim else threshold.item())
        smallest = np.minimum.reduce(rising, 1, keepdims=True, initial=np.inf, where=kept)
        mask = torch.from_numpy(values >= smallest)
        # No single probability divides a row whose threshold falls inside a group of ties, or whose
        # randomised scores are out of order. Such rows get all their scores computed.
        if np.count_nonzero(differs := (rising >= smallest) != kept):
            rows = torch.from_numpy(differs.any(1))
            scores = self._all_scores(probs[rows], None if draws is None else draws[rows])
            mask[rows] = scores >= (threshold[rows] if threshold.ndim else threshold)
        return mask

    def _at_labels(self, probs: Tensor, labels: Tensor, checker: Checker) -> Tensor:
        if not on_host(probs):
            return super()._at_labels(probs, labels, checker)
        own = at_labels(probs, labels)[:, None]
        earlier = torch.arange(probs.shape[1], device="cpu") < labels[:, None]
        above, tied = (x.sum(1, True, dtype=torch.int32) for x in (probs > own, (probs == own) & earlier))
        masses = self._masses(torch.from_numpy(np.sort(probs.numpy(force=True))))
        mass = masses.gather(1, probs.shape[1] - 1 - above.long())
        return self._lowered(mass, own, (1 + above + tied).to(probs), self._draws(probs))[:, 0]


class APS(_Ranked):
    """The adaptive score: the tail mass Σ_j p_j·1(p_j ≤ p_i), and exactly 1 for the top class.

    Its sets are those of `rewards.Mass`. They are larger than `LAC`'s, and adapt more to hard rows.

    Args:
        randomized: whether to subtract u·p_i, with one uniform draw u for each row.
        seed: u is a hash of this and of the row's probabilities, unless the call gives a `generator`.

    Examples:
        >>> ts.scores.APS()(torch.tensor([[0.5, 0.3, 0.2]]))
        tensor([[1.0000, 0.5000, 0.2000]])
    """

    _settings: ClassVar[tuple[str, ...]] = ("randomized", "seed")

    def __init__(self, *, randomized: bool = False, seed: int = 0) -> None:
        super().__init__(randomized, seed)

    def _score(self, mass: Any, rank: Any) -> Any:
        return mass


class RAPS(_Ranked):
    """The score of `APS` minus penalty·max(rank − k, 0), which keeps the long tail out of the sets.

    The most probable class has rank 1. Among ties, the lower index comes first.

    Args:
        penalty: what each rank after the first k subtracts.
        k: how many ranks have no penalty.
        randomized, seed: as for `APS`.

    Examples:
        >>> ts.scores.RAPS(penalty=0.1, k=2)(torch.tensor([[0.5, 0.3, 0.2]]))
        tensor([[1.0000, 0.5000, 0.1000]])
    """

    _settings = ("penalty", "k", "randomized", "seed")

    def __init__(self, penalty: float, k: int, *, randomized: bool = False, seed: int = 0) -> None:
        super().__init__(randomized, seed)
        self.penalty = checks.number("penalty", penalty, 0)
        self.k = checks.integer("k", k, 0)

    def _score(self, mass: Any, rank: Any) -> Any:
        return mass - self.penalty * (rank - self.k).clip(min=0)


class SAPS(_Ranked):
    """A score that uses only the top probability and the ranks.

    It is 1 at rank 1, and 1 − max p − weight·(rank − 2) at the other ranks.

    Args:
        weight: what each further rank subtracts, above 0.
        randomized, seed: as for `APS`, but they subtract u·max p at rank 1, and u·weight below it.

    Examples:
        >>> ts.scores.SAPS(weight=0.1)(torch.tensor([[0.5, 0.3, 0.2]]))
        tensor([[1.0000, 0.5000, 0.4000]])
    """

    _settings = ("weight", "randomized", "seed")

    def __init__(self, weight: float, *, randomized: bool = False, seed: int = 0) -> None:
        super().__init__(randomized, seed)
        self.weight = checks.number("weight", weight, 0, ends="()")

    def _score(self, mass: Any, rank: Any) -> Any:
        return _library(rank).where(rank == 1, 1, mass - self.weight * (rank - 2))

    def _masses(self, rising: Any) -> Any:
        return _library(rising).broadcast_to(1 - rising[:, -1:], rising.shape)

    def _step(self, probs: Any, rank: Any) -> Any:
        return _library(rank).where(rank == 1, probs, self.weight)


def _library(x: Tensor | NDArray[Any]) -> Any:
    return torch if isinstance(x, Tensor) else np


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
    """The probability relative to the class's frequency, ω_i·p_i/π_i, for `Conformal(…, average="macro")`.

    Where the probabilities are right, it gives the smallest sets for that kind of coverage.

    Args:
        model_priors: π [N], each class's frequency as the probabilities have it: in the model's training data
            or, after a stage that learns, in the held-out rows. Counts will do.
        class_weights: ω [N], the same weights as the rule has. They are scaled to a mean of 1.

    Examples:
        >>> ts.scores.Prevalence([3, 1])([[0.75, 0.25], [0.375, 0.625]]).tolist()
        [[1.0, 1.0], [0.5, 2.5]]
    """

    _settings = ("model_priors", "class_weights")

    def __init__(self, model_priors: Any, class_weights: Any = None) -> None:
        super().__init__()
        priors = checks.per_class("model_priors", model_priors)
        weights = torch.ones_like(priors)
        if class_weights is not None:
            weights = checks.per_class("class_weights", class_weights)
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
    other class. It is inf where the denominator is 0. `taxonomy` gives the blocks, and a small `ratio`
    keeps the sets inside the likely blocks.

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
        cost = torch.where(self._blocks.top_classes(probs), outside, outside + self.ratio * inside)
        return torch.where(cost > 0, probs / cost, torch.inf)


class Ancestor(_Unsorted):
    """The mass outside the largest node that holds the top class but not i, and 1 for the top class.

    Every set is then one node above the top class in `taxonomy`, which may have any depth.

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
