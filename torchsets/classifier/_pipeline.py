"""A list of steps: running it, fitting it, and telling which thresholds are out of date."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from torchsets._core.checks import NEVER
from torchsets._core.chunks import CACHE_ENTRIES, chunk_rows, room_for
from torchsets._core.devices import on_host, tracing
from torchsets._core.errors import NotCalibratedError, Trust, rows_from, way_past
from torchsets._core.modules import device_of, within_wrappers, without_autocast
from torchsets._parts.fitted import Calibrated, ThresholdFacts
from torchsets._parts.part import difference, is_built_in, loops
from torchsets.classifier._step import Step
from torchsets.data._batch import Batch
from torchsets.data._origin import Origin, origin_of
from torchsets.results._prediction import Prediction

PREDICTED = ("mask", "probs", "uncertainty", "accepted", "unknown")
_BY_ID: "weakref.WeakValueDictionary[int, Pipeline]" = weakref.WeakValueDictionary()
"""A compiled graph can hold a number, but no object."""


@dataclass(frozen=True)
class Stale:
    """Why a threshold no longer fits, and the `word` of trust, if any, that lets it predict all the same."""

    reason: str
    word: str | None = None


@dataclass(frozen=True)
class _Fingerprint:
    """All that decides what some steps make of a row.

    Attributes:
        settings: those of the steps before a threshold.
        state: digests of what they and it have learned, under keys such as "head.weights".
    """

    settings: dict[str, Any]
    state: dict[str, str]


class Pipeline:
    """It knows no step by name. The first step stands for the model, and rows go to that model's device."""

    def __init__(self, steps: Sequence[Step], trust: Trust = ()) -> None:
        self.steps, self._trust = tuple(steps), trust
        self.loops = any(loops(step.module) for step in steps)
        self._watches = [step.watch for step in steps if step.watch is not None]
        active = [step for step in steps if step.active]
        self._applies = [step.apply for step in active]
        self._last_can_wait, self._all_but_last = active[-1].can_wait, self._applies[:-1]
        parts = [part for step in steps[1:] if step.module is not None for part in step.module.modules()]
        self._needs_no_guard = all(is_built_in(part) and not part._parameters for part in parts)
        self._model: nn.Module | None = steps[0].module
        self._model_attributes = {} if self._model is None else vars(within_wrappers(self._model)[-1])
        self.note_calibration({}, None)
        self._id = id(self)
        _BY_ID[self._id] = self

    # Running

    def predict(self, batch: Batch) -> Prediction:
        """On a CPU, a last step that can wait is left until its results are read."""
        # Probabilities that the user gave are theirs to overwrite, so nothing may read them later.
        if not self._last_can_wait or batch.kind.field == "probs" or not on_host(batch.values):
            return self.run(batch, PREDICTED).prediction()
        # Services predict a few rows at a time, and then the chunks and the guards cost more than the steps.
        is_small = self._needs_no_guard and not batch.per_row and batch.values.numel() <= CACHE_ENTRIES
        if is_small and not torch.is_autocast_enabled("cpu"):
            for call in self._all_but_last:
                call(batch)
        else:
            batch = self._in_chunks(batch, self._all_but_last, PREDICTED)
        mask, probs, kind = batch.mask, batch.probs, batch.kind

        def rest() -> Batch:
            rows = Batch(probs, kind, mask=mask, probs=probs, checker=NEVER)
            return self._in_chunks(rows, self._applies[-1:], PREDICTED)

        return Prediction._deferring(mask, probs, batch.names, rest)

    def run(self, batch: Batch, needs: Sequence[str]) -> Batch:
        """The rows after all steps, with at least the columns in `needs`. `batch` itself may be changed."""
        return self._in_chunks(batch, self._applies, needs)

    def run_through(self, step: Step, batch: Batch, needs: Sequence[str]) -> Batch:
        """`run`, without the steps after `step`."""
        return self._in_chunks(batch, [*self._applies_before(step), step.apply], needs)

    def _applies_before(self, step: Step) -> list[Callable[[Batch], None]]:
        return [one.apply for one in self.steps[: self.steps.index(step)] if one.active]

    def _in_chunks(
        self, batch: Batch, calls: Sequence[Callable[[Batch], None]], needs: Sequence[str]
    ) -> Batch:
        """A chunk goes through all the calls while it is in the cache."""
        device = device_of(self._model)
        with torch.no_grad(), without_autocast(device or batch.values.device):
            if tracing() or batch.values.shape[0] <= (size := chunk_rows(batch.values, self.loops)):
                batch = batch.to(device)
                for call in calls:
                    call(batch)
                return batch
            whole, kept = batch.columns(), dict[str, Tensor]()
            for start in range(0, len(batch), size):
                rows = slice(start, start + size)
                chunk = batch.with_columns(given := {name: x[rows] for name, x in whole.items()})
                chunk.room = room = {name: x[rows] for name, x in kept.items()}
                with rows_from(start):
                    chunk = self._in_chunks(chunk, calls, needs)
                found = chunk.only(needs)
                if start == 0:  # A column that no step changes is not copied.
                    unchanged = {id(x): whole[name] for name, x in given.items()}
                    same = {name: unchanged[id(x)] for name, x in found.items() if id(x) in unchanged}
                    kept = {name: room_for(len(batch), x) for name, x in found.items() if name not in same}
                    result = chunk.with_columns(same | kept)
                for name, column in kept.items():
                    if found[name] is not room.get(name):
                        column[rows] = found[name]
                del chunk, found  # The next chunk reuses their memory.
        return result

    # Fitting

    def learners(self, train: bool) -> list[Step]:
        """The steps that `fit` changes or, unless they `train`, those that `calibrate` does."""
        return [step for step in self.steps if step.takes_rows() and (train or step.record is None)]

    def prepare(self, step: Step, batch: Batch) -> Batch:
        """What `step.fit` takes: the batch after the steps before it."""
        batch = batch.copy()
        if not step.needs_labels:
            batch.labels = None
        calls = [*self._applies_before(step), step.prepare]
        return self._in_chunks(batch, calls, (*step.needs, "labels", "units"))

    def fit(self, splits: Mapping[str, Batch]) -> None:
        """Fit each step that has a split, after those that it reads."""
        for step in self.steps:
            if step.name in splits:
                self.fit_prepared(step, self.prepare(step, splits[step.name]))

    def fit_prepared(self, step: Step, batch: Batch) -> None:
        with without_autocast(batch.values.device):
            step.fit(batch)
        if step.threshold is not None and batch.units is not None and (facts := step.threshold._facts):
            step.threshold._facts = replace(facts, by_unit=True)

    def stamp(self) -> None:
        """Note on every threshold, just after it was set, the fingerprint that it is valid for."""
        for watch in self._watches:
            watch.forget()
        for _, part, facts, now in self._thresholds():
            part._facts = replace(facts, calibrated_under=now.settings, state=dict(sorted(now.state.items())))

    # Whether the thresholds still fit

    def note_calibration(self, digests: Mapping[str, str], origin: Origin | None) -> None:
        """What the classifier saw at its own last calibration. Its thresholds may have been set since."""
        self._noted, self._origin = digests, origin
        self._passed: object = None

    def adopt_thresholds(self) -> None:
        """A threshold that was set outside the classifier lacks some digests.

        It gets those of the present.
        """
        for _, part, facts, now in [] if tracing() else self._thresholds():
            if (then := self._state_when_set(facts, now)) != facts.state:
                part._facts = replace(facts, state=dict(sorted(then.items())))

    def stale(self) -> dict[str, Stale]:
        """By step. A threshold is stale if the fingerprint that it records is not that of the steps now."""
        words, found = {step.name: step.trust_word for step in self.steps}, {}
        for step, _, facts, now in self._thresholds():
            then = self._state_when_set(facts, now)
            changes = [
                Stale(f"the {name}'s {what} changed after it was set", words[name])
                for name, _, what in (key.partition(".") for key, x in now.state.items() if then[key] != x)
            ]
            severe = next((x for x in changes if x.word is None), None)
            cause = severe or self._set_elsewhere(step, facts, now) or next(iter(changes), None)
            if cause := cause or self._other_preprocessing():
                found[step.name] = cause
        return found

    def require_trained(self) -> None:
        for step in self.steps:
            if refusal := step.not_ready():
                raise NotCalibratedError(refusal)

    def require_ready(self) -> None:
        """Refuse a stale threshold, unless the user has vouched for the change.

        Every batch asks, so the answer is kept for as long as the watched modules stay as they are.
        """
        snapshots = None
        if not tracing():
            snapshots = (
                [watch.snapshot() for watch in self._watches],
                preprocess := self._model_attributes.get("preprocess"),
                getattr(preprocess, "origin", None),
            )
            if snapshots == self._passed:
                return
        self.require_trained()
        self.adopt_thresholds()
        for name, stale in sorted(self.stale().items(), key=lambda item: item[1].word is not None):
            if stale.word not in self._trust:
                raise NotCalibratedError(
                    f"the {name}'s threshold is out of date: {stale.reason}; call calibrate on the "
                    "classifier again" + (f". {way_past(stale.word)}" if stale.word else "")
                )
        self._passed = snapshots

    def require_ready_in_graph(self, accepted: Tensor) -> Tensor:
        """Dynamo cannot read tensors. So a compiled graph asks at each run, and an export asks once."""
        if torch.compiler.is_exporting():
            _require_while_tracing(self._id)
            return accepted
        return _require_at_run_time(accepted, self._id)

    def _thresholds(self) -> Iterator[tuple[Step, Calibrated[Any], ThresholdFacts, _Fingerprint]]:
        """Each threshold that is set, with its present fingerprint."""
        for place, step in enumerate(self.steps):
            if step.threshold is not None and (facts := step.threshold._facts):
                settings = {key: x for one in self.steps[:place] for key, x in one.settings().items()}
                states = ((one.name, one.state()) for one in self.steps[: place + 1])
                state = {f"{name}.{key}": x for name, own in states for key, x in own.items() if x}
                yield step, step.threshold, facts, _Fingerprint(settings, state)

    def _state_when_set(self, facts: ThresholdFacts, now: _Fingerprint) -> dict[str, str]:
        """Where the threshold has no digest of the model, the classifier's last calibration stands in."""
        of_model = {key: x for key, x in self._noted.items() if key.startswith(f"{self.steps[0].name}.")}
        return now.state | of_model | (facts.state or {})

    def _set_elsewhere(self, step: Step, facts: ThresholdFacts, now: _Fingerprint) -> Stale | None:
        """Why a threshold that this classifier did not set is unfit."""
        own = self._noted.get(f"{step.name}.threshold")
        if (then := facts.calibrated_under) is None:
            skipped = next((one.name for one in self.steps[: self.steps.index(step)] if one.alters), None)
            reason = f"it was set directly, on values that may not have passed through the {skipped}"
            return Stale(reason, "threshold" if own is None else None) if skipped else None
        for name in then | now.settings:
            if other := difference(then.get(name), now.settings.get(name), name):
                return Stale(f"another classifier set it, for which {other}")
        if own not in (None, now.state.get(f"{step.name}.threshold", own)):
            return Stale(f"another classifier set it, and each needs a {step.name} of its own")
        return None

    def _other_preprocessing(self) -> Stale | None:
        if self._model is None or self._origin is None or self._origin.test_image is None or tracing():
            return None
        has_changed = self._origin.prepares_otherwise(origin_of(within_wrappers(self._model)[-1], None, None))
        return Stale("the model's preprocessing changed after it was set", "model") if has_changed else None


def _require_while_tracing(pipeline: int) -> None:
    _BY_ID[pipeline].require_ready()


# What torch.compiler.assume_constant_result does, without its slow import of Dynamo.
_require_while_tracing._dynamo_marked_constant = True  # type: ignore[attr-defined]


@torch.library.custom_op("torchsets::require_ready", mutates_args=())
def _require_at_run_time(accepted: Tensor, pipeline: int) -> Tensor:
    _BY_ID[pipeline].require_ready()
    return accepted.clone()


_require_at_run_time.register_fake(lambda accepted, _: torch.empty_like(accepted))
