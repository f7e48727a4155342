"""How many labelled rows a target needs."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from torchsets._core import checks, markup
from torchsets.calibration import _ranks
from torchsets.selection import _certificate
from torchsets.selection._certificate import Target

_MOST_FOR_SETS, _MOST_FOR_A_RISK = 1_000_000, 100_000
_RUNS, _POWER, _NEARLY = 200, 0.9, 0.8


@dataclass(frozen=True, repr=False)
class Plan:
    """The result of `plan`.

    Attributes:
        rows: how many rows to label, for all targets and classes together.
        fewest: with fewer rows than these, sets hold every class or nothing is accepted.
        text: the figures with their assumptions. Printing the plan shows it.

    Examples:
        >>> ts.plan(alpha=0.1).fewest
        9
    """

    rows: int
    fewest: int
    text: str

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        figures = {"rows to label": str(self.rows), "fewest that work": str(self.fewest)}
        return markup.as_html([figures], *self.text.splitlines())


def plan(
    *,
    alpha: float | None = None,
    risk: float | None = None,
    delta: float = 0.05,
    margin: float | None = None,
    classes: int = 1,
    accept_rate: float = 0.5,
) -> Plan:
    """How many independent labelled rows the thresholds need, before anyone labels them.

    For sets, the plan has enough rows that the coverage of one calibration lies within `margin` of 1 − α with
    probability 1 − δ. That follows from its exact Beta law. For a risk, it has enough rows that the
    certificate succeeds 9 times in 10, in a seeded simulation of the selector. With both targets, the
    accepted and the rejected rows each get sets of their own.

    Args:
        alpha: the fraction of sets that may miss the true class.
        risk: the fraction of accepted top-1 answers that may be wrong.
        delta: the probability that a calibration misses its target.
        margin: how far the coverage may stray from 1 − α, or how far the true error rate lies below `risk`.
            By default it is a fifth of `alpha`, and half of `risk`.
        classes: how many equally frequent classes or groups get a guarantee of their own, all at once. With
            both targets, only the risk is for each class.
        accept_rate: the fraction of the rows that is assumed to have the error rate `risk − margin`.

    Examples:
        >>> found = ts.plan(risk=0.05, classes=10)
        >>> found.fewest, found.rows > found.fewest
        (1040, True)
    """
    if alpha is None and risk is None:
        raise TypeError(
            "give alpha, for sets that miss at most that often, or risk, for top-1 answers; or both"
        )
    delta, classes = checks.number("delta", delta, 0, 1, "()"), checks.integer("classes", classes, 1)
    accept_rate = checks.number("accept_rate", accept_rate, 0, 1, "(]" if alpha is None else "()")
    parts = []
    if risk is not None:
        risk = checks.number("risk", risk, 0, 1, "()")
        own = risk / 2 if margin is None else checks.number("margin", margin, 0, risk, "(]")
        parts.append(_for_risk(risk, delta, own, classes, accept_rate))
    if alpha is not None:
        alpha = checks.number("alpha", alpha, 0, 1, "()")
        own = alpha / 5 if margin is None else checks.number("margin", margin, 0, 1, "()")
        groups, smallest = (classes, 1 / classes) if risk is None else (2, min(accept_rate, 1 - accept_rate))
        parts.append(_for_sets(alpha, delta, own, groups, smallest, "class" if risk is None else "side"))
    rows, lines = sum(part.rows for part in parts), [part.text for part in parts]
    split = {"selector": parts[0].rows, "rule": parts[-1].rows}
    divided = f", with {split=}" * (len(parts) > 1)
    end = f"Label {rows} rows in all{divided}. What learns, such as a stage, needs more."
    return Plan(rows, sum(part.fewest for part in parts), "\n".join([*lines, end]))


def _for_sets(alpha: float, delta: float, margin: float, groups: int, smallest: float, word: str) -> Plan:
    from scipy.stats import beta, norm  # Slow to import.

    level, fewest = delta / groups, _ranks.rows_needed(alpha)
    rough = alpha * (1 - alpha) * (norm.isf(level / 2) / margin) ** 2 + fewest
    _check_limit(rough, _MOST_FOR_SETS)
    # The chance does not fall steadily with n, so this takes the first n from which on it stays low.
    n = np.arange(fewest, int(2 * rough + 4 / margin))
    j = np.floor(alpha * (n + 1) + 1e-9)
    outside = beta.cdf(alpha - margin, j, n + 1 - j) + beta.sf(alpha + margin, j, n + 1 - j)
    each = int(n[outside > level].max(initial=fewest - 1)) + 1
    rows, of_each = math.ceil(each / smallest - 1e-9), f" of each {word}" * (groups > 1)
    text = (
        f"Sets at alpha={alpha:g}: {rows} rows{f', for {each}{of_each}' * (groups > 1)}.\n"
        f"  With {100 * (1 - delta):.10g}% confidence, the coverage{of_each} is then "
        f"{100 * (1 - alpha):.10g}% +/- {100 * margin:.10g}, if the scores have no ties.\n"
        f"  The guarantee on average needs only {fewest} rows{of_each}."
    )
    return Plan(rows, fewest * groups, text)


def _for_risk(risk: float, delta: float, margin: float, classes: int, accept_rate: float) -> Plan:
    from scipy.stats import norm  # Slow to import.

    fewest = _certificate.rows_needed(risk, delta / classes, None)
    target = Target(None, risk, None, delta / classes, None, 0, classes > 1)
    rough = risk * (1 - risk) * (norm.isf(delta / classes) / margin) ** 2
    each = math.ceil(max(fewest, rough / 2) / accept_rate)
    _check_limit(max(each, 6 * rough / accept_rate), _MOST_FOR_A_RISK)
    while not _succeeds(target, each, risk - margin, accept_rate):
        each = math.ceil(1.1 * each)
        _check_limit(each, 4 * _MOST_FOR_A_RISK)
    of_each = " of each predicted class" * (classes > 1)
    text = (
        f"Answers at risk={risk:g}: {each * classes} rows{f', for {each}{of_each}' * (classes > 1)}.\n"
        f"  That assumes that the surest {accept_rate:.0%}{of_each} are {100 * (risk - margin):.3g}% wrong. "
        f"Then 9 times in 10, a certificate with {100 * (1 - delta):.10g}% confidence accepts at least four "
        f"fifths of those.\n  Even without an error, it takes {fewest} accepted rows{of_each}."
    )
    return Plan(each * classes, fewest * classes, text)


def _succeeds(target: Target, rows: int, error_rate: float, accept_rate: float) -> bool:
    """Whether enough simulated certificates succeed, if every row beyond `accept_rate` is wrong."""
    generator, failures = torch.Generator().manual_seed(0), 0
    for _ in range(_RUNS):
        s, draws = torch.rand(2, rows, generator=generator, device="cpu")
        wrong = (draws < error_rate) | (s > accept_rate)
        failures += target.cut(s, wrong.float())[0] < _NEARLY * accept_rate
        if failures > round((1 - _POWER) * _RUNS):
            return False
    return True


def _check_limit(rows: float, limit: int) -> None:
    if rows > limit:
        raise ValueError(
            f"that takes over {limit} rows, or so many for each class, which is the limit of a plan; allow a "
            "wider margin"
        )
