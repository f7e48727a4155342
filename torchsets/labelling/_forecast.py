"""What an audit is likely to achieve, and so where to spend it. No promise rests on these estimates."""

import itertools
from dataclasses import dataclass

import numpy as np

from torchsets._core.grouping import Array
from torchsets.labelling._promises import Certificate, audited_weight, slack_needed

_BINS, _DRAWS = 80, 40
_SLOPES = (0.1, 0.5, 0.75, 0.9, 1, 1.1, 1.25, 1.5, 1.9, 2.5)
_CURVES = np.array(list(itertools.product(np.linspace(-4.5, 1.5, 101), _SLOPES, (0.0005, 0.004))))
"""The chance of an error at the place u is taken to be floor + Φ(level + slope·Φ⁻¹(u)), for one of these."""
_THRIFT = 1.5
"""How much to prefer a small audit, beyond the rows that it leaves to the model."""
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
    Only the fraction `best` of them is kept, with the fewest errors among the surer rows.
    """

    def __init__(self, places: Array, seen: Array, wrong: Array, best: float) -> None:
        spots, spot = np.unique(seen.round(2), return_inverse=True)
        chances, (right, wrong) = _errors(_CURVES, spots), (np.bincount(spot, x) for x in (~wrong, wrong))
        likelihood = np.log(chances) @ wrong + np.log1p(-chances) @ right
        mass = np.exp(likelihood - likelihood.max()).cumsum()
        curves = _CURVES[np.searchsorted(mass / mass[-1], (np.arange(_DRAWS) + 0.5) / _DRAWS)]
        edges = np.unique(np.linspace(0, len(places), _BINS + 1).astype(int))
        self._sizes, self._middles = np.diff(edges), (edges[:-1] + edges[1:]) // 2
        errors = _errors(curves, places[self._middles])
        self._errors = errors[errors[:, : _BINS // 2].sum(1).argsort()[: round(best * _DRAWS)]]

    def best_bet(self, stakes: Array, certificate: Certificate, risk: float, labels: int) -> Plan:
        """The bet for which so many more `labels` certify the most rows. Those have the `stakes` [m] now.

        A row needs the chance 1 − exp(−raise) at least. It gets more where an error is likely, since each
        error that is found there then counts for less.
        """
        from scipy.special import ndtr  # Slow to import.

        sizes, errors, spread = self._sizes, self._errors, np.sqrt(self._errors.mean(0) + risk / 50)
        least = max(certificate.room, 1) / (risk * len(stakes) + 1)
        tried = np.append(np.geomspace(min(least, 1), min(40 * least, 2), 22), stakes.max() or 1)
        plans = []
        for stake, tilt in itertools.product(tried.tolist(), _TILTS):
            raised = (stake - stakes[self._middles]).clip(min=0)
            audited = (chances := _chances(raised, tilt * spread)) * sizes
            slack = slack_needed((sizes - audited).cumsum() - 0.5 / risk, risk, stake) - certificate.room
            costs, found = -audited_weight(raised, chances), errors * audited
            mean, variance = (costs * found).cumsum(1), (costs**2 * found).cumsum(1)
            passes = np.maximum(ndtr((slack - mean) / np.sqrt(variance + 1e-12)), np.exp(-found.cumsum(1)))
            passes *= (slack >= 0) & (audited.cumsum() <= labels)
            reach = np.maximum.accumulate(passes[:, ::-1], 1)[:, ::-1].mean(0)
            kept = np.where(sizes.cumsum() <= len(certificate.rows), 1, reach)
            expected = float(kept @ (sizes - audited))
            thrift = expected / (float(kept @ sizes) + 1e-9)
            plans.append((expected * thrift**_THRIFT, expected, stake, tilt, reach))
        _, expected, stake, tilt, reach = max(plans, key=lambda plan: plan[0])
        chances = _chances((stake - stakes).clip(min=0), tilt * spread.repeat(sizes))
        return Plan(stake, chances, reach.repeat(sizes), expected)

    def on_average(self, risk: float, labels: int) -> float:
        """About how many rows a uniform sample of so many `labels` would let the model label."""
        count, wrong = self._sizes.cumsum(), (self._errors * self._sizes).cumsum(1)
        passes = wrong + count[-1] / (labels + 1) <= risk * count
        return float((passes * count).max(1).mean() * max(0, 1 - labels / count[-1]))


def _errors(curves: Array, places: Array) -> Array:
    from scipy.special import ndtr, ndtri  # Slow to import.

    level, slope, floor = curves.T[:, :, None]
    return floor + (1 - 2 * floor) * ndtr(level + slope * ndtri(places.clip(0.003, 0.997)))


def _chances(raised: Array, surplus: Array) -> Array:
    return -np.expm1(-raised * (1 + surplus))
