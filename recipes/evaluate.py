"""Fit the configured predictors on held-out rows, and compare them on test rows.

python recipes/evaluate.py configs/evaluate_cifar100.toml predictors.lac.rule.alpha=0.05
"""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from safetensors import safe_open
from safetensors.torch import load_model

import table
import torchsets as ts
import train
from command import launch, pick_device
from images import Splits
from networks import create
from processes import is_first
from torchsets import config, report


@dataclass
class Settings:
    run: str  # The training recipe's output folder. The results are written there.
    predictors: dict[str, dict[str, Any]]  # For each name, the arguments of a SetClassifier.
    source: Literal["outputs", "model"] = "outputs"  # Read the stored outputs, or run the model again.
    heldout: str | None = None  # Stored outputs from elsewhere, in place of the run's.
    test: str | None = None
    taxonomy: str | dict[str, list[str]] | None = None  # A class file, or the classes of each block.
    seed: int = 0
    device: str = "auto"  # For the model.

    def __post_init__(self) -> None:
        if not self.predictors:
            raise ValueError("predictors is empty; add a table such as [predictors.lac]")
        if (self.heldout is None) != (self.test is None):
            raise ValueError("give both heldout and test, or neither: they must come from one model")
        if self.source == "model" and self.heldout is not None:
            raise ValueError("heldout and test name stored outputs; leave them out with source = 'model'")


def stored_outputs(heldout: Path, test: Path) -> tuple[ts.Outputs, ts.Outputs]:
    for path in (heldout, test):
        if not path.is_file():
            raise ValueError(f"{path} does not exist; run the training recipe first, or set heldout and test")
    if heldout.samefile(test):
        raise ValueError("heldout and test are one file; measure on rows that set no threshold")
    return ts.Outputs.load(heldout), ts.Outputs.load(test)


def model_outputs(
    run: str, device: str, views: list[Any] | None = None, layers: list[str] | None = None
) -> tuple[ts.Outputs, ts.Outputs]:
    path = Path(run, "model.safetensors")
    with safe_open(path, "pt") as file:
        record = file.metadata()
    trained = config.settings(train.Settings, json.loads(record["settings"]))
    splits = Splits(trained.data, trained.seed)
    if splits.digest != record["splits"]:
        raise ValueError(
            f"the images in {trained.data.root} have changed since training, so the held-out ones are "
            "unknown; use source = 'outputs', or train again"
        )
    network, mean, std = create(replace(trained.model, pretrained=False), len(splits.classes))
    load_model(network, path)
    network.to(pick_device(device))
    runner = ts.SetClassifier(
        network, ts.rewards.TopK(1), features=layers or trained.model.layer, views=views
    )
    heldout, test = (runner.collect(splits.loader(part, mean, std)) for part in (splits.heldout, splits.test))
    return heldout, test


def main(settings: Settings) -> None:
    folder = Path(settings.run)
    if settings.source == "model":
        heldout, test = model_outputs(settings.run, settings.device)
    else:
        heldout, test = stored_outputs(
            Path(settings.heldout or folder / "heldout.npz"), Path(settings.test or folder / "test.npz")
        )
    if not is_first():
        return
    defaults: dict[str, Any] = {"model": None, "outputs": heldout.kind, "seed": settings.seed}
    taxonomy = None
    if settings.taxonomy is not None:
        taxonomy = defaults["taxonomy"] = config.taxonomy(settings.taxonomy, heldout.classes)
    classifiers = {
        name: config.build({"type": "SetClassifier", **arguments}, f"predictors.{name}", **defaults)
        for name, arguments in settings.predictors.items()
    }

    results = {}
    for name, classifier in classifiers.items():
        evaluation = classifier.fit(heldout).evaluate(test)
        results[name] = table.figures(evaluation) | {"summary": evaluation.summary.text}
        if taxonomy is not None and taxonomy.depth == 2 and test.labels is not None:
            wrong = ts.metrics.wrong_block(classifier(test).mask, test.labels, taxonomy)
            results[name]["wrong_block"] = float(wrong)

    text = f"Fitted on {len(heldout)} held-out rows, measured on {len(test)} test rows.\n\n"
    text += table.render(results)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.txt").write_text(text + "\n", encoding="utf-8")
    (folder / "results.json").write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
    report.write(classifiers, test, folder / "report.html", title=folder.resolve().name)
    print(f"{text}\n\nWrote results.txt, results.json and report.html to {folder}")


if __name__ == "__main__":
    launch(main, Settings, __doc__, shared=True)
