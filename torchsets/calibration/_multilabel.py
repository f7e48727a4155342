"""A conformal threshold for rows with any number of true labels."""

import bisect
import math
import warnings
from fractions import Fraction
from typing import Any, Self

import torch
from torch import Tensor

from torchsets import _checks
from torchsets._devices import like
from torchsets.calibration import _ranks
from torchsets.calibration._rule import CalibratedRule


class Conformal(CalibratedRule):
    """Sets {j : q_j ≥ threshold}, for the largest threshold with (1 + Σ_rows loss)/(n+1) ≤ `alpha`.

    The expected loss of a new row, exchangeable with the n calibration rows, is then at most α. The labels
    need not be independent. A row with no true label loses nothing.

    Args:
        control: "all", where a row loses 1 if its set lacks any true label, so that all are held with
            probability at least 1 − α; or "share", where it loses the share of its true labels that is
            missed.
    """

    _namespace = "multilabel."
    _multilabel = True
    _settings = ("alpha", "control")
    threshold: Tensor

    def __init__(self, alpha: float, *, control: str = "all") -> None:
        super().__init__()
        if control not in ("all", "share"):
            raise ValueError(f"control must be 'all' or 'share', got {control!r}")
        self.alpha = _checks.number("alpha", alpha, 0, 1, "()")
        self.control = control
        self.register_buffer("threshold", torch.tensor(math.nan))

    @torch.no_grad()
    def calibrate(self, probs: Any, labels: Any) -> Self:
        """Set the threshold from probabilities and multi-hot labels [n, N], replacing any earlier one."""
        probs = _checks.label_probs(probs)
        _checks.some_rows("probs", len(probs))
        labels = _checks.multi_hot(labels, probs)
        # Losing the label of probability q[k] costs its row 1/parts[k].
        if self.control == "all":
            q = probs.masked_fill(~labels, math.inf).amin(1)[labels.any(1)]
            parts = torch.ones_like(q, dtype=torch.long)
        else:
            q, parts = probs[labels], labels.sum(1).repeat_interleave(labels.sum(1))
        q, order = q.sort()
        parts = parts[order]

        def loss(missed: int) -> Fraction:
            counts = enumerate(parts[:missed].bincount().tolist())
            return sum((Fraction(count, part) for part, count in counts if count), Fraction(1))

        place = bisect.bisect_right(range(len(q) + 1), Fraction(str(self.alpha)) * (len(probs) + 1), key=loss)
        if place == 0:
            warnings.warn(_ranks.too_few(len(probs), self.alpha), stacklevel=3)
        self.threshold = torch.cat([q.new_tensor([-math.inf]), q, q.new_tensor([math.inf])])[place].clone()
        self._facts = {"rows": len(probs), "classes": probs.shape[1]}
        self._note_threshold()
        return self

    def forward(self, probs: Any) -> Tensor:
        """The sets, a boolean [B, N], of label probabilities [B, N]."""
        self._require_calibration()
        probs = _checks.label_probs(probs)
        _checks.same_classes(probs.shape[1], self._facts["classes"], "the calibration")
        if probs.dtype != self.threshold.dtype:
            probs = probs.float()  # So that 0.1 in float32 still ties with 0.1 in float64.
        return probs >= like(self.threshold, probs)

    def _coverage(self) -> float | None:
        return 1 - self.alpha if self.control == "all" else None

    def _promise(self) -> list[str]:
        promise = f"holds all true labels with probability at least {100 * (1 - self.alpha):.10g}%"
        if self.control == "share":
            promise = f"misses at most {100 * self.alpha:.10g}% of the true labels on average"
        return [f"Guarantee: for a new row like those, the set {promise}."]
