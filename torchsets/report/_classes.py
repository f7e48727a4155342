"""Where the errors lie: by predicted class, by true class, by pair of classes, and by row."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsets._core import intervals
from torchsets._core.arithmetic import at_labels
from torchsets._core.markup import Table
from torchsets.report._findings import Findings

_CLASSES, _PAIRS = 1000, 10


def by_predicted_class(found: Findings) -> Table:
    """With a selector, how often the answers are wrong; without one, how often the set misses."""
    if found.rows.kind.multilabel or found.outcome.wrong is None:
        return []
    rows, selects = found.sample, found.classifier.selector is not None
    top, wrong = rows.probs.argmax(1), found.outcome.wrong[found.weighting.sample]
    counts = _sums(top, torch.ones_like(wrong), rows.class_count)
    trials = _sums(top, rows.accepted, rows.class_count) if selects else counts
    failures = _sums(top, wrong & rows.accepted if selects else wrong, rows.class_count)
    low, high = intervals.of_rate(failures, trials)
    heading = "wrong" if selects or not found.has_sets else "set misses"
    return [
        {"predicted class": found.name_of(label), "rows": f"{counts[label]:.0f}"}
        | ({"answered": f"{trials[label]:.0f}"} if selects else {})
        | _rate(heading, failures[label], trials[label], low[label], high[label])
        for label in _worst(-low, counts)
    ]


def by_true_class(found: Findings) -> Table:
    rows = found.sample
    labels = rows.true_labels
    row_of, labels = (
        labels.nonzero().T if labels.ndim == 2 else (torch.ones_like(labels).cumsum(0) - 1, labels)
    )
    counts = _sums(labels, torch.ones_like(labels), rows.class_count)
    hits = _sums(labels, rows.mask[row_of, labels], rows.class_count)
    low, high = intervals.of_rate(hits, counts)
    heading = "in the set" if found.has_sets else "top class right"
    answered = _sums(labels, found.outcome.answered[found.weighting.sample][row_of], rows.class_count)
    return [
        {"true class": found.name_of(label), "rows": f"{counts[label]:.0f}"}
        | ({"answered": f"{answered[label]:.0f}"} if 0 < found.outcome.answer_rate < 1 else {})
        | _rate(heading, hits[label], counts[label], low[label], high[label])
        for label in _worst(high, counts)
    ]


def confusions(found: Findings) -> Table:
    """The most frequent pairs of a true class and a wrong top class."""
    labels, top = found.sample.true_labels.cpu(), found.sample.probs.argmax(1).cpu()
    pairs, counts = torch.stack([labels, top], 1)[labels != top].unique(dim=0, return_counts=True)
    order, totals = counts.argsort(descending=True, stable=True)[:_PAIRS], labels.bincount().tolist()
    return [
        {
            "true class": found.name_of(truth),
            "taken for": found.name_of(taken),
            "rows": str(count),
            "of its rows": f"{count / totals[truth]:.0%}",
        }
        for (truth, taken), count in zip(pairs[order].tolist(), counts[order].tolist(), strict=True)
    ]


def errors_by_confidence(found: Findings) -> Tensor:
    """The rows whose top class is wrong, the surest first. Where rounding ties them, the truth's least."""
    probs, labels = found.rows.probs, found.rows.true_labels
    confidence, top = probs.max(1)
    rows = at_labels(probs, labels).argsort(stable=True)
    rows = rows[confidence[rows].argsort(descending=True, stable=True)]
    return rows[top[rows] != labels[rows]].cpu()


def _sums(groups: Tensor, values: Tensor, count: int) -> Any:
    return np.bincount(groups.numpy(force=True), values.numpy(force=True), count)


def _worst(keys: Any, counts: Any) -> list[int]:
    """The classes that have rows, by rising key, and then the larger first."""
    order = np.lexsort((-counts, keys))
    return order[counts[order] > 0][:_CLASSES].tolist()


def _rate(heading: str, hits: float, rows: float, low: float, high: float) -> dict[str, str]:
    return {
        heading: f"{hits / rows:.1%}" if rows else "–",
        "95% interval": f"{100 * low:.0f} to {high:.0%}" if rows else "–",
    }
