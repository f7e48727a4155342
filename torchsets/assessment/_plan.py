"""How many labelled rows a target needs, what a number of them can promise, and how to divide them."""

import bisect
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch

from torchsets._core import checks, markup
from torchsets.calibration import _ranks
from torchsets.results._guarantee import percent
from torchsets.selection import _certificate
from torchsets.selection._certificate import Target

_MOST_FOR_SETS, _MOST_FOR_A_RISK = 1_000_000, 100_000
_RUNS, _POWER, _NEARLY = 200, 0.9, 0.8
_RISKS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.03, 0.05, 0.07, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5)
_USEFUL, _FEWEST_TO_TRAIN = 2.4, 10
"""At its fewest rows, a certificate must accept them all, and a set must cover the worst of them."""


def divide(count: int, weights: Mapping[str, float], fewest: Mapping[str, int]) -> dict[str, float]:
    """Weights that divide `count` independent rows: those given, unless they leave a threshold short.

    Then each threshold first gets its `fewest`, the cheapest first. Next it gets up to 2.4 times that, while
    any other part gets up to a third of its share. What is left goes by the weights.
    """
    shares = {name: count * x / sum(weights.values()) for name, x in weights.items()}
    least = {
        name: min(max(1, int(x)), _FEWEST_TO_TRAIN, fewest.get(name, count)) for name, x in shares.items()
    }
    if all(shares[name] >= _USEFUL * x for name, x in fewest.items()) or sum(least.values()) > count:
        return dict(weights)
    wanted = {name: max(least[name], x / 3) for name, x in shares.items()}
    for name, rows in sorted(fewest.items(), key=lambda item: item[1]):
        if sum(least.values()) - least[name] + rows <= count:
            least[name], wanted[name] = rows, _USEFUL * rows

    def sizes(level: float) -> dict[str, float]:
        """From 0 to 1 they rise to what is wanted, and from 1 to 2 to their shares."""
        return {
            name: max(x + min(level, 1) * (wanted[name] - x), (level - 1) * shares[name])
            for name, x in least.items()
        }

    steps = 2**29
    over = bisect.bisect_left(
        range(2 * steps), True, key=lambda x: math.fsum(sizes(x / steps).values()) > count
    )
    found = {name: math.floor(x) for name, x in sizes((over - 1) / steps).items()}
    found[max(found, key=found.__getitem__)] += count - sum(found.values())
    return dict(found)


@dataclass(frozen=True, repr=False)
class Plan:
    """The result of `plan`.

    Attributes:
        rows: how many rows to label, for all targets and classes together.
        fewest: with fewer rows than these, sets hold every class or nothing is accepted.
        text: the figures with their assumptions. Printing the plan shows it.
        margin, risk: with `labels`, how far the coverage may stray, and the lowest risk that is likely to be
            certified, where there is one.

    Examples:
        >>> ts.plan(alpha=0.1).fewest
        9
    """

    rows: int
    fewest: int
    text: str
    margin: float | None = None
    risk: float | None = None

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
    labels: int | None = None,
) -> Plan:
    """How many independent labelled rows the thresholds need, or what so many `labels` can promise.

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
        labels: how many rows you have. The plan then says what they promise if all go to sets, by default at
            α = 0.1, and if all go to a certificate.

    Examples:
        >>> found = ts.plan(risk=0.05, classes=10)
        >>> found.fewest, found.rows > found.fewest
        (1040, True)
        >>> ts.plan(labels=300).risk
        0.3
    """
    if alpha is None and risk is None and labels is None:
        raise TypeError(
            "give alpha, for sets that miss at most that often, or risk, for top-1 answers; or both; or "
            "labels, for what so many can promise"
        )
    delta, classes = checks.number("delta", delta, 0, 1, "()"), checks.integer("classes", classes, 1)
    accept_rate = checks.number("accept_rate", accept_rate, 0, 1, "(]" if alpha is None else "()")
    alpha = None if alpha is None else checks.number("alpha", alpha, 0, 1, "()")
    risk = None if risk is None else checks.number("risk", risk, 0, 1, "()")
    if labels is not None:
        if margin is not None:
            raise TypeError("the margin follows from the number of labels; leave out one of them")
        return _of_labels(
            checks.integer("labels", labels, 1), alpha or 0.1, risk, delta, classes, accept_rate
        )
    parts = []
    if risk is not None:
        own = risk / 2 if margin is None else checks.number("margin", margin, 0, risk, "(]")
        parts.append(_for_risk(risk, delta, own, classes, accept_rate))
    if alpha is not None:
        own = alpha / 5 if margin is None else checks.number("margin", margin, 0, 1, "()")
        groups, smallest = (classes, 1 / classes) if risk is None else (2, min(accept_rate, 1 - accept_rate))
        parts.append(_for_sets(alpha, delta, own, groups, smallest, "class" if risk is None else "side"))
    rows, lines = sum(part.rows for part in parts), [part.text for part in parts]
    split = {"selector": parts[0].rows, "rule": parts[-1].rows}
    divided = f", with {split=}" * (len(parts) > 1)
    end = f"Label {rows} rows in all{divided}. What learns, such as a stage, needs more."
    return Plan(rows, sum(part.fewest for part in parts), "\n".join([*lines, end]))


def _of_labels(
    labels: int, alpha: float, risk: float | None, delta: float, classes: int, accept_rate: float
) -> Plan:
    from scipy.stats import beta  # Slow to import.

    each, level, sure = labels // classes, delta / classes, f"{percent(1 - delta)} confidence"
    lines = [f"{labels} labels{f', {each} for each class' * (classes > 1)}, if all go to one target:"]
    fewest, margin = _ranks.rows_needed(alpha), None
    if j := _ranks.rank(each, alpha):
        low, high = beta.interval(1 - level, each + 1 - j, j)
        margin = float(max(1 - alpha - low, high - 1 + alpha))
        lines += [
            f"Sets at alpha={alpha:g}: they cover at least {percent(1 - alpha)} on average.",
            f"  With {sure}, your own calibration covers {low:.1%} to {high:.1%}, if the scores have no "
            f"ties. No alpha below 1/{each + 1} works.",
        ]
    else:
        lines.append(f"Sets at alpha={alpha:g}: each holds every class, since that takes {fewest} rows.")

    def succeeds(risk: float, error_rate: float) -> bool:
        target = Target(None, risk, None, level, None, 0, classes > 1)
        return each > 0 and _succeeds(target, min(each, _MOST_FOR_A_RISK), error_rate, accept_rate, 0.25)

    place = bisect.bisect_left(_RISKS, True, key=lambda x: succeeds(x, x / 2))
    lowest = _RISKS[place] if place < len(_RISKS) else None
    lines.append(
        f"Answers: a certificate with {sure} passes 9 times in 10 for risk={lowest:g}, if the surest "
        f"{accept_rate:.0%} of the rows are wrong half that often."
        if lowest
        else f"Answers: a certificate with {sure} often fails, unless the surest rows have few errors."
    )
    if accepted := int(accept_rate * each):
        lines.append(
            f"  Even if those have no error, no risk below {1 - level ** (1 / accepted):.2g} passes."
        )
    if risk is not None:
        fewest = _certificate.rows_needed(risk, level, None)
        tenths = bisect.bisect_left(range(10), True, key=lambda x: not succeeds(risk, risk * x / 10))
        lines.append(
            f"  For risk={risk:g}, they may be {10 * risk * (tenths - 1):.3g}% wrong."
            if tenths
            else f"  For risk={risk:g} that is too few. It takes at least {fewest} accepted rows."
        )
    lines.append("With classes of your own (--probe), sets use all the labels, and a certificate about half.")
    return Plan(labels, fewest * classes, "\n".join(lines), margin, lowest)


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
        f"  With {percent(1 - delta)} confidence, the coverage{of_each} is then "
        f"{percent(1 - alpha)} +/- {100 * margin:.10g}, if the scores have no ties.\n"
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
        f"Then 9 times in 10, a certificate with {percent(1 - delta)} confidence accepts at least four "
        f"fifths of those.\n  Even without an error, it takes {fewest} accepted rows{of_each}."
    )
    return Plan(each * classes, fewest * classes, text)


def _succeeds(
    target: Target, rows: int, error_rate: float, accept_rate: float, part: float = _NEARLY
) -> bool:
    """Whether enough simulated certificates reach a `part` of `accept_rate`, beyond which all are wrong."""
    generator, failures = torch.Generator().manual_seed(0), 0
    for _ in range(_RUNS):
        s, draws = torch.rand(2, rows, generator=generator, device="cpu")
        wrong = (draws < error_rate) | (s > accept_rate)
        failures += target.cut(s, wrong.float())[0] < part * accept_rate
        if failures > round((1 - _POWER) * _RUNS):
            return False
    return True


def _check_limit(rows: float, limit: int) -> None:
    if rows > limit:
        raise ValueError(
            f"that takes over {limit} rows, or so many for each class, which is the limit of a plan; allow a "
            "wider margin"
        )
