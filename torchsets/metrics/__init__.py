"""Measures of sets, probabilities and uncertainties. Each returns a float64 tensor on its input's device.

The arguments have the same meaning throughout:

- `mask` holds the sets, as booleans [B, N], and `probs` the probabilities, [B, N].
- `labels` holds the true classes, [B]. Measures of coverage also take multi-hot labels, [B, N].
- `uncertainty` [B] is larger for the rows to reject first, and `losses` [B] is each row's loss.

A mean per class, block, group or size is NaN where there are no rows, so `nanmean` leaves those out.
"""

from torchsets.metrics._measures import (
    accept_rate_at,
    augrc,
    aurc,
    block_coverage,
    brier,
    class_coverage,
    class_risk,
    coverage,
    coverage_gap,
    ece,
    excess_aurc,
    group_coverage,
    mean_class_coverage,
    mean_reward,
    mean_size,
    missed_share,
    nll,
    predicted_class_risk,
    rate_interval,
    risk_at,
    risk_coverage,
    side_coverage,
    size_coverage,
    size_distribution,
    wrong_block,
)

__all__ = [
    "accept_rate_at",
    "augrc",
    "aurc",
    "block_coverage",
    "brier",
    "class_coverage",
    "class_risk",
    "coverage",
    "coverage_gap",
    "ece",
    "excess_aurc",
    "group_coverage",
    "mean_class_coverage",
    "mean_reward",
    "mean_size",
    "missed_share",
    "nll",
    "predicted_class_risk",
    "rate_interval",
    "risk_at",
    "risk_coverage",
    "side_coverage",
    "size_coverage",
    "size_distribution",
    "wrong_block",
]
