"""Answer the images that are safe to answer, and give a shortlist for each of the others.

python recipes/triage.py configs/triage.toml risk=0.02

It trains a last layer for the folders' classes, and compares one threshold for all sets with one for each
side of the selector.

It writes the predictor, a report and a picture to `output`. The manual's figures are for 10000 held-out
images and the 10000 test images, where about 700 rejected rows set the second threshold.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torchvision.transforms.functional import to_tensor

import torchsets as ts
from torchsets import recipes, report, scores

with recipes.extras():
    from matplotlib.figure import Figure
    from PIL import Image

COLUMNS = {
    "accept_rate": ("answered", ".1%"),
    "risk": ("of those wrong", ".1%"),
    "rejected_coverage": ("shortlist holds the truth", ".1%"),
    "shortlist": ("its size", ".2f"),
}
SHOWN = 6


@dataclass
class Settings:
    heldout: str  # Two folders, each with a folder for each class.
    test: str
    model: str
    output: str  # The folder to write to.
    size: int | None = None
    probe: float = 0.5  # The fraction of the held-out images that trains the last layer.
    alpha: float = 0.1
    risk: float = 0.05
    device: str = "auto"


def figures(classifier: ts.SetClassifier, test: ts.Outputs) -> dict[str, Any]:
    found = classifier(test)
    sizes = found.mask[~found.accepted].sum(1).double()
    return {**classifier.evaluate(test), "shortlist": float(sizes.mean()) if len(sizes) else None}


def draw(classifier: ts.SetClassifier, test: Any, path: Path) -> None:
    """Random images from each side."""
    accepted, figure = classifier(test).accepted.cpu(), Figure((10, 5), layout="constrained")
    order = torch.randperm(len(test), generator=torch.Generator().manual_seed(0))
    for ax, side in zip(figure.subplots(2), (True, False), strict=True):
        ax.set_axis_off()
        ax.set_title("Answered" if side else "Sent to review, with a shortlist", loc="left")
        if len(rows := test[order[accepted[order] == side][:SHOWN]]):
            images = [to_tensor(Image.open(file).convert("RGB").resize((96, 96))) for file in rows.paths]
            ts.plots.images(torch.stack(images), classifier(rows), rows.labels, ax=ax)
    figure.savefig(path)


def main(settings: Settings) -> None:
    folder = Path(settings.output)
    folder.mkdir(parents=True, exist_ok=True)
    backbone = ts.pretrained(settings.model, size=settings.size).to(recipes.device(settings.device))
    images = ts.image_folder(settings.heldout, backbone, labels="folders")
    model, heldout = ts.probe(backbone, images, fraction=settings.probe)

    triage = ts.auto(model, heldout, alpha=settings.alpha, risk=settings.risk)
    rule = ts.Conformal(scores.LAC(), settings.alpha, non_empty=True)
    selector = ts.Selector(risk=settings.risk, delta=0.05)
    plain = ts.SetClassifier(model, rule, selector=selector, loss="top1", features=str(model.last_layer))
    test = plain.fit(heldout).collect(ts.image_folder(settings.test, model))
    classifiers = {"one threshold": plain, "one for each side": triage}

    table = recipes.table({name: figures(one, test) for name, one in classifiers.items()}, COLUMNS)
    print(f"{triage.summary}\n\nOn {len(test)} test images:\n{table}")
    ts.save(triage, folder / "predictor.safetensors")
    report.write(classifiers, test, folder / "report.html", title="triage")
    draw(triage, test, folder / "triage.png")
    print(f"\nWrote predictor.safetensors, report.html and triage.png to {folder}")


if __name__ == "__main__":
    recipes.launch(main, Settings, __doc__)
