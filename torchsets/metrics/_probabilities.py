"""Measures of probabilities [B, N], by the true classes [B] of their rows."""

from typing import Any

import torch
from torch import Tensor

from torchsets._core import checks
from torchsets._core.arithmetic import at_labels, to_float64
from torchsets._core.chunks import by_class_rows
from torchsets.metrics._sets import group_means

BINS = 15


def nll(probs: Any, labels: Any) -> Tensor:
    """The cross-entropy of `probs` [B, N]: the mean of −log p_y over the true classes y in `labels` [B].

    It is infinite if a true class has the probability 0.

    Examples:
        >>> ts.metrics.nll([[0.5, 0.5], [0.25, 0.75]], [0, 0])
        tensor(1.0397, dtype=torch.float64)
    """
    return checked_row_figures(probs, labels)[:, 0].mean()


def brier(probs: Any, labels: Any) -> Tensor:
    """The Brier score of `probs` [B, N] for `labels` [B]: the mean of Σ_i (p_i − 1(i = y))², from 0 to 2.

    Examples:
        >>> ts.metrics.brier([[0.5, 0.5], [0.25, 0.75]], [0, 0])
        tensor(0.8125, dtype=torch.float64)
    """
    return checked_row_figures(probs, labels)[:, 1].mean()


def ece(probs: Any, labels: Any, bins: int = BINS) -> Tensor:
    """The expected calibration error: the mean gap between the top probability and how often it is right.

    Chance alone makes it about sqrt(bins/B)/4, so compare it only on the same rows.

    Args:
        probs, labels: the probabilities [B, N] and the true classes [B].
        bins: the number of equal ranges (a, b] of the top probability within which the gap is taken.

    Examples:
        >>> ts.metrics.ece([[0.75, 0.25], [0.25, 0.75]], [0, 0])
        tensor(0.2500, dtype=torch.float64)
    """
    return calibration_error(checked_row_figures(probs, labels), checks.integer("bins", bins, 1))


def checked_row_figures(probs: Any, labels: Any) -> Tensor:
    probs = checks.probs(probs).detach()
    checks.some_rows("probs", len(probs))
    return by_class_rows(row_figures, probs, checks.labels(labels, probs))


def row_figures(probs: Tensor, labels: Tensor) -> Tensor:
    """[B, 4]: each row's −log p_y, its Brier score, its top probability, and 1 if that class is true."""
    probs = to_float64(probs)
    true, (top, predicted) = at_labels(probs, labels), probs.max(1)
    squares = probs.scatter(1, labels[:, None], 1 - true[:, None]).square().sum(1)
    return torch.column_stack([-true.log(), squares, top, (predicted == labels).to(probs)])


def by_confidence(figures: Tensor, bins: int) -> tuple[Tensor, Tensor, Tensor]:
    """From `row_figures`: each bin's rows, mean top probability and accuracy, all [bins]. NaN if empty."""
    top, right = figures[:, 2], figures[:, 3]
    bin_of_row = ((top * bins).ceil().long() - 1).clamp(0, bins - 1)
    confidence, accuracy = (group_means(x, bin_of_row, bins) for x in (top, right))
    return bin_of_row.bincount(minlength=bins), confidence, accuracy


def calibration_error(figures: Tensor, bins: int = BINS) -> Tensor:
    rows, confidence, accuracy = by_confidence(figures, bins)
    return (rows * (confidence - accuracy).abs()).nansum() / len(figures)
