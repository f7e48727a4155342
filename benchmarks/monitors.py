"""How soon a monitor sounds, beside MAPIE's if that is installed, on the streams of recipes/monitor.py.

Each run draws 5000 calibration rows and 1000 quiet ones from the unchanged images, with replacement, and then
up to 2000 changed ones. A delay counts from the change. All monitors have a level of 0.05.

The sets cover 90%. MAPIE's RiskMonitoring has no tolerance, and watches the misses alone.
"""

import argparse
import math
import statistics
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

import timing
import torchsets as ts

QUIET, CHANGED, BATCH, MORE_MISSES = 1000, 2000, 25, "misses rise to 20%"
Watcher = Callable[[Any], bool]


def watchers(rows: Any, seed: int) -> Iterator[tuple[str, Watcher]]:
    """Each takes the next rows, and says whether it sounds."""
    classifier = ts.SetClassifier(None, ts.Conformal(ts.scores.LAC(), 0.1)).calibrate(rows)
    with_labels, without = ts.Monitor(classifier), ts.Monitor(classifier)
    yield "Monitor", lambda new: with_labels.update(new).alarm
    yield "Monitor, no labels", lambda new: without.update(new.logits).alarm
    if not find_spec("mapie"):
        return
    from mapie.classification import SplitConformalClassifier
    from mapie.exchangeability_testing import OnlineMartingaleTest, RiskMonitoring

    from mapie_lac import Stored

    def hits(new: Any) -> tuple[Any, Any]:
        """Its risks are for two classes, so a set that holds the truth stands for a right answer."""
        found = classifier(new).mask[range(len(new)), new.labels].long().numpy()
        return found * 0 + 1, found

    risk = RiskMonitoring("accuracy", tolerance=0, reference_data=hits(rows), warn=False)
    yield "MAPIE RiskMonitoring", lambda new: risk.update(*hits(new)).harmful_shift_detected
    probs = rows.logits.softmax(1).numpy()
    estimator = SplitConformalClassifier(Stored().fit(probs), prefit=True)
    jumper = OnlineMartingaleTest(estimator, "classification", warn=False, random_state=seed)
    yield (
        "MAPIE OnlineMartingaleTest",
        lambda new: jumper.update(new.logits.softmax(1).numpy(), new.labels.numpy()).is_exchangeable is False,
    )


def sample(rows: Any, count: int) -> Any:
    found = rows[torch.randint(len(rows), (count,))]
    return ts.Outputs(logits=found.logits, labels=found.labels)


def delays(ordinary: Any, changed: Any, seed: int) -> dict[str, float]:
    """Negative for an alarm before the change, and infinite for none."""
    torch.manual_seed(seed)
    rows, quiet, new = sample(ordinary, 5000), sample(ordinary, QUIET), sample(changed or ordinary, CHANGED)
    if changed is None:  # Only labels show it: every ninth row gets its least probable class.
        new.labels = torch.where(torch.rand(CHANGED) < 1 / 9, new.logits.argmin(1), new.labels)
    batches = [x[start : start + BATCH] for x in (quiet, new) for start in range(0, len(x), BATCH)]
    return {
        name: next((BATCH * k - QUIET for k, batch in enumerate(batches, 1) if sounds(batch)), math.inf)
        for name, sounds in watchers(rows, seed)
    }


def cost(rows: int, classes: int, model: torch.nn.Module | None = None) -> dict[str, float]:
    """Of an update from a prediction, over that prediction: from logits, or from images with a `model`."""
    logits = 3 * torch.randn(max(rows, 5000), classes)
    data = ts.Outputs(logits=logits, labels=logits.softmax(1).multinomial(1))
    classifier = ts.SetClassifier(model, ts.Conformal(ts.scores.LAC(), 0.1)).calibrate(data)
    new: Any = data[:rows]
    update = partial(ts.Monitor(classifier).update, classifier(new))
    calls = {
        "predict": partial(classifier, new.logits if model is None else torch.randn(rows, 3, 128, 128)),
        "no labels": update,
        "labels": partial(update, new.labels),
    }
    found = timing.medians(calls, 1)
    return {"predict": 1000 * found["predict"]} | {
        x: found[x] / found["predict"] for x in ("no labels", "labels")
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default="runs/monitor")
    parser.add_argument("--runs", type=int, default=10)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    streams: Any = {
        x: ts.Outputs.load(options.folder / f"{x}.npz")[QUIET:]
        for x in ("unchanged", "blurred", "mirrored", "mostly tops")
    }
    table: dict[str, dict[str, str]] = {}
    for stream, changed in (streams | {MORE_MISSES: None}).items() if options.runs else ():
        runs = [delays(streams["unchanged"], changed, seed) for seed in range(options.runs)]
        for name in runs[0]:
            found = [run[name] for run in runs]
            median = statistics.median([x for x in found if x > 0] or [math.inf])
            sounded = sum(x < math.inf for x in found)
            table.setdefault(name, {})[stream] = f"{'-' if median == math.inf else round(median)} ({sounded})"
    if table:
        print(f"The median delay, and in how many of {options.runs} runs it sounded")
        print(ts.recipes.table(table, {name: (name, "") for name in table["Monitor"]}), end="\n\n")
    costs = {
        f"{rows} x {classes}": cost(rows, classes)
        for rows, classes in [(1, 1000), (256, 10), (256, 1000), (10000, 1000)]
    }
    costs["32 images, ResNet-18"] = cost(32, 1000, ts.pretrained("torchvision:resnet18", untrained=True))
    print(
        ts.recipes.table(
            costs,
            {
                "predict": ("predict, ms", ".2f"),
                "no labels": ("update", ".3f"),
                "labels": ("with labels", ".3f"),
            },
        )
    )


if __name__ == "__main__":
    main()
