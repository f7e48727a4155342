"""The guarantees for each predicted class, each side and the mean class, on the files in TORCHSETS_DATA.

Each of 100 draws calibrates on 5000 rows, taken with replacement, and is measured on all rows.

The files hold 10000 CIFAR-10 probabilities, and 30000 CIFAR-100 logits of a ResNet-18's probe. "any above 5%"
counts draws. For each side, half of the 5000 rows set the selector. For the long tail, the logarithm of each
class's frequency is added to its logit.
"""

import statistics
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import torchsets as ts
import workload
from torchsets import rewards, scores

DRAWS, ROWS = 100, 5000


def load(*names: str) -> Any:
    return [ts.Outputs.load(Path(workload.DATA or "", f"{name}.npz")) for name in names]


def means(
    classifier: ts.SetClassifier, rows: ts.Outputs, chances: Tensor, figures: Callable[[], dict[str, Any]]
) -> dict[str, float]:
    generator, found = torch.Generator().manual_seed(0), []
    for _ in range(DRAWS):
        classifier.calibrate(rows[chances.multinomial(ROWS, True, generator=generator)])
        found.append(figures())
    return {name: statistics.mean(float(one[name]) for one in found) for name in found[0]}


def by_predicted_class(by: str | None) -> dict[str, float]:
    (rows,) = load("cifar10_probs")
    selector = ts.Selector(risk=0.05, delta=0.05, by=by)
    classifier = ts.SetClassifier(None, rewards.TopK(1), selector=selector, outputs="probs")

    def figures() -> dict[str, Any]:
        found = classifier.evaluate(rows)
        worst = max(x["risk"] or 0 for x in found.predicted_classes or ())
        return {"accepted": found.accept_rate, "worst class's risk": worst, "any above 5%": worst > 0.05}

    return means(classifier, rows, torch.ones(len(rows)), figures)


def by_side(rows: ts.Outputs, by: str | None) -> dict[str, float]:
    rule, selector = ts.Conformal(scores.LAC(), 0.1, by=by), ts.Selector(accept_rate=0.5)
    classifier = ts.SetClassifier(None, rule, selector=selector, loss="top1")

    def figures() -> dict[str, Any]:
        found = classifier(rows)
        rejected, accepted = ts.metrics.side_coverage(found.mask, rows.labels, found.accepted)
        sizes = [ts.metrics.mean_size(found.mask[side]) for side in (found.accepted, ~found.accepted)]
        return {
            "accepted covered": accepted,
            "rejected covered": rejected,
            "accepted size": sizes[0],
            "rejected size": sizes[1],
        }

    return means(classifier, rows, torch.ones(len(rows)), figures)


def long_tail(rows: Any, priors: Tensor, rule: ts.Conformal) -> dict[str, float]:
    """The size is that for rows with those class frequencies."""
    rows = ts.Outputs(logits=rows.logits + priors.log(), labels=rows.labels)
    classifier, chances = ts.SetClassifier(None, rule), (priors / rows.labels.bincount())[rows.labels]

    def figures() -> dict[str, Any]:
        mask = classifier(rows).mask
        return {
            "mean class covered": ts.metrics.mean_class_coverage(mask, rows.labels),
            "size": mask.sum(1).float() @ chances,
        }

    return means(classifier, rows, chances, figures)


def main() -> None:
    if not workload.DATA:
        raise SystemExit("Set TORCHSETS_DATA to the folder of stored outputs.")
    warnings.simplefilter("ignore")
    parts = load("cifar100_heldout", "cifar100_test")
    pooled = ts.Outputs(
        logits=torch.cat([x.logits for x in parts]).float(), labels=torch.cat([x.labels for x in parts])
    )
    priors = torch.nn.functional.normalize(0.955 ** torch.arange(100.0), 1, 0)
    rules = {
        "LAC": ts.Conformal(scores.LAC(), 0.1),
        'LAC, by="class"': ts.Conformal(scores.LAC(), 0.1, by="class"),
        'LAC, average="macro"': ts.Conformal(scores.LAC(), 0.1, average="macro"),
        'Prevalence, average="macro"': ts.Conformal(scores.Prevalence(priors), 0.1, average="macro"),
    }
    for table in (
        {f"Selector(by={by!r})": by_predicted_class(by) for by in (None, "class")},
        {f"Conformal(by={by!r})": by_side(pooled, by) for by in (None, "accepted")},
        {name: long_tail(pooled, priors, rule) for name, rule in rules.items()},
    ):
        columns = {name: (name, ".2f" if "size" in name else ".1%") for name in next(iter(table.values()))}
        print(ts.recipes.table(table, columns), end="\n\n")


if __name__ == "__main__":
    main()
