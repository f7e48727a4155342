"""The contract of a score, and how a rule gets scores and sets from any module."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from torchsets._core.arithmetic import at_labels
from torchsets._core.checker import AT_ONCE, Checker
from torchsets._core.devices import FEW_ENTRIES, on_device_of, on_host
from torchsets._core.errors import RowError
from torchsets._core.modules import without_autocast
from torchsets._parts.part import Part, call_checked, is_plain


class Score(Part, ABC):
    """A subclass defines `forward`. A row's scores must not depend on the other rows.

    Examples:
        >>> class Gap(ts.scores.Score):
        ...     def forward(self, probs):
        ...         return probs - probs.amax(1, keepdim=True)
        >>> Gap()(torch.tensor([[0.5, 0.3, 0.2]]))
        tensor([[ 0.0000, -0.2000, -0.3000]])
    """

    _namespace = "scores."

    @abstractmethod
    def forward(self, probs: Tensor) -> Tensor:
        """Scores [B, N], larger for a more plausible class, of probabilities [B, N]."""

    def _at_least(self, probs: Tensor, threshold: Tensor, checker: Checker) -> Tensor:
        scores = self._forward_checked(probs, checker)
        if on_host(scores) and scores.numel() > FEW_ENTRIES and scores.dtype == threshold.dtype:
            return torch.from_numpy(scores.numpy(force=True) >= threshold.numpy())  # Several times faster.
        return scores >= threshold

    def _at_labels(self, probs: Tensor, labels: Tensor, checker: Checker) -> Tensor:
        return at_labels(self._forward_checked(probs, checker), labels)


def scores_of(score: nn.Module, probs: Tensor, checker: Checker = AT_ONCE) -> Tensor:
    """`score(probs)` for checked probabilities, as [B, N] in their dtype. A user's score is checked."""
    if isinstance(score, Score) and is_plain(score):
        return call_checked(score, probs, checker, {})
    with without_autocast(probs.device):
        scores = score(probs)
    name = type(score).__name__
    if scores.shape != probs.shape or not scores.is_floating_point():
        raise TypeError(
            f"score must return floats of shape {list(probs.shape)}, but {name} gave {scores.dtype} of "
            f"shape {list(scores.shape)}; use one of torchsets.scores, not a reward"
        )
    if (row := checker.bad_row(lambda: scores.amax(1).isnan())) is not None:
        raise RowError(row, f"the score {name} is NaN in row {{row}}; define it for every row")
    return scores.to(probs.dtype)


def scores_at(score: nn.Module, probs: Tensor, labels: Tensor) -> Tensor:
    """The scores [B] of the classes in `labels` [B]."""
    if isinstance(score, Score) and is_plain(score):
        return score._at_labels(probs, labels, AT_ONCE)
    return at_labels(scores_of(score, probs), labels)


def at_least(score: nn.Module, probs: Tensor, threshold: Tensor, checker: Checker) -> Tensor:
    """The sets [B, N] of the classes whose score reaches `threshold`: a scalar, [B, 1] or [N]."""
    if isinstance(score, Score) and is_plain(score):
        return score._at_least(probs, on_device_of(threshold, probs), checker)
    return scores_of(score, probs, checker) >= on_device_of(threshold, probs)
