"""Whether labelled rows bear a promise out. docs/methods.md gives the reasons.

A promise is broken if its failures are too many for two laws at once: the binomial at the promised rate, and
the beta-binomial, in which the rate itself varies as it does from one calibration to the next.
"""

import bisect
import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchsets._core import intervals
from torchsets._core.grouping import Array, Weighting
from torchsets.data._batch import Batch
from torchsets.results._guarantee import Guarantee
from torchsets.taxonomy._matching import listed

KEPT, BROKEN, TOO_FEW, NO_PROMISE = "kept", "broken", "too few rows", "no promise"
HEADINGS = {
    KEPT: "Kept",
    BROKEN: "Broken",
    TOO_FEW: "Too few rows to tell",
    NO_PROMISE: "Nothing is promised",
}

_LEVEL = 0.025
"""For all promises together. The rest of the stated 5% is room for the laws that are approximate."""
_MARGIN = 1.5
"""To be called kept, a promise needs rows that rule out so many times its rate of failures."""


@dataclass(frozen=True)
class _Test:
    """One guarantee on some rows.

    Attributes:
        limits, law: those of the guarantee, for G groups.
        rates, trials: [G], the measured rate of failures, and how many independent rows it rests on.
        is_exact: whether the failures are plain counts.
        unseen: the fraction of the guarantee that no row can speak of.
    """

    guarantee: Guarantee
    limits: Array
    law: Array
    rates: Array
    trials: Array
    is_exact: bool
    unseen: float

    def told(self, rate: float) -> str:
        return format(figure_of(self.guarantee, rate), ".4g" if self.guarantee._style == "loss" else ".2%")

    def chance(self, failures: float, groups: Any = slice(None)) -> float:
        """Of at least so many failures in these groups, if the guarantee holds.

        Failures that are not 0 or 1 pay Bentkus's factor e for the use of these laws.
        """
        from scipy import signal, stats  # Slow to import.

        if not (least := math.floor(failures + 1e-9)):
            return 1.0
        sizes, law, fewer = np.ceil(self.trials[groups] - 1e-9).astype(int), self.law[:, groups], np.ones(1)
        for group in np.flatnonzero(sizes):
            counts = np.arange(min(least, sizes[group] + 1))
            own = stats.betabinom.pmf(counts, sizes[group], *(x or 1 for x in law[:, group]))
            fewer = signal.convolve(fewer, own)[:least]
        as_promised = stats.binom.sf(
            least - 1, sizes.sum(), min(1, sizes @ self.limits[groups] / sizes.sum())
        )
        return float(min(1, max(as_promised, 1 - fewer.sum()) * (1 if self.is_exact else math.e)))


def figure_of(guarantee: Guarantee, rate: float) -> float:
    """A rate of failures as the guarantee tells it."""
    return float(1 - rate if guarantee._style == "coverage" else rate * guarantee.scale)


def judged(guarantees: Sequence[Guarantee], rows: Batch, weighting: Weighting) -> list[dict[str, Any]]:
    """A record for each guarantee, from labelled rows after all steps."""
    prediction, labels = rows.prediction(), rows.true_labels
    records = [_record(x, rows, weighting, _LEVEL / len(guarantees)) for x in guarantees]
    if rows.is_reused or any(x._recognises(prediction, labels) for x in guarantees):
        why = "These rows seem to have calibrated it, so they cannot confirm that; test on new ones."
        records = [x if x["verdict"] == BROKEN else x | {"verdict": TOO_FEW, "why": why} for x in records]
    if rows.misnumbering:
        if not (broken := [x for x in records if x["verdict"] == BROKEN]):
            raise ValueError(rows.misnumbering)
        for record in broken:
            record["why"] += f" Also, {rows.misnumbering}."
    return records


def failures_in(guarantee: Guarantee, rows: Batch) -> tuple[Array, Array]:
    return guarantee._judged(rows.prediction(), rows.true_labels, {**rows.per_row, "losses": rows.losses})


def overall(verdicts: Sequence[str]) -> str:
    """The worst of them."""
    return next((one for one in (BROKEN, TOO_FEW, KEPT) if one in verdicts), NO_PROMISE)


def in_words(promises: Sequence[dict[str, Any]]) -> str:
    heading = f"Verdict: {HEADINGS[overall([x['verdict'] for x in promises])].lower()}."
    return "\n".join([heading, *(f"  {HEADINGS[x['verdict']]}: {x['promise']} {x['why']}" for x in promises)])


def _record(guarantee: Guarantee, rows: Batch, weighting: Weighting, level: float) -> dict[str, Any]:
    groups, failures = failures_in(guarantee, rows)
    if (
        guarantee._style == "loss"
        and guarantee.delta is None
        and guarantee.scale == 1
        and (failures % 1).any() | (failures > 1).any()
    ):
        guarantee = copy.copy(guarantee)  # Nothing bounds this loss, so the largest that occurs stands in.
        guarantee.scale = max(float(rows.losses.max()), guarantee.limit)
        failures = failures / guarantee.scale
    weights, unseen = weighting.weights.numpy(), 0.0
    if guarantee._class_weights is not None:  # One row of each unit, and each class with its own weight.
        sample, weights = np.arange(len(rows))[weighting.sample], np.zeros(len(rows))
        labels = rows.true_labels.numpy(force=True)[sample]
        weights[sample] = guarantee._class_weights[labels] / np.bincount(labels)[labels]
        unseen = float(np.delete(guarantee._class_weights, labels).sum())
    limits, law = guarantee._limits(), guarantee.law(float((groups >= 0).mean()))
    counted = (groups >= 0) & (weights > 0)
    groups, weights, failures = groups[counted], weights[counted], (failures * weights)[counted]
    is_exact = bool(rows.units is None and (weights == 1).all() and np.isin(failures, (0, 1)).all())
    if (
        rows.units is not None
    ):  # The rows of a unit are not independent, and count as one entry in each group.
        units = rows.units.numpy(force=True)[counted]
        cells, cell_of_row = np.unique(np.stack([units, groups]), axis=1, return_inverse=True)
        groups, weights, failures = (
            cells[1],
            *(np.bincount(cell_of_row.ravel(), x) for x in (weights, failures)),
        )
    mass = np.bincount(groups, weights, len(limits))
    rates = intervals.ratio(np.bincount(groups, failures, len(limits)), mass)
    trials = intervals.effective_rows(weights, failures, groups, len(limits))
    test = _Test(guarantee, limits, law, rates, trials, is_exact, unseen)
    record = {
        "name": guarantee.name,
        "verdict": TOO_FEW,
        "promise": guarantee.text,
        "why": "None of these rows falls under it.",
        "promised": figure_of(guarantee, limits.max()),
        "measured": None,
        "rows": int(counted.sum()),
        "p_value": None,
        "broken_groups": [],
        "guaranteed": guarantee._is_promised,
    }
    if not counted.any():
        return record
    return record | (
        _of_each(test, level)
        if guarantee.groups
        else _of_all(test, mass / mass.sum(), level, int(counted.sum()))
    )


def _of_all(test: _Test, shares: Array, level: float, rows: int) -> dict[str, Any]:
    """The groups together, in which they have these `shares` [G]."""
    mean, variance = _moments(test.law)
    rate, limit, total = float(shares @ test.rates), float(shares @ test.limits), test.trials.sum()
    worst_calibration = shares @ mean + 1.96 * math.sqrt(shares**2 @ variance)
    chance = test.chance((1 - test.unseen) * float(test.rates @ test.trials))
    verdict = TOO_FEW
    if chance <= level:
        verdict, why = BROKEN, "Chance, in the calibration and in these rows, cannot explain that."
    elif _is_confirmed(rate + test.unseen * (1 - rate), total, limit, worst_calibration):
        verdict, why = KEPT, "The gap is within chance." * bool(rate > limit)
    elif rows < (needed := _rows_needed(limit) * rows / total) < math.inf:
        about = float(f"{needed:.2g}")
        why = f"It takes about {about if about > rows else math.ceil(needed):.0f} such rows to tell."
    elif test.unseen:
        why = f"{test.unseen:.1%} of the classes, by weight, have no rows here."
    elif worst_calibration > _MARGIN * limit:
        why = "So small a calibration can be that far off by chance; calibrate on more rows."
    else:
        why = "Chance can just explain the gap; test on more rows."
    why = f"Measured: {test.told(rate)}, on {rows} rows. {why}".strip()
    return {
        "verdict": verdict,
        "why": why,
        "measured": figure_of(test.guarantee, rate),
        "p_value": round(chance, 8),
    }


def _of_each(test: _Test, level: float) -> dict[str, Any]:
    """The groups that have rows divide the level. One with neither rows nor a threshold is passed over."""
    names, rates, trials = test.guarantee.groups, test.rates, test.trials
    seen, (mean, variance) = np.flatnonzero(trials).tolist(), _moments(test.law)
    chances = {g: len(seen) * test.chance(rates[g] * trials[g], [g]) for g in seen}
    found: dict[str, Any] = {"p_value": round(min(1, *chances.values()), 8)}
    if broken := sorted((g for g in chances if chances[g] <= level), key=lambda g: (chances[g], -rates[g])):
        named = listed([f"{names[g]} ({test.told(rates[g])})" for g in broken])
        return found | {
            "verdict": BROKEN,
            "why": f"Chance cannot explain the figures of {named}.",
            "broken_groups": [
                {"name": names[g], "measured": figure_of(test.guarantee, rates[g])} for g in broken
            ],
        }
    at_stake = (trials > 0) | (test.law[0] > 0)
    confirmed = _is_confirmed(rates, trials, test.limits, mean + 1.96 * np.sqrt(variance))
    if unsure := int((at_stake & ~confirmed).sum()):
        why = f"None is off by more than chance, but {unsure} of {at_stake.sum()} cannot be confirmed."
        return found | {"verdict": TOO_FEW, "why": why}
    each = listed([f"{test.told(rates[g])} for {names[g]}" for g in chances])
    why = f"Measured: {each}." if len(chances) <= 3 else f"That is confirmed for all {len(chances)}."
    gap = " The gap is within chance." * bool((rates > test.limits).any())
    return found | {"verdict": KEPT, "why": why + gap}


def _is_confirmed(rate: Any, trials: Any, limit: Any, worst_calibration: Any) -> Any:
    """Whether the rows bear a limit out.

    Either the upper end of the rate's interval is within the limit, or it is within 1.5 times the limit. In
    the second case a measured rate above the limit counts only if chance in the calibration, which can raise
    the true rate to `worst_calibration`, also stays within 1.5 times the limit.
    """
    is_proven = intervals.of_rate(rate * trials, trials)[1] <= limit
    is_near = intervals.of_rate(np.maximum(rate, limit) * trials, trials)[1] <= _MARGIN * limit
    return is_proven | (is_near & ((rate <= limit) | (worst_calibration <= _MARGIN * limit)))


def _rows_needed(limit: float) -> float:
    """How many rows bring the interval's upper end within the margin, where the rate is just as promised."""

    def is_enough(rows: int) -> bool:
        return bool(intervals.of_rate(limit * rows, rows)[1] <= _MARGIN * limit)

    return bisect.bisect_left(range(2**30), True, 1, key=is_enough) if limit else math.inf


def _moments(law: Array) -> tuple[Array, Array]:
    """The mean and the variance of Beta laws [2, G]."""
    mean = intervals.ratio(law[0], law.sum(0))
    return mean, mean * (1 - mean) / (law.sum(0) + 1)
