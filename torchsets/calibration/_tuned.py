"""A score whose parameters come from data."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from torchsets import metrics
from torchsets._core import checks
from torchsets._core.arithmetic import at_labels
from torchsets._parts.part import Part
from torchsets.rewards import Reward
from torchsets.scores._score import scores_of


class Tuned(Part):
    """In place of a score: the one of `candidates` that gives the smallest sets, or the best mean `reward`.

    A conformal rule compares them at its α on its fraction `tuning` of the rows, which then set no threshold.
    Its `chosen_score` is the winner, the first among ties, and the summary shows each one's figure.

    Examples:
        >>> probs = (3 * torch.randn(1000, 10)).softmax(1)
        >>> rule = ts.Conformal(ts.Tuned([ts.scores.APS(), ts.scores.LAC()]), alpha=0.1)
        >>> rule.calibrate(probs, probs.multinomial(1)).chosen_score
        LAC()
    """

    _settings = ("candidates", "reward")

    def __init__(self, candidates: Iterable[nn.Module], reward: Reward | None = None) -> None:
        super().__init__()
        found = tuple(candidates) if isinstance(candidates, Iterable) else ()
        if not found:
            raise TypeError(f"candidates must be a list of one or more scores, got {candidates!r}")
        if not isinstance(reward, Reward | None):
            raise TypeError(
                f"reward must be one of torchsets.rewards that has a method `reward`, got {reward!r}"
            )
        self.candidates = tuple(checks.module("each candidate", one, "scores.RAPS(0.01, 2)") for one in found)
        self.reward = reward
        self._submodules = nn.ModuleList(found)

    def forward(self, probs: Any) -> Tensor:
        raise TypeError(
            "Tuned gives no scores itself; use it as the score of a conformal rule, which chooses"
        )


def worths(tuned: Tuned, probs: Tensor, labels: Tensor, quantile: Callable[[Tensor], Tensor]) -> list[float]:
    """Of each candidate: its mean reward, or minus its mean size, at the `quantile` of true-class scores."""

    def worth(candidate: nn.Module) -> float:
        scores = scores_of(candidate, probs)
        mask = scores >= quantile(at_labels(scores, labels))
        value = (
            -metrics.mean_size(mask)
            if tuned.reward is None
            else metrics.mean_reward(mask, labels, tuned.reward)
        )
        if not math.isfinite(value):
            raise ValueError(
                f"the reward of {type(candidate).__name__}'s sets is {value}; use a finite reward"
            )
        return float(value)

    return list(map(worth, tuned.candidates))
