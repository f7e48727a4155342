"""A conformal threshold for rows with any number of true labels."""

import bisect
import math
from fractions import Fraction
from typing import Any, Self

import torch
from torch import Tensor

from torchsets._core import checks
from torchsets._core.checks import AT_ONCE, Checker
from torchsets._core.devices import cast_to
from torchsets._core.errors import TooFewRowsWarning, warn
from torchsets._parts.fitted import Calibrated
from torchsets._parts.part import digest
from torchsets.calibration import _ranks
from torchsets.calibration._split import RuleFacts
from torchsets.metrics._measures import missed_fractions
from torchsets.results._guarantee import Guarantee, percent
from torchsets.results._prediction import Prediction


class Conformal(Calibrated[RuleFacts]):
    """Sets {j : q_j ≥ threshold}, for the largest threshold with (1 + Σ_rows loss)/(n+1) ≤ `alpha`.

    The expected loss of a new row, exchangeable with the n calibration rows, is then at most α. The labels
    need not be independent. A row with no true label loses nothing.

    Args:
        alpha: the expected loss that is allowed.
        control: "all", where a row loses 1 if its set lacks any true label, so that all are held with
            probability at least 1 − α; or "share", where it loses the fraction of its true labels that is
            missed.

    Examples:
        >>> rule = ts.multilabel.Conformal(0.4).calibrate([[0.9, 0.6], [0.8, 0.1]], [[1, 1], [1, 0]])
        >>> rule([[0.7, 0.5]])
        tensor([[ True, False]])
    """

    _namespace = "multilabel."
    _multilabel = True
    _settings = ("alpha", "control")
    _facts_type = RuleFacts
    threshold: Tensor

    def __init__(self, alpha: float, *, control: str = "all") -> None:
        super().__init__()
        if control not in ("all", "share"):
            raise ValueError(f"control must be 'all' or 'share', got {control!r}")
        self.alpha = checks.number("alpha", alpha, 0, 1, "()")
        self.control = control
        self.register_buffer("threshold", torch.tensor(math.nan, device="cpu"))

    @torch.no_grad()
    def calibrate(self, probs: Any, labels: Any) -> Self:
        """Set the threshold from probabilities and multi-hot labels [n, N], replacing any earlier one."""
        probs = checks.label_probs(probs)
        checks.some_rows("probs", len(probs))
        labels = checks.multi_hot(labels, probs)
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
            warn(_ranks.too_few(len(probs), self.alpha), TooFewRowsWarning)
        self.threshold = torch.cat([q.new_tensor([-math.inf]), q, q.new_tensor([math.inf])])[place].clone()
        self._facts = RuleFacts(rows=len(probs), classes=probs.shape[1], digest=digest(self.threshold))
        return self

    def forward(self, probs: Any) -> Tensor:
        """The sets, a boolean [B, N], of label probabilities [B, N]."""
        self._calibration()
        return self._forward_checked(checks.label_probs(probs), AT_ONCE)

    def _forward_checked(self, probs: Tensor, checker: Checker, /) -> Tensor:
        checks.same_classes(probs.shape[1], self._calibration().classes, "the calibration")
        if probs.dtype != self.threshold.dtype:
            probs = probs.float()  # So that 0.1 in float32 still ties with 0.1 in float64.
        return probs >= cast_to(self.threshold, probs)

    def guarantees(self) -> list[Guarantee]:
        """That the sets hold all true labels, or miss few of them, as `control` says."""
        facts = self._calibration()
        if self.control == "share":
            text = (
                f"The set misses at most {percent(self.alpha)} of the true labels on average, {facts.scope}."
            )
            return [_LabelsMissed(text, self.alpha, name="labels missed", rows=facts.rows)]
        text = f"The set holds all true labels at least {percent(1 - self.alpha)} of the time, {facts.scope}."
        return [_AllLabels(text, self.alpha, name="coverage", rows=facts.rows)]


class _AllLabels(Guarantee):
    _style, _monitor_words = "coverage", ("the coverage", "misses")


class _LabelsMissed(_AllLabels):
    _style = "rate"

    def failures(self, prediction: Prediction, labels: Tensor) -> tuple[Tensor, Tensor]:
        return super().failures(prediction, labels)[0], missed_fractions(prediction.mask, labels)
