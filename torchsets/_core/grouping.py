"""Groups of rows, such as copies and units, as a number for each row."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchsets._core import checks
from torchsets._core.draws import shuffled

Array = NDArray[Any]


def numbered(*columns: Array) -> Array:
    """A group number [n] from 0, which is the same for the rows that agree in all the `columns` [n]."""
    groups = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        distinct, place = np.unique(column, return_inverse=True)
        groups = np.unique(groups * len(distinct) + place, return_inverse=True)[1]
    return groups


def first_rows(groups: Array) -> Array:
    """The first row of each group."""
    return np.unique(groups, return_index=True)[1]


def places(groups: Array) -> Array:
    """For each row [n], how many earlier ones its group has."""
    order, found = groups.argsort(kind="stable"), np.empty_like(groups)
    found[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return found


def components(count: int, pairs: Array) -> Array:
    """A group number [count] that is the same for the rows that a chain of the `pairs` [2, P] links."""
    if (pairs[0] == pairs[1]).all():
        return np.arange(count)
    from scipy.sparse import coo_array, csgraph  # Slow to import.

    links = coo_array((np.ones(pairs.shape[1], bool), tuple(pairs.astype(np.int32))), (count, count))
    return csgraph.connected_components(links, directed=False)[1].astype(np.int64)


def joined(count: int, *keys: Array) -> Array:
    """A group number [count] that is the same for the rows that equal entries in the `keys` link."""
    rows, links = np.arange(count), [np.zeros((2, 0), np.int64)]
    for groups in map(numbered, keys):
        links.append(np.stack([rows, first_rows(groups)[groups]]))
    return components(count, np.concatenate(links, 1))


def is_beyond_chance(sizes: Array) -> bool:
    """Whether groups of equal rows with these `sizes` cannot have come from independent draws.

    Let f_k be the number of groups of k rows. For independent draws from any distribution, the expected
    counts have k·f_k² ≤ (k + 1)·f_(k−1)·f_(k+1). Copies break that: each row twice gives f_1 = f_3 = 0.
    Each of the three counts is taken at its Poisson bound of 1%.
    """
    from scipy.special import gammaincinv  # Slow to import.

    counts = np.append(np.bincount(sizes), 0)
    k = np.flatnonzero(counts[2:]) + 2
    fewer, more = gammaincinv(counts[k - 1] + 1, 0.99), gammaincinv(counts[k + 1] + 1, 0.99)
    return bool((k * gammaincinv(counts[k], 0.01) ** 2 > (k + 1) * fewer * more).any())


def poisson_tail(count: Any, mean: Any) -> Any:
    """The probability that a Poisson variable with this `mean` is at least `count`."""
    from scipy.special import gammainc  # Slow to import.

    return gammainc(count, mean)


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
        """The weighted mean of `values` [n], over all rows or those marked in `among` [n]."""
        weights = self.weights if among is None else self.weights * among.cpu()
        return float((values.cpu() * weights).sum() / weights.sum())
