"""The two synthetic problems of Franc and Průša (2019): learn when a linear SVM should abstain.

python recipes/synthetic.py configs/synthetic.toml seeds=[0]

Five Gaussians lie on a circle of radius 3. Data 1 has the covariance 2·I, and Data 2 has standard deviations
of 2 along the circle and 0.5 across it. A Crammer–Singer SVM gets 2000 rows, each head another 2000, and
50000 are for testing. It writes the risk–coverage curves, the contours of each uncertainty, and a table of
AURCs.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.distributions import MultivariateNormal

import torchsets as ts
from torchsets import heads, metrics, recipes

with recipes.extras():
    from matplotlib.figure import Figure
    from sklearn.svm import LinearSVC

CLASSES = 5
# The standard deviations of each class along and across the circle of radius 3 on which the means lie.
PROBLEMS = {"Data 1": (2**0.5, 2**0.5), "Data 2": (2.0, 0.5)}
METHODS = ("max score", "linear", "quadratic", "optimal")


@dataclass
class Settings:
    output: str
    seeds: list[int]  # The table is their mean, and the figures show the first.
    svm_rows: int = 2000
    head_rows: int = 2000
    test_rows: int = 50000

    def __post_init__(self) -> None:
        if not self.seeds or min(self.svm_rows, self.head_rows, self.test_rows) < 100:
            raise ValueError("give at least one of seeds, and at least 100 rows of each kind")


class Experiment:
    """One draw of a problem: an SVM, four uncertainties for its predictions, and test rows."""

    def __init__(self, spreads: tuple[float, float], settings: Settings, seed: int) -> None:
        torch.manual_seed(seed)
        angles = 2 * math.pi * torch.arange(CLASSES) / CLASSES
        across = torch.stack([angles.cos(), angles.sin()], 1)
        axes = torch.stack([spreads[0] * across.flip(1) * torch.tensor([-1, 1]), spreads[1] * across], 2)
        self.classes = MultivariateNormal(3 * across, axes @ axes.mT)

        x, y = self.sample(settings.svm_rows)
        self.svm = LinearSVC(multi_class="crammer_singer", max_iter=100000, random_state=seed).fit(
            x.numpy(), y.numpy()
        )
        self.methods: dict[str, Callable[[ts.Evidence], Tensor]] = {"max score": heads.MaxLogit()}
        x, y = self.sample(settings.head_rows)
        for name, head in {"linear": heads.Linear(), "quadratic": heads.Quadratic()}.items():
            evidence = self.evidence(x)
            ts.SeleTrainer(seed=seed, progress=False).fit(head, evidence, evidence.logits.argmax(1) != y)
            self.methods[name] = head.requires_grad_(False)
        self.methods["optimal"] = self.true_risk

        self.x, self.y = self.sample(settings.test_rows)
        evidence = self.evidence(self.x)
        self.losses = evidence.logits.argmax(1) != self.y
        self.uncertainties = {name: method(evidence) for name, method in self.methods.items()}

    def sample(self, rows: int) -> tuple[Tensor, Tensor]:
        y = torch.randint(CLASSES, (rows,))
        return self.classes.sample((rows,))[torch.arange(rows), y], y

    def evidence(self, x: Tensor) -> ts.Evidence:
        scores = torch.tensor(self.svm.decision_function(x.numpy()), dtype=torch.float32)
        probs = scores.softmax(1)
        mask = ts.rewards.TopK(1)(probs)
        return ts.Evidence(scores, probs, mask, (probs * ~mask).sum(1), features=x)

    def true_risk(self, evidence: ts.Evidence) -> Tensor:
        assert evidence.features is not None
        return (self.classes.log_prob(evidence.features[:, None]).double().softmax(1) * ~evidence.mask).sum(1)


def curves(experiments: dict[str, Experiment]) -> Figure:
    figure = Figure((9, 3.6), dpi=100, layout="constrained")
    for axes, (problem, experiment) in zip(figure.subplots(1, 2), experiments.items(), strict=True):
        for name, uncertainty in experiment.uncertainties.items():
            rates, risks = metrics.risk_coverage(uncertainty, experiment.losses)
            shown = rates >= 0.01  # The first few rows are noise.
            axes.plot(rates[shown].numpy(), risks[shown].numpy(), label=f"{name}, AURC {risks.mean():.1%}")
        axes.set(title=problem, xlabel="fraction accepted", ylabel="error among the accepted", ylim=(0, None))
        axes.legend(frameon=False)
    return figure


def contours(experiments: dict[str, Experiment]) -> Figure:
    figure = Figure((12, 6), dpi=90, layout="constrained")
    panels, steps = figure.subplots(2, 4, sharex=True, sharey=True), torch.linspace(-7, 7, 250)
    for row, (problem, experiment) in zip(panels, experiments.items(), strict=True):
        grid = experiment.evidence(torch.cartesian_prod(steps, steps).flip(1))
        predicted = grid.logits.argmax(1).view(250, 250)
        for axes, (name, method) in zip(row, experiment.methods.items(), strict=True):
            # Only the order of an uncertainty matters, so each shows as the fraction of test rows below it.
            known = experiment.uncertainties[name].sort().values
            fractions = torch.searchsorted(known, method(grid)).view(250, 250) / len(known)
            filled = axes.contourf(
                steps.numpy(), steps.numpy(), fractions.numpy(), [k / 10 for k in range(11)], cmap="Blues"
            )
            for label in predicted.unique():
                axes.contour(
                    steps.numpy(),
                    steps.numpy(),
                    (predicted == label).numpy(),
                    [0.5],
                    colors="k",
                    linewidths=0.7,
                )
            axes.scatter(*experiment.x[:400].T.numpy(), c=experiment.y[:400].numpy(), s=4, cmap="autumn")
            axes.set(title=f"{problem}: {name}", aspect="equal", xlim=(-7, 7), ylim=(-7, 7))
    figure.colorbar(
        filled, ax=panels, label="fraction of rows that are more certain (lines: the SVM's classes)"
    )
    return figure


def main(settings: Settings) -> None:
    runs = {
        name: [Experiment(spreads, settings, seed) for seed in settings.seeds]
        for name, spreads in PROBLEMS.items()
    }
    rows = {
        problem: {
            name: sum(float(metrics.aurc(e.uncertainties[name], e.losses)) for e in each) / len(each)
            for name in METHODS
        }
        for problem, each in runs.items()
    }
    text = f"AURC, the mean of {len(settings.seeds)} seeds\n\n"
    text += recipes.table(rows, {name: (name, ".2%") for name in METHODS})
    folder, first = Path(settings.output), {problem: each[0] for problem, each in runs.items()}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "aurc.txt").write_text(text + "\n", encoding="utf-8")
    curves(first).savefig(folder / "curves.png")
    contours(first).savefig(folder / "contours.png")
    print(f"{text}\n\nWrote aurc.txt, curves.png and contours.png to {folder}")


if __name__ == "__main__":
    recipes.launch(main, Settings, __doc__)
