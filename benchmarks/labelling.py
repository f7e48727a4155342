"""How much of a pool `ts.Labeler` lets the model label, beside `ts.auto` on as many random labels.

    python benchmarks/labelling.py DATA [--draws 20] [--pools densenet ten]
    python benchmarks/labelling.py --speed
    python benchmarks/labelling.py --promises [--draws 200]

DATA holds cifar100_densenet.npz, cifar100_dinov2.npz and cifar100_classes.txt.
"""

import argparse
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import torchsets as ts
from timing import extra_megabytes

RISK = 0.05
BUDGETS = {
    "densenet": (100, 300, 500, 1000, 2000, 3000),
    "ten": (100, 300, 600),
    "five": (600, 1500),
    "twenty": (1500, 3000),
}


def pools(data: Path) -> dict[str, tuple[dict[str, Any], Tensor]]:
    """The DenseNet's logits; and DINOv2's features of ten classes, five superclasses, and all twenty."""
    network: Any
    embedded: Any
    network, embedded = (ts.Outputs.load(data / f"cifar100_{name}.npz") for name in ("densenet", "dinov2"))
    groups = [line.split("/")[0] for line in (data / "cifar100_classes.txt").read_text().split()]
    coarse = torch.tensor([list(dict.fromkeys(groups)).index(x) for x in groups])[embedded.labels]
    found = {"densenet": ({"logits": network.logits.float()}, network.labels)}
    for name, labels, count in (("ten", embedded.labels, 10), ("five", coarse, 5), ("twenty", coarse, 20)):
        arrays = {
            "features": embedded.features[labels < count].float(),
            "classes": list(map(str, range(count))),
        }
        found[name] = arrays, labels[labels < count]
    return found


def with_labeler(pool: ts.Outputs, truth: Tensor, budget: int, delta: float | None, seed: int) -> list[float]:
    """The fraction that the model labelled, how much of that is wrong, the labels and the rounds."""
    labeler, rounds = ts.Labeler(pool, risk=RISK, budget=budget, delta=delta, seed=seed), 0
    while len(rows := labeler.ask()):
        labeler.tell(rows, truth[rows])
        rounds += 1
    result = labeler.result()
    count, wrong = int(result.by_model.sum()), int((result.labels != truth)[result.by_model].sum())
    return [count / len(pool), wrong / max(count, 1), int(result.by_person.sum()), rounds]


def with_auto(arrays: dict[str, Any], truth: Tensor, budget: int, seed: int) -> float:
    rows = torch.randperm(len(truth), generator=torch.Generator().manual_seed(seed))
    labelled, rest = ts.Outputs(**arrays, labels=truth)[rows[:budget]], ts.Outputs(**arrays)[rows[budget:]]
    with warnings.catch_warnings(action="ignore"):  # It warns where it accepts nothing.
        classifier = ts.auto(None, labelled, risk=RISK, progress=False)
    return int(classifier(rest).accepted.sum()) / len(truth)


def table(data: Path, names: list[str], draws: int, budgets: list[int] | None) -> None:
    print("| pool | budget | `auto` | certified | above the risk | labels | on average | error | rounds |")
    for name, (arrays, truth) in pools(data).items():
        for budget in budgets or BUDGETS[name] if name in names else ():
            certified, average = (
                np.array([with_labeler(ts.Outputs(**arrays), truth, budget, delta, x) for x in range(draws)])
                for delta in (0.05, None)
            )
            auto = np.mean([with_auto(arrays, truth, budget, seed) for seed in range(draws)])
            print(
                f"| {name} | {budget} | {auto:.1%} | {certified[:, 0].mean():.1%} ± "
                f"{certified[:, 0].std() / draws**0.5:.1%} | {(certified[:, 1] > RISK).sum()} of {draws} | "
                f"{certified[:, 2].mean():.0f} | {average[:, 0].mean():.1%} | {average[:, 1].mean():.1%} | "
                f"{certified[:, 3].max():.0f} |",
                flush=True,
            )


def promises(draws: int) -> None:
    """A pool of 600 equally sure rows, of which 62 are wrong: a little more than the risk of 10%.

    The user looks after each half of each round, answers the easy rows first, and raises the budget twice.
    """
    pool = ts.Outputs(logits=torch.tensor([[9.0, 0.0]]).expand(600, 2))
    for delta in (0.05, 0.2, None):
        truth, worst = (torch.arange(600) < 62).long(), torch.zeros(draws)
        for seed in range(draws):
            labeler = ts.Labeler(pool, risk=0.1, budget=1, delta=delta, seed=seed)
            for labeler.budget in (50, 120, 300):
                while len(rows := labeler.ask()):
                    for told in (rows[truth[rows] == 0], rows):
                        labeler.tell(told, truth[told])
                        error = truth[labeler.result().by_model].double().mean().nan_to_num()
                        worst[seed] = max(worst[seed].item(), error.item())
        print(
            f"delta {delta}: the worst error that a user saw was above the risk in "
            f"{(worst > 0.100001).float().mean():.1%} of {draws} runs, and {worst.mean():.1%} on average",
            flush=True,
        )


def speed(budgets: list[int] | None) -> None:
    """The slowest round on 100000 rows of 384 features, in processor time, with its result."""
    torch.manual_seed(0)
    truth = torch.randint(100, (100_000,))
    features = torch.randn(100, 384)[truth].add_(torch.randn(100_000, 384), alpha=2.5)
    pool = ts.Outputs(features=features, classes=list(map(str, range(100))))
    for budget in budgets or (300, 1500, 5000):
        labeler, seconds, megabytes, rows = ts.Labeler(pool, risk=RISK, budget=budget), [], [], torch.zeros(1)
        while len(rows):
            start = time.process_time()
            megabytes.append(extra_megabytes(lambda: (labeler.ask(), labeler.result())))  # noqa: B023
            seconds.append(time.process_time() - start)
            labeler.tell(rows := labeler.ask(), truth[rows])
        start = time.process_time()
        for part in features.split(2000):
            part @ features[:budget].T
        print(
            f"budget {budget}: at most {max(seconds):.1f} s and {max(megabytes):.0f} MB more in a round; the "
            f"product of the pool with {budget} rows takes {time.process_time() - start:.1f} s"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("data", nargs="?", type=Path)
    parser.add_argument("--draws", type=int, default=20)
    parser.add_argument("--pools", nargs="+", default=list(BUDGETS), choices=list(BUDGETS))
    parser.add_argument("--budgets", nargs="+", type=int)
    parser.add_argument("--speed", action="store_true")
    parser.add_argument("--promises", action="store_true")
    options = parser.parse_args()
    if options.speed:
        speed(options.budgets)
    elif options.promises:
        promises(options.draws)
    else:
        table(options.data, options.pools, options.draws, options.budgets)
