"""Measure a classifier on labelled rows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from torchsets import metrics
from torchsets._core import checks, intervals, markup
from torchsets._core.chunks import by_class_rows
from torchsets._core.grouping import Weighting
from torchsets.assessment import _answers, _verdict
from torchsets.assessment._summary import Figures, Summary
from torchsets.data._batch import Batch
from torchsets.metrics._measures import (
    calibration_error,
    class_coverage,
    class_rows,
    covered,
    missed_fractions,
    row_figures,
    weighted_over_classes,
)
from torchsets.results._guarantee import Guarantee


def of_sides(batch: Batch, weights: Tensor) -> dict[str, Any]:
    """The coverage of the accepted and of the rejected rows, which have `weights` [n] on the CPU."""
    hits, accepted = covered(batch.mask, batch.true_labels).bool().cpu(), batch.accepted.cpu()
    found: dict[str, Any] = {}
    for side, rows in {"accepted": accepted, "rejected": ~accepted}.items():
        mean, interval = _mean(hits[rows], weights[rows])
        found |= {f"{side}_coverage": mean, f"{side}_coverage_interval": interval}
    return found


def of_classes(mask: Tensor, labels: Tensor, class_weights: Any) -> dict[str, Any]:
    """From independent rows. The interval is Price and Bonett's, for a weighted sum of rates."""
    rates, rows = class_coverage(mask, labels).cpu(), class_rows(mask, labels).cpu()
    weights = weighted_over_classes(rates, class_weights)
    if not (known := weights > 0).any():
        return {}
    rates, rows, weights, more = rates[known], rows[known], weights[known], 2 / int(known.sum())
    adjusted = (rates * rows + more) / (rows + 2 * more)
    center = float(weights @ adjusted)
    half = 1.96 * float(weights.square() @ (adjusted * (1 - adjusted) / (rows + 2 * more))) ** 0.5
    return {
        "mean_class_coverage": float(weights @ rates),
        "mean_class_coverage_interval": [max(0.0, center - half), min(1.0, center + half)],
    }


def of_predicted_classes(batch: Batch, weights: Tensor) -> list[dict[str, Any]]:
    """A record for each class that is the top class of some row."""
    predicted, accepted, losses = batch.probs.argmax(1).cpu(), batch.accepted.cpu(), batch.losses.cpu()
    losses = losses.bool() if ((losses == 0) | (losses == 1)).all() else losses
    labels, counts = predicted.unique(return_counts=True)
    found = []
    for label, rows in zip(
        labels.tolist(), predicted.argsort(stable=True).split(counts.tolist()), strict=True
    ):
        own = rows[accepted[rows]]
        risk, interval = _mean(losses[own], weights[own])
        name = batch.names[label] if batch.names else None
        record = {"class": label, "name": name, "rows": len(rows), "accepted": len(own)}
        found.append(record | {"risk": risk, "risk_interval": interval})
    return found


def _mean(values: Tensor, weights: Tensor) -> tuple[float | None, list[float] | None]:
    if not len(values):
        return None, None
    interval = intervals.of_mean(values, weights)
    return float(values.to(torch.float64) @ weights / weights.sum()), interval and list(interval)


Line = tuple[str, str, str, str]
"""A figure's name, its value, its interval, and what was expected of it."""


@dataclass(frozen=True, repr=False)
class Evaluation(Figures):
    """Figures measured on labelled rows. It is also a mapping, so `dict(evaluation)` goes into JSON.

    If the thresholds were set by unit and these rows have units, each unit has the same weight, as in the
    guarantee. The AURCs are then those of one seeded row of each unit.

    Attributes:
        verdict: "broken" if any promise is; else "too few rows" to tell, "kept", or "no promise". A sound
            predictor is called broken at most 5% of the time.
        promises: for each, its "name", "verdict", "promise" and "why" in words, the figures "promised" and
            "measured", its "rows", "p_value" and "broken_groups", and whether it is "guaranteed".
        rows: how many were measured.
        summary: the classifier's.
        coverage: the fraction of all rows whose set holds the true class, or all the true labels.
        missed_share: the mean fraction of a row's true labels that its set lacks; with one, 1 − coverage.
        mean_size: over all rows.
        mean_loss: over all rows.
        accept_rate: the fraction of the rows that was accepted.
        risk: the mean loss of the accepted rows, or None if there are none.
        aurc: of the uncertainty, as a fraction.
        baseline_aurc: of the plug-in risk.
        augrc: of the uncertainty.
        nll, brier, ece: of the probabilities that the rule gets. None for multi-label outputs.
        model_nll, model_brier, model_ece: of the model's own, before stages, allowed classes, temperature
            and priors.
        accepted_coverage, rejected_coverage: on each side of the selector, or None where it has no rows.
        mean_class_coverage: over the classes that have rows, with the `class_weights` of average="macro".
        accepted_coverage_interval, rejected_coverage_interval, mean_class_coverage_interval: at 95%.
        unknown_rate: the fraction of the rows that `Unknown` flagged, or None without it.
        predicted_classes: for each class that is some row's top class, its label "class", "name", "rows", how
            many were "accepted", and their "risk" with its "risk_interval".
        mean_cost: of a row, with its review if it gets one, for a `CostMatrix` or with a `review_cost`. None
            if some rows get no answer and a review has no price.
        mean_reward: of a row, for any other reward. A row that is not accepted earns 0.
        mean_cost_interval, mean_reward_interval: at 95%.
        top_class_cost, top_class_reward, top_class_error: of always answering with the model's own top class.
        review_cost: the classifier's, which is also the cost of reviewing every row.
        costliest_confusions: for a `CostMatrix`, up to ten pairs of a "true" class and an "answer", with
            their "rows" and their part of the mean "cost".
        levels: for a reward and a tree, each "level" of the answers with its "rows", their "share" of all
            rows, how many are "wrong", that as a "risk", and their "mean_size".

    Examples:
        >>> rows = ts.Outputs(logits=[[2.0, 0.0], [0.0, 1.0], [0.5, 0.0]], labels=[0, 1, 1])
        >>> round(ts.SetClassifier(None, ts.rewards.TopK(1)).evaluate(rows).coverage, 2)
        0.67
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
    _: KW_ONLY
    verdict: str = _verdict.NO_PROMISE
    promises: list[dict[str, Any]] = field(default_factory=list)
    augrc: float | None = None
    nll: float | None = None
    brier: float | None = None
    ece: float | None = None
    model_nll: float | None = None
    model_brier: float | None = None
    model_ece: float | None = None
    accepted_coverage: float | None = None
    accepted_coverage_interval: list[float] | None = None
    rejected_coverage: float | None = None
    rejected_coverage_interval: list[float] | None = None
    mean_class_coverage: float | None = None
    mean_class_coverage_interval: list[float] | None = None
    unknown_rate: float | None = None
    predicted_classes: list[dict[str, Any]] | None = None
    mean_cost: float | None = None
    mean_cost_interval: list[float] | None = None
    mean_reward: float | None = None
    mean_reward_interval: list[float] | None = None
    top_class_cost: float | None = None
    top_class_reward: float | None = None
    top_class_error: float | None = None
    review_cost: float | None = None
    costliest_confusions: list[dict[str, Any]] | None = None
    levels: list[dict[str, Any]] | None = None
    _units: int | None = None
    _lines: list[Line] = field(default_factory=list)

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(["verdict", "promises", *super().__iter__()]))

    def __repr__(self) -> str:
        risk = "no risk to measure" if self.risk is None else f"a mean loss of {self.risk:.4f}"
        missed = (
            "" if self.missed_share == 1 - self.coverage else f", {self.missed_share:.2%} of labels missed"
        )
        units = "" if self._units is None else f", for a random row of each of their {self._units} units"
        return (
            f"{_verdict.in_words(self.promises)}\n{self.summary}\n"
            f"Measured on {self.rows} rows{units}: coverage {self.coverage:.2%}, "
            f"mean size {self.mean_size:.3f}, mean loss {self.mean_loss:.4f}{missed}.\n"
            f"  {self.accept_rate:.2%} accepted, with {risk}. "
            f"AURC {self.aurc:.2%}, against {self.baseline_aurc:.2%} for the plug-in risk."
            f"{self._parts_in_words()}{self._probabilities_in_words()}"
        )

    def _repr_html_(self) -> str:
        promises = [{key: x[key] for key in ("verdict", "promise", "why")} for x in self.promises]
        return markup.as_html(_verdict.in_words(self.promises).splitlines()[0], promises, self._table())

    def _parts_in_words(self) -> str:
        parts = {"the mean class": self.mean_class_coverage}
        if 0 < self.accept_rate < 1:
            parts |= {"the accepted": self.accepted_coverage, "the rejected": self.rejected_coverage}
        found = [f"{x:.2%} of {name}" for name, x in parts.items() if x is not None]
        lines = [f"Covered: {', '.join(found)}."] * bool(found) + _answers.in_words(self)
        return "".join(f"\n  {line}" for line in lines)

    def _probabilities_in_words(self) -> str:
        if self.nll is None:
            return ""
        now = f"cross-entropy {self.nll:.4f}, Brier score {self.brier:.4f}, ECE {self.ece:.2%}"
        before = (
            f"; the model's own have {self.model_nll:.4f}, {self.model_brier:.4f} and {self.model_ece:.2%}"
        )
        return f"\n  Probabilities: {now}{before * changes_probabilities(self)}."


def changes_probabilities(evaluation: Evaluation) -> bool:
    return evaluation.brier is not None and not math.isclose(
        evaluation.brier, evaluation.model_brier or 0, rel_tol=1e-5
    )


def model_figures(batch: Batch) -> Tensor | None:
    """The `row_figures` of rows before any step, if each has one true class."""
    if batch.labels is None or batch.kind.multilabel:
        return None

    def figures(values: Tensor, labels: Tensor) -> Tensor:
        values = checks.floats("outputs", values)
        return row_figures(values if batch.kind.field == "probs" else batch.kind.probs(values), labels)

    return by_class_rows(figures, batch.values, batch.labels)


def evaluation_of(
    batch: Batch,
    weighting: Weighting,
    summary: Summary,
    guarantees: Sequence[Guarantee],
    has_head: bool,
    answers: _answers.Answers,
) -> Evaluation:
    """From a labelled batch after all steps. The `guarantees` include mere aims."""
    mask, labels, losses, sample = batch.mask, batch.true_labels, batch.losses, weighting.sample
    coverage = weighting.mean(covered(mask, labels))
    more = of_sides(batch, weighting.weights)
    class_weights = next((x._class_weights for x in guarantees if x._class_weights is not None), None)
    more |= of_classes(mask[sample], labels[sample], class_weights)
    more["unknown_rate"] = None if batch.unknown is None else weighting.mean(batch.unknown)
    more["predicted_classes"] = of_predicted_classes(batch, weighting.weights)
    more |= answers.figures(batch, weighting)
    if batch.model_figures is not None:
        for prefix, x in {
            "": by_class_rows(row_figures, batch.probs, labels),
            "model_": batch.model_figures,
        }.items():
            more |= {f"{prefix}nll": weighting.mean(x[:, 0]), f"{prefix}brier": weighting.mean(x[:, 1])}
            more[f"{prefix}ece"] = float(calibration_error(x[sample]))
    promises = _verdict.judged(guarantees, batch, weighting)
    found = Evaluation(
        verdict=_verdict.overall([x["verdict"] for x in promises]),
        promises=promises,
        rows=len(mask),
        coverage=coverage,
        missed_share=weighting.mean(missed_fractions(mask, labels))
        if batch.kind.multilabel
        else 1 - coverage,
        mean_size=weighting.mean(mask.sum(1)),
        mean_loss=weighting.mean(losses),
        accept_rate=weighting.mean(batch.accepted),
        risk=weighting.mean(losses, batch.accepted) if batch.accepted.any() else None,
        aurc=float(metrics.aurc(batch.uncertainty[sample], losses[sample])),
        baseline_aurc=float(metrics.aurc(batch.risk[sample], losses[sample])),
        summary=summary,
        augrc=float(metrics.augrc(batch.uncertainty[sample], losses[sample])),
        **more,
        _units=weighting.units,
    )
    return replace(found, _lines=_lines(found, batch, weighting, guarantees, has_head, answers.declines))


def _lines(
    figures: Evaluation,
    rows: Batch,
    weighting: Weighting,
    guarantees: Sequence[Guarantee],
    has_head: bool,
    declines: bool,
) -> list[Line]:
    """The table of all figures. One that was not promised is left out where it says nothing new."""
    mask, labels, accepted, weights = rows.mask, rows.true_labels, rows.accepted, weighting.weights
    promised, has_sets = {x.name: _bound_of(x) for x in guarantees}, bool((mask.sum(1) != 1).any())
    losses = rows.losses.bool() if ((rows.losses == 0) | (rows.losses == 1)).all() else rows.losses

    def line(name: str, values: Tensor, style: str = ".2%", among: Any = slice(None)) -> Line:
        return mean_line(name, values.cpu()[among], style, promised.get(name, ""), weights[among])

    lines = [line("coverage", covered(mask, labels).bool())]
    parts = {"mean_class": ("mean class coverage", promised.get("mean class coverage"))}
    for side in ("accepted", "rejected") if declines else ():
        parts[side] = (
            (name := f"coverage of the {side}"),
            promised.get("coverage of each side", promised.get(name)),
        )
    for key, (name, promise) in parts.items():
        if figures[f"{key}_coverage"] is not None and (promise or has_sets):
            interval = " to ".join(f"{end:.2%}" for end in figures[f"{key}_coverage_interval"])
            lines.append((name, f"{figures[f'{key}_coverage']:.2%}", interval, promise or ""))
    if labels.ndim == 2:
        lines.append(line("labels missed", missed_fractions(mask, labels)))
    shown = {"risk of the accepted", "mean class coverage", *(x[0] for x in lines)}
    for guarantee in (x for x in guarantees if not x.groups and x.name not in shown):
        groups, failures = map(torch.from_numpy, _verdict.failures_in(guarantee, rows))
        values = (
            failures.bool()
            if not (failures % 1).any() and guarantee.scale == 1
            else failures * guarantee.scale
        )
        lines.append(line(guarantee.name, values, ".2%" if guarantee.scale == 1 else ".4f", groups >= 0))
    lines += [line("mean set size", mask.sum(1), ".3f")] * has_sets
    lines.append(line("mean loss", losses, ".4f"))
    if declines:
        lines += [line("accepted", accepted), line("risk of the accepted", losses, ".4f", accepted.cpu())]
    others = {"aurc": ("AURC", ".2%")}
    others |= {"baseline_aurc": ("AURC of the plug-in risk", ".2%")} if has_head else {}
    others["augrc"] = "AUGRC", ".2%"
    for key, name, style in [
        ("nll", "cross-entropy", ".4f"),
        ("brier", "Brier score", ".4f"),
        ("ece", "ECE", ".2%"),
    ]:
        others[key] = name, style
        others |= {f"model_{key}": (f"{name} of the model", style)} if changes_probabilities(figures) else {}
    return lines + [
        (name, format(figures[key], style), "", "")
        for key, (name, style) in others.items()
        if figures[key] is not None
    ]


def _bound_of(guarantee: Guarantee) -> str:
    limit = guarantee.limit
    if guarantee._style == "coverage":
        return f"at least {1 - limit:.2%}" * guarantee._is_promised
    is_loss = guarantee.scale != 1 or guarantee.name == "risk of the accepted"
    return f"{'at most' if guarantee._is_promised else 'about'} {limit:{'g' if is_loss else '.2%'}}"


def mean_line(name: str, values: Tensor, style: str, expected: str, weights: Tensor | None = None) -> Line:
    """For the mean of `values` [n], with `weights` [n] in float64 on the CPU."""
    values = values.cpu()
    weights = torch.ones_like(values, dtype=torch.float64) if weights is None else weights
    mean, interval = _mean(values, weights)
    ends = " to ".join(format(end, style) for end in interval or ())
    return name, "no rows" if mean is None else format(mean, style), ends, expected
