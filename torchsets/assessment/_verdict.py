"""Whether labelled rows bear a promise out. docs/verdict.md gives the reasons.

A promise is broken if its failures are too many for two laws at once: the binomial at the promised rate, and
the beta-binomial, in which the rate itself varies as it does from one calibration to the next.
"""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchsets._core import intervals
from torchsets._core.grouping import Array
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


@dataclass(frozen=True, kw_only=True)
class Claim:
    """That the rate of some failure is at most `limits` [G]: in each group if they have `names`, else in all.

    Attributes:
        failures: [n], from 0 to 1, in units of `scale`.
        groups: [n], whose threshold each row met, or −1 for a row that does not count.
        luck: [2, G], the Beta law of each group's true rate over calibrations, or a more cautious one.
        weights: [n], if the rows do not count as they do in the evaluation.
        unseen: the fraction of the promise that no row can speak of.
        style: how a rate is told: as its complement, "coverage"; as a "rate"; or as a mean "loss".
        reused: whether the rows include those that set the threshold. They then confirm no promise.
    """

    name: str
    words: str
    failures: Array
    groups: Array
    limits: Array
    luck: Array
    names: Sequence[str] | None = None
    weights: Array | None = None
    unseen: float = 0
    scale: float = 1
    style: str = "rate"
    guaranteed: bool = True
    reused: bool = False

    def figure(self, rate: float) -> float:
        return float(1 - rate if self.style == "coverage" else rate * self.scale)

    def told(self, rate: float) -> str:
        return format(self.figure(rate), ".4g" if self.style == "loss" else ".2%")


def judged(claims: Sequence[Claim], weights: Array, units: Array | None) -> list[dict[str, Any]]:
    """A record for each claim, from rows with `weights` [n]. Rows of the same unit are not independent."""
    records = [
        _record(claim, weights if claim.weights is None else claim.weights, units, _LEVEL / len(claims))
        for claim in claims
    ]
    if any(claim.reused for claim in claims):
        why = "These rows seem to have calibrated it, so they cannot confirm that; test on new ones."
        return [x if x["verdict"] == BROKEN else x | {"verdict": TOO_FEW, "why": why} for x in records]
    return records


def overall(verdicts: Sequence[str]) -> str:
    """The worst of them."""
    return next((one for one in (BROKEN, TOO_FEW, KEPT) if one in verdicts), NO_PROMISE)


def in_words(promises: Sequence[dict[str, Any]]) -> str:
    heading = f"Verdict: {HEADINGS[overall([x['verdict'] for x in promises])].lower()}."
    return "\n".join([heading, *(f"  {HEADINGS[x['verdict']]}: {x['promise']} {x['why']}" for x in promises)])


def worth(weights: Array, failures: Array, groups: Array, count: int) -> Array:
    """How many independent rows of equal weight each group [count] is worth, at the least.

    The entries [n] are independent, and each has `failures` out of its weight. It is Kish's number, or less
    where the heavy entries fail more often.
    """

    def mean_weight(by: Array) -> Array:
        return _ratio(np.bincount(groups, weights * by, count), np.bincount(groups, by, count))

    return _ratio(
        np.bincount(groups, weights, count), np.maximum(mean_weight(weights), mean_weight(failures))
    )


def _record(claim: Claim, weights: Array, units: Array | None, level: float) -> dict[str, Any]:
    count, counted = len(claim.limits), (claim.groups >= 0) & (weights > 0)
    groups, weights, rows = claim.groups[counted], weights[counted], int(counted.sum())
    failures = claim.failures[counted] * weights
    is_exact = bool(units is None and (weights == 1).all() and np.isin(failures, (0, 1)).all())
    if units is not None:
        cells, cell_of_row = np.unique(np.stack([units[counted], groups]), axis=1, return_inverse=True)
        groups, weights, failures = (
            cells[1],
            *(np.bincount(cell_of_row.ravel(), x) for x in (weights, failures)),
        )
    mass = np.bincount(groups, weights, count)
    rates, trials = (
        _ratio(np.bincount(groups, failures, count), mass),
        worth(weights, failures, groups, count),
    )
    record: dict[str, Any] = {"name": claim.name, "verdict": TOO_FEW, "promise": claim.words}
    record |= {
        "why": "None of these rows falls under it.",
        "promised": claim.figure(claim.limits.max()),
        "measured": None,
    }
    record |= {"rows": rows, "p_value": None, "broken_groups": [], "guaranteed": claim.guaranteed}
    if not rows:
        return record
    if claim.names is not None:
        return record | _of_each(claim, rates, trials, is_exact, level)
    return record | _of_all(claim, rates, trials, mass / mass.sum(), is_exact, level, rows)


def _of_all(
    claim: Claim, rates: Array, trials: Array, parts: Array, is_exact: bool, level: float, rows: int
) -> dict[str, Any]:
    mean, variance = _moments(claim.luck)
    rate, limit, total = float(parts @ rates), float(parts @ claim.limits), trials.sum()
    unlucky = parts @ mean + 1.96 * math.sqrt(parts**2 @ variance)
    chance = _chance((1 - claim.unseen) * float(rates @ trials), trials, claim.limits, claim.luck, is_exact)
    if chance <= level:
        verdict, why = BROKEN, "Chance, in the calibration and in these rows, cannot explain that."
    elif _is_confirmed(rate + claim.unseen * (1 - rate), total, limit, unlucky):
        verdict, why = KEPT, "The gap is within chance." * bool(rate > limit)
    elif rows < (needed := _rows_needed(limit) * rows / total) < math.inf:
        verdict, why = TOO_FEW, f"It takes about {float(f'{needed:.2g}'):.0f} such rows to tell."
    elif claim.unseen:
        verdict, why = TOO_FEW, f"{claim.unseen:.1%} of the classes, by weight, have no rows here."
    elif unlucky > _MARGIN * limit:
        verdict, why = (
            TOO_FEW,
            "So small a calibration can be that far off by chance; calibrate on more rows.",
        )
    else:
        verdict, why = TOO_FEW, "Chance can just explain the gap; test on more rows."
    why = f"Measured: {claim.told(rate)}, on {rows} rows. {why}".strip()
    return {"verdict": verdict, "why": why, "measured": claim.figure(rate), "p_value": round(chance, 8)}


def _of_each(claim: Claim, rates: Array, trials: Array, is_exact: bool, level: float) -> dict[str, Any]:
    """The groups that have rows divide the level. One with neither rows nor a threshold is passed over."""
    assert claim.names is not None
    seen, (mean, variance) = np.flatnonzero(trials), _moments(claim.luck)
    chances = {
        g: len(seen)
        * _chance(rates[g] * trials[g], trials[[g]], claim.limits[[g]], claim.luck[:, [g]], is_exact)
        for g in seen.tolist()
    }
    found: dict[str, Any] = {"p_value": round(min(1, *chances.values()), 8)}
    if broken := sorted((g for g in chances if chances[g] <= level), key=lambda g: (chances[g], -rates[g])):
        named = listed([f"{claim.names[g]} ({claim.told(rates[g])})" for g in broken])
        return found | {
            "verdict": BROKEN,
            "why": f"Chance cannot explain the figures of {named}.",
            "broken_groups": [{"name": claim.names[g], "measured": claim.figure(rates[g])} for g in broken],
        }
    at_stake = (trials > 0) | (claim.luck[0] > 0)
    confirmed = _is_confirmed(rates, trials, claim.limits, mean + 1.96 * np.sqrt(variance))
    if unsure := int((at_stake & ~confirmed).sum()):
        why = f"None is off by more than chance, but {unsure} of {at_stake.sum()} cannot be confirmed."
        return found | {"verdict": TOO_FEW, "why": why}
    each = listed([f"{claim.told(rates[g])} for {claim.names[g]}" for g in chances])
    why = f"Measured: {each}." if len(chances) <= 3 else f"That is confirmed for all {len(chances)}."
    gap = " The gap is within chance." * bool((rates > claim.limits).any())
    return found | {"verdict": KEPT, "why": why + gap}


def _chance(failures: float, trials: Array, limits: Array, luck: Array, is_exact: bool) -> float:
    """Of at least so many failures in groups of so many trials [G], if the promise holds.

    Failures that are not 0 or 1 pay Bentkus's factor e for the use of these laws.
    """
    from scipy import signal, stats  # Slow to import.

    if not (least := math.floor(failures + 1e-9)):
        return 1.0
    sizes, fewer = np.ceil(trials - 1e-9).astype(int), np.ones(1)
    for group in np.flatnonzero(sizes):
        counts = np.arange(min(least, sizes[group] + 1))
        own = stats.betabinom.pmf(counts, sizes[group], *(x or 1 for x in luck[:, group]))
        fewer = signal.convolve(fewer, own)[:least]
    as_promised = stats.binom.sf(least - 1, sizes.sum(), min(1, sizes @ limits / sizes.sum()))
    return float(min(1, max(as_promised, 1 - fewer.sum()) * (1 if is_exact else math.e)))


def _is_confirmed(rate: Any, trials: Any, limit: Any, unlucky: Any) -> Any:
    """The rows prove the promise; or they rule out the margin, which the calibration cannot hide."""
    is_proven = intervals.of_rate(rate * trials, trials)[1] <= limit
    is_near = intervals.of_rate(np.maximum(rate, limit) * trials, trials)[1] <= _MARGIN * limit
    return is_proven | (is_near & ((rate <= limit) | (unlucky <= _MARGIN * limit)))


def _rows_needed(limit: float) -> float:
    """To rule out the margin, where the rate is just as promised."""

    def is_enough(rows: int) -> bool:
        return bool(intervals.of_rate(limit * rows, rows)[1] <= _MARGIN * limit)

    return bisect.bisect_left(range(2**30), True, 1, key=is_enough) if limit else math.inf


def _moments(luck: Array) -> tuple[Array, Array]:
    mean = _ratio(luck[0], luck.sum(0))
    return mean, mean * (1 - mean) / (luck.sum(0) + 1)


def _ratio(top: Array, bottom: Array) -> Array:
    return np.divide(top, bottom, out=np.zeros(len(top)), where=bottom > 0)
