"""Give each image the most specific answer that is safe, and the cheapest decision.

python recipes/answers.py configs/answers.toml review_cost=0.5

It trains a last layer for the folders' classes, and compares both predictors with the top class.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torchsets as ts
from torchsets import recipes, report, rewards

with recipes.extras():
    from matplotlib.figure import Figure

BLUE, LIGHT, GREY = "#1f6fb2", "#a9cdea", "#c5ccd6"


@dataclass
class Settings:
    heldout: str  # Two folders, each with a folder for each class.
    test: str
    model: str
    tree: str  # A class file.
    costs: str
    output: str  # The folder to write to.
    size: int | None = None
    risk: float = 0.05
    review_cost: float = 1
    device: str = "auto"


def draw(top: ts.Evaluation, tree: ts.Evaluation, cheapest: Any, risk: float, path: Path) -> None:
    """From the evaluations of the certified top class, the answers in the tree, and those by cost."""
    figure = Figure((9.6, 2.5), dpi=100, layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(5, 4))
    single = sum(x["share"] for x in tree.levels or () if x["level"] == "class")
    names = [f"{name}\n({x.risk or 0:.1%} wrong)" for name, x in (("top class", top), ("--coarse", tree))]
    parts = {"a class": ([top.accept_rate, single], BLUE), "a group": ([0, tree.accept_rate - single], LIGHT)}
    parts["nothing"] = [1 - top.accept_rate, 1 - tree.accept_rate], GREY
    starts = [0.0, 0.0]
    for word, (shares, colour) in parts.items():
        bars = left.barh(names, shares, 0.7, starts, color=colour)
        labels = [f"{x:.0%}\n{word}" * (x > 0.08) for x in shares]
        left.bar_label(bars, labels, label_type="center", color="white" if colour == BLUE else "black")
        starts = [a + b for a, b in zip(starts, shares, strict=True)]
    left.set_title(f"The answers at a certified risk of {risk:.0%}", loc="left")

    costs = {
        "review all": cheapest.review_cost,
        "top class": cheapest.top_class_cost,
        "--costs": cheapest.mean_cost,
    }
    right.bar_label(
        right.barh(list(costs), list(costs.values()), color=[GREY, GREY, BLUE]), fmt="%.2f", padding=4
    )
    right.set_title("What an image costs", loc="left")
    right.margins(x=0.12)
    for ax in left, right:
        ax.invert_yaxis()
        ax.set(xticks=[], frame_on=False)
        ax.tick_params(length=0)
    figure.savefig(path)


def main(settings: Settings) -> None:
    folder = Path(settings.output)
    folder.mkdir(parents=True, exist_ok=True)
    backbone = ts.pretrained(settings.model, size=settings.size).to(recipes.device(settings.device))
    images: Any = ts.image_folder(settings.heldout, backbone, labels="folders")
    tree = ts.config.taxonomy(settings.tree, images.dataset.classes)
    costs = rewards.CostMatrix(ts.read_costs(settings.costs, tree.names, tree))
    model, heldout = ts.probe(backbone, images, fraction=0.5)

    top = ts.auto(model, heldout, risk=settings.risk)
    classifiers = {
        "tree": ts.auto(model, heldout, reward=rewards.Node(tree), risk=settings.risk),
        "costs": ts.auto(model, heldout, reward=costs, review_cost=settings.review_cost),
    }
    reader = ts.SetClassifier(model, rewards.TopK(1), features=str(model.last_layer))
    test = reader.collect(ts.image_folder(settings.test, model))
    found = [one.evaluate(test) for one in (top, *classifiers.values())]
    for (name, classifier), evaluation in zip(classifiers.items(), found[1:], strict=True):
        print(f"{evaluation}\n")
        ts.save(classifier, folder / f"{name}.safetensors")
    report.write(classifiers, test, folder / "report.html", title="answers")
    draw(found[0], found[1], found[2], settings.risk, folder / "answers.png")
    print(f"Wrote tree.safetensors, costs.safetensors, report.html and answers.png to {folder}")


if __name__ == "__main__":
    recipes.launch(main, Settings, __doc__)
