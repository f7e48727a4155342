"""What the rules with a calibrated threshold share."""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from torchsets._core import checks
from torchsets._parts.fitted import Calibrated, ThresholdFacts


@dataclass(frozen=True, kw_only=True)
class RuleFacts(ThresholdFacts):
    classes: int


@dataclass(frozen=True, kw_only=True)
class ScoreFacts(RuleFacts):
    versions: int


S = TypeVar("S", bound=ScoreFacts)


class ScoreRule(Calibrated[S]):
    """A rule that compares scores with thresholds.

    Rounding a float64 threshold is not enough for float32 rows: their scores round at every step, and a
    group of ties could land just below it. So a calibration in float64 is done in float32 too. What it
    keeps has a first dimension of V = 1 or 2 *versions*, and the first is in the calibration's own dtype.
    """

    def __init__(self, score: nn.Module) -> None:
        super().__init__()
        self.score = checks.module("score", score, "scores.LAC()")

    def _checked_probs(self, probs: Any) -> Tensor:
        self._calibration()
        return checks.probs(probs)

    def _matched(self, probs: Tensor) -> tuple[Tensor, int]:
        """Checked probabilities in a dtype that was calibrated, and the version to use for them."""
        facts, is_float32 = self._calibration(), probs.dtype == torch.float32
        checks.same_classes(probs.shape[1], facts.classes, "the calibration")
        if facts.versions == 1:
            return probs if is_float32 else probs.float(), 0
        return probs, int(is_float32)


def versions(probs: Tensor) -> list[Tensor]:
    return [probs] if probs.dtype == torch.float32 else [probs, probs.float()]
