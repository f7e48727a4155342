"""What a classifier promised beside what it did on some rows, as the command line and the report show it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchsets import _drift, _intervals, _measuring, metrics
from torchsets.classifier import SetClassifier
from torchsets.outputs import Outputs

_WORST = 10


@dataclass(frozen=True)
class Line:
    """One figure, as text. `short` says that its whole interval is on the wrong side of the promise."""

    name: str
    value: str
    interval: str = ""
    expected: str = ""
    short: bool = False


class Findings:
    """From one prediction of `outputs`. Without labels, `measured` is None and `figures` is the drift."""

    def __init__(self, classifier: SetClassifier, data: Any) -> None:
        classifier._require_ready()
        self.classifier = classifier
        self.outputs: Outputs = classifier._labelled(data, required=False)
        self.measured = None
        if self.outputs.labels is None:
            self.old = classifier._profile()
            self.prediction = classifier._predict(self.outputs)[0]
            self.figures: Any = _drift.compare(_drift.profile(self.prediction), self.old, classifier.summary)
            self.expected, self.lines = "at calibration", self._drift_lines()
        else:
            self.measured = _measuring.measure(classifier, self.outputs)
            self.prediction, self.figures = self.measured.prediction, self.measured.evaluation
            self.labels = self.outputs.labels.to(self.prediction.mask.device)
            self.expected, self.lines = "promised", self._measured_lines(self.measured.losses)

    def notes(self) -> list[str]:
        notes = [] if self.measured else [self.figures._verdict]
        if any(line.short for line in self.lines):
            notes.append(
                "A figure marked ! misses its promise by more than these rows' sampling error. The "
                "calibration had such an error too. If that cannot explain the gap, these rows are unlike "
                "its own."
            )
        if self.outputs.units is not None:
            notes.append("The rows come in units, and so are not independent: the intervals are too narrow.")
        return notes

    def as_text(self) -> str:
        cells = [[f"{len(self.outputs)} rows", "measured", "95% interval", self.expected]]
        cells += [[x.name + " !" * x.short, x.value, x.interval, x.expected] for x in self.lines]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        table = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
        return "\n\n".join(["\n".join(table), *self.notes()])

    def worst_classes(self) -> list[dict[str, str]]:
        """The classes of the lowest coverage. With a selector, each has its accepted rows' risk too."""
        assert self.measured is not None
        mask, labels = self.prediction.mask, self.labels
        shares = metrics.class_coverage(mask, labels)
        rows = metrics._class_rows(mask, labels)
        by_rows = rows.argsort(descending=True, stable=True)[: int((rows > 0).sum())]
        found = []
        for label in by_rows[shares[by_rows].argsort(stable=True)][:_WORST].tolist():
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
                accepted = self.prediction.accepted
                found[-1]["accepted"] = _line("", accepted[own], ".1%").value
                found[-1]["risk of the accepted"] = _line(
                    "", self.measured.losses[own & accepted], ".3f"
                ).value
        return found

    def _drift_lines(self) -> list[Line]:
        drift = self.figures
        return [
            _line("mean set size", self.prediction.mask.sum(1), ".3f", f"{drift.calibration_mean_size:.3f}"),
            _line("accepted", self.prediction.accepted, ".2%", f"{drift.calibration_accept_rate:.2%}"),
        ]

    def _measured_lines(self, losses: Tensor) -> list[Line]:
        c, mask, labels, accepted = (
            self.classifier,
            self.prediction.mask,
            self.labels,
            self.prediction.accepted,
        )
        summary, selector = c.summary, c.selector
        covered = metrics._covered(mask, labels).bool()
        promised = "" if summary.coverage is None else f"at least {summary.coverage:.2%}"
        lines = [_line("coverage", covered, ".2%", promised, at_least=summary.coverage)]
        if labels.ndim == 2:
            missed = metrics._missed_shares(mask, labels)
            bound = c.rule.alpha if getattr(c.rule, "control", None) == "share" else None
            promised = "" if bound is None else f"at most {bound:.2%}"
            lines.append(_line("labels missed", missed, ".2%", promised, at_most=bound))
        lines.append(_line("mean set size", mask.sum(1), ".3f"))
        losses = losses.bool() if ((losses == 0) | (losses == 1)).all() else losses
        lines.append(_line("mean loss", losses, ".4f"))
        if selector is not None:
            rate = "" if selector.accept_rate is None else f"about {selector.accept_rate:.2%}"
            risk = (
                ""
                if selector.risk is None
                else f"{'about' if selector.delta is None else 'at most'} {selector.risk:g}"
            )
            lines.append(_line("accepted", accepted, ".2%", rate))
            lines.append(_line("risk of the accepted", losses[accepted], ".4f", risk, at_most=summary.risk))
        lines.append(Line("AURC", f"{self.figures.aurc:.2%}"))
        if c.head is not None:
            lines.append(Line("AURC of the plug-in risk", f"{self.figures.baseline_aurc:.2%}"))
        return lines


def _line(
    name: str, values: Tensor, style: str, expected: str = "", at_least: Any = None, at_most: Any = None
) -> Line:
    """The mean of `values` [n]."""
    mean = format(float(values.cpu().double().mean()), style) if len(values) else "no rows"
    if (interval := _intervals.of_mean(values, values.dtype == torch.bool)) is None:
        return Line(name, mean, "", expected)
    low, high = interval
    short = (at_least is not None and high < at_least) or (at_most is not None and low > at_most)
    return Line(name, mean, f"{low:{style}} to {high:{style}}", expected, short)
