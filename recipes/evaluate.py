"""Fit the configured predictors on held-out rows, and compare them on test rows.

python recipes/evaluate.py configs/evaluate_cifar100.toml predictors.lac.rule.alpha=0.05

It prints a table, and writes results.txt, results.json and report.html to `run`, over any earlier ones. Each
predictor is saved in predictors/ there. The taxonomy is matched to the outputs' class names, and goes to
every rule and score that takes one. `torchsets fit --config FILE --name NAME` fits one predictor of such a
config.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote

import torchsets as ts
from torchsets import config, recipes, report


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


def main(settings: Settings) -> None:
    folder, run = Path(settings.run), recipes.Run(settings.run)
    if settings.source == "model":
        heldout, test = run.model_outputs(settings.device)
    else:
        heldout, test = run.stored_outputs(settings.heldout, settings.test)
    if not recipes.is_first():
        return
    defaults: dict[str, Any] = {"model": None, "outputs": heldout.kind, "seed": settings.seed}
    if settings.heldout is None:  # The model was trained on these very labels, however badly it fits them.
        defaults["trust"] = ["labels"]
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
        results[name] = recipes.figures(evaluation) | {"summary": evaluation.summary.text}
        if taxonomy is not None and taxonomy.depth == 2 and test.labels is not None:
            wrong = ts.metrics.wrong_block(classifier(test).mask, test.labels, taxonomy)
            results[name]["wrong_block"] = float(wrong)

    text = f"Fitted on {len(heldout)} held-out rows, measured on {len(test)} test rows.\n\n"
    text += recipes.table(results)
    (folder / "predictors").mkdir(parents=True, exist_ok=True)
    for name, classifier in classifiers.items():
        ts.save(classifier, folder / "predictors" / f"{quote(name, safe=' ')}.safetensors")
    (folder / "results.txt").write_text(text + "\n", encoding="utf-8")
    (folder / "results.json").write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
    report.write(classifiers, test, folder / "report.html", title=folder.resolve().name)
    print(f"{text}\n\nWrote results.txt, results.json, report.html and predictors/ to {folder}")


if __name__ == "__main__":
    recipes.launch(main, Settings, __doc__, in_each_process=True)
