"""What the calibration rows' predictions looked like, and whether those of new rows still do."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsets._core import markup
from torchsets._core.chunks import by_class_rows
from torchsets._core.grouping import one_of_each_unit
from torchsets._parts.fitted import Facts
from torchsets.assessment._summary import Figures, Summary
from torchsets.data._batch import Batch
from torchsets.taxonomy._matching import listed

_STANDARD_ERRORS, _CLASSES_CHANCE = 3, 0.002
_QUANTILES = (0.1, 0.3, 0.5, 0.7, 0.9)


@dataclass(frozen=True, repr=False)
class Drift(Figures):
    """Predictions on new rows beside those on the calibration rows. It is also a mapping of its figures.

    Attributes:
        rows, mean_size, accept_rate: of the new rows.
        calibration_mean_size, calibration_accept_rate: the same at calibration.
        summary: the classifier's.
        calibration_rows: how many of the calibration rows were measured.
        drifted: whether the mean size or the acceptance rate moved by more than three standard errors, or a
            class moved. If so, the rows are unlike the calibration's, and its guarantees do not hold. If not,
            they still may be: only labels can tell. To look again and again, use a `Monitor`.
        moved_classes: those that are predicted more or less often than chance explains, each with its
            "class", "name", "rate" and "calibration_rate". None if the predictor has no record of that.

    Examples:
        >>> rows = ts.Outputs(logits=[[2.0, 0.0], [0.0, 1.0], [0.5, 0.0]], labels=[0, 1, 1])
        >>> ts.SetClassifier(None, ts.rewards.TopK(1)).calibrate(rows).drift(rows).drifted
        False
    """

    rows: int
    mean_size: float
    accept_rate: float
    calibration_rows: int
    calibration_mean_size: float
    calibration_accept_rate: float
    drifted: bool
    summary: Summary
    moved_classes: list[dict[str, Any]] | None = field(default=None, kw_only=True)

    def __repr__(self) -> str:
        return (
            f"{self.summary}\n"
            f"On {self.rows} rows: mean size {self.mean_size:.3f}, {self.accept_rate:.2%} accepted.\n"
            f"On {self.calibration_rows} calibration rows: mean size {self.calibration_mean_size:.3f}, "
            f"{self.calibration_accept_rate:.2%} accepted.\n{verdict_of(self)}"
        )

    def _repr_html_(self) -> str:
        return markup.as_html(verdict_of(self), self._table())


def verdict_of(drift: Drift) -> str:
    if not drift.drifted:
        unseen = " Calibrate again to compare the predicted classes too." * (drift.moved_classes is None)
        return f"No drift shows in these figures. Only labels can confirm the guarantees.{unseen}"
    moved = [
        f"{x['name'] or x['class']} from {x['calibration_rate']:.1%} to {x['rate']:.1%}"
        for x in drift.moved_classes or ()
    ]
    classes = f" The predicted classes moved: {listed(moved, '; ')}." * bool(moved)
    remedy = "Label a random sample, and calibrate again."
    return f"Drift: these rows are unlike the calibration's.{classes} {remedy}"


@dataclass(frozen=True, kw_only=True)
class Profile(Facts):
    """Counts from the predictions for some rows.

    Attributes:
        sizes: a pair of a size and its rows, for each size that occurs.
        under: the digests of the thresholds, in the order of the steps.
        predicted: a pair of a class and its rows, for each top class that occurs.
        reference: for a monitor, a profile as JSON of one row of each unit, if no part was trained on them.
        doubts: in a reference, quantiles of 1 − the top probability, as pairs of a rank from 1 and the value.
        of_selector: those are of the uncertainty instead. Without a selector, that depends on a threshold
            from the same rows.
    """

    rows: int
    classes: int
    sizes: list[list[int]]
    accepted: int
    under: list[str | None]
    predicted: list[list[int]] | None = None
    reference: dict[str, Any] | None = None
    doubts: list[list[float]] | None = None
    of_selector: bool = False


class Sample:
    """A uniform sample of rows that come batch by batch: enough to measure, and few enough to cost little."""

    def __init__(self, classes: int, loops: bool) -> None:
        self.limit = 250 if loops else max(1000, 2**21 // classes)
        self._columns: dict[str, Tensor] = {}
        self._seen, self._random = 0, np.random.default_rng(0)

    def add(self, batch: Mapping[str, Tensor]) -> None:
        """Row i has the place i mod `limit`, and takes it with the chance 1/(1 + i div `limit`)."""
        index = self._seen + np.arange(len(next(iter(batch.values()))))
        rows = np.flatnonzero(self._random.random(len(index)) * (1 + index // self.limit) < 1)[::-1]
        places, latest = np.unique(index[rows] % self.limit, return_index=True)
        for name, x in batch.items():
            if name not in self._columns:
                self._columns[name] = torch.empty(self.limit, *x.shape[1:], dtype=x.dtype, device="cpu")
            column = self._columns[name] = self._columns[name].to(
                torch.promote_types(self._columns[name].dtype, x.dtype)
            )
            column[places] = x[rows[latest]].to(column)
        self._seen += len(index)

    def joined(self) -> dict[str, Tensor]:
        return {name: column[: self._seen] for name, column in self._columns.items()}


def sampled(batch: Batch, loops: bool) -> Batch:
    sample = Sample(batch.class_count, loops)
    if len(batch) <= sample.limit:
        return batch
    sample.add({"rows": torch.arange(len(batch), device="cpu")})
    return batch[sample.joined()["rows"]]


def profile_of(batch: Batch, under: list[str | None]) -> Profile:
    """From a batch after all steps."""
    sizes = by_class_rows(lambda mask: mask.view(torch.uint8).sum(1, dtype=torch.int32), batch.mask)
    pairs = torch.column_stack(sizes.unique(return_counts=True)).tolist()
    return Profile(
        rows=len(sizes),
        classes=batch.class_count,
        sizes=pairs,
        accepted=int(batch.accepted.sum()),
        under=under,
        predicted=torch.column_stack(batch.probs.argmax(1).unique(return_counts=True)).tolist(),
    )


def with_reference(profile: Profile, batch: Batch) -> Profile:
    """`batch` has the profile's rows. It has their uncertainty only if a selector has read it."""
    reference = replace(profile, under=[])
    if batch.units is not None:
        batch = batch[one_of_each_unit(batch.units)]
        reference = profile_of(batch, [])
    uncertainty = getattr(batch, "uncertainty", None)
    values = 1 - batch.probs.amax(1) if uncertainty is None else uncertainty
    values = values.float().clamp(-1e30, 1e30).sort().values
    ranks = sorted({math.ceil(level * len(values)) for level in _QUANTILES})
    pairs = [[rank, float(values[rank - 1])] for rank in ranks]
    return replace(
        profile, reference=replace(reference, doubts=pairs, of_selector=uncertainty is not None).to_json()
    )


def compare(new: Profile, old: Profile, summary: Summary, names: Sequence[str] | None) -> Drift:
    sizes = _means(new.sizes, old.sizes)
    rates = _means(*([[1, p.accepted], [0, p.rows - p.accepted]] for p in (new, old)))
    moved = None if old.predicted is None else _moved_classes(new, old, names)
    drifted = sizes[2] or rates[2] or bool(moved)
    return Drift(
        new.rows, sizes[0], rates[0], old.rows, sizes[1], rates[1], drifted, summary, moved_classes=moved
    )


def _moved_classes(new: Profile, old: Profile, names: Sequence[str] | None) -> list[dict[str, Any]]:
    """By Fisher's exact test for each class, the surest first."""
    from scipy.stats import hypergeom  # Slow to import.

    now, then = (Counter({pair[0]: pair[1] for pair in p.predicted or ()}) for p in (new, old))
    labels = sorted(now | then)
    found, both = np.array([now[k] for k in labels]), np.array([now[k] + then[k] for k in labels])
    law = hypergeom(new.rows + old.rows, both, new.rows)
    chances = 2 * len(labels) * np.minimum(law.cdf(found), law.sf(found - 1))
    return [
        {
            "class": k,
            "name": names[k] if names else None,
            "rate": now[k] / new.rows,
            "calibration_rate": then[k] / old.rows,
        }
        for chance, k in sorted(zip(chances.tolist(), labels, strict=True))
        if chance < _CLASSES_CHANCE
    ]


def _means(new: list[list[int]], old: list[list[int]]) -> tuple[float, float, bool]:
    """The means of two lists of values with counts, and whether they differ by more than chance."""
    (mean, rows), (old_mean, old_rows), (pooled, total) = (
        (sum(x * n for x, n in pairs) / sum(n for _, n in pairs), sum(n for _, n in pairs))
        for pairs in (new, old, new + old)
    )
    variance = sum((x - pooled) ** 2 * n for x, n in new + old) / total
    return (
        mean,
        old_mean,
        abs(mean - old_mean) > _STANDARD_ERRORS * math.sqrt(variance * (1 / rows + 1 / old_rows)),
    )
