"""Measure how much smaller the sets get with each further view of the images.

python recipes/compare_views.py configs/compare_views.toml run=runs/folder

"At equal coverage" is the mean size at a threshold that covers 1 − α of the test rows, and the saving is
counted from that column. Each row is repeated with a fitted temperature, which takes a fifth of the held-out
images.

The six ready views were picked greedily from 22 on held-out CIFAR-100 images. The test images played no part.
Six passes over 15000 images took 53 minutes on one thread of an AMD EPYC.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torchsets as ts
from torchsets import config, recipes, scores


@dataclass
class Settings:
    run: str  # The training recipe's output folder. The results are written there.
    views: Any  # A list of views, or a table that makes one. Savings are counted from the first alone.
    alpha: float = 0.1
    device: str = "auto"


def first_views(outputs: ts.Outputs, count: int) -> ts.Outputs:
    assert outputs.view_logits is not None
    logits = outputs.view_logits[:, :count]
    return ts.Outputs(logits=logits.mean(1), view_logits=logits, labels=outputs.labels)


def measure(
    heldout: ts.Outputs, test: ts.Outputs, views: list[Any], alpha: float, temperature: Any
) -> dict[str, Any]:
    heldout, test = first_views(heldout, len(views)), first_views(test, len(views))
    classifier = ts.SetClassifier(
        None, ts.Conformal(scores.LAC(), alpha), views=views, temperature=temperature
    )
    evaluation, probs = classifier.fit(heldout).evaluate(test), classifier(test).probs
    # Coverage varies by chance, and size with it. A threshold from the test rows takes that out of the
    # comparison.
    matched = ts.Conformal(scores.LAC(), alpha).calibrate(probs, test.labels)(probs)
    return {
        "passes": len(views),
        "top1": float(ts.metrics.coverage(ts.rewards.TopK(1)(probs), test.labels)),
        "coverage": evaluation.coverage,
        "mean_size": evaluation.mean_size,
        "matched_size": float(ts.metrics.mean_size(matched)),
    }


def main(settings: Settings) -> None:
    views = config.build(settings.views, "views")
    ts.Conformal(scores.LAC(), settings.alpha)  # Refuse a bad alpha before the model runs.
    if not (isinstance(views, list) and views and all(map(callable, views))):
        raise ValueError("views must be a list of views, such as [{ type = 'views.View', mirror = true }]")
    heldout, test = recipes.Run(settings.run).model_outputs(settings.device, views)
    if not recipes.is_first():
        return
    heldout.save(Path(settings.run, "heldout_views.npz"))
    test.save(Path(settings.run, "test_views.npz"))

    rows = {}
    for temperature in (1, "fit"):
        for count in range(1, len(views) + 1):
            name = f"first {count}" + (", fitted temperature" if temperature == "fit" else "")
            rows[name] = row = measure(heldout, test, views[:count], settings.alpha, temperature)
            row["saving"] = 1 - row["matched_size"] / rows["first 1"]["matched_size"]
    text = f"LAC at alpha={settings.alpha}: {len(heldout)} held-out rows, {len(test)} test rows.\n\n"
    text += recipes.table(rows)
    Path(settings.run, "views.txt").write_text(text + "\n", encoding="utf-8")
    print(f"{text}\n\nWrote views.txt, heldout_views.npz and test_views.npz to {settings.run}")


if __name__ == "__main__":
    recipes.launch(main, Settings, __doc__, in_each_process=True)
