"""Which rows the model may label, given the audits so far. Both promises are kept here, and nowhere else.

The pool and its true classes are fixed, and only the draws of the audits are random. So copies, related rows
and ties do no harm, and anything but those draws may be chosen with all the labels in view.

**The certificate** is a bet. Every row starts with the weight 1, and its guess is frozen at its first bet. A
round goes down a ranking, and audits each row with a chance p. A row that is passed over has its weight
raised from e^s to e^θ. An audited one gets (e^s − (1 − p)·e^θ)/p, so that the expected weight stays e^s. The
product of the weights of the wrong rows is then a martingale, and by Ville's inequality it stays below 1/δ
at every row of every round, with probability 1 − δ. Hence the number V of wrong rows among those that a round
has passed over always has θ·V < log(1/δ) − Σ log(weight), summed over the rows that are known to be wrong.
This holds at all steps and for all risks at once, so the best step may be picked afterwards.

**On average**, one uniform sample gives conformal p-values, and Benjamini–Hochberg picks the rows (Jin and
Candès, 2023). That holds for a sample whose size and risk were fixed beforehand.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from torchsets._core.grouping import Array

BLANK, NO_CLASS = -1, -2
"""The label of a row that no person has answered, and of one that a person could put in no class."""


@dataclass(frozen=True)
class Round:
    """One request for labels.

    Attributes:
        kind: "typical" and "unsure" rows teach, a "pilot" helps to plan, and a "bet" or "sample" audits.
        budget, risk, delta: the labeller's settings at that time.
        rows: [m], those that it could have asked for, the surest first.
        guesses: [m], the model's class for each.
        places: [m], how far down the ranking each stood, from 0 to 1.
        chances: [m], the probability with which each was drawn.
        asked: [m], whether it was.
        stake: the θ of a bet.
    """

    kind: str
    budget: int
    risk: float
    delta: float | None
    rows: Array
    guesses: Array
    places: Array
    chances: Array
    asked: Array
    stake: float = 0.0


def audited_weight(raised_by: Array, chances: Array) -> Array:
    """The change in the logarithm of a row's weight if it is audited, where else it would be `raised_by`."""
    return np.log1p(-(1 - chances) * np.expm1(raised_by) / np.where(chances > 0, chances, 1))


def slack_needed(count: Array, risk: float, stake: float | Array) -> Array:
    """What the fewest wrong rows that exceed the `risk` among `count` would add to the log-wealth."""
    return (np.floor(risk * count) + 1) * stake


class Certificate:
    """The state of the bets, for the `labels` [n].

    Attributes:
        rows: those that the model may label.
        guesses: [n], the frozen ones, or −1.
        stakes: [n], the logarithm of the weight of each row that no bet has audited.
        room: how far the logarithm of the wealth may still rise.
    """

    def __init__(self, bets: Sequence[Round], labels: Array, risk: float, delta: float) -> None:
        self.rows, self.room = np.arange(0), math.log(1 / delta)
        self.guesses, self.stakes, counted = np.full(len(labels), -1), *np.zeros((2, len(labels)))
        is_open = labels == BLANK
        for bet in bets:
            is_open[bet.rows[bet.asked]] = False
        for bet in (x for x in bets if len(x.rows)):
            old, told = self.stakes[bet.rows], labels[bet.rows]
            new = np.maximum(old, bet.stake)
            weights = np.where(bet.asked, old + audited_weight(new - old, bet.chances), new)
            # A blank may be right or wrong, so it counts as whichever is worse for the certificate.
            weights = np.where(told == BLANK, weights.clip(max=0), weights * (told != bet.guesses))
            room = self.room - (weights - counted[bet.rows]).cumsum()
            count = is_open[bet.rows].cumsum()
            last = int((passed := count * (slack_needed(count, risk, bet.stake) >= room)).argmax())
            if passed[last] > len(self.rows):
                self.rows = bet.rows[: last + 1][is_open[bet.rows[: last + 1]]]
            self.room = float(room[-1])
            self.guesses[bet.rows], self.stakes[bet.rows], counted[bet.rows] = bet.guesses, new, weights


def picked_on_average(sample: Round, labels: Array) -> Array:
    """The places in `sample.rows` that the model may label. There are none until the sample is whole.

    Rows that a person labelled unasked are no discoveries, since the right ones would dilute the wrong.
    """
    told = labels[sample.rows]
    if (told[sample.asked] == BLANK).any():
        return np.arange(0)
    p_values = (1 + (sample.asked & (told != sample.guesses)).cumsum()) / (sample.asked.sum() + 1)
    passed = np.flatnonzero(p_values * (~sample.asked).sum() <= sample.risk * (told == BLANK).cumsum())
    return np.flatnonzero(told[: passed.max(initial=-1) + 1] == BLANK)
