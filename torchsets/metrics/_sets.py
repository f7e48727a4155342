"""Measures of sets [B, N]."""

from typing import Any

from torch import Tensor

from torchsets._core import checks, intervals
from torchsets._core.arithmetic import at_labels, to_float64
from torchsets.taxonomy._taxonomy import Taxonomy, require_taxonomy


def coverage(mask: Any, labels: Any) -> Tensor:
    """The fraction of the sets in `mask` that hold their true class, or all their multi-hot `labels`.

    Examples:
        >>> ts.metrics.coverage([[1, 0], [1, 0], [1, 1]], [0, 1, 1])
        tensor(0.6667, dtype=torch.float64)
    """
    return covered(_sets(mask), labels).mean()


def class_coverage(mask: Any, labels: Any) -> Tensor:
    """For each class, the fraction of its rows in `labels` whose set in `mask` holds it, as [N].

    Examples:
        >>> ts.metrics.class_coverage([[1, 0], [1, 0], [1, 1]], [0, 1, 1])
        tensor([1.0000, 0.5000], dtype=torch.float64)
    """
    mask = _sets(mask)
    if _is_multi_hot(labels, mask):
        labels = checks.multi_hot(labels, mask)
        return to_float64((mask & labels).sum(0)) / labels.sum(0)
    return group_means(covered(mask, labels), checks.labels(labels, mask), mask.shape[1])


def mean_class_coverage(mask: Any, labels: Any, class_weights: Any = None) -> Tensor:
    """The mean of `class_coverage(mask, labels)` over the classes that have rows.

    `class_weights` [N] gives each class a weight in that mean. By default they are equal.

    Examples:
        >>> ts.metrics.mean_class_coverage([[1, 0], [1, 0], [1, 1]], [0, 1, 1])
        tensor(0.7500, dtype=torch.float64)
    """
    rates = class_coverage(mask, labels)
    return weighted_over_classes(rates, class_weights) @ rates.nan_to_num()


def side_coverage(mask: Any, labels: Any, accepted: Any) -> Tensor:
    """`coverage(mask, labels)` of the rejected rows, and then of the rows in `accepted` [B], as [2].

    Examples:
        >>> ts.metrics.side_coverage([[1, 0], [1, 0], [1, 1]], [0, 1, 1], [True, False, False])
        tensor([0.5000, 1.0000], dtype=torch.float64)
    """
    mask = _sets(mask)
    accepted = checks.mask(checks.column("accepted", accepted, len(mask))[:, None], name="accepted")[:, 0]
    return group_means(covered(mask, labels), accepted.to(mask.device).long(), 2)


def rate_interval(hits: Any, rows: Any) -> tuple[Tensor, Tensor]:
    """The two ends of the 95% Clopper–Pearson interval for a rate, such as a coverage.

    `hits` counts the successes among `rows` trials. Both may be tensors of one shape.

    Examples:
        >>> [round(float(end), 3) for end in ts.metrics.rate_interval(90, 100)]
        [0.824, 0.951]
    """
    hits, rows = (to_float64(checks.tensor(name, x)) for name, x in {"hits": hits, "rows": rows}.items())
    if not ((hits >= 0) & (hits <= rows)).all():
        raise ValueError("hits must lie between 0 and rows; give counts, and not rates")
    low, high = intervals.of_rate(hits.cpu().numpy(), rows.cpu().numpy())
    return hits.new_tensor(low), hits.new_tensor(high)


def block_coverage(mask: Any, labels: Any, taxonomy: Taxonomy) -> Tensor:
    """`coverage(mask, labels)` of the rows whose true class is in each block of `taxonomy`, as [K].

    The blocks are numbered as in `taxonomy.blocks`.

    Examples:
        >>> ts.metrics.block_coverage([[1, 0], [1, 0], [1, 1]], [0, 1, 1], ts.Taxonomy.from_blocks([0, 1]))
        tensor([1.0000, 0.5000], dtype=torch.float64)
    """
    mask = _sets(mask)
    blocks, labels = _blocks(taxonomy, mask), checks.labels(labels, mask)
    return group_means(covered(mask, labels), blocks[labels], int(blocks.max()) + 1)


def group_coverage(mask: Any, labels: Any, groups: Any) -> Tensor:
    """`coverage(mask, labels)` of the rows with each id 0…G−1 in `groups` [B], as [G].

    Examples:
        >>> ts.metrics.group_coverage([[1, 0], [1, 0], [1, 1]], [0, 1, 1], groups=[0, 0, 1])
        tensor([0.5000, 1.0000], dtype=torch.float64)
    """
    mask = _sets(mask)
    groups = checks.integers("groups", groups, len(mask)).to(mask.device)
    if groups.min() < 0 or groups.max() >= 10**7:
        raise ValueError(
            f"groups must be numbered from 0, got {int(groups.min())}..{int(groups.max())}; "
            "use groups.unique(return_inverse=True)[1]"
        )
    return group_means(covered(mask, labels), groups, int(groups.max()) + 1)


def size_coverage(mask: Any, labels: Any) -> Tensor:
    """`coverage(mask, labels)` of the sets of each size 0…N, as [N+1].

    Examples:
        >>> ts.metrics.size_coverage([[1, 0], [1, 0], [1, 1]], [0, 1, 1])
        tensor([   nan, 0.5000, 1.0000], dtype=torch.float64)
    """
    mask = _sets(mask)
    return group_means(covered(mask, labels), mask.sum(1), mask.shape[1] + 1)


def coverage_gap(mask: Any, labels: Any, alpha: float, taxonomy: Taxonomy | None = None) -> Tensor:
    """The mean of |coverage − (1 − α)| over the classes that have rows.

    Args:
        mask, labels: the sets [B, N] and the true classes [B].
        alpha: α, the intended rate of misses.
        taxonomy: if given, the mean is over its blocks.

    Examples:
        >>> ts.metrics.coverage_gap([[1, 0], [1, 0], [1, 1]], [0, 1, 1], alpha=0.1)
        tensor(0.2500, dtype=torch.float64)
    """
    each = class_coverage(mask, labels) if taxonomy is None else block_coverage(mask, labels, taxonomy)
    return (each - (1 - checks.number("alpha", alpha, 0, 1, "()"))).abs().nanmean()


def missed_share(mask: Any, labels: Any) -> Tensor:
    """The mean fraction of a row's multi-hot `labels` that its set in `mask` lacks, or 0 if it has none.

    Examples:
        >>> ts.metrics.missed_share([[1, 0, 0]], [[1, 1, 0]])
        tensor(0.5000, dtype=torch.float64)
    """
    return missed_fractions(_sets(mask), labels).mean()


def mean_size(mask: Any) -> Tensor:
    """The mean number of classes in the sets of `mask` [B, N].

    Examples:
        >>> ts.metrics.mean_size([[1, 0], [1, 0], [1, 1]])
        tensor(1.3333, dtype=torch.float64)
    """
    return to_float64(_sets(mask).sum(1)).mean()


def size_distribution(mask: Any) -> Tensor:
    """The fraction of the sets in `mask` that have each size 0…N, as [N+1].

    Examples:
        >>> ts.metrics.size_distribution([[1, 0], [1, 0], [1, 1]])
        tensor([0.0000, 0.6667, 0.3333], dtype=torch.float64)
    """
    mask = _sets(mask)
    return to_float64(mask.sum(1).bincount(minlength=mask.shape[1] + 1)) / len(mask)


def wrong_block(mask: Any, labels: Any, taxonomy: Taxonomy) -> Tensor:
    """The mean number of classes in a set of `mask` that lie outside the block of its true class.

    `labels` [B] holds the true classes, and `taxonomy` gives the blocks.

    Examples:
        >>> ts.metrics.wrong_block([[1, 0], [1, 0], [1, 1]], [0, 1, 1], ts.Taxonomy.from_blocks([0, 1]))
        tensor(0.6667, dtype=torch.float64)
    """
    mask = _sets(mask)
    blocks = _blocks(taxonomy, mask)
    return mean_size(mask & (blocks != blocks[checks.labels(labels, mask), None]))


def mean_reward(mask: Any, labels: Any, reward: Any, **per_row: Any) -> Tensor:
    """The mean of `reward.reward(mask, labels, **per_row)`, for a reward from `rewards` or `multilabel`.

    Examples:
        >>> ts.metrics.mean_reward([[1, 0], [1, 0], [1, 1]], [0, 1, 1], ts.rewards.Linear(0.1))
        tensor(0.5333, dtype=torch.float64)
    """
    if not callable(getattr(reward, "reward", None)):
        raise TypeError(f"reward must have a method `reward`, as rewards.FBeta(1) has; got {reward!r}")
    return to_float64(reward.reward(_sets(mask), labels, **per_row)).mean()


def _sets(mask: Any) -> Tensor:
    mask = checks.mask(mask)
    checks.some_rows("mask", len(mask))
    return mask


def _is_multi_hot(labels: Any, mask: Tensor) -> bool:
    return checks.tensor("labels", labels).shape == mask.shape


def covered(mask: Tensor, labels: Any) -> Tensor:
    if _is_multi_hot(labels, mask):
        return to_float64((mask | ~checks.multi_hot(labels, mask)).all(1))
    return to_float64(at_labels(mask, checks.labels(labels, mask)))


def missed_fractions(mask: Tensor, labels: Any) -> Tensor:
    labels = checks.multi_hot(labels, mask)
    return to_float64((labels & ~mask).sum(1)) / labels.sum(1).clamp(min=1)


def weighted_over_classes(rates: Tensor, class_weights: Any) -> Tensor:
    """Weights [N] that sum to 1 over the classes whose rate is not NaN."""
    weights = rates.isfinite().to(rates)
    if class_weights is not None:
        given = checks.per_class("class_weights", class_weights)
        checks.same_classes(len(rates), len(given), "class_weights")
        weights = weights * given.to(rates)
    return weights / weights.sum()


def class_rows(mask: Tensor, labels: Any) -> Tensor:
    """In how many rows each class is true, [N]."""
    if _is_multi_hot(labels, mask):
        return checks.multi_hot(labels, mask).sum(0)
    return checks.labels(labels, mask).bincount(minlength=mask.shape[1])


def _blocks(taxonomy: Taxonomy, mask: Tensor) -> Tensor:
    checks.same_classes(mask.shape[1], len(require_taxonomy(taxonomy)), "the taxonomy")
    return taxonomy.blocks.to(mask.device)


def group_means(values: Tensor, groups: Tensor, count: int) -> Tensor:
    return values.new_zeros(count).index_add(0, groups, values) / groups.bincount(minlength=count)
