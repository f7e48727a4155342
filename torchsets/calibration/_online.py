"""A threshold that follows the data."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchsets._core import checks
from torchsets._core.arithmetic import at_labels
from torchsets._core.checks import AT_ONCE, Checker
from torchsets._core.chunks import by_class_rows
from torchsets._core.devices import unfitted
from torchsets._parts.fitted import Calibrated
from torchsets._parts.part import digest
from torchsets.calibration._split import RuleFacts
from torchsets.results._guarantee import percent
from torchsets.scores._score import scores_at, scores_of

_QUANTILES = 1001


@dataclass(frozen=True, kw_only=True)
class OnlineFacts(RuleFacts):
    """The `level` a and its threshold `cut`, after `misses` among so many `labels`."""

    level: float
    cut: float
    labels: int = 0
    misses: int = 0


class OnlineConformal(Calibrated[OnlineFacts]):
    """Sets whose miss rate tends to `alpha` in the long run, on any sequence of labelled rows.

    The threshold is the quantile of the calibration's true-class scores at a level a, which starts at α.
    Below 0 the sets are full, and above 1 empty. The k-th label changes a by −η_k·(miss − α), with η_k =
    step·k^−decay. If no label is more than D rows late, the miss rate of the first T is within
    (1 + (D + 1)·step)/(η_T·T) of α. Nothing is promised for any one row, or for a shorter stretch.

    Args:
        score, alpha: as for `Conformal`.
        step: larger follows a change sooner, and makes the sizes vary more.
        decay: with 0, it keeps following. With 0.6 and a `step` near 0.1, it settles where nothing changes.

    Examples:
        >>> probs = torch.randn(2000, 3).softmax(1)
        >>> rule = ts.OnlineConformal(ts.scores.LAC(), 0.1).calibrate(probs, probs.argmax(1))
        >>> before = rule.threshold
        >>> bool(rule.update(probs[:10], probs[:10].argmin(1)).threshold < before)
        True
    """

    _settings = ("score", "alpha", "step", "decay")
    _facts_type = OnlineFacts
    quantiles: Tensor

    def __init__(self, score: nn.Module, alpha: float, *, step: float = 0.005, decay: float = 0.0) -> None:
        super().__init__()
        self.score = checks.module("score", score, "scores.LAC()")
        self.alpha = checks.number("alpha", alpha, 0, 1, "()")
        self.step = checks.number("step", step, 0, 1, "(]")
        self.decay = checks.number("decay", decay, 0, 1)
        self.register_buffer("quantiles", unfitted())

    @property
    def threshold(self) -> Tensor:
        """The present one, as a scalar."""
        return torch.tensor(self._calibration().cut, dtype=torch.float64, device="cpu")

    @torch.no_grad()
    def calibrate(self, probs: Any, labels: Any) -> Self:
        """Start anew, from probabilities [n, N] and true classes [n]."""
        probs = checks.probs(probs)
        checks.some_rows("probs", len(probs))
        true = by_class_rows(lambda p, y: scores_at(self.score, p, y), probs, checks.labels(labels, probs))
        places = (
            torch.linspace(0, len(true) - 1, min(len(true), _QUANTILES), dtype=torch.float64, device="cpu")
            .round()
            .long()
        )
        self.quantiles = true.cpu().double().clamp(-1e30, 1e30).sort().values[places]
        cut, start = self._cut(self.alpha), digest(self.quantiles)
        self._facts = OnlineFacts(
            rows=len(true), classes=probs.shape[1], digest=start, level=self.alpha, cut=cut
        )
        return self

    def forward(self, probs: Any) -> Tensor:
        """The sets, a boolean [B, N], of probabilities [B, N]."""
        return self._forward_checked(checks.probs(probs), AT_ONCE)

    @torch.no_grad()
    def update(self, probs: Any, labels: Any, mask: Any = None) -> Self:
        """Move the threshold by the true classes [B] of some rows.

        `mask` [B, N] holds the sets that they were given. It is needed if the threshold has moved since.
        """
        facts, probs = self._calibration(), checks.probs(probs)
        checks.same_classes(probs.shape[1], facts.classes, "the calibration")
        mask = self(probs) if mask is None else checks.mask(mask, probs)
        missed = ~at_labels(mask, checks.labels(labels, probs))
        level = facts.level
        for count, miss in enumerate(missed.tolist(), facts.labels + 1):
            level -= self.step * count**-self.decay * (miss - self.alpha)
        totals = {"labels": facts.labels + len(missed), "misses": facts.misses + int(missed.sum())}
        self._facts = replace(facts, level=level, cut=self._cut(level), **totals)  # type: ignore[arg-type]
        return self

    def _forward_checked(self, probs: Tensor, checker: Checker, /) -> Tensor:
        facts = self._calibration()
        checks.same_classes(probs.shape[1], facts.classes, "the calibration")
        scores = scores_of(self.score, probs, checker)
        return torch.zeros_like(scores, dtype=torch.bool) if facts.level > 1 else scores >= facts.cut

    def _cut(self, level: float) -> float:
        if not 0 <= level <= 1:
            return math.copysign(math.inf, level)
        place = level * (len(self.quantiles) - 1)
        low, high = (float(self.quantiles[index]) for index in (math.floor(place), math.ceil(place)))
        return low + (high - low) * (place % 1)

    def _notes(self) -> list[str]:
        facts = self._calibration()
        lines = [
            f"In the long run, {percent(self.alpha)} of the sets whose labels go to update miss, whatever "
            "the data. Nothing is promised for one row, or for a short stretch."
        ]
        so_far = f"So far, {facts.misses} of {facts.labels} missed. The threshold is {facts.cut:.4g}."
        return [*lines, so_far]
