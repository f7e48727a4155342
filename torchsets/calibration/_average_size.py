"""A threshold that fixes the mean size of the sets."""

import math
import warnings
from fractions import Fraction
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchsets import _checks
from torchsets._chunks import in_cache
from torchsets.calibration._rule import ScoreRule, at_least, scores_of, versions


class AverageSize(ScoreRule):
    """Sets {i : score_i ≥ threshold} with at most `size` classes on average. It needs no labels.

    The threshold is the lowest of all classes' scores at which the calibration sets' mean size is at most
    `size`. On new rows that holds up to sampling error, and no coverage is guaranteed.
    """

    _settings = ("score", "size")
    threshold: Tensor
    float32_threshold: Tensor

    def __init__(self, score: nn.Module, size: float) -> None:
        super().__init__(score)
        self.size = _checks.number("size", size, 0, ends="()")
        self.register_buffer("threshold", torch.tensor(math.nan))
        self.register_buffer("float32_threshold", torch.tensor(math.nan))

    @torch.no_grad()
    def calibrate(self, probs: Any, labels: Any = None) -> Self:
        """Set the threshold from probabilities [n, N], replacing any earlier one. `labels` are not used."""
        probs = _checks.probs(probs)
        _checks.some_rows("probs", len(probs))
        thresholds = [self._lowest(in_cache(partial(scores_of, self.score), p)) for p in versions(probs)]
        self.threshold, self.float32_threshold = thresholds[0], thresholds[-1].clone()
        self._facts = {"rows": len(probs), "classes": probs.shape[1], "versions": len(thresholds)}
        self._note_threshold()
        return self

    def forward(self, probs: Any) -> Tensor:
        """The sets, a boolean [B, N], of probabilities [B, N]."""
        probs, version = self._matched(probs)
        threshold = self.float32_threshold if version else self.threshold
        return in_cache(lambda p: at_least(self.score, p, threshold), probs)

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
        warnings.warn(f"{message}, so every set is empty; raise size", stacklevel=5)
        return cut.nextafter(cut.new_tensor(math.inf))

    def _promise(self) -> list[str]:
        return [f"Their sets have at most {self.size:g} classes on average. No coverage is guaranteed."]
