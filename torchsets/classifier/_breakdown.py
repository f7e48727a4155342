"""The figures of an evaluation for the parts that a user acts on: each side, class and predicted class."""

from typing import Any

import torch
from torch import Tensor

from torchsets._core import intervals
from torchsets.data._batch import Batch
from torchsets.metrics._sets import class_coverage, class_rows, covered, weighted_over_classes


def of_sides(batch: Batch, weights: Tensor) -> dict[str, Any]:
    """The coverage of the accepted and of the rejected rows, which have `weights` [n] on the CPU."""
    hits, accepted = covered(batch.mask, batch.true_labels).bool().cpu(), batch.accepted.cpu()
    found: dict[str, Any] = {}
    for side, rows in {"accepted": accepted, "rejected": ~accepted}.items():
        mean, interval = _mean(hits[rows], weights[rows])
        found |= {f"{side}_coverage": mean, f"{side}_coverage_interval": interval}
    return found


def of_classes(mask: Tensor, labels: Tensor, class_weights: Any) -> dict[str, Any]:
    """From independent rows. The interval is Price and Bonett's, for a weighted sum of rates."""
    rates, rows = class_coverage(mask, labels).cpu(), class_rows(mask, labels).cpu()
    weights = weighted_over_classes(rates, class_weights)
    if not (known := weights > 0).any():
        return {}
    rates, rows, weights, more = rates[known], rows[known], weights[known], 2 / int(known.sum())
    adjusted = (rates * rows + more) / (rows + 2 * more)
    center = float(weights @ adjusted)
    half = 1.96 * float(weights.square() @ (adjusted * (1 - adjusted) / (rows + 2 * more))) ** 0.5
    return {
        "mean_class_coverage": float(weights @ rates),
        "mean_class_coverage_interval": [max(0.0, center - half), min(1.0, center + half)],
    }


def of_predicted_classes(batch: Batch, weights: Tensor) -> list[dict[str, Any]]:
    """A record for each class that is the top class of some row."""
    predicted, accepted, losses = batch.probs.argmax(1).cpu(), batch.accepted.cpu(), batch.losses.cpu()
    losses = losses.bool() if ((losses == 0) | (losses == 1)).all() else losses
    labels, counts = predicted.unique(return_counts=True)
    found = []
    for label, rows in zip(
        labels.tolist(), predicted.argsort(stable=True).split(counts.tolist()), strict=True
    ):
        own = rows[accepted[rows]]
        risk, interval = _mean(losses[own], weights[own])
        name = batch.names[label] if batch.names else None
        record = {"class": label, "name": name, "rows": len(rows), "accepted": len(own)}
        found.append(record | {"risk": risk, "risk_interval": interval})
    return found


def _mean(values: Tensor, weights: Tensor) -> tuple[float | None, list[float] | None]:
    if not len(values):
        return None, None
    interval = intervals.of_mean(values, weights)
    return float(values.to(torch.float64) @ weights / weights.sum()), interval and list(interval)
