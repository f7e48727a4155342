"""What the rules with a calibrated threshold share."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

from torchsets import _checks
from torchsets._arithmetic import at_labels
from torchsets._devices import beside
from torchsets._modules import without_autocast
from torchsets._part import Fitted, NotCalibratedError
from torchsets._watch import bad_row
from torchsets.scores import _Ranked


class CalibratedRule(Fitted, ABC):
    """A rule whose `_facts` hold at least the `rows` and `classes` of its calibration, once it has one."""

    _sized_by_data = True

    @abstractmethod
    def _promise(self) -> list[str]:
        """What the calibration guarantees, in sentences for the summary."""

    def _coverage(self) -> float | None:
        """The guaranteed coverage, if there is one."""
        return None

    def _require_calibration(self) -> None:
        if not self._facts:
            raise NotCalibratedError(
                f"{type(self).__name__} has no threshold yet; call calibrate on held-out rows first"
            )


class ScoreRule(CalibratedRule):
    """A rule that compares scores with thresholds.

    Rounding a float64 threshold is not enough for float32 rows: their scores round at every step, and a
    group of ties could land just below it. So a calibration in float64 is done in float32 too. What it
    keeps has a first dimension of V = 1 or 2 *versions*, and the first is in the calibration's own dtype.
    """

    def __init__(self, score: nn.Module) -> None:
        super().__init__()
        self.score = _checks.module("score", score, "scores.LAC()")

    def _matched(self, probs: Any) -> tuple[Tensor, int]:
        """Checked probabilities in a dtype that was calibrated, and the version to use for them."""
        self._require_calibration()
        probs = _checks.probs(probs)
        _checks.same_classes(probs.shape[1], self._facts["classes"], "the calibration")
        if self._facts["versions"] == 1:
            return probs.float(), 0
        return probs, int(probs.dtype == torch.float32)


def versions(probs: Tensor) -> list[Tensor]:
    return [probs] if probs.dtype == torch.float32 else [probs, probs.float()]


def scores_of(score: nn.Module, probs: Tensor) -> Tensor:
    """`score(probs)`, [B, N], checked and in the dtype of `probs`."""
    with without_autocast(probs.device):
        scores = score(probs)
    name = type(score).__name__
    if scores.shape != probs.shape or not scores.is_floating_point():
        raise TypeError(
            f"score must return floats of shape {list(probs.shape)}, but {name} gave {scores.dtype} of "
            f"shape {list(scores.shape)}; use one of torchsets.scores, not a reward"
        )
    if (row := bad_row(lambda: scores.amax(1).isnan())) is not None:
        raise ValueError(f"the score {name} is NaN in row {row}; define it for every row")
    return scores.to(probs.dtype)


def scores_at(score: nn.Module, probs: Tensor, labels: Tensor) -> Tensor:
    """The scores [B] of the classes in `labels` [B]."""
    if isinstance(score, _Ranked) and score._has_shortcuts(probs):
        return score._at_labels(probs, labels)
    return at_labels(scores_of(score, probs), labels)


def at_least(score: nn.Module, probs: Tensor, threshold: Tensor) -> Tensor:
    """The sets [B, N] of the classes whose score reaches a scalar `threshold`."""
    if isinstance(score, _Ranked) and score._has_shortcuts(probs):
        return score._at_least(probs, beside(threshold, probs))
    return scores_of(score, probs) >= beside(threshold, probs)
