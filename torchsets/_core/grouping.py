"""Groups of rows, as a number from 0 for each row, and whether chance could have made them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def numbered(*columns: Array) -> Array:
    """The groups [n] of the rows that agree in all the `columns` [n]."""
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
    """The groups [count] of the rows that some chain of the `pairs` [2, P] links."""
    if (pairs[0] == pairs[1]).all():
        return np.arange(count)
    from scipy.sparse import coo_array, csgraph  # Slow to import.

    links = coo_array((np.ones(pairs.shape[1], bool), tuple(pairs.astype(np.int32))), (count, count))
    return csgraph.connected_components(links, directed=False)[1].astype(np.int64)


def joined(count: int, *keys: Array) -> Array:
    """The groups [count] of the rows that are linked by an equal entry in any of the `keys` [count]."""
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
