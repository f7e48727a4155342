"""Measures of sets and of uncertainties. Each returns a scalar tensor on its input's device."""

from typing import Any

import torch
from torch import Tensor

from torchsets import _checks
from torchsets._arithmetic import at_labels, widest
from torchsets._ties import tie_groups

__all__ = ["aurc", "coverage", "mean_size"]


def coverage(mask: Any, labels: Any) -> Tensor:
    """The share of the sets [B, N] that hold their true class [B], or all their multi-hot labels [B, N]."""
    mask = _checks.mask(mask)
    _checks.some_rows("mask", len(mask))
    if _checks.tensor("labels", labels).shape == mask.shape:
        return widest((mask | ~_checks.multi_hot(labels, mask)).all(1)).mean()
    return widest(at_labels(mask, _checks.labels(labels, mask))).mean()


def mean_size(mask: Any) -> Tensor:
    """The mean number of classes in the sets [B, N]."""
    mask = _checks.mask(mask)
    _checks.some_rows("mask", len(mask))
    return widest(mask.sum(1)).mean()


def aurc(uncertainty: Any, losses: Any) -> Tensor:
    """The area under the risk–coverage curve, as a fraction, for `uncertainty` [B] and `losses` [B].

    It is the mean, over k = 1…B, of the mean loss of the k most certain rows. Tied rows share their mean
    loss, so the order of the rows does not matter.
    """
    _, rows, totals = tie_groups(uncertainty, losses)
    counts = rows.diff(prepend=rows.new_zeros(1))
    shared = (totals.diff(prepend=totals.new_zeros(1)) / counts).repeat_interleave(counts)
    return (shared.cumsum(0) / torch.arange(1, len(shared) + 1, device=shared.device)).mean()
