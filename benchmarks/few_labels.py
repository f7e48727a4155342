"""Sets and certified answers from few labels, beside `ts.probe`, and MAPIE if it is installed.

The features are DINOv2's of CIFAR-100, from cifar100_dinov2.npz in the folder TORCHSETS_DATA. Each draw
labels random rows of the first N classes, and tests on the others. The settings were chosen on
the last 50 classes.
"""

import argparse
import math
import statistics
import time
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import torchsets as ts
import workload

ALPHA, RISK = 0.1, 0.05
Method = Callable[[ts.Outputs, Tensor], Tensor]


def by_auto(rows: ts.Outputs, new: Tensor) -> Tensor:
    return ts.auto(None, rows, alpha=ALPHA)(new).mask


def by_probe(rows: Any, new: Tensor) -> Tensor:
    network = torch.nn.Sequential(torch.nn.Linear(new.shape[1], 2))
    model, outputs = ts.probe(network, [(rows.features, rows.labels)], layer="0", progress=False)
    mask = ts.SetClassifier(model, ts.Conformal(ts.scores.LAC(), ALPHA)).fit(outputs)(new).mask
    return torch.nn.functional.pad(mask, (0, len(rows.classes) - mask.shape[1]))


def by_mapie(rows: Any, new: Tensor) -> Tensor:
    """Five-fold cross-conformal sets around a logistic regression, with MAPIE's defaults."""
    from mapie.classification import CrossConformalClassifier
    from sklearn.linear_model import LogisticRegression

    mapie = CrossConformalClassifier(LogisticRegression(max_iter=1000), 1 - ALPHA, random_state=0)
    present, labels = rows.labels.unique(return_inverse=True)
    mapie.fit_conformalize(rows.features.numpy(), labels.numpy())
    mask = torch.zeros(len(new), len(rows.classes), dtype=torch.bool)
    mask[:, present] = torch.from_numpy(mapie.predict_set(new.numpy())[1][..., 0])
    return mask


def draw(pool: Any, classes: int, count: int, seed: int) -> tuple[ts.Outputs, Tensor, Tensor]:
    """The labelled rows, and the features and labels of up to 1000 others."""
    rows = (pool.labels < classes).nonzero()[:, 0]
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))][: count + 1000]
    x, y, names = pool.features[rows].float(), pool.labels[rows], [f"class {k}" for k in range(classes)]
    return ts.Outputs(features=x[:count], labels=y[:count], classes=names), x[count:], y[count:]


def mean(values: list[float], form: str) -> str:
    return f"{statistics.mean(values):{form}} ± {statistics.stdev(values) / math.sqrt(len(values)):{form}}"


def sets(pool: ts.Outputs, draws: int) -> None:
    methods: dict[str, Method] = {"ts.auto": by_auto, "ts.probe": by_probe}
    methods |= {"MAPIE": by_mapie} if find_spec("mapie") else {}
    print("| classes | labels | method | mean size | coverage | draws |\n|---|---|---|---|---|---|")
    for classes, count in ((10, 50), (10, 100), (30, 300)):
        for name, method in methods.items():
            sizes, coverages = [], []
            for seed in range(draws * (10 if method is by_auto else 1)):
                rows, x, y = draw(pool, classes, count, seed)
                try:
                    mask = method(rows, x)
                except ValueError:
                    if name != "MAPIE":  # That refuses some draws with a rare class.
                        raise
                    continue
                sizes.append(float(mask.sum(1).float().mean()))
                coverages.append(float(mask[torch.arange(len(y)), y].float().mean()))
            figures = f"{mean(sizes, '.2f')} | {mean(coverages, '.1%')} | {len(sizes)}"
            print(f"| {classes} | {count} | {name} | {figures} |", flush=True)


def answers(pool: ts.Outputs, draws: int) -> None:
    print(f"\n| classes | labels | answered | answer any | over {RISK:.0%} wrong |\n|---|---|---|---|---|")
    for classes, count in ((5, 300), (10, 300), (10, 600)):
        rates, broken = [], 0
        for seed in range(draws):
            rows, x, y = draw(pool, classes, count, seed)
            found = ts.auto(None, rows, risk=RISK)(x)
            rates.append(float(found.accepted.float().mean()))
            broken += bool((found.probs.argmax(1) != y)[found.accepted].float().mean() > RISK)
        print(
            f"| {classes} | {count} | {mean(rates, '.0%')} | {sum(map(bool, rates))} of {draws} | {broken} |",
            flush=True,
        )


def speed(pool: ts.Outputs) -> None:
    rows, x, _ = draw(pool, 100, 1000, 0)
    classifier, square = ts.auto(None, rows, alpha=ALPHA), torch.randn(1000, 1000, dtype=torch.float64)
    print("\n| rows in a batch | ms a row | a bare product with a 1000 x 1000 matrix |\n|---|---|---|")
    torch.set_num_threads(1)
    for size in (1, 100):
        figures = []
        for call, given in ((classifier, x), (lambda rows: rows @ square, square)):
            start = time.process_time()
            for batch in given.split(size):
                call(batch)
            figures.append(f"{1e3 * (time.process_time() - start) / len(given):.2f}")
        print(f"| {size} | {' | '.join(figures)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--draws", type=int, default=30, help="for the peers; ts.auto is quick, and gets more"
    )
    draws = parser.parse_args().draws
    if workload.DATA is None:
        parser.error("set TORCHSETS_DATA to the folder with cifar100_dinov2.npz")
    warnings.simplefilter("ignore")
    pool = ts.Outputs.load(Path(workload.DATA, "cifar100_dinov2.npz"))
    sets(pool, draws)
    answers(pool, 5 * draws)
    speed(pool)


if __name__ == "__main__":
    main()
