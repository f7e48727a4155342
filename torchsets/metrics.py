"""Measures of sets [B, N] and of uncertainties. Each returns a float64 tensor on its input's device.

A mean per class, block, group or size is NaN where there are no rows, so `nanmean` leaves those out.
"""

from typing import Any

import torch
from torch import Tensor

from torchsets import _checks, _ties
from torchsets._arithmetic import at_labels, widest
from torchsets.taxonomy import Taxonomy, checked

__all__ = [
    "accept_rate_at",
    "aurc",
    "block_coverage",
    "class_coverage",
    "class_risk",
    "coverage",
    "coverage_gap",
    "excess_aurc",
    "group_coverage",
    "mean_reward",
    "mean_size",
    "missed_share",
    "risk_at",
    "risk_coverage",
    "size_coverage",
    "size_distribution",
    "wrong_block",
]


def coverage(mask: Any, labels: Any) -> Tensor:
    """The share of the sets that hold their true class [B], or all their multi-hot labels [B, N]."""
    return _covered(_sets(mask), labels).mean()


def class_coverage(mask: Any, labels: Any) -> Tensor:
    """For each class, the share of the rows where it is true whose set holds it: [N]."""
    mask = _sets(mask)
    if _is_multi_hot(labels, mask):
        labels = _checks.multi_hot(labels, mask)
        return widest((mask & labels).sum(0)) / labels.sum(0)
    return _means(_covered(mask, labels), _checks.labels(labels, mask), mask.shape[1])


def block_coverage(mask: Any, labels: Any, taxonomy: Taxonomy) -> Tensor:
    """The coverage of the rows whose true class [B] is in each block: [K], as in `taxonomy.blocks`."""
    mask = _sets(mask)
    blocks, labels = _blocks(taxonomy, mask), _checks.labels(labels, mask)
    return _means(_covered(mask, labels), blocks[labels], int(blocks.max()) + 1)


def group_coverage(mask: Any, labels: Any, groups: Any) -> Tensor:
    """The coverage of the rows with each id 0…G−1 in `groups` [B]: [G]."""
    mask = _sets(mask)
    groups = _checks.integers("groups", groups, len(mask)).to(mask.device)
    if groups.min() < 0 or groups.max() >= 10**7:
        raise ValueError(
            f"groups must be numbered from 0, got {int(groups.min())}..{int(groups.max())}; "
            "use groups.unique(return_inverse=True)[1]"
        )
    return _means(_covered(mask, labels), groups, int(groups.max()) + 1)


def size_coverage(mask: Any, labels: Any) -> Tensor:
    """The coverage of the sets of each size 0…N: [N+1]."""
    mask = _sets(mask)
    return _means(_covered(mask, labels), mask.sum(1), mask.shape[1] + 1)


def coverage_gap(mask: Any, labels: Any, alpha: float, taxonomy: Taxonomy | None = None) -> Tensor:
    """The mean of |coverage − (1 − α)| over the classes that have rows, or over the blocks of `taxonomy`."""
    each = class_coverage(mask, labels) if taxonomy is None else block_coverage(mask, labels, taxonomy)
    return (each - (1 - _checks.number("alpha", alpha, 0, 1, "()"))).abs().nanmean()


def missed_share(mask: Any, labels: Any) -> Tensor:
    """The mean share of a row's multi-hot labels [B, N] that its set lacks. A row with none counts as 0."""
    return _missed_shares(_sets(mask), labels).mean()


def mean_size(mask: Any) -> Tensor:
    """The mean number of classes in the sets."""
    return widest(_sets(mask).sum(1)).mean()


def size_distribution(mask: Any) -> Tensor:
    """The share of the sets that have each size 0…N: [N+1]."""
    mask = _sets(mask)
    return widest(mask.sum(1).bincount(minlength=mask.shape[1] + 1)) / len(mask)


def wrong_block(mask: Any, labels: Any, taxonomy: Taxonomy) -> Tensor:
    """The mean number of a set's classes that lie outside the block of its true class [B]."""
    mask = _sets(mask)
    blocks = _blocks(taxonomy, mask)
    return mean_size(mask & (blocks != blocks[_checks.labels(labels, mask), None]))


def mean_reward(mask: Any, labels: Any, reward: Any, **per_row: Any) -> Tensor:
    """The mean of `reward.reward(mask, labels)`, for one of `rewards` or `multilabel`."""
    if not callable(getattr(reward, "reward", None)):
        raise TypeError(f"reward must have a method `reward`, as rewards.FBeta(1) has; got {reward!r}")
    return widest(reward.reward(_sets(mask), labels, **per_row)).mean()


def risk_coverage(uncertainty: Any, losses: Any) -> tuple[Tensor, Tensor]:
    """The risk–coverage curve of `uncertainty` and `losses`: acceptance rates k/B and risks, all [B].

    The risk is the mean loss of the k most certain rows. Tied rows share their mean loss, so the order of the
    rows does not matter.
    """
    _, rows, totals = _ties.tie_groups(uncertainty, losses)
    counts = _ties.within_groups(rows)
    shared = (_ties.within_groups(totals) / counts).repeat_interleave(counts)
    accepted = torch.arange(1, len(shared) + 1, device=shared.device).to(shared)
    return accepted / len(shared), shared.cumsum(0) / accepted


def aurc(uncertainty: Any, losses: Any) -> Tensor:
    """The area under the risk–coverage curve, as a fraction: the mean of its B risks."""
    return risk_coverage(uncertainty, losses)[1].mean()


def excess_aurc(uncertainty: Any, losses: Any) -> Tensor:
    """`aurc` minus that of a perfect ranking of the same losses."""
    area = aurc(uncertainty, losses)
    return area - aurc(losses, losses).to(area)


def risk_at(uncertainty: Any, losses: Any, accept_rate: float) -> Tensor:
    """The mean loss of the most certain share `accept_rate`. A tie or a row at the cut counts in part."""
    _, rows, totals = _ties.tie_groups(uncertainty, losses)
    cut = _ties.cut_for_rate(rows, _checks.number("accept_rate", accept_rate, 0, 1, "(]"))
    return totals.new_tensor(_ties.up_to(totals, *cut) / _ties.up_to(rows, *cut))


def accept_rate_at(uncertainty: Any, losses: Any, risk: float) -> Tensor:
    """The largest share of the most certain rows with a mean loss of at most `risk`, as in `risk_at`."""
    _, rows, totals = _ties.tie_groups(uncertainty, losses)
    cut = _ties.cut_for_risk(rows, totals, _checks.number("risk", risk, 0))
    return totals.new_tensor(_ties.up_to(rows, *cut) / int(rows[-1]))


def class_risk(accepted: Any, losses: Any, labels: Any, classes: int) -> Tensor:
    """The mean of `losses` [B] over the `accepted` [B] rows of each class in `labels` [B]: [classes].

    A bound on all accepted rows can hide a bad class. `labels` may be the true or the predicted classes.
    """
    accepted = _checks.mask(_checks.column("accepted", accepted)[:, None], name="accepted")[:, 0]
    losses = widest(_checks.non_negative("losses", losses, accepted))
    labels = _checks.labels(labels, accepted[:, None].expand(-1, _checks.integer("classes", classes, 1)))
    return _means(losses[accepted], labels[accepted], classes)


def _sets(mask: Any) -> Tensor:
    mask = _checks.mask(mask)
    _checks.some_rows("mask", len(mask))
    return mask


def _is_multi_hot(labels: Any, mask: Tensor) -> bool:
    return _checks.tensor("labels", labels).shape == mask.shape


def _covered(mask: Tensor, labels: Any) -> Tensor:
    if _is_multi_hot(labels, mask):
        return widest((mask | ~_checks.multi_hot(labels, mask)).all(1))
    return widest(at_labels(mask, _checks.labels(labels, mask)))


def _missed_shares(mask: Tensor, labels: Any) -> Tensor:
    labels = _checks.multi_hot(labels, mask)
    return widest((labels & ~mask).sum(1)) / labels.sum(1).clamp(min=1)


def _class_rows(mask: Tensor, labels: Any) -> Tensor:
    """In how many rows each class is true, [N]."""
    if _is_multi_hot(labels, mask):
        return _checks.multi_hot(labels, mask).sum(0)
    return _checks.labels(labels, mask).bincount(minlength=mask.shape[1])


def _blocks(taxonomy: Taxonomy, mask: Tensor) -> Tensor:
    _checks.same_classes(mask.shape[1], len(checked(taxonomy)), "the taxonomy")
    return taxonomy.blocks.to(mask.device)


def _means(values: Tensor, groups: Tensor, count: int) -> Tensor:
    return values.new_zeros(count).index_add(0, groups, values) / groups.bincount(minlength=count)
