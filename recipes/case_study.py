"""Choose the costs of the Composite reward by leave-one-out, as in section 6 of Karlsson and Hössjer (2024).

python recipes/case_study.py configs/case_study.toml delta=0.1

The paper's bird measurements are not public. The config uses scikit-learn's wine data in their place.
"""

import itertools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

import extras
import gaussian
import table
import torchsets as ts
from command import launch
from measurements import Measurements, load

with extras.needed():
    from matplotlib.figure import Figure

PRIORS = ("flat", "proportional", "real")
WEIGHTINGS = ("sample", "class", "rarity")
CRITERIA = {"only_class": "R1", "only_block": "R2", "has_class": "R3", "has_block": "R4"}

Curves = dict[tuple[float, str, str, str], ts.CostCurve]


@dataclass
class Settings:
    output: str
    data: Measurements
    classes: list[str]  # "block/class" for each class in the data.
    real_prior: list[float]  # How common each of those is where the classifier will be used. Counts will do.
    ratios: list[float] = field(default_factory=lambda: [0.5, 2])  # The paper's ε = a/b.
    delta: float = 0.05


def cost_curves(settings: Settings) -> Curves:
    """The curve for each ratio, prior, criterion and weighting."""
    x, names = load(settings.data)
    taxonomy = ts.Taxonomy.from_paths(settings.classes)
    known = taxonomy.names
    if sorted(known) != sorted(set(names)):
        raise ValueError(f"classes must list each class of the data once: {sorted(set(names))[:20]}")
    if len(settings.real_prior) != len(known) or min(settings.real_prior) <= 0 or not settings.ratios:
        raise ValueError(f"give at least one of ratios, and {len(known)} numbers above 0 as real_prior")
    labels = torch.tensor([known.index(name) for name in names])
    likelihoods = gaussian.leave_one_out(x, labels, known)
    priors = [[1] * len(known), labels.bincount().tolist(), settings.real_prior]

    curves = {}
    for ratio, (name, prior) in itertools.product(settings.ratios, zip(PRIORS, priors, strict=True)):
        critical = ts.scores.Composite(taxonomy, ratio)((likelihoods + x.new_tensor(prior).log()).softmax(1))
        for criterion, weighting in itertools.product(CRITERIA, WEIGHTINGS):
            curves[ratio, name, criterion, weighting] = ts.CostCurve(
                critical,
                labels,
                criterion,
                taxonomy=taxonomy,
                weighting=weighting,
                priors=settings.real_prior,
            )
    return curves


def tables(curves: Curves, delta: float) -> str:
    largest: dict[str, dict[str, Any]] = {}
    best: dict[str, dict[str, Any]] = {}
    for (ratio, prior, criterion, weighting), curve in curves.items():
        name = f"a/b = {ratio:<4g}{prior:<13}{CRITERIA[criterion]}"
        if criterion.startswith("has"):
            largest.setdefault(name, {})[weighting] = f"{curve.largest_cost(delta):.3g}"
        else:
            found = curve.best_cost()
            best.setdefault(name, {})[weighting] = f"{found.cost:.3g} ({found.failure_rate:5.1%})"
    columns = {weighting: (weighting, "") for weighting in WEIGHTINGS}
    return (
        f"The largest b with a failure rate of at most {delta}, by weighting (Eq 91; the paper's Table 3)\n\n"
        f"{table.render(largest, columns)}\n\n"
        "The b of the least failure rate, and that rate, by weighting (Eq 92; the paper's Table 4)\n\n"
        f"{table.render(best, columns)}"
    )


def figure(curves: Curves, ratio: float) -> Figure:
    costs = torch.logspace(-2.5, 1.5, 1000, dtype=torch.float64)
    result = Figure((9, 7.5), dpi=100, layout="constrained")
    panels = result.subplots(3, 3, sharex=True, sharey=True)
    for axes, (weighting, prior) in zip(panels.flat, itertools.product(WEIGHTINGS, PRIORS), strict=True):
        for (criterion, short), style in zip(CRITERIA.items(), ["-", "--", "-.", ":"], strict=True):
            rates = curves[ratio, prior, criterion, weighting].failure_rate(costs)
            axes.semilogx(costs.numpy(), rates.numpy(), style, label=f"{short}: {criterion}")
        axes.set_title(f"{prior} prior, {weighting} weights", fontsize=10)
    result.legend(
        *panels[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False
    )
    result.supxlabel(f"cost b of a class outside the true block, with a = {ratio:g}·b inside it")
    result.supylabel("leave-one-out failure rate")
    return result


def main(settings: Settings) -> None:
    curves, folder = cost_curves(settings), Path(settings.output)
    text = tables(curves, settings.delta)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tables.txt").write_text(text + "\n", encoding="utf-8")
    for ratio in settings.ratios:
        figure(curves, ratio).savefig(folder / f"ratio_{ratio:g}.png")
    print(f"{text}\n\nWrote tables.txt and a figure for each ratio to {folder}")


if __name__ == "__main__":
    launch(main, Settings, __doc__)
