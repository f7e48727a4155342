"""Whether a pipeline may predict. Every batch asks, so the answer is kept until something changes."""

import weakref
from collections.abc import Mapping

import torch
from torch import Tensor

from torchsets._core.devices import tracing
from torchsets._core.errors import NotCalibratedError, way_past
from torchsets._core.modules import within_wrappers
from torchsets.classifier._pipeline import Pipeline, Stale
from torchsets.data._origin import Origin, origin_of
from torchsets.data._source import Source

_BY_ID: "weakref.WeakValueDictionary[int, Readiness]" = weakref.WeakValueDictionary()


class Readiness:
    """For one calibration of a pipeline. `noted` and `origin` are what the classifier saw then."""

    def __init__(
        self, pipeline: Pipeline, noted: Mapping[str, str], source: Source, origin: Origin | None
    ) -> None:
        self._pipeline, self._noted, self._trust, self._origin = pipeline, noted, source.trust, origin
        self._model = None if source.model is None else within_wrappers(source.model)[-1]
        self._attributes = {} if self._model is None else vars(self._model)
        self._passed: object = None
        self._id = id(self)
        _BY_ID[self._id] = self

    def stale(self) -> dict[str, Stale]:
        found = self._pipeline.stale(self._noted)
        if self._model is None or self._origin is None or self._origin.test_image is None or tracing():
            return found
        if not self._origin.prepares_otherwise(origin_of(self._model, None, None)):
            return found
        changed = Stale("the model's preprocessing changed after it was set", "model")
        return {step.name: changed for step in self._pipeline.steps if step.threshold is not None} | found

    def require_trained(self) -> None:
        for step in self._pipeline.steps:
            if refusal := step.not_ready():
                raise NotCalibratedError(refusal)

    def require(self) -> None:
        """Refuse if a threshold is stale, unless the user has vouched for the change."""
        snapshots = None
        if not tracing():
            snapshots = (
                [watch.snapshot() for watch in self._pipeline.watches],
                self._attributes.get("preprocess"),
            )
        if snapshots is not None and snapshots == self._passed:
            return
        self.require_trained()
        for name, stale in sorted(self.stale().items(), key=lambda item: item[1].word is not None):
            if stale.word not in self._trust:
                raise NotCalibratedError(
                    f"the {name}'s threshold is out of date: {stale.reason}; call calibrate on the "
                    "classifier again" + (f". {way_past(stale.word)}" if stale.word else "")
                )
        self._passed = snapshots

    def require_in_graph(self, accepted: Tensor) -> Tensor:
        """Dynamo cannot read tensors, so `require` at each run of a compiled graph, or once for an export."""
        if torch.compiler.is_exporting():
            _require_while_tracing(self._id)
            return accepted
        return _require_at_run_time(accepted, self._id)


def _require_while_tracing(readiness: int) -> None:
    _BY_ID[readiness].require()


# What torch.compiler.assume_constant_result does, without its slow import of Dynamo.
_require_while_tracing._dynamo_marked_constant = True  # type: ignore[attr-defined]


@torch.library.custom_op("torchsets::require_ready", mutates_args=())
def _require_at_run_time(accepted: Tensor, readiness: int) -> Tensor:
    _BY_ID[readiness].require()
    return accepted.clone()


_require_at_run_time.register_fake(lambda accepted, _: torch.empty_like(accepted))
