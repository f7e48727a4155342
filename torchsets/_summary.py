"""What was fitted and promised, and what was then measured, in figures and in plain words."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

from torch import nn

from torchsets._part import title
from torchsets.calibration._rule import CalibratedRule
from torchsets.calibration._scaling import Scaling
from torchsets.selection import Selector


@dataclass(frozen=True, repr=False)
class Summary:
    """The state of a `SetClassifier`. Printing it gives `text`.

    Attributes:
        rows: how many rows each of "temperature", "rule", "head" and "selector" was fitted on, if it was.
        loss: in words.
        coverage: the guaranteed coverage, or None if there is no guarantee.
        risk: the certified bound on the accepted rows' expected loss, or None if there is none.
        head_kept: whether a trained head beat the plug-in risk, or None if none was trained.
        temperature: the one in use, or None until it is fitted.
    """

    rows: dict[str, int]
    loss: str
    coverage: float | None
    risk: float | None
    head_kept: bool | None
    temperature: float | None
    text: str

    def __repr__(self) -> str:
        return self.text


@dataclass(frozen=True, repr=False)
class Figures(Mapping[str, Any]):
    """A dataclass that is a mapping of its fields, but for `summary`."""

    def __iter__(self) -> Iterator[str]:
        return (field.name for field in fields(self) if field.name != "summary")

    def __len__(self) -> int:
        return len(fields(self)) - 1

    def __getitem__(self, name: str) -> Any:
        return {key: getattr(self, key) for key in self}[name]


@dataclass(frozen=True, repr=False)
class Evaluation(Figures):
    """Figures measured on labelled rows. It is also a mapping, so `dict(evaluation)` goes into JSON.

    Attributes:
        coverage: the share of all rows whose set holds the true class, or all the true labels.
        missed_share: the mean share of a row's true labels that its set lacks; with one, 1 − coverage.
        mean_size: over all rows.
        mean_loss: over all rows.
        accept_rate: the share of the rows that was accepted.
        risk: the mean loss of the accepted rows, or None if there are none.
        aurc: of the uncertainty, as a fraction.
        baseline_aurc: of the plug-in risk.
    """

    rows: int
    coverage: float
    missed_share: float
    mean_size: float
    mean_loss: float
    accept_rate: float
    risk: float | None
    aurc: float
    baseline_aurc: float
    summary: Summary

    def __repr__(self) -> str:
        risk = "no risk to measure" if self.risk is None else f"a mean loss of {self.risk:.4f}"
        missed = (
            "" if self.missed_share == 1 - self.coverage else f", {self.missed_share:.2%} of labels missed"
        )
        return (
            f"{self.summary}\n"
            f"Measured on {self.rows} rows: coverage {self.coverage:.2%}, mean size {self.mean_size:.3f}, "
            f"mean loss {self.mean_loss:.4f}{missed}.\n"
            f"  {self.accept_rate:.2%} accepted, with {risk}. "
            f"AURC {self.aurc:.2%}, against {self.baseline_aurc:.2%} for the plug-in risk."
        )


def summarize(
    rule: nn.Module,
    scaling: Scaling,
    loss: str,
    head: nn.Module | None,
    training: Mapping[str, Any] | None,
    selector: Selector | None,
    stale: Mapping[str, str],
) -> Summary:
    """`training` holds the facts of the head's training: empty if it is due, None if the head needs none.

    `stale` says which thresholds are out of date, and why.
    """
    rows, coverage, risk = {}, None, None
    lines = [f"Rule: {title(rule)}."]
    if not isinstance(rule, CalibratedRule):
        lines.append("  No coverage is guaranteed.")
    elif "rule" in stale or not rule._facts:
        lines.append(_uncalibrated(stale.get("rule")))
    else:
        rows["rule"], coverage = rule._facts["rows"], rule._coverage()
        first, *others = rule._promise()
        lines += [f"  Calibrated on {rows['rule']} rows. {first}", *(f"  {line}" for line in others)]
        if selector is not None:
            lines.append("  That covers all rows, and does not carry over to the accepted ones.")
    if scaling.temperature is None:
        lines.append("Temperature: not fitted yet.")
    elif scaling._facts:
        rows["temperature"] = scaling._facts["rows"]
        lines.append(f"Temperature: {scaling.temperature:.4g}, fitted on {rows['temperature']} rows.")
    lines.append(f"Loss: {loss}.")

    lines.append(f"Head: {'none, so the uncertainty is the plug-in risk' if head is None else title(head)}.")
    if training:
        rows["head"] = training["rows"]
        verdict = (
            "The head was kept" if training["kept"] else "It was not clearly better, so the baseline was kept"
        )
        lines.append(
            f"  Trained on {rows['head']} rows. {verdict}: validation AURC {training['aurc']:.2%}, against "
            f"{training['baseline_aurc']:.2%} for the plug-in risk."
        )
    elif training is not None:
        lines.append("  Not trained yet.")

    lines.append(f"Selector: {'none, so every row is accepted' if selector is None else title(selector)}.")
    if selector is not None and ("selector" in stale or not selector._facts):
        lines.append(_uncalibrated(stale.get("selector")))
    elif selector is not None:
        lines += [f"  {line}" for line in selector._promise()]
        if selector._needs_rows:
            rows["selector"] = selector._facts["rows"]
        if selector.delta is not None and not selector._accepts_nothing:
            risk = selector.risk
    return Summary(
        rows,
        loss,
        coverage,
        risk,
        training["kept"] if training else None,
        scaling.temperature,
        "\n".join(lines),
    )


def _uncalibrated(reason: str | None) -> str:
    return "  Not calibrated yet." if reason is None else f"  Out of date: {reason}."
