"""Rows that belong together, such as a burst of photos."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsets._core import checks
from torchsets._core.draws import shuffled


def as_units(value: Any, reference: Tensor) -> Tensor:
    """Integers or strings, one for each row of `reference`, as integers [B] on its device."""
    if not isinstance(value, Tensor) and np.asarray(value).dtype.kind in "USO":
        value = np.unique(np.asarray(value, dtype=str), return_inverse=True)[1]
    return checks.integers("units", value, len(reference)).to(reference.device)


def number_units(units: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's unit in 0…U−1, [n], and each unit's first row, [U]."""
    distinct, unit_of_row = units.unique(return_inverse=True)
    first = torch.full((len(distinct),), len(units), device="cpu")
    return unit_of_row, first.scatter_reduce(0, unit_of_row, torch.arange(len(units), device="cpu"), "amin")


def first_of_each_unit(units: Tensor, rows: Tensor) -> Tensor:
    """The first of `rows` from each unit. If `rows` is in random order, that is a random row of each."""
    return rows[number_units(units.cpu()[rows])[1]]


def one_of_each_unit(units: Tensor, seed: int = 0) -> Tensor:
    """A seeded random row of each unit."""
    return first_of_each_unit(units, shuffled(len(units), seed))


class Weighting:
    """How much each of n rows counts: all the same, or each of the `units` [n] the same.

    Attributes:
        weights: [n], in float64 on the CPU. Those of a unit sum to 1.
        sample: one seeded row of each unit, for the figures that take no weights.
    """

    def __init__(self, rows: int, units: Tensor | None) -> None:
        self.weights, self.units = torch.ones(rows, dtype=torch.float64, device="cpu"), None
        self.sample: Tensor | slice = slice(None)
        if units is not None:
            unit_of_row, first = number_units(units.cpu())
            self.weights, self.units = self.weights / unit_of_row.bincount()[unit_of_row], len(first)
            self.sample = one_of_each_unit(units)

    def mean(self, values: Tensor, among: Tensor | None = None) -> float:
        """Of `values` [n], over all rows or those marked in `among` [n]."""
        weights = self.weights if among is None else self.weights * among.cpu()
        return float((values.cpu() * weights).sum() / weights.sum())
