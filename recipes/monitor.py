"""Watch a classifier on streams of Fashion-MNIST images that turn blurred, mirrored, or into another mix.

python recipes/monitor.py configs/monitor.toml

It trains a small network, calibrates sets and a certificate, and plots each stream's coverage, the evidence
of a monitor and its alarms, beside the coverage of a threshold that follows the labels.

It prints each monitor's summary, and writes the streams' outputs and the plot to `output`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision import datasets
from torchvision.transforms.v2.functional import gaussian_blur

import torchsets as ts
from torchsets import recipes, scores

with recipes.extras():
    from matplotlib.figure import Figure

BATCH, WINDOW = 25, 20  # Rows in an update, and updates in the running coverage.


@dataclass
class Settings:
    root: str  # Where torchvision keeps Fashion-MNIST.
    output: str
    heldout: int = 5000
    quiet: int = 1000  # Rows before the change.
    changed: int = 2000
    epochs: int = 2
    alpha: float = 0.1
    risk: float = 0.02
    seed: int = 0


def train(x: Tensor, y: Tensor, epochs: int) -> nn.Module:
    layers = [nn.Conv2d(1, 16, 5, 2, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU(), nn.Flatten()]
    network = nn.Sequential(*layers, nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.AdamW(network.parameters(), lr=0.002)
    for _ in range(epochs):
        for rows in torch.randperm(len(x)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(x[rows]), y[rows]).backward()
            optimizer.step()
    return network


def sources(x: Tensor, y: Tensor) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each kind of image that a stream may turn to, in random order."""
    yield "unchanged", x, y
    yield "blurred", gaussian_blur(x, [5, 5], [1.0]), y
    yield "mirrored", x.flip(-1), y
    tops = torch.isin(y, torch.tensor([0, 2, 4, 6])) | (torch.rand(len(y)) < 0.25)
    yield "mostly tops", x[tops], y[tops]


def follow(classifier: ts.SetClassifier, heldout: Any, stream: ts.Outputs, alpha: float) -> dict[str, Any]:
    """The state after each batch."""
    monitor, found = ts.Monitor(classifier), list[dict[str, Any]]()
    online = ts.OnlineConformal(scores.LAC(), alpha).calibrate(heldout.logits.softmax(1), heldout.labels)
    for start in range(0, len(stream), BATCH):
        rows = stream[start : start + BATCH]
        prediction = classifier(rows)
        masks = {"fixed": prediction.mask, "online": online(prediction.probs)}
        online.update(prediction.probs, rows.labels)
        evidence = monitor.update(prediction, rows.labels).evidence
        found.append(
            evidence | {name: float(ts.metrics.coverage(x, rows.labels)) for name, x in masks.items()}
        )
    print(monitor.summary, end="\n\n")
    return {name: torch.tensor([one[name] for one in found], dtype=torch.float64) for name in found[0]}


def draw(axes: Any, series: dict[str, Tensor], settings: Settings) -> None:
    (above, below), rows = axes, BATCH * torch.arange(1, len(series["fixed"]) + 1)
    for name, color in {"fixed": "k", "online": "C9"}.items():
        total = nn.functional.pad(series.pop(name).cumsum(0), (WINDOW, 0))
        running = (total[WINDOW:] - total[:-WINDOW]) / (rows / BATCH).clamp(max=WINDOW)
        above.plot(rows, running, color=color, label=f"{name} threshold")
    for name, evidence in series.items():
        (line,) = below.semilogy(rows, evidence.clamp(1e-9, 1e4), label=name)
        below.plot(
            rows[evidence >= 1][:1], evidence[evidence >= 1][:1].clamp(max=1), "o", color=line.get_color()
        )
    for ax, level in ((above, 1 - settings.alpha), (below, 1)):
        ax.axhline(level, color="0.5", linestyle="--", linewidth=1)
        ax.axvline(settings.quiet, color="0.5", linewidth=1)
    below.set(xlabel="rows", ylim=(1e-8, 1e3))


def main(settings: Settings) -> None:
    torch.manual_seed(settings.seed)
    folder = Path(settings.output)
    folder.mkdir(parents=True, exist_ok=True)
    pool, test = (datasets.FashionMNIST(settings.root, train, download=True) for train in (True, False))
    (x, y), (new_x, new_y) = (
        (part.data[order, None] / 255, part.targets[order])
        for part in (pool, test)
        for order in [torch.randperm(len(part))]
    )
    network, own = (
        train(x[settings.heldout :], y[settings.heldout :], settings.epochs),
        slice(settings.heldout),
    )
    rule, selector = ts.Conformal(scores.LAC(), settings.alpha), ts.Selector(risk=settings.risk, delta=0.05)
    classifier = ts.SetClassifier(
        network, rule, selector=selector, loss="top1", classes=pool.classes, progress=False
    )
    heldout = classifier.collect(DataLoader(TensorDataset(x[own], y[own]), 500))
    classifier.calibrate(heldout)
    heldout.save(folder / "heldout.npz")

    figure = Figure((13, 6), layout="constrained")
    axes, quiet = figure.subplots(2, 4, sharex=True, sharey="row"), slice(settings.quiet)
    for (name, images, labels), column in zip(
        sources(new_x[settings.quiet :], new_y[settings.quiet :]), axes.T, strict=True
    ):
        stream = classifier.collect([(new_x[quiet], new_y[quiet]), (images, labels)])
        stream.save(folder / f"{name}.npz")
        print(f"{name.capitalize()}, from row {settings.quiet} on")
        draw(
            column,
            follow(classifier, heldout, stream[: settings.quiet + settings.changed], settings.alpha),
            settings,
        )
        column[0].set_title(name)
    axes[0, 0].set_ylabel(f"coverage of the last {BATCH * WINDOW} rows")
    axes[1, 0].set_ylabel("evidence; a dot is an alarm")
    for ax in axes[:, -1]:
        ax.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    figure.savefig(folder / "monitor.png", dpi=90)
    print(f"Wrote monitor.png, and the outputs of each stream, to {folder}")


if __name__ == "__main__":
    recipes.launch(main, Settings, __doc__)
