"""The setting `by`, which divides the classes into groups."""

from typing import Any

import torch
from torch import Tensor

from torchsets._core import checks
from torchsets.taxonomy._taxonomy import Taxonomy

By = str | Taxonomy | tuple[int, ...] | None


def parse_by(by: Any, *words: str) -> By:
    """`words` are the strings that it may be."""
    if isinstance(by, str) and by not in words:
        raise ValueError(
            f"by must be {', '.join(map(repr, words))}, a Taxonomy or an id for each class; got {by!r}"
        )
    if isinstance(by, Taxonomy):
        _ = by.blocks  # Refuses a tree that has none.
    return by if isinstance(by, str | Taxonomy | None) else tuple(checks.integers("by", by).tolist())


def of_classes(by: By, classes: int) -> Tensor:
    """The group of each class, [N], numbered from 0, where `by` fixes it."""
    if by == "class":
        return torch.arange(classes, device="cpu")
    ids = by.blocks if isinstance(by, Taxonomy) else torch.tensor(by, device="cpu")
    checks.same_classes(classes, len(ids), "`by`")
    return ids.unique(return_inverse=True)[1]
