"""The logits and the tree of the speed benchmarks.

TORCHSETS_DATA names a folder with a real model's outputs on ImageNet. Without it, they are generated.
"""

import os
from pathlib import Path

import torch
from torch import Tensor

import torchsets as ts

DATA = os.environ.get("TORCHSETS_DATA")


def rows(count: int, classes: int = 1000, seed: int = 0) -> tuple[Tensor, Tensor]:
    """Logits and labels: 1000 rows of 1000 classes, tiled, plus noise. Further classes are less likely."""
    torch.manual_seed(0)
    if DATA:
        sample = ts.Outputs.load(Path(DATA, "imagenet_sample.npz"))
        assert sample.logits is not None and sample.labels is not None
        tile, labels = sample.logits.float(), sample.labels
    else:
        tile = 3 * torch.randn(1000, 1000)
        labels = torch.multinomial(tile.softmax(1), 1)[:, 0]
    tile = torch.cat([tile, *(tile.roll(k, 0) - 8 for k in range(1, classes // 1000))], 1)
    torch.manual_seed(seed)
    logits = torch.empty(count, classes).normal_(std=0.05)
    logits.view(-1, *tile.shape).add_(tile)
    return logits, labels.repeat(count // 1000)


def blocks(classes: int = 1000) -> ts.Taxonomy:
    ids = torch.arange(1000) % 50
    if DATA:
        ids = ts.Taxonomy.from_file(Path(DATA, "imagenet_classes.txt")).cut(8).blocks
    return ts.Taxonomy.from_blocks(torch.cat([ids + k * (ids.max() + 1) for k in range(classes // 1000)]))


def rule(name: str, classes: int = 1000) -> torch.nn.Module:
    return {
        "LAC": lambda: ts.Conformal(ts.scores.LAC(), 0.1),
        "APS": lambda: ts.Conformal(ts.scores.APS(), 0.1),
        "RAPS": lambda: ts.Conformal(ts.scores.RAPS(0.01, 2), 0.1),
        "APS, randomized": lambda: ts.Conformal(ts.scores.APS(randomized=True), 0.1),
        "APS, by class": lambda: ts.Conformal(ts.scores.APS(), 0.1, by="class"),
        "APS, non_empty": lambda: ts.Conformal(ts.scores.APS(), 0.1, non_empty=True),
        "LAC, by class": lambda: ts.Conformal(ts.scores.LAC(), 0.1, by="class"),
        "LAC, non_empty": lambda: ts.Conformal(ts.scores.LAC(), 0.1, non_empty=True),
        "FBeta": lambda: ts.rewards.FBeta(1),
        "Composite": lambda: ts.rewards.Composite(blocks(classes), 0.02, 0.1),
        "Composite score": lambda: ts.Conformal(ts.scores.Composite(blocks(classes), 0.25), 0.1),
    }[name]()
