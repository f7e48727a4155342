"""Choose the costs of the Composite reward by leave-one-out, as in section 6 of Karlsson and Hössjer (2024).

python recipes/case_study.py configs/case_study.toml delta=0.1

The paper's bird measurements are not public. The config uses scikit-learn's wine data in their place.

It fits a Gaussian model of each class, and writes the counterparts of the paper's Tables 3 and 4 and Figures
1 and 2, whose numbers it cannot reproduce. Each class needs two more rows than there are traits. In a CSV
file of your own, numbers have a decimal point, and none may be missing.
"""

import csv
import itertools
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import torchsets as ts
from torchsets import recipes

with recipes.extras():
    from matplotlib.figure import Figure
    from sklearn import datasets

PRIORS = ("flat", "proportional", "real")
WEIGHTINGS = ("sample", "class", "rarity")
CRITERIA = {"only_class": "R1", "only_block": "R2", "has_class": "R3", "has_block": "R4"}

Curves = dict[tuple[float, str, str, str], ts.CostCurve]
BUNDLED = {"wine": datasets.load_wine, "iris": datasets.load_iris}


@dataclass
class Measurements:
    source: str  # "wine", "iris", or a UTF-8 CSV file whose first line names its columns.
    traits: list[str]  # The columns to use.
    label: str = "class"  # For a file, the column of class names.
    delimiter: str = ","

    def __post_init__(self) -> None:
        if not self.traits or len(self.delimiter) != 1:
            raise ValueError("give at least one of traits, and a delimiter of one character")


@dataclass
class Settings:
    output: str
    data: Measurements
    classes: list[str]  # "block/class" for each class in the data.
    real_prior: list[float]  # How common each of those is where the classifier will be used. Counts will do.
    ratios: list[float] = field(default_factory=lambda: [0.5, 2])  # The paper's ε = a/b.
    delta: float = 0.05


def load(settings: Measurements) -> tuple[Tensor, list[str]]:
    """The traits [n, d], and each row's class name."""
    if settings.source in BUNDLED:
        data = BUNDLED[settings.source]()
        columns = _columns(list(data.feature_names), settings.traits, settings.source)
        return torch.tensor(data.data[:, columns]), data.target_names[data.target].tolist()

    try:
        with Path(settings.source).open(encoding="utf-8-sig", newline="") as file:
            reader = csv.reader(file, delimiter=settings.delimiter, skipinitialspace=True)
            lines = [
                (reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()
            ]
    except (UnicodeDecodeError, csv.Error) as error:
        raise ValueError(f"{settings.source} is not CSV in UTF-8; save it as that ({error})") from error
    if len(lines) < 2:
        raise ValueError(f"{settings.source} needs a line of column names, and then rows")
    (_, header), *rows = lines
    where = f"{settings.source}, split at data.delimiter = {settings.delimiter!r},"
    label, *columns = _columns(header, [settings.label, *settings.traits], where)
    values = []
    for number, row in rows:
        if len(row) != len(header) or not row[label]:
            raise ValueError(
                f"{settings.source}, line {number}: expected {len(header)} cells with a class, got {row}"
            )
        values.append([_number(row[column], f"{settings.source}, line {number}") for column in columns])
    return torch.tensor(values, dtype=torch.float64), [row[label] for _, row in rows]


def _columns(header: list[str], wanted: list[str], where: str) -> list[int]:
    if odd := [name for name in wanted if header.count(name) != 1]:
        raise ValueError(
            f"{where} needs exactly one column named {odd[0]!r}, but its first line has {header}"
        )
    return [header.index(name) for name in wanted]


def _number(text: str, where: str) -> float:
    try:
        if math.isfinite(value := float(text)):
            return value
    except ValueError:
        pass
    raise ValueError(f"{where}: {text!r} is not a number such as 1234.5; mend or drop that row")


def leave_one_out(x: Tensor, labels: Tensor, names: list[str]) -> Tensor:
    """log f_i(x) for every row of `x` [n, d] and every class i, [n, N], as if the row were not in the data.

    Each class has an unknown mean and covariance under Jeffreys' prior |Σ|^−(d+1)/2, the flat limit of the
    normal-inverse-Wishart. Given k rows with the scatter matrix S, the predictive density is a multivariate t
    with k − d degrees of freedom, centred on their mean, with the scale S·(k+1)/(k·(k−d)).
    """
    traits, columns = x.shape[1], []
    for label, name in enumerate(names):
        own = labels == label
        count = int(own.sum())
        if count < traits + 2:
            raise ValueError(
                f"{name!r} has {count} rows, but {traits} traits need {traits + 2}; use fewer traits"
            )
        offsets = x - x[own].mean(0)
        factor, failed = torch.linalg.cholesky_ex(offsets[own].T @ offsets[own])
        distance = torch.linalg.solve_triangular(factor, offsets.T, upper=False).square().sum(0)
        log_det = 2 * factor.diagonal().log().sum()
        # Dropping a row takes a matrix of rank one off S, and moves the mean away from that row.
        stretch = count / (count - 1)
        left = 1 - stretch * distance[own]
        # A factor's diagonal, over its row, is the fraction of a trait's spread that the earlier ones leave.
        if failed or not (left.min() > 1e-9 and (factor.diagonal() / factor.norm(dim=1)).min() > 1e-6):
            raise ValueError(
                f"within {name!r}, a trait is constant or follows from the others, at least once a row is "
                "left out; drop that trait"
            )
        column = _log_t(count, traits, log_det, distance)
        column[own] = _log_t(count - 1, traits, log_det + left.log(), stretch**2 * distance[own] / left)
        columns.append(column)
    return torch.column_stack(columns)


def _log_t(rows: int, traits: int, log_det: Tensor, distance: Tensor) -> Tensor:
    """The predictive log density from log |S| and the squared distance from the mean under S⁻¹."""
    spread = (rows + 1) / rows
    constant = (
        math.lgamma(rows / 2) - math.lgamma((rows - traits) / 2) - traits / 2 * math.log(math.pi * spread)
    )
    return constant - log_det / 2 - rows / 2 * (distance / spread).log1p()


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
    likelihoods = leave_one_out(x, labels, known)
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
        f"{recipes.table(largest, columns)}\n\n"
        "The b of the least failure rate, and that rate, by weighting (Eq 92; the paper's Table 4)\n\n"
        f"{recipes.table(best, columns)}"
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
    recipes.launch(main, Settings, __doc__)
