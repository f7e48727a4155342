"""Scores that need no sorting: the critical costs of linear, block and tree rewards."""

from typing import Any

import torch
from torch import Tensor

from torchsets._core import checks
from torchsets._core.checker import AT_ONCE, Checker
from torchsets._core.devices import cast_to
from torchsets.scores._score import Score
from torchsets.taxonomy._blocks import Blocks
from torchsets.taxonomy._taxonomy import Taxonomy, require_taxonomy, tree_of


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
        self._tree = tree_of(taxonomy)

    def _forward_checked(self, probs: Tensor, checker: Checker, /) -> Tensor:
        # The mass outside a node falls on the way up, so the largest node that lacks i has the least.
        return self._tree.least_without(self._tree.outsides(probs), probs.argmax(1)).clamp(max=1)
