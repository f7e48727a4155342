"""Time and peak memory of the exact solvers, from probabilities to sets, each in a process of its own.

TORCHSETS_DATA names a folder with real CIFAR-100 and ImageNet outputs. Without it, inputs are generated.
"""

import argparse
import random
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

import torchsets as ts
from timing import extra_megabytes, in_new_process, seconds
from torchsets import multilabel, rewards
from workload import DATA


def penalty(block: Tensor, inside: Tensor, outside: Tensor) -> Tensor:
    return 0.02 * (inside - 1).clamp(min=0) + 0.1 * outside


# The data set, the number of rows, and the rule for the data set's taxonomy.
CASES: dict[str, tuple[str, int, Callable[[ts.Taxonomy], nn.Module]]] = {
    "BlockAdditive": ("cifar100", 10000, lambda t: rewards.BlockAdditive(t, penalty)),
    "BlockAdditive, max_size=20": ("cifar100", 10000, lambda t: rewards.BlockAdditive(t, penalty, 20)),
    "BlockAdditive, max_size=20, many rows": (
        "cifar100",
        300000,
        lambda t: rewards.BlockAdditive(t, penalty, 20),
    ),
    "BlockAdditive, cut(8)": ("imagenet", 10, lambda t: rewards.BlockAdditive(t.cut(8), penalty)),
    "BlockAdditive, cut(8), max_size=20": (
        "imagenet",
        1000,
        lambda t: rewards.BlockAdditive(t.cut(8), penalty, 20),
    ),
    "Node": ("imagenet", 1000, lambda t: rewards.Node(t, lambda m: m**-0.2)),
    "TreeConstrained(10, 3)": ("imagenet", 1000, lambda t: rewards.TreeConstrained(t, 10, 3)),
    "TreeConstrained(10, 3), many rows": ("imagenet", 100000, lambda t: rewards.TreeConstrained(t, 10, 3)),
    "TreeDiscounted(0.9, 0.9)": ("imagenet", 1000, lambda t: rewards.TreeDiscounted(t, 0.9, 0.9)),
    "TreeDiscounted(0.99, 1)": ("imagenet", 10, lambda t: rewards.TreeDiscounted(t, 0.99, 1)),
    "FBeta(1), many rows": ("imagenet", 100000, lambda t: rewards.FBeta(1)),
    "CostMatrix": ("imagenet", 1000, lambda t: rewards.CostMatrix(torch.rand(1000, 1000))),
    "multilabel.FMeasure, few labels": ("cifar100", 10000, lambda t: multilabel.FMeasure()),
    "multilabel.FMeasure": ("imagenet", 1000, lambda t: multilabel.FMeasure()),
}


def inputs(name: str) -> tuple[ts.Taxonomy, Tensor]:
    if DATA:
        file = "cifar100_test.npz" if name == "cifar100" else "imagenet_sample.npz"
        logits = ts.Outputs.load(Path(DATA, file)).logits
        assert logits is not None
        return ts.Taxonomy.from_file(Path(DATA, f"{name}_classes.txt")), logits.float().softmax(1)
    if name == "cifar100":
        return ts.Taxonomy.from_blocks(torch.arange(100) % 20), (3 * torch.randn(10000, 100)).softmax(1)
    pick = random.Random(0)
    paths = [(*pick.choices("aab", k=pick.randint(4, 17)), str(label)) for label in range(1000)]
    return ts.Taxonomy.from_paths(paths), (3 * torch.randn(1000, 1000)).softmax(1)


def measure(case: str, device: str) -> str:
    torch.manual_seed(0)
    name, rows, build = CASES[case]
    taxonomy, probs = inputs(name)
    probs = probs[torch.arange(rows) % len(probs)].to(device)
    solve = partial(build(taxonomy), probs)
    time, memory = seconds(solve), extra_megabytes(solve, device)
    sorts = time / seconds(partial(torch.sort, probs))
    return f"{case:<40}{f'{rows} x {probs.shape[1]}':>14}{time:9.3f}{sorts:9.1f}{memory:7.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", default="", help="run the cases whose name holds this text")
    arguments = parser.parse_args()
    print(f"torch {torch.__version__} on {arguments.device}, {'real' if DATA else 'generated'} inputs")
    print(f"{'':<40}{'rows x classes':>14}{'seconds':>9}{'sorts':>9}{'MB':>7}")
    for case in CASES:
        if arguments.only in case:
            print(in_new_process(measure, case, arguments.device), flush=True)


if __name__ == "__main__":
    main()
