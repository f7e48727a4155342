"""The rows that a stage learns from, and the arithmetic on logits that the built-in stages have in common."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from torchsets._core.arithmetic import at_labels
from torchsets._core.draws import shuffled
from torchsets._core.units import number_units

FOLDS = 5
FEWEST_ROWS = 100
"""With fewer independent rows, a built-in stage learns nothing."""

_FEWEST_OF_A_CLASS = 3
_MASKED = -9000


@dataclass(frozen=True)
class Examples:
    """Checked logits [n, N], labels [n], features [n, D], logits of views [n, V, N], and units [n]."""

    logits: Tensor
    labels: Tensor
    features: Tensor | None = None
    view_logits: Tensor | None = None
    units: Tensor | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return replace(self, **{name: x[rows] for name, x in vars(self).items() if x is not None})

    @property
    def independent(self) -> int:
        return len(self if self.units is None else self.units.unique())

    def folds(self) -> Tensor:
        """A seeded fold [n] for each row, the same for all rows of a unit."""
        units = (
            torch.arange(len(self), device="cpu") if self.units is None else number_units(self.units.cpu())[0]
        )
        return (shuffled(self.independent, 0) % FOLDS)[units].to(self.labels.device)


def known_classes(labels: Tensor, classes: int) -> Tensor:
    """Those [N] that have enough rows to learn from."""
    return labels.bincount(minlength=classes) >= _FEWEST_OF_A_CLASS


def is_masked(logits: Tensor) -> Tensor:
    """Models mask a class with −inf, or with a logit such as −1e4 or −1e9."""
    return logits - logits.amax(-1, keepdim=True) < _MASKED


def centred(logits: Tensor) -> Tensor:
    """Finite logits [B, …, N] of mean 0. A masked class stands a little below the lowest of the others."""
    masked, z = is_masked(logits), logits - logits.amax(-1, keepdim=True)
    z = torch.where(masked, z.masked_fill(masked, 0).amin(-1, keepdim=True) - 2, z)
    return z - z.mean(-1, keepdim=True)


def redistributed(log_probs: Tensor, scores: Tensor, known: Tensor) -> Tensor:
    """`log_probs` [B, N], with the mass of the `known` [N] classes divided by a softmax of `scores`.

    Any other class keeps its probability, and so does one whose probability is 0.
    """
    changed = known & (log_probs > -torch.inf)
    scores, old = (x.masked_fill(~changed, -1e30) for x in (scores, log_probs))
    return torch.where(changed, scores.log_softmax(1) + old.logsumexp(1, keepdim=True), log_probs)


def cross_entropy(log_probs: Tensor, labels: Tensor) -> float:
    """The mean over the rows whose true class is not masked, which no stage can help."""
    losses = -at_labels(log_probs, labels).cpu().double()
    return float(losses[losses < -_MASKED].mean())
