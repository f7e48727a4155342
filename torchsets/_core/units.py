"""Rows that belong together, such as a burst of photos."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsets._core import checks


def as_units(value: Any, reference: Tensor) -> Tensor:
    """Integers or strings, one for each row of `reference`, as integers [B] on its device."""
    if not isinstance(value, Tensor) and np.asarray(value).dtype.kind in "USO":
        value = np.unique(np.asarray(value, dtype=str), return_inverse=True)[1]
    return checks.integers("units", value, len(reference)).to(reference.device)


def number_units(units: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's unit in 0…U−1, [n], and each unit's first row, [U]."""
    distinct, unit_of_row = units.unique(return_inverse=True)
    first = torch.full((len(distinct),), len(units))
    return unit_of_row, first.scatter_reduce(0, unit_of_row, torch.arange(len(units)), "amin")


def first_of_each_unit(units: Tensor, rows: Tensor) -> Tensor:
    """The first of `rows` from each unit. If `rows` is in random order, that is a random row of each."""
    return rows[number_units(units.cpu()[rows])[1]]
