"""Split conformal prediction with the exact finite-sample rank."""

import math
import warnings
from fractions import Fraction
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchsets import _checks
from torchsets._arithmetic import at_labels
from torchsets._part import Fitted, NotCalibratedError


class Conformal(Fitted):
    """Sets {i : score_i ≥ threshold} that hold the true class with probability at least 1 − `alpha`.

    From n calibration rows, the threshold is the j-th smallest true-class score, j = floor(α·(n+1)).
    The probability is over the calibration rows and the new row together, which must be exchangeable and
    unseen by the model. It is 1 − j/(n+1) exactly where scores have no ties.
    """

    _settings = ("score", "alpha")
    _sized_by_data = True
    threshold: Tensor

    def __init__(self, score: nn.Module, alpha: float) -> None:
        super().__init__()
        self.score = _checks.module("score", score, "scores.LAC()")
        self.alpha = _checks.number("alpha", alpha, 0, 1, "()")
        self.register_buffer("threshold", torch.tensor(math.nan))

    @torch.no_grad()
    def calibrate(self, probs: Any, labels: Any) -> Self:
        """Set the threshold from probabilities [n, N] and true classes [n], replacing any earlier one."""
        probs = _checks.probs(probs)
        rows, classes = probs.shape
        _checks.some_rows("probs", rows)
        labels = _checks.labels(labels, probs)
        alpha = Fraction(str(self.alpha))
        rank = math.floor(alpha * (rows + 1))
        if rank == 0:
            warnings.warn(
                f"alpha={self.alpha} needs at least {math.ceil(1 / alpha) - 1} rows to calibrate, "
                f"got {rows}; every set will hold all classes",
                stacklevel=3,
            )
        threshold = self._order_statistic(probs, labels, rank)
        # Rounding a float64 threshold is not enough for float32 rows: their scores round at every step, and
        # a group of ties could land just below it. So those rows get a threshold of their own.
        single = (
            threshold if probs.dtype == torch.float32 else self._order_statistic(probs.float(), labels, rank)
        )
        self.threshold = threshold
        self._facts = {"rows": rows, "classes": classes, "rank": rank, "float32_threshold": float(single)}
        return self

    def forward(self, probs: Any) -> Tensor:
        """The sets, a boolean [B, N], of probabilities [B, N]."""
        if not self._facts:
            raise NotCalibratedError("Conformal has no threshold yet; call calibrate on held-out rows first")
        probs = _checks.probs(probs)
        _checks.same_classes(probs.shape[1], self._facts["classes"], "the calibration")
        if probs.dtype == torch.float32 and self.threshold.dtype == torch.float64:
            return self._scores(probs) >= self._facts["float32_threshold"]
        return self._scores(probs.to(self.threshold.dtype)) >= self.threshold.to(probs.device)

    def _order_statistic(self, probs: Tensor, labels: Tensor, rank: int) -> Tensor:
        true_scores = at_labels(self._scores(probs), labels)
        return true_scores.kthvalue(rank).values if rank else true_scores.new_tensor(-math.inf)

    def _scores(self, probs: Tensor) -> Tensor:
        with torch.autocast(probs.device.type, enabled=False):
            scores = self.score(probs)
        name = type(self.score).__name__
        if scores.shape != probs.shape or not scores.is_floating_point():
            raise TypeError(
                f"score must return floats of shape {list(probs.shape)}, but {name} gave {scores.dtype} of "
                f"shape {list(scores.shape)}; use one of torchsets.scores, not a reward"
            )
        if (bad := scores.amax(1).isnan()).any():
            raise ValueError(f"the score {name} is NaN in row {_checks.first(bad)}; define it for every row")
        return scores.to(probs.dtype)
