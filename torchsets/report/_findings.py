"""What a classifier promised beside what it did on some rows, as the command line and the report show it."""

import os
import statistics
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsets import metrics
from torchsets._core import intervals, markup
from torchsets._core.arithmetic import at_labels
from torchsets._core.grouping import Weighting
from torchsets._core.markup import Table
from torchsets.assessment import _answers, _verdict
from torchsets.assessment._drift import verdict_of
from torchsets.assessment._evaluation import mean_line
from torchsets.assessment._summary import Summary
from torchsets.calibration import Conformal
from torchsets.calibration._split import SplitConformal
from torchsets.classifier._classifier import SetClassifier
from torchsets.classifier._pipeline import Pipeline
from torchsets.classifier._set_steps import RuleStep
from torchsets.metrics._measures import covered
from torchsets.report._outcome import Outcome
from torchsets.results._guarantee import percent
from torchsets.selection import Coarse
from torchsets.selection._certificate import Target
from torchsets.selection._selector import largest_risk

_ADVICE = {
    _verdict.KEPT: "These rows bear out every promise.",
    _verdict.BROKEN: "Do not rely on it for data like this. Either its calibration rows were unlike these, "
    "or the model had trained on them. Calibrate again, on a random sample of such data.",
    _verdict.TOO_FEW: "Nothing is off by more than chance, but these rows cannot confirm every promise.",
    _verdict.NO_PROMISE: "There is no guarantee to test. To have one, fit with an alpha or a risk.",
}
_SYNONYM_LISTS = 100


def short_names(names: Sequence[str]) -> list[str]:
    """Where classes go by lists of synonyms, as ImageNet's do, the first of each, unless two share it."""
    if sum(", " in name for name in names) < _SYNONYM_LISTS:
        return list(names)
    firsts = [name.partition(", ")[0] for name in names]
    counts = Counter(firsts)
    return [first if counts[first] == 1 else name for first, name in zip(firsts, names, strict=True)]


class Findings:
    """From one prediction of `data`. Without labels, `measured` is False and `figures` is the drift.

    Attributes:
        rows: the batch after all steps.
        sample: the same or, where each unit counts once, one seeded row of each unit.
        has_sets: whether any set has another size than 1.
        verdict: the evaluation's, or "drift" or "no drift". `heading` and `advice` put it in words.
        lines: the table of all figures.
    """

    def __init__(self, classifier: SetClassifier, data: Any) -> None:
        self.classifier, outputs = classifier, classifier._outputs_of(data)
        self.paths, self._ids = outputs.paths, outputs.ids
        self.noun = "rows" if outputs.paths is None else "images"
        self.rows = rows = classifier._measured(outputs, labels=None)
        self._names, self.prediction, self.measured = (
            short_names(rows.names or ()),
            rows.prediction(),
            rows.labels is not None,
        )
        assess: Any = classifier._evaluation if self.measured else classifier._drift
        self.figures = assess(rows)
        self.summary: Summary = self.figures.summary
        self.weighting = classifier._weighting(rows) if self.measured else Weighting(len(rows), None)
        self.sample, self.has_sets = rows[self.weighting.sample], bool((rows.mask.sum(1) != 1).any())
        self.answers = classifier._answers()
        self.outcome = Outcome(rows, self.weighting, self.answers, {x.name for x in classifier.guarantees})
        if self.measured:
            self.verdict: str = self.figures.verdict
            self.heading, self.advice = _verdict.HEADINGS[self.verdict], _ADVICE[self.verdict]
            expected, lines = "promised", self.figures._lines
        else:
            self.old: Any = classifier._profile()
            self.verdict = "drift" if self.figures.drifted else "no drift"
            self.heading, self.advice = self.verdict.capitalize(), verdict_of(self.figures)
            expected, lines = (
                "at calibration",
                [
                    mean_line(
                        "mean set size", rows.mask.sum(1), ".3f", f"{self.figures.calibration_mean_size:.3f}"
                    ),
                    mean_line(
                        "accepted", rows.accepted, ".2%", f"{self.figures.calibration_accept_rate:.2%}"
                    ),
                ],
            )
        self.lines = [
            dict(zip(("figure", "measured", "95% interval", expected), x, strict=True)) for x in lines
        ]

    def name_of(self, label: int) -> str:
        return self._names[label] if self._names else f"class {label}"

    def row_name(self, row: int) -> str:
        """An absolute path is given from the folder that holds all such rows."""
        if (names := self._ids if self.paths is None else self.paths) is None:
            return f"row {row}"
        name = str(names[row])
        if not (anchor := PurePath(name).anchor):
            return name
        shared = os.path.commonprefix(names[np.char.startswith(names, name[: len(anchor)])].tolist())
        return name[max(shared.rfind("/"), shared.rfind(os.sep)) + 1 :]

    def worth(self) -> list[str]:
        """Sentences on the cost or reward of a row."""
        lines = _answers.in_words(self.figures) if self.measured else []
        return lines and [*lines, "These are measured on the rows, and are not guaranteed."]

    def answer_tables(self) -> dict[str, Table]:
        """The answers at each level of a tree, or the costliest confusions, under their heading."""
        tables = {
            "The answers by level": [
                {"level": x["level"], "answers": str(x["rows"]), "of all rows": f"{x['share']:.1%}"}
                | {
                    "wrong": str(x["wrong"]),
                    "of these": f"{x['risk']:.1%}",
                    "classes": f"{x['mean_size']:.1f}",
                }
                for x in self.figures.get("levels") or ()
            ],
            "The costliest confusions": [
                {"true class": str(x["true"]), "answer": str(x["answer"]), "rows": str(x["rows"])}
                | {"adds to a row": f"{x['cost']:.4f}"}
                for x in self.figures.get("costliest_confusions") or ()
            ],
        }
        return {heading: table for heading, table in tables.items() if table}

    def notes(self) -> list[str]:
        if self.rows.copies is not None and self.weighting.units == len(self.rows.copies.unique()):
            copies = len(self.rows) - len(self.rows.copies.unique())
            return [
                f"{copies} of the {self.noun} repeated another. Each counts once, together with its copies."
            ]
        if self.weighting.units is not None:
            return [
                "The figures are for a random row of a new unit: each of the "
                f"{self.weighting.units} units has the same weight, and counts as one row in the intervals. "
                "The AURC, the classes and the plots come from one seeded row of each."
            ]
        dependent = "The rows come in units, and so are not independent: the intervals are too narrow."
        return [dependent] * (self.rows.units is not None)

    def as_text(self, worst: markup.Table) -> str:
        """With a table of the `worst` predicted classes, unless that is empty."""
        verdict = f"{_verdict.in_words(self.figures.promises)}\n" if self.measured else ""
        tables = [f"On {len(self.rows)} {self.noun}:\n{markup.as_text(self.lines)}"]
        own = self.answer_tables() | (other_settings(self) if self.measured else {})
        tables += [f"The worst predicted classes:\n{markup.as_text(worst)}"] if worst else []
        return "\n\n".join(
            [
                verdict + self.advice,
                self.outcome.as_text(self.noun),
                *[" ".join(self.worth())] * bool(self.worth()),
                *(f"{heading}:\n{markup.as_text(table)}" for heading, table in own.items() if table),
                self.summary.text,
                *tables,
                *self.notes(),
            ]
        )


_CLASSES, _PAIRS = 1000, 10


def by_predicted_class(found: Findings) -> Table:
    """With a selector, how often the answers are wrong; without one, how often the set misses."""
    if found.rows.kind.multilabel or found.outcome.wrong is None:
        return []
    rows, selects = found.sample, found.answers.declines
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


_ALPHAS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3)
_RISKS = [digit * 10.0**power for power in range(-4, 9) for digit in (1, 2, 5)]
_DRAWS, _MOST_DRAWN = 9, 10000


@dataclass(frozen=True)
class Sets:
    """The sets at one α. `single` is the fraction that have one class."""

    alpha: float
    coverage: float
    size: float
    single: float


def is_of_shortlists(found: Findings) -> bool:
    """In a triage, α is chosen for the sets of the rejected rows, which all rows together would hide."""
    rule = found.classifier.rule
    return isinstance(rule, Conformal) and rule.by == "accepted" and not found.rows.accepted.all()


def sets_by_alpha(found: Findings) -> Iterator[Sets]:
    """From the scores that a conformal rule's calibration kept. Any other rule gives nothing."""
    rule, mean = found.classifier.rule, found.weighting.mean
    if not isinstance(rule, SplitConformal):
        return
    among = ~found.rows.accepted if is_of_shortlists(found) else torch.ones_like(found.rows.accepted)
    for alpha in sorted({*_ALPHAS, rule.alpha}):
        rows = found.rows.copy()
        rows.values = rows.probs
        # An α is refused where rows of classes that are not allowed would use it up.
        with warnings.catch_warnings(action="ignore", category=UserWarning), suppress(ValueError):
            mask = Pipeline([RuleStep(rule.with_alpha(alpha), False)]).run(rows, ["mask"]).mask
            labels, sizes = rows.true_labels.to(mask.device), mask.sum(1)
            coverage = mean(covered(mask, labels), among)
            if isinstance(rule, Conformal) and rule.average == "macro":
                own = found.weighting.sample
                coverage = float(metrics.mean_class_coverage(mask[own], labels[own], rule.class_weights))
            yield Sets(alpha, coverage, mean(sizes, among), mean(sizes == 1, among))


def alpha_table(found: Findings, points: list[Sets]) -> Table:
    return [
        {
            "α": f"{x.alpha:g}" + " (now)" * (x.alpha == found.classifier.rule.alpha),
            "promised": percent(1 - x.alpha),
            "covered": f"{x.coverage:.1%}",
            "mean size": f"{x.size:.2f}",
            "one class": f"{x.single:.1%}",
        }
        for x in points
    ]


def ranking(found: Findings) -> Tensor:
    """The sample's uncertainties, with the rows that are flagged as unknown or go to review last."""
    s, flagged = found.sample.uncertainty, found.sample.unknown
    if (answered := found.sample.answered) is not None:
        flagged = ~answered if flagged is None else flagged | ~answered
    return s if flagged is None else s.masked_fill(flagged, torch.finfo(s.dtype).max)


def risk_table(found: Findings) -> Table:
    """For a selector, or for a rule with no α. With `delta`, it also certifies anew on resampled rows."""
    selector, losses = found.classifier.selector, found.sample.losses
    if selector is None and (found.answers.declines or isinstance(found.classifier.rule, SplitConformal)):
        return []
    own, s = None if selector is None else largest_risk(selector), ranking(found)
    table = []
    for risk in sorted({*[x for x in _RISKS if x < losses.mean()][-5:], *filter(None, [own])}):
        line = {
            "risk": f"{risk:g}" + " (now)" * (risk == own),
            "accepted at best": f"{metrics.accept_rate_at(s, losses, risk):.1%}",
        }
        if selector is not None and selector.delta is not None and selector.by is None:
            target = Target(None, risk, None, selector.delta, selector.largest_loss, selector.seed)
            line["with a certificate"] = f"{_accepted(target, s, losses, found.summary.rows['selector']):.1%}"
        table.append(line)
    return table


def other_settings(found: Findings) -> dict[str, Table]:
    """What another review cost, or another risk in a tree, would give, under its heading."""
    if isinstance(rule := found.classifier.rule, Coarse):
        return {"With another risk": _tree_risks(found, rule)}
    return {"With another review cost": _review_costs(found)} if found.answers.in_costs else {}


def _review_costs(found: Findings) -> Table:
    """A selector would need a new calibration for each, so it is left aside."""
    if found.classifier.selector is not None:
        return []
    rows, mean, own = found.rows.copy(), found.weighting.mean, found.answers.price
    observed, expected = found.answers.costs(rows)
    if not observed.isfinite().all():
        return []
    rows.mask = rows.rule_sets()
    possible = rows.is_informative() if rows.unknown is None else rows.is_informative() & ~rows.unknown
    usual = own or float(f"{mean(observed):.1g}")
    table = []
    for price in sorted({*(usual * factor for factor in (0.25, 0.5, 1, 2, 4)), own or usual}):
        answered = possible & (expected <= price)
        table.append(
            {
                "review cost": f"{price:g}" + " (now)" * (price == own),
                "reviewed": f"{mean(~answered):.1%}",
                "cost of a row": f"{mean(observed.where(answered, price)):.3f}",
            }
        )
    return table


def _tree_risks(found: Findings, rule: Coarse) -> Table:
    """Each other risk is certified anew, on as many rows as the rule had, drawn from these."""
    rows = found.sample
    ordinary = torch.ones_like(rows.accepted) if rows.unknown is None else ~rows.unknown
    probs, labels = rows.probs[ordinary], rows.labels_if_allowed()[ordinary]
    if not len(probs):
        return []
    count, generator = min(rule._calibration().rows, _MOST_DRAWN), torch.Generator().manual_seed(0)
    draw = torch.randint(len(probs), (count,), generator=generator, device="cpu").to(probs.device)
    table = []
    for risk in sorted({0.01, 0.02, 0.05, 0.1, 0.2, rule.risk}):
        other = rule
        if risk != rule.risk:
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                other = Coarse(rule.reward, risk, delta=rule.delta)._calibrate(probs[draw], labels[draw])
        price = other._calibration().price
        counts = [0] * 3 if price is None else other._totals(probs, labels, [price])[:, 0]
        table.append(
            {
                "risk": f"{risk:g}" + " (now)" * (risk == rule.risk),
                "by a class": f"{counts[2] / len(rows):.1%}",
                "by a group": f"{(counts[0] - counts[2]) / len(rows):.1%}",
                "wrong": f"{counts[1] / counts[0]:.1%}" if counts[0] else "–",
            }
        )
    return table


def _accepted(target: Target, s: Tensor, losses: Tensor, rows: int) -> float:
    """The median acceptance rate over calibrations on so many `rows`, drawn from these."""
    s, losses, generator = s.cpu(), losses.cpu(), torch.Generator().manual_seed(0)
    draws = torch.randint(len(s), (_DRAWS, rows), generator=generator, device="cpu")
    cuts = (target.cut(s[draw], losses[draw]) for draw in draws)
    return statistics.median(float((s <= theta if tau else s < theta).double().mean()) for theta, tau in cuts)
