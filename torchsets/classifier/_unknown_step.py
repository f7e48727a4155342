"""The link that flags rows which are unlike the held-out ones."""

from typing import Any

from torchsets._core import checks
from torchsets._core.grouping import Weighting
from torchsets._parts.part import title
from torchsets.assessment._verdict import Claim
from torchsets.classifier import _claims
from torchsets.classifier._step import Status, Step, layers_digest, threshold_status
from torchsets.data._batch import Batch
from torchsets.data._kinds import Kind
from torchsets.data._source import Source
from torchsets.selection._unknown import Unknown


def unknown_setting(unknown: Any, kind: Kind) -> Unknown | None:
    """`SetClassifier(unknown=…)`, checked."""
    if not isinstance(unknown, Unknown | None):
        raise TypeError(f"unknown must be an Unknown, such as Unknown(0.05); got {unknown!r}")
    if unknown is not None and kind.multilabel:
        raise ValueError("Unknown is for one true class a row; leave it out with multi-label outputs")
    return unknown


class UnknownStep(Step):
    name, split_weight, needs, needs_labels = "unknown", 1.0, ("values", "features"), False
    promises = True

    def __init__(self, unknown: Unknown, source: Source) -> None:
        super().__init__(unknown)
        self.threshold = self.unknown = unknown
        self.source = source

    def apply(self, batch: Batch) -> None:
        features = None if batch.features is None else checks.floats("features", batch.features)
        batch.unknown = self.unknown(batch.logits, features)

    def takes_rows(self) -> bool:
        return True

    def fit(self, batch: Batch) -> None:
        self.unknown.calibrate(batch.logits, batch.features)

    def state(self) -> dict[str, str | None]:
        return {"features": layers_digest(self.source)} | super().state()

    def status(self, stale: str | None) -> Status:
        return threshold_status(f"Unknown rows: {title(self.unknown)}.", self.unknown, stale, None)

    def claims(self, batch: Batch, weighting: Weighting) -> list[Claim]:
        return _claims.of_unknown(self.unknown, batch)
