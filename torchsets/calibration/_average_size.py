"""A threshold that fixes the mean size of the sets."""

import math
from fractions import Fraction
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchsets._core import checks
from torchsets._core.checks import AT_ONCE, Checker
from torchsets._core.chunks import in_cache
from torchsets._core.errors import warn
from torchsets._parts.part import digest
from torchsets.calibration._split import ScoreFacts, ScoreRule, versions
from torchsets.scores._score import at_least, scores_of


class AverageSize(ScoreRule[ScoreFacts]):
    """Sets {i : score_i ≥ threshold} with at most `size` classes on average. It needs no labels.

    The threshold is the lowest of all classes' scores at which the calibration sets' mean size is at most
    `size`. On new rows that holds up to sampling error, and no coverage is guaranteed.

    Args:
        score: one of `torchsets.scores`.
        size: the mean number of classes that a set may have.

    Examples:
        >>> rule = ts.AverageSize(ts.scores.LAC(), size=1.5).calibrate([[0.9, 0.1], [0.6, 0.4]])
        >>> rule([[0.9, 0.1], [0.6, 0.4]]).sum(1)
        tensor([1, 2])
    """

    _settings = ("score", "size")
    _facts_type = ScoreFacts
    threshold: Tensor
    float32_threshold: Tensor

    def __init__(self, score: nn.Module, size: float) -> None:
        super().__init__(score)
        self.size = checks.number("size", size, 0, ends="()")
        self.register_buffer("threshold", torch.tensor(math.nan, device="cpu"))
        self.register_buffer("float32_threshold", torch.tensor(math.nan, device="cpu"))

    @torch.no_grad()
    def calibrate(self, probs: Any, labels: Any = None) -> Self:
        """Set the threshold from probabilities [n, N], replacing any earlier one. `labels` are not used."""
        probs = checks.probs(probs)
        checks.some_rows("probs", len(probs))
        thresholds = [self._lowest(in_cache(partial(scores_of, self.score), p)) for p in versions(probs)]
        self.threshold, self.float32_threshold = thresholds[0], thresholds[-1].clone()
        self._facts = ScoreFacts(
            rows=len(probs), classes=probs.shape[1], versions=len(thresholds), digest=digest(self.threshold)
        )
        return self

    def forward(self, probs: Any) -> Tensor:
        """The sets, a boolean [B, N], of probabilities [B, N]."""
        return in_cache(lambda rows: self._forward_checked(rows, AT_ONCE), self._checked_probs(probs))

    def _forward_checked(self, probs: Tensor, checker: Checker, /) -> Tensor:
        probs, version = self._matched(probs)
        return at_least(self.score, probs, self.float32_threshold if version else self.threshold, checker)

    def _lowest(self, scores: Tensor) -> Tensor:
        allowed = math.floor(Fraction(str(self.size)) * len(scores))
        if allowed >= scores.numel():
            return scores.new_tensor(-math.inf)
        top = scores.flatten().topk(allowed + 1, sorted=False).values
        cut = top.min()
        if (top > cut).any():
            return top[top > cut].min()
        message = f"the classes that tie for the highest score exceed a mean size of {self.size}"
        if cut == math.inf:
            raise ValueError(f"{message}, and that score is infinite; raise size, or use another score")
        warn(f"{message}, so every set is empty; raise size")
        return cut.nextafter(cut.new_tensor(math.inf))

    def _notes(self) -> list[str]:
        return [f"Their sets have at most {self.size:g} classes on average."]
