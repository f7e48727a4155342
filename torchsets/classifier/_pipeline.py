"""An ordered list of steps: running it, fitting it, and telling which thresholds are out of date."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torchsets._core.chunks import chunk_rows, room_for
from torchsets._core.devices import tracing
from torchsets._core.errors import rows_from
from torchsets._core.modules import device_of, without_autocast
from torchsets._parts.fitted import Calibrated, ThresholdFacts
from torchsets._parts.part import difference, loops
from torchsets.classifier._step import Fingerprint, Step
from torchsets.data._batch import Batch


@dataclass(frozen=True)
class Stale:
    """Why a threshold no longer fits, and the `word` of trust, if any, that lets it predict all the same."""

    reason: str
    word: str | None = None


class Pipeline:
    """It knows no step by name. Rows go to the device of the first step's module, if that has one."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = tuple(steps)
        self.loops = any(loops(step.module) for step in steps)
        self.watches = [step.watch for step in steps if step.watch is not None]
        self._applies = [step.apply for step in steps if step.active]

    def run(self, batch: Batch, needs: Sequence[str]) -> Batch:
        """The rows after all steps, with at least the columns in `needs`. `batch` itself may be changed."""
        return self._in_chunks(batch, self._applies, needs)

    def run_through(self, step: Step, batch: Batch, needs: Sequence[str]) -> Batch:
        """`run`, without the steps after `step`."""
        return self._in_chunks(batch, [*self._applies_before(step), step.apply], needs)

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
        for watch in self.watches:
            watch.forget()
        for _, part, facts, now in self._thresholds():
            part._facts = replace(facts, calibrated_under=now.settings, state=_sorted(now.state))

    def stale(self, noted: Mapping[str, str]) -> dict[str, Stale]:
        """The one rule: a threshold is stale if the fingerprint that it records is not that of the steps now.

        `noted` is the state that this classifier saw at its own last calibration. A digest that a threshold
        lacks is taken from there, or else from how it is now, and is kept from then on.
        """
        words = {step.name: step.trust_word for step in self.steps if step.trust_word}
        found, tolerant = {}, tuple(f"{name}." for name in words)
        inherited = {key: x for key, x in noted.items() if key.startswith(tolerant)}
        for step, part, facts, now in self._thresholds():
            then = now.state | inherited | (facts.state or {})
            if then != facts.state and not tracing():
                part._facts = replace(facts, state=_sorted(then))
            changed = [key for key, x in now.state.items() if then[key] != x]
            if severe := [key for key in changed if not key.startswith(tolerant)]:
                found[step.name] = Stale(_changed(severe[0]))
            elif foreign := self._set_elsewhere(step, facts, now, noted.get(f"{step.name}.threshold")):
                found[step.name] = foreign
            elif changed:
                found[step.name] = Stale(_changed(changed[0]), words[changed[0].partition(".")[0]])
        return found

    def _set_elsewhere(
        self, step: Step, facts: ThresholdFacts, now: Fingerprint, own: str | None
    ) -> Stale | None:
        """Why a threshold that this classifier did not set is unfit. `own` is the digest of its last one."""
        if facts.calibrated_under is None:
            skipped = next((one.name for one in self.steps[: self.steps.index(step)] if one.alters), None)
            reason = f"it was set directly, on values that may not have passed through the {skipped}"
            return Stale(reason, "threshold" if own is None else None) if skipped else None
        if other := _other_setting(facts.calibrated_under, now.settings):
            return Stale(f"another classifier set it, for which {other}")
        if own not in (None, now.state.get(f"{step.name}.threshold", own)):
            return Stale(f"another classifier set it, and each needs a {step.name} of its own")
        return None

    def _thresholds(self) -> Iterator[tuple[Step, Calibrated[Any], ThresholdFacts, Fingerprint]]:
        """Each threshold that is set, with the settings upstream of it, and the state up to its own."""
        for place, step in enumerate(self.steps):
            if step.threshold is not None and (facts := step.threshold._facts):
                fingerprints = [one.fingerprint() for one in self.steps[: place + 1]]
                settings = {key: x for one in fingerprints[:-1] for key, x in one.settings.items()}
                state = {key: x for one in fingerprints for key, x in one.state.items()}
                yield step, step.threshold, facts, Fingerprint(settings, state)

    def _applies_before(self, step: Step) -> list[Callable[[Batch], None]]:
        return [one.apply for one in self.steps[: self.steps.index(step)] if one.active]

    def _in_chunks(
        self, batch: Batch, calls: Sequence[Callable[[Batch], None]], needs: Sequence[str]
    ) -> Batch:
        """A chunk goes through all the calls while it is in the cache."""
        device = device_of(self.steps[0].module)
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


def _changed(key: str) -> str:
    step, _, what = key.partition(".")
    return f"the {step}'s {what} changed after it was set"


def _other_setting(then: Mapping[str, object], now: Mapping[str, object]) -> str | None:
    return next(filter(None, (difference(then.get(x), now.get(x), x) for x in {**then, **now})), None)


def _sorted(state: Mapping[str, str]) -> dict[str, str]:
    """So that equal states are stored as equal bytes."""
    return dict(sorted(state.items()))
