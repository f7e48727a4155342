"""A scale and a bias for each class, and a little of the other classes' logits."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from torchsets._core.arithmetic import at_labels, to_float64
from torchsets._core.chunks import by_class_rows
from torchsets._core.devices import cast_to, on_device_of, unfitted
from torchsets.stages._stage import (
    FOLDS,
    UNCHANGED,
    Examples,
    Learned,
    centred,
    cross_entropy,
    is_masked,
    known_classes,
    minimise,
    redistributed,
)

_PENALTIES = (math.inf, 100.0, 10.0, 1.0)
_OFF_DIAGONAL = 30
_MOST_FOR_A_MATRIX = 256
_STOPPING = {"max_iter": 60, "tolerance_change": 1e-2}

_Map = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


class Affine(Learned):
    """An affine map of the centred logits z, (s + d)·z + b + z·M, fitted for the least cross-entropy.

    s is one scale for all classes, and d and b are a scale and a bias for each class. The matrix M mixes in
    the other classes' logits, has no diagonal, and is used for up to 256 classes. d and b have a ridge
    penalty, and M has a stronger one. A fifth of the rows is held out to choose the penalty.

    If no penalty beats s alone, the stage is a temperature. If that does not beat the model either, or there
    are fewer than 100 rows, the stage changes nothing. A class with fewer than 3 rows gets only s.

    Examples:
        >>> logits = 2 * torch.randn(1000, 2)
        >>> biased = logits + torch.tensor([3.0, 0.0])
        >>> stage = ts.stages.Affine().fit(biased, logits.argmax(1))
        >>> stage(torch.tensor([[3.0, 1.0]])).argmax(1)
        tensor([1])
    """

    common: Tensor  # Empty where the stage changes nothing.
    scale: Tensor
    bias: Tensor
    matrix: Tensor
    known: Tensor

    def __init__(self) -> None:
        super().__init__()
        self._forget()

    def _forget(self) -> None:
        self.common, self.scale, self.bias, self.matrix = (unfitted() for _ in range(4))
        self.known = unfitted(torch.bool)

    def _learn(self, rows: Examples, cross_fit: bool) -> tuple[str, Tensor | None]:
        logits, labels, folds = rows.logits.float(), rows.labels, rows.folds()
        held, rest = folds == 0, folds != 0
        before = lowest = cross_entropy(logits[held].log_softmax(1), labels[held])
        best = None
        for penalty in _PENALTIES:
            found = _mapped(_fitted(logits[rest], labels[rest], penalty), logits[held])
            # Each step towards more weights must raise the held-out log-likelihood by 2.
            if (loss := cross_entropy(found, labels[held])) < lowest - 2 * FOLDS / rows.independent:
                lowest, best = loss, penalty
            elif penalty < _PENALTIES[1]:
                break
        if best is None:
            return f"Nothing was clearly better, {UNCHANGED}", None
        self.common, self.scale, self.bias, self.matrix, self.known = _fitted(logits, labels, best)
        learned = "It is a temperature" if best == math.inf else f"It has the ridge {best:g}"
        words = f"{learned}, which lowered the cross-entropy of a fifth of them by {before - lowest:.3g}."
        if not cross_fit:
            return words, None
        result = torch.empty_like(logits)
        for own in (folds == fold for fold in range(FOLDS)):
            result[own] = _mapped(_fitted(logits[~own], labels[~own], best), logits[own])
        return words, result

    def _improved(self, logits: Tensor, features: Tensor | None, view_logits: Tensor | None) -> Tensor:
        if not self.common.shape[0]:
            return logits
        own = self.common, self.scale, self.bias, self.matrix, self.known
        return by_class_rows(lambda z: _mapped(own, to_float64(z)).to(z), logits)


def _mapped(weights: _Map, logits: Tensor) -> Tensor:
    """Log-probabilities [B, N]."""
    z, (*tables, known) = centred(logits), weights
    common, scale, bias, matrix = (cast_to(x, z) for x in tables)
    scaled = (common * z).masked_fill(is_masked(logits), -math.inf).log_softmax(1)
    return redistributed(scaled, _scores(z, common + scale, bias, matrix), on_device_of(known, z))


def _scores(z: Tensor, scale: Tensor, bias: Tensor, matrix: Tensor) -> Tensor:
    scores = torch.addcmul(bias, scale, z)
    return scores + z @ matrix if matrix.shape[0] else scores


def _fitted(logits: Tensor, labels: Tensor, penalty: float) -> _Map:
    """The weights with the least penalised cross-entropy. An infinite `penalty` leaves only a temperature."""
    classes, masked = logits.shape[1], is_masked(logits)
    z, known = centred(logits), known_classes(labels, classes)
    spread = z.square().mean().sqrt().clamp(min=1e-12)
    z /= spread
    width = classes * (classes <= _MOST_FOR_A_MATRIX and penalty < math.inf)
    common, scale, bias, matrix = (z.new_zeros(shape) for shape in (1, classes, classes, (width, width)))
    loss = _loss_without(masked, labels)
    minimise([common], lambda: loss(common * z) + 0.05 * common.square().sum(), **_STOPPING)
    if penalty < math.inf:
        # In these units, the loss curves about equally along every weight, and few steps reach the optimum.
        unit, small = ((len(z) / classes + penalty * factor) ** -0.5 for factor in (1, _OFF_DIAGONAL))
        off_diagonal, top = 1 - torch.eye(width, device="cpu").to(z), z.amax(1).mean().clamp(min=1)
        loss = _loss_without(masked | ~known, labels)

        def objective() -> Tensor:
            scores = _scores(z, common + scale * unit / top, bias * unit, matrix * off_diagonal * small)
            of_classes = unit**2 * (scale.square().sum() + bias.square().sum())
            return loss(scores) + penalty / 2 * (
                of_classes + _OFF_DIAGONAL * small**2 * matrix.square().sum()
            )

        minimise([scale, bias, matrix], objective, **_STOPPING)
        scale, bias, matrix = scale * unit / top, bias * unit, matrix * off_diagonal * small
    return common / spread, scale / spread, bias, matrix / spread, known


def _loss_without(excluded: Tensor, labels: Tensor) -> Callable[[Tensor], Tensor]:
    """The total cross-entropy of scores [n, N], without the `excluded` classes or the rows of those."""
    ignored = at_labels(excluded, labels)
    excluded, labels = excluded & ~ignored[:, None], labels.masked_fill(ignored, -100)
    return lambda scores: F.cross_entropy(scores.masked_fill(excluded, -math.inf), labels, reduction="sum")
