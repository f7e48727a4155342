"""What a selector keeps beside its threshold."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from torchsets._parts.fitted import ThresholdFacts

_BASIS = ("rule.threshold", "head.training")


@dataclass(frozen=True, kw_only=True)
class SelectorFacts(ThresholdFacts):
    """`tied` says that over 1% of the calibration rows had the uncertainty θ.

    `max_loss` is what the certificate took from the reward. `of_answers` says that a "top1" loss was that
    of the first class of each set, which is not always the most probable of all.

    In JSON, two entries of `state` are also the list `basis`, and older files have that alone.
    With `by`, each of the `groups` has a cut of its own, and `tau` and `equivalent_cost` are None.
    """

    tau: float | None
    equivalent_cost: float | None
    groups: list[dict[str, Any]] | None = None
    tied: bool | None = None
    max_loss: float | None = None
    of_answers: bool = False

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | ({"basis": [self.state.get(key) for key in _BASIS]} if self.state else {})

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        basis = {key: value for key, value in zip(_BASIS, record.get("basis", ()), strict=False) if value}
        return super().from_json({"state": basis or None, **record})
