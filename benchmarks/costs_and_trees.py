"""Certified answers in a class tree, and answers by cost, beside their simple baselines.

TORCHSETS_DATA=FOLDER python benchmarks/costs_and_trees.py [tree|costs|certificates|speed]

The folder holds CIFAR-100 logits with their class file, and logits of ImageNet photos with theirs.
"""

import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import torchsets as ts
import workload
from timing import medians
from torchsets import rewards
from torchsets.selection._coarse import PRICES

DATA, RISK = Path(os.environ.get("TORCHSETS_DATA", ".")), 0.05
FILES = ("cifar100_densenet", "cifar100_wideresnet", "cifar100_test", "cifar100_heldout")


def halves(name: str, splits: int) -> Iterator[tuple[ts.Outputs, ts.Outputs]]:
    rows = ts.Outputs.load(DATA / f"{name}.npz")
    for seed in range(splits):
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(100 + seed))
        yield rows[order[:5000]], rows[order[5000:]]


def climbing(tree: ts.Taxonomy, heldout: Any, test: Any) -> tuple[Tensor, Tensor]:
    """The top class if it is probable enough, else its group if that is. The one threshold is certified.

    A tenth of the rows sets a temperature. The thresholds are tested like the prices of `Coarse`, but for all
    answers alone, which favours this baseline.
    """
    from scipy.stats import binom

    from torchsets.selection._certificate import last_passed

    scaled = ts.SetClassifier(None, rewards.TopK(1), temperature="fit").fit(heldout[:500])

    def climbed(probs: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
        sure, top = probs.max(1)
        group = tree.blocks[top, None] == tree.blocks
        mask = torch.where((sure >= threshold)[:, None], torch.eye(len(tree), dtype=torch.bool)[top], group)
        return mask, (probs * mask).sum(1) >= threshold

    grid = scaled(heldout[:500]).probs.amax(1).sort(descending=True).values[::2]
    probs, labels, p_values = scaled(heldout[500:]).probs, heldout.labels[500:], []
    for threshold in grid.tolist():
        mask, answered = climbed(probs, threshold)
        p_values.append(binom.cdf((answered & ~mask[range(len(mask)), labels]).sum(), answered.sum(), RISK))
    passed = last_passed(grid, torch.tensor(p_values).numpy(), [10, 25, 62, 150], 0.05)
    return climbed(scaled(test).probs, passed[0] if passed else 2)


def in_a_tree() -> None:
    tree = ts.Taxonomy.from_file(DATA / "cifar100_classes.txt")
    node = rewards.Node(tree)
    print(f"{'':42}{'class':>7}{'group':>7}{'wrong':>7}{'of class':>9}{'mean g':>8}")
    for name in FILES:
        found: dict[str, list[list[float]]] = {}
        for heldout, test in halves(name, 20):
            assert test.labels is not None
            top, coarse = (ts.auto(None, heldout, risk=RISK, reward=x)(test) for x in (None, node))
            answers = {"top class or nothing": (top.mask, top.accepted)}
            answers |= {"climbing": climbing(tree, heldout, test), "auto": (coarse.mask, coarse.accepted)}
            for method, (mask, answered) in answers.items():
                single, wrong = answered & (mask.sum(1) == 1), ~mask[range(len(mask)), test.labels]
                g = node.reward(mask, mask.byte().argmax(1)) * answered
                figures = single, answered & ~single, wrong[answered], wrong[single], g
                found.setdefault(method, []).append([float(x.float().mean()) for x in figures])
        for method, rows in found.items():
            print(f"{name:21}{method:21}", *map("{:6.3f} ".format, torch.tensor(rows).nanmean(0)))


def by_cost() -> None:
    blocks = ts.Taxonomy.from_file(DATA / "cifar100_classes.txt").blocks
    reward = rewards.CostMatrix(torch.where(blocks[:, None] == blocks, 1.0, 5.0).fill_diagonal_(0))
    print("the cost of a row: top class, raw probabilities with review, auto with review")
    for name in FILES:
        found = []
        for heldout, test in halves(name, 10):
            raw = ts.SetClassifier(None, reward, review_cost=1).evaluate(test)
            best = ts.auto(None, heldout, reward=reward, review_cost=1).evaluate(test)
            found.append([raw.top_class_cost, raw.mean_cost, best.mean_cost])
        print(f"{name:21}", *map("{:.3f}".format, torch.tensor(found).mean(0)))


def certificates() -> None:
    """The rows of a file are the population, so the true rates of every price are known."""
    print(
        "calibrations of 200 in which a true rate exceeds the risk: of all answers, of class answers, either"
    )
    for name, classes, risk, rows in [
        ("cifar100_densenet", "cifar100", 0.05, 3000),
        ("cifar100_densenet", "cifar100", 0.05, 500),
        ("imagenet_sample", "imagenet", 0.05, 1000),
        ("imagenet_sample", "imagenet", 0.1, 500),
    ]:
        pool: Any = ts.Outputs.load(DATA / f"{name}.npz")
        rule = ts.Coarse(rewards.Node(ts.Taxonomy.from_file(DATA / f"{classes}_classes.txt")), risk)
        probs, generator = pool.logits.float().softmax(1), torch.Generator().manual_seed(0)
        totals = torch.from_numpy(rule._totals(probs, pool.labels))
        draws = torch.randint(len(probs), (200, rows), generator=generator)
        with warnings.catch_warnings(action="ignore"):
            prices = [float(rule.calibrate(probs[own], pool.labels[own]).threshold) for own in draws]
        own = totals[:, [PRICES.index(x) for x in prices if x in PRICES]]
        bad = own[[1, 3]] > risk * own[[0, 2]]
        counts = [*bad.sum(1).tolist(), int(bad.any(0).sum())]
        print(f"{name:18} risk {risk}, {rows} rows: {counts}; answered {own[0].sum() / 200 / len(probs):.1%}")


def speed() -> None:
    tree = ts.Taxonomy.from_file(DATA / "imagenet_classes.txt")
    logits, labels = workload.rows(5000)
    probs, node = logits.softmax(1), rewards.Node(tree)
    coarse = ts.Coarse(node, RISK).calibrate(probs[:1000], labels[:1000])
    for rows in (1, 5000):
        times = medians({rule: lambda rule=rule, rows=rows: rule(probs[:rows]) for rule in (node, coarse)})
        print(
            f"{rows} rows: Node {1e3 * times[node]:.2f} ms, Coarse {times[coarse] / times[node]:.2f} times "
            "that"
        )


if __name__ == "__main__":
    parts = {"tree": in_a_tree, "costs": by_cost, "certificates": certificates, "speed": speed}
    for part in sys.argv[1:] or parts:
        parts[part]()
