"""Measures of sets, of probabilities and of uncertainties."""

from typing import Any

import torch
from torch import Tensor

from torchsets._core import checks, intervals, ranking
from torchsets._core.arithmetic import at_labels, to_float64
from torchsets._core.chunks import by_class_rows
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


def risk_coverage(uncertainty: Any, losses: Any) -> tuple[Tensor, Tensor]:
    """The risk–coverage curve of `uncertainty` and `losses`: acceptance rates k/B and risks, all [B].

    The risk is the mean loss of the k most certain rows. Tied rows each get their mean loss, so the order of
    the rows does not matter.

    Examples:
        >>> ts.metrics.risk_coverage([0.1, 0.2, 0.3, 0.4], [0, 0, 1, 1])[1]
        tensor([0.0000, 0.0000, 0.3333, 0.5000], dtype=torch.float64)
    """
    _, rows, totals = ranking.tie_groups(uncertainty, losses)
    counts = ranking.within_groups(rows)
    means = (ranking.within_groups(totals) / counts).repeat_interleave(counts)
    accepted = torch.arange(1, len(means) + 1, device=means.device).to(means)
    return accepted / len(means), means.cumsum(0) / accepted


def aurc(uncertainty: Any, losses: Any) -> Tensor:
    """The area under the curve of `risk_coverage(uncertainty, losses)`, which is the mean of its risks.

    Examples:
        >>> ts.metrics.aurc([0.1, 0.2, 0.3, 0.4], [0, 0, 1, 1])
        tensor(0.2083, dtype=torch.float64)
    """
    return risk_coverage(uncertainty, losses)[1].mean()


def augrc(uncertainty: Any, losses: Any) -> Tensor:
    """The area under the generalised risk–coverage curve of `uncertainty` [B] and `losses` [B].

    That is the mean over k of the total loss of the k most certain rows, divided by B. Unlike `aurc`, it is
    not dominated by the few most certain rows.

    Examples:
        >>> ts.metrics.augrc([0.1, 0.2, 0.3, 0.4], [0, 0, 1, 1])
        tensor(0.1875, dtype=torch.float64)
    """
    rates, risks = risk_coverage(uncertainty, losses)
    return (rates * risks).mean()


def excess_aurc(uncertainty: Any, losses: Any) -> Tensor:
    """`aurc(uncertainty, losses)` minus the AURC of a perfect ranking of the same losses.

    Examples:
        >>> ts.metrics.excess_aurc([0.1, 0.2, 0.3, 0.4], [0, 0, 1, 1])
        tensor(0., dtype=torch.float64)
    """
    area = aurc(uncertainty, losses)
    return area - aurc(losses, losses).to(area)


def risk_at(uncertainty: Any, losses: Any, accept_rate: float) -> Tensor:
    """The mean of `losses` [B] over the fraction `accept_rate` of rows with the least `uncertainty` [B].

    A row or a group of ties at the cut counts in part.

    Examples:
        >>> ts.metrics.risk_at([0.1, 0.2, 0.3, 0.4], [0, 0, 1, 1], accept_rate=0.75)
        tensor(0.3333, dtype=torch.float64)
    """
    _, rows, totals = ranking.tie_groups(uncertainty, losses)
    cut = ranking.cut_for_rate(rows, checks.number("accept_rate", accept_rate, 0, 1, "(]"))
    return totals.new_tensor(ranking.up_to(totals, *cut) / ranking.up_to(rows, *cut))


def accept_rate_at(uncertainty: Any, losses: Any, risk: float) -> Tensor:
    """The largest `accept_rate` at which `risk_at(uncertainty, losses, accept_rate)` is at most `risk`.

    Examples:
        >>> ts.metrics.accept_rate_at([0.1, 0.2, 0.3, 0.4], [0, 0, 1, 1], risk=0)
        tensor(0.5000, dtype=torch.float64)
    """
    _, rows, totals = ranking.tie_groups(uncertainty, losses)
    cut = ranking.cut_for_risk(rows, totals, checks.number("risk", risk, 0))
    return totals.new_tensor(ranking.up_to(rows, *cut) / int(rows[-1]))


def class_risk(accepted: Any, losses: Any, labels: Any, classes: int) -> Tensor:
    """The mean loss of the accepted rows of each class. A bound on all accepted rows can hide a bad class.

    Args:
        accepted, losses: whether each row was accepted, and its loss, both [B].
        labels: the true or the predicted classes, [B].
        classes: the number of classes, which is the length of the result.

    Examples:
        >>> ts.metrics.class_risk([True, True, True], losses=[0, 1, 0], labels=[0, 1, 1], classes=2)
        tensor([0.0000, 0.5000], dtype=torch.float64)
    """
    accepted = checks.mask(checks.column("accepted", accepted)[:, None], name="accepted")[:, 0]
    losses = to_float64(checks.non_negative("losses", losses, accepted))
    labels = checks.labels(labels, accepted[:, None].expand(-1, checks.integer("classes", classes, 1)))
    return group_means(losses[accepted], labels[accepted], classes)


def predicted_class_risk(probs: Any, accepted: Any, losses: Any) -> Tensor:
    """`class_risk` of `accepted` [B] and `losses` [B] by the top class of `probs` [B, N], as [N].

    Examples:
        >>> ts.metrics.predicted_class_risk([[0.9, 0.1], [0.6, 0.4], [0.2, 0.8]], [True] * 3, [0, 1, 0])
        tensor([0.5000, 0.0000], dtype=torch.float64)
    """
    probs = checks.label_probs(probs)
    return class_risk(accepted, losses, probs.argmax(1), probs.shape[1])
