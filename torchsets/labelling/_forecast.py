"""What an audit is likely to achieve, and so where to spend it. No promise rests on these estimates."""

import itertools
from dataclasses import dataclass

import numpy as np

from torchsets._core.grouping import Array
from torchsets.labelling._promises import Certificate, audited_weight, slack_needed

_BINS, _DRAWS = 80, 40
_CURVES = np.array(
    list(itertools.product(np.linspace(-0.1, 1.4, 51), (0.03, 0.05, 0.08, 0.12, 0.2), (0.001, 0.004, 0.016)))
)
"""The middle, the width and the floor of the S-shaped curves that the chance of an error may follow."""
_TILTS = (0.2, 1.5, 4, 9, 20)


@dataclass(frozen=True)
class Plan:
    """A bet on the ranked rows.

    Attributes:
        chances: [m], with which to audit each.
        reach: [m], the probability that the certificate will come to include each.
        expected: how many rows the model will then label.
    """

    stake: float
    chances: Array
    reach: Array
    expected: float


class Forecast:
    """Likely curves of the chance of an error along a ranking, whose rows have the `places` [m].

    They are drawn by their likelihood for the rows that were audited at the places `seen`, and were `wrong`.
    """

    def __init__(self, places: Array, seen: Array, wrong: Array) -> None:
        chances = _errors(_CURVES, seen)
        likelihood = np.log(np.where(wrong, chances, 1 - chances)).sum(1)
        mass = np.exp(likelihood - likelihood.max()).cumsum()
        curves = _CURVES[np.searchsorted(mass / mass[-1], (np.arange(_DRAWS) + 0.5) / _DRAWS)]
        edges = np.unique(np.linspace(0, len(places), _BINS + 1).astype(int))
        self._sizes, self._middles = np.diff(edges), (edges[:-1] + edges[1:]) // 2
        self._errors = _errors(curves, places[self._middles])

    def best_bet(self, stakes: Array, certificate: Certificate, risk: float, labels: int) -> Plan:
        """The bet for which so many more `labels` certify the most rows. Those have the `stakes` [m] now.

        A row needs the chance 1 − exp(−raise) at least. It gets more where an error is likely, since each
        error that is found there then counts for less.
        """
        from scipy.special import ndtr  # Slow to import.

        sizes, errors, spread = self._sizes, self._errors, np.sqrt(self._errors.mean(0) + risk / 50)
        least = max(certificate.room, 1) / (risk * len(stakes) + 1)
        tried = np.append(np.geomspace(min(least, 1), min(40 * least, 2), 22), stakes.max() or 1)
        best = -1.0, 0.0, 0.0, spread
        for stake, tilt in itertools.product(tried.tolist(), _TILTS):
            raised = (stake - stakes[self._middles]).clip(min=0)
            chances = _chances(raised, tilt * spread)
            costs, found = -audited_weight(raised, chances), errors * chances * sizes
            count = ((1 - chances) * sizes).cumsum()
            slack = slack_needed(count - 0.5 / risk, risk, stake) - certificate.room
            mean, variance = (costs * found).cumsum(1), (costs**2 * found).cumsum(1)
            passes = np.maximum(ndtr((slack - mean) / np.sqrt(variance + 1e-12)), np.exp(-found.cumsum(1)))
            passes *= (slack >= 0) & ((chances * sizes).cumsum() <= labels)
            reach = np.maximum.accumulate(passes[:, ::-1], 1)[:, ::-1].mean(0)
            kept = np.where(sizes.cumsum() <= len(certificate.rows), 1, reach)
            if (expected := float(kept @ ((1 - chances) * sizes))) > best[0]:
                best = expected, stake, tilt, reach
        expected, stake, tilt, reach = best
        chances = _chances((stake - stakes).clip(min=0), tilt * spread.repeat(sizes))
        return Plan(stake, chances, reach.repeat(sizes), expected)

    def on_average(self, risk: float, labels: int) -> float:
        """About how many rows a uniform sample of so many `labels` would let the model label."""
        count, wrong = self._sizes.cumsum(), (self._errors * self._sizes).cumsum(1)
        passes = wrong + count[-1] / (labels + 1) <= risk * count
        return float((passes * count).max(1).mean() * max(0, 1 - labels / count[-1]))


def _errors(curves: Array, places: Array) -> Array:
    middle, width, floor = curves.T[:, :, None]
    return floor + 0.65 / (1 + np.exp((middle - places) / width))


def _chances(raised: Array, surplus: Array) -> Array:
    return -np.expm1(-raised * (1 + surplus))
