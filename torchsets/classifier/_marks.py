"""The few numbers for each row that the checks of the data read."""

from dataclasses import dataclass, fields
from functools import partial

import numpy as np
import torch
from torch import Tensor

from torchsets._core import checks
from torchsets._core.arithmetic import at_labels
from torchsets._core.chunks import in_cache
from torchsets._core.grouping import Array
from torchsets._core.modules import without_autocast
from torchsets._parts.sketches import label_codes
from torchsets.data._batch import Batch
from torchsets.data._kinds import Kind

_LARGEST, _SPREAD, _PROJECTIONS, _CHANCES = 12, 32, 4, 4
_PREFIX = "mark."


@dataclass(frozen=True)
class Marks:
    """Of n rows before any step. They are so few that the rows of a loader need not be kept.

    Attributes:
        largest: [n, up to 12], the largest outputs, falling.
        signature: [n, 4], fixed projections of those and of up to 32 evenly spaced outputs.
        features: [n, 4], the same of the features; or [n, 0].
        chances: [n, up to 4], the largest probabilities among the allowed classes, falling.
        top: the model's own top class, among those that are allowed.
        margin: the logarithm of its probability over the runner-up's.
        labels: the true class, or a number that stands for multi-hot labels; 0 without labels.
        rank: the fraction of the other classes that the model puts above the true one. A tie counts half.
    """

    largest: Array
    signature: Array
    features: Array
    chances: Array
    top: Array
    margin: Array
    labels: Array
    rank: Array

    @classmethod
    def take_from(cls, columns: dict[str, Tensor]) -> "Marks":
        """From the columns of `mark_columns`, which are removed from among any others."""
        return cls(*(columns.pop(_PREFIX + field.name).numpy(force=True) for field in fields(cls)))

    @property
    def confidence(self) -> Array:
        return self.chances[:, 0]

    def __len__(self) -> int:
        return len(self.top)

    def __getitem__(self, rows: Array) -> "Marks":
        return Marks(*(getattr(self, field.name)[rows] for field in fields(self)))


@torch.no_grad()
def mark_columns(batch: Batch, features: Tensor | None, allowed: Tensor | None = None) -> dict[str, Tensor]:
    """The `Marks` as columns on the CPU. `allowed` [n, N] restricts what the model is taken to answer."""
    values, labels = batch.values, label_codes(batch.labels, len(batch))
    true = torch.zeros_like(labels) if batch.kind.multilabel else labels
    with without_autocast(values.device):
        table = in_cache(partial(_table, batch.kind), values, true.to(values.device), allowed=allowed).cpu()
        of_features = table[:, :0] if features is None else _projected(_spread(features)).cpu()
    found = dict(zip(("top", "margin", "rank"), table[:, :3].T, strict=True))
    widths = [_PROJECTIONS, _PROJECTIONS + min(_CHANCES, batch.class_count)]
    found["signature"], found["chances"], found["largest"] = table[:, 3:].tensor_split(widths, 1)
    found |= {"top": found["top"].long(), "features": of_features, "labels": labels}
    return {_PREFIX + name: x for name, x in found.items()}


def _table(kind: Kind, values: Tensor, labels: Tensor, allowed: Tensor | None = None) -> Tensor:
    """The marks of some rows side by side, in float32."""
    values = checks.floats("outputs", values).float()
    largest, order = values.topk(min(_LARGEST, values.shape[1]))
    seen = torch.cat([largest, _spread(values)], 1)
    signature, best = _projected(seen.log() if kind.field == "probs" else seen), largest
    count: Tensor | int = values.shape[1]
    if allowed is not None:
        values = values.masked_fill(~allowed, -torch.inf if kind.field == "logits" else 0)
        best, order = values.topk(largest.shape[1])
    logits = best.log() if kind.field == "probs" else best
    margin = (logits[:, 0] - logits[:, :2][:, -1]).nan_to_num(0)
    # Where the two largest tie, topk may name either, and the library answers the lower class.
    top = values.argmax(1) if (margin == 0).any() else order[:, 0]
    ahead = (values - at_labels(values, labels)[:, None]).sign_().nan_to_num_(0).sum(1)
    if allowed is not None:  # The others all stand behind an allowed class.
        ahead, count = ahead + (~allowed).sum(1), allowed.sum(1)
    rank = (0.5 + 0.5 * ahead / (count - 1)).nan_to_num(0).clamp(0, 1)
    if allowed is not None:  # A label that is not allowed has a refusal of its own.
        rank = rank * at_labels(allowed, labels)
    chances = (best if kind.field == "probs" else kind.probs(best))[:, :_CHANCES].nan_to_num(0)
    return torch.column_stack([top, margin, rank, signature, chances, largest])


def _spread(x: Tensor) -> Tensor:
    return x[:, :: max(1, -(-x.shape[1] // _SPREAD))].float()


def _projected(x: Tensor) -> Tensor:
    """[B, 4]. The arcsinh keeps a masked class from drowning the others."""
    directions = np.random.default_rng(0).standard_normal((x.shape[1], _PROJECTIONS), np.float32)
    return x.clamp(-1e6, 1e6).asinh() @ torch.from_numpy(directions).to(x.device)
