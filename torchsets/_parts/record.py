"""What is remembered of a training."""

import hashlib
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from torchsets._core.devices import unfitted
from torchsets._parts.fitted import Facts, Fitted


@dataclass(frozen=True, kw_only=True)
class TrainingFacts(Facts):
    """`kept` says that the head beat the plug-in risk. `digest`, of its weights, tells trainings apart.

    The AURCs are over all the rows if there were several `folds`, and else over the validation rows.
    """

    rows: int
    kept: bool
    aurc: float
    baseline_aurc: float
    digest: str
    folds: int = 1


class TrainingRecord(Fitted[TrainingFacts]):
    """The outcome of a training and, after `SetClassifier.fit`, a sketch of each of the n rows that it saw.

    Attributes:
        labels: [n].
        prints: [n, S], the sketches: a few projections of each row's outputs and features. Stored files have
            fixed that name.
        used: [n], true for the rows that a learned step got.
    """

    _facts_type = TrainingFacts
    _sized_by_data = True
    labels: Tensor
    prints: Tensor
    used: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("labels", unfitted(torch.long))
        self.register_buffer("prints", torch.empty(0, 2, device="cpu"))
        self.register_buffer("used", unfitted(torch.bool))

    def note_rows(self, labels: Tensor, sketches: Tensor, used: Tensor) -> None:
        self.labels, self.prints, self.used = labels.clone(), sketches.clone(), used.clone()

    def note(
        self, head: nn.Module, rows: int, kept: bool, aurc: float, baseline_aurc: float, folds: int
    ) -> None:
        digest = hashlib.sha256()
        for parameter in head.parameters():
            digest.update(parameter.detach().cpu().double().numpy().tobytes())
        self._facts = TrainingFacts(
            rows=rows,
            kept=kept,
            aurc=aurc,
            baseline_aurc=baseline_aurc,
            digest=digest.hexdigest(),
            folds=folds,
        )


def starting_weights(part: nn.Module) -> dict[str, Tensor]:
    """A copy of the part's state, without its record and without lazy tensors, which have no values yet."""
    return {
        name: value.clone()
        for name, value in part.state_dict().items()
        if isinstance(value, Tensor) and not name.startswith("_record.") and not nn.parameter.is_lazy(value)
    }
