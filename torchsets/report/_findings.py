"""What a classifier promised beside what it did on some rows, as the command line and the report show it."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchsets import metrics
from torchsets._core import intervals
from torchsets.calibration._conformal import is_by_acceptance
from torchsets.classifier._classifier import SetClassifier, chain_of
from torchsets.classifier._drift import verdict_of
from torchsets.classifier._evaluation import Weighting, changes_probabilities, evaluation_of
from torchsets.metrics._sets import class_rows, covered, missed_fractions
from torchsets.selection._selector import largest_risk

_WORST = 10
_OF_PROBABILITIES = {"nll": ("cross-entropy", ".4f"), "brier": ("Brier score", ".4f"), "ece": ("ECE", ".2%")}


@dataclass(frozen=True)
class Line:
    """One figure, as text. `short` says that its whole interval is on the wrong side of the promise."""

    name: str
    value: str
    interval: str = ""
    expected: str = ""
    short: bool = False


class Findings:
    """From one prediction of `data`. Without labels, `measured` is False and `figures` is the drift.

    Attributes:
        rows: the batch after all steps.
        sample: the same or, where each unit counts once, one seeded row of each unit.
    """

    def __init__(self, classifier: SetClassifier, data: Any) -> None:
        chain, self.classifier = chain_of(classifier), classifier
        self.rows = rows = chain.measured(data, labels=None)
        self.prediction, self.summary = chain.prediction(rows), chain.summary()
        self.measured, self._stale = rows.labels is not None, chain.readiness.stale()
        self.weighting = chain.weighting(rows) if self.measured else Weighting(len(rows), None)
        self.sample = rows[self.weighting.sample]
        if self.measured:
            self.figures: Any = evaluation_of(rows, self.weighting, self.summary, classifier.rule)
            self.expected, self.lines = "promised", self._measured_lines()
        else:
            self.old, self.figures = chain.profile(), chain.drift(rows)
            self.expected, self.lines = "at calibration", self._drift_lines()

    def notes(self) -> list[str]:
        notes = [] if self.measured else [verdict_of(self.figures)]
        if any(line.short for line in self.lines):
            notes.append(
                "A figure marked ! misses its promise by more than these rows' sampling error. The "
                "calibration had such an error too. If that cannot explain the gap, these rows are unlike "
                "its own."
            )
        if self.weighting.units is not None:
            notes.append(
                "The figures are for a random row of a new unit: each of the "
                f"{self.weighting.units} units has the same weight, and counts as one row in the intervals. "
                "The AURC, the classes and the plots come from one seeded row of each."
            )
        elif self.rows.units is not None:
            notes.append("The rows come in units, and so are not independent: the intervals are too narrow.")
        return notes

    def as_text(self) -> str:
        cells = [[f"{len(self.rows)} rows", "measured", "95% interval", self.expected]]
        cells += [[x.name + " !" * x.short, x.value, x.interval, x.expected] for x in self.lines]
        tables = [cells]
        if self.measured and (worst := self.worst_answers()[:3]):
            tables.append(
                [["worst predicted class", *list(worst[0])[1:]], *(list(x.values()) for x in worst)]
            )
        return "\n\n".join([*map(_aligned, tables), *self.notes()])

    def worst_classes(self) -> list[dict[str, str]]:
        """The true classes of the lowest coverage."""
        mask, labels, accepted = self.sample.mask, self.sample.true_labels, self.sample.accepted
        coverages = metrics.class_coverage(mask, labels)
        rows = class_rows(mask, labels)
        by_rows = rows.argsort(descending=True, stable=True)[: int((rows > 0).sum())]
        found = []
        for label in by_rows[coverages[by_rows].argsort(stable=True)][:_WORST].tolist():
            own = labels[:, label] if labels.ndim == 2 else labels == label
            line = _line("", mask[own, label], ".1%")
            name = self.prediction.classes[label] if self.prediction.classes else str(label)
            found.append(
                {
                    "class": name,
                    "rows": str(int(rows[label])),
                    "coverage": line.value,
                    "95% interval": line.interval,
                }
            )
            if self.classifier.selector is not None:
                found[-1]["accepted"] = _line("", accepted[own], ".1%").value
        return found

    def worst_answers(self) -> list[dict[str, str]]:
        """With a selector: the predicted classes whose accepted rows most surely have a high risk."""
        found = [x for x in self.figures.predicted_classes if x["accepted"] and self.classifier.selector]
        found.sort(key=lambda x: (-(x["risk_interval"] or [0])[0], -x["risk"]))
        return [
            {
                "predicted class": x["name"] or str(x["class"]),
                "rows": str(x["rows"]),
                "accepted": str(x["accepted"]),
                "risk of the accepted": f"{x['risk']:.3f}",
                "95% interval": " to ".join(f"{end:.3f}" for end in x["risk_interval"] or ()),
            }
            for x in found[:_WORST]
        ]

    def _coverage_line(self, name: str, key: str, promise: float | None) -> list[Line]:
        if (value := self.figures[key]) is None:
            return []
        low, high = self.figures[f"{key}_interval"]
        promised = "" if promise is None else f"at least {promise:.2%}"
        return [Line(name, f"{value:.2%}", f"{low:.2%} to {high:.2%}", promised, high < (promise or 0))]

    def _drift_lines(self) -> list[Line]:
        drift = self.figures
        return [
            _line("mean set size", self.prediction.mask.sum(1), ".3f", f"{drift.calibration_mean_size:.3f}"),
            _line("accepted", self.prediction.accepted, ".2%", f"{drift.calibration_accept_rate:.2%}"),
        ]

    def _measured_lines(self) -> list[Line]:
        c, summary, selector = self.classifier, self.summary, self.classifier.selector
        mask, labels, accepted, losses = (
            self.rows.mask,
            self.rows.true_labels,
            self.rows.accepted,
            self.rows.losses,
        )
        weights = self.weighting.weights
        line = partial(_line, weights=weights)
        promised = "" if summary.coverage is None else f"at least {summary.coverage:.2%}"
        lines = [line("coverage", covered(mask, labels).bool(), ".2%", promised, at_least=summary.coverage)]
        lines += self._coverage_line(
            "mean class coverage", "mean_class_coverage", summary.mean_class_coverage
        )
        for side in ("accepted", "rejected") if selector is not None else ():
            promise = summary.coverage if is_by_acceptance(c.rule) else None
            lines += self._coverage_line(f"coverage of the {side}", f"{side}_coverage", promise)
        if labels.ndim == 2:
            bound = (
                c.rule.alpha
                if getattr(c.rule, "control", None) == "share" and "rule" not in self._stale
                else None
            )
            promised = "" if bound is None else f"at most {bound:.2%}"
            lines.append(
                line("labels missed", missed_fractions(mask, labels), ".2%", promised, at_most=bound)
            )
        if c.unknown is not None and self.rows.unknown is not None:
            lines.append(
                line(
                    "flagged as unknown",
                    self.rows.unknown,
                    ".2%",
                    f"at most {c.unknown.alpha:.2%}",
                    at_most=c.unknown.alpha,
                )
            )
        lines.append(line("mean set size", mask.sum(1), ".3f"))
        losses = losses.bool() if ((losses == 0) | (losses == 1)).all() else losses
        lines.append(line("mean loss", losses, ".4f"))
        if selector is not None:
            rate = risk = ""
            if "selector" not in self._stale and selector.accept_rate is not None:
                rate = f"about {selector.accept_rate:.2%}"
            elif "selector" not in self._stale and selector.risk is not None:
                risk = f"{'about' if selector.delta is None else 'at most'} {largest_risk(selector):g}"
            lines.append(line("accepted", accepted, ".2%", rate))
            lines.append(
                _line(
                    "risk of the accepted",
                    losses[accepted],
                    ".4f",
                    risk,
                    at_most=summary.risk,
                    weights=weights[accepted.cpu()],
                )
            )
        lines.append(Line("AURC", f"{self.figures.aurc:.2%}"))
        if c.head is not None:
            lines.append(Line("AURC of the plug-in risk", f"{self.figures.baseline_aurc:.2%}"))
        lines.append(Line("AUGRC", f"{self.figures.augrc:.2%}"))
        for key, (name, style) in _OF_PROBABILITIES.items() if labels.ndim == 1 else ():
            lines.append(Line(name, format(self.figures[key], style)))
            if changes_probabilities(self.figures):
                lines.append(Line(f"{name} of the model", format(self.figures[f"model_{key}"], style)))
        return lines


def _aligned(cells: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _line(
    name: str,
    values: Tensor,
    style: str,
    expected: str = "",
    at_least: Any = None,
    at_most: Any = None,
    weights: Tensor | None = None,
) -> Line:
    """The mean of `values` [n], with `weights` [n] in float64 on the CPU."""
    weights = torch.ones(len(values), dtype=torch.float64) if weights is None else weights
    mean = format(float((values.cpu() * weights).sum() / weights.sum()), style) if len(values) else "no rows"
    if (interval := intervals.of_mean(values, weights)) is None:
        return Line(name, mean, "", expected)
    low, high = interval
    short = (at_least is not None and high < at_least) or (at_most is not None and low > at_most)
    return Line(name, mean, f"{low:{style}} to {high:{style}}", expected, short)
