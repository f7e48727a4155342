"""How many of a row's independent labels are true. Each function takes O(N²) a row of q [B, N]."""

import torch
from torch import Tensor
from torch.nn import functional as F

from torchsets._core.arithmetic import row_sum
from torchsets._core.chunks import by_rows

_MAX_LABELS = 10000


def distribution(q: Tensor) -> Tensor:
    """The chance of 0…N true labels, [B, N+1]."""
    _check_practical(q)
    chances = q.new_ones(1, q.shape[0])
    for label in q.T.contiguous():
        chances = _with_label(chances, label)
    return chances.T


def f_of_sets(mask: Tensor, q: Tensor) -> Tensor:
    """The expected F-measure [B] of any sets [B, N], leaving out the case where both sets are empty.

    With a true labels inside the set and b outside, it is Σ_a P(a)·2a·E[1/(m + a + b)].
    """
    inside = distribution(q * mask)
    counts = torch.arange(q.shape[1] + 1, device=q.device)
    inverses = 1 / (mask.sum(1) + counts[:, None]).clamp(min=1).to(q)
    for label in (q * ~mask).T.contiguous():
        inverses[:-1] = _averaged(inverses, label)  # The last entry is read only where no label is outside.
    return row_sum(inside * 2 * counts * inverses.T)


def f_of_prefixes(q: Tensor) -> Tensor:
    """The expected F-measure [B, N] of the first 1…N labels.

    With A_m(a) the chance of a true labels among the first m, and T_m(t) = E[1/(t + true labels after m)],
    size m is worth Σ_a A_m(a)·2a·T_m(m+a).
    """
    _check_practical(q)
    return by_rows(_f_of_prefixes, 4 * q.shape[1] * (q.shape[1] + 20), q)


def _f_of_prefixes(q: Tensor) -> Tensor:
    labels = q.T.contiguous()
    counts = torch.arange(1, 2 * len(labels) + 1, device=q.device).to(q)[:, None]
    inverses, weights = (1 / counts).expand(-1, q.shape[0]), []
    for size in range(len(labels), 0, -1):
        weights.append(2 * counts[:size] * inverses[size : 2 * size])
        inverses = _averaged(inverses[: 2 * size - 1], labels[size - 1])
    chances, values = q.new_ones(1, q.shape[0]), torch.empty_like(labels)
    for index, label in enumerate(labels):
        chances = _with_label(chances, label)
        values[index] = row_sum((chances[1:] * weights.pop()).T)
    return values.T


def _with_label(chances: Tensor, q: Tensor) -> Tensor:
    """The distribution of a count, [n, B], after one more label of probability `q` [B]: [n+1, B]."""
    after = F.pad(chances * (1 - q), (0, 0, 0, 1))
    after[1:] += chances * q
    return after


def _averaged(values: Tensor, q: Tensor) -> Tensor:
    """A function of a count, [n, B], averaged over one more label of probability `q` [B]: [n−1, B]."""
    return values[:-1] * (1 - q) + values[1:] * q


def _check_practical(q: Tensor) -> None:
    if q.shape[1] > _MAX_LABELS:
        raise ValueError(
            f"FMeasure, and the regret of multilabel.Additive and Multiplicative, take N² steps a row and "
            f"are limited to {_MAX_LABELS} labels; got {q.shape[1]}. Use Hamming as the rule, or loss='miss'"
        )
