"""Measures of uncertainties [B], by the losses [B] of their rows."""

from typing import Any

import torch
from torch import Tensor

from torchsets._core import checks, ranking
from torchsets._core.arithmetic import to_float64
from torchsets.metrics._sets import group_means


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
