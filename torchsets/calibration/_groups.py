"""Which calibration rows set the threshold of which classes."""

import torch
from torch import Tensor


def pooled(group_of_row: Tensor, groups: int, min_rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """Give the groups with fewer than `min_rows` rows one threshold, as the new group number `groups`.

    Returns the rows that set a threshold, the group for which each does, and each old group's new number.

    The pool also takes the rows of groups with exactly `min_rows` rows. Counting a new row, a group that is
    too small has at most `min_rows` rows, so the pool is then defined alike by all n+1 rows, and they are
    exchangeable within it. Without those rows, a hard group near the limit is under-represented.
    """
    counts = group_of_row.bincount(minlength=groups)
    own, shared = ((keep[group_of_row]).nonzero()[:, 0] for keep in (counts >= min_rows, counts <= min_rows))
    renumbered = torch.where(counts >= min_rows, torch.arange(groups, device=counts.device), groups)
    return (
        torch.cat([own, shared]),
        torch.cat([group_of_row[own], torch.full_like(shared, groups)]),
        renumbered,
    )


def clustered(
    scores: Tensor, labels: Tensor, classes: int, alpha: float, clusters: int, min_rows: int
) -> Tensor:
    """The cluster of each class, [N], by k-means on quantiles of its true-class `scores` [n].

    Scores count by their ranks, which are finite and have no scale. Classes with fewer than `min_rows` rows
    form one more cluster.
    """
    from scipy.cluster.vq import kmeans, vq  # Slow to import, and seldom needed.

    scores, labels = scores.cpu().contiguous(), labels.cpu()
    ranked, order = scores.sort()
    ranks = torch.searchsorted(ranked, ranked)[labels[order].argsort(stable=True)].double() / len(scores)
    counts = labels.bincount(minlength=classes)
    known = counts >= min_rows
    result = torch.full((classes,), -1, device="cpu")
    if known.any():
        levels = torch.tensor([alpha, 0.1, 0.2, 0.3, 0.4, 0.5], dtype=torch.float64, device="cpu")
        points = ranks[(counts.cumsum(0) - counts)[known, None] + (levels * counts[known, None]).long()]
        # Bands from the hardest classes to the easiest are the start, so the result needs no seed.
        bands = points[points.mean(1).argsort(stable=True)].tensor_split(min(clusters, len(points)))
        centers = kmeans(points.numpy(), torch.stack([band.mean(0) for band in bands]).numpy())[0]
        result[known] = torch.from_numpy(vq(points.numpy(), centers)[0]).long()
    return result.unique(return_inverse=True)[1]
