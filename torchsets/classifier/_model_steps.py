"""The steps that improve the model's logits, and the one that stands for the choice of `auto`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torchsets._core import checks
from torchsets._core.errors import RowError
from torchsets._core.modules import device_of, evaluating, training
from torchsets._parts.fitted import Facts, Fitted
from torchsets._parts.part import digest, is_built_in, title
from torchsets._parts.record import TrainingRecord
from torchsets.assessment._summary import Status
from torchsets.classifier._step import Step, described, layers_digest
from torchsets.data._batch import Batch
from torchsets.data._kinds import Kind
from torchsets.data._source import Source
from torchsets.stages import Affine, Stage
from torchsets.stages._stage import StageFacts, learns, numbers_of, takes


def stages_setting(stages: Any, kind: Kind) -> tuple[Stage, ...] | None:
    """`SetClassifier(stages=…)`, checked."""
    if stages is None:
        return None
    if not (isinstance(stages, Sequence) and all(isinstance(stage, Stage) for stage in stages)):
        raise TypeError(
            f"stages must be a list of stages.Stage, such as [stages.Stacked()]; got {stages!r:.80}"
        )
    if len(set(stages)) < len(stages):
        raise ValueError("stages holds one object twice; build a stage for each place")
    if kind.multilabel and (own := next(filter(is_built_in, stages), None)) is not None:
        raise ValueError(f"{title(own)} is for one true class a row; leave it out with multi-label outputs")
    return tuple(stages) or None


class StageStep(Step):
    """The stage at a `place` from 0. `start` holds the state from which every fit begins."""

    split_weight, alters = 4.0, True
    record: TrainingRecord

    def __init__(self, stage: Stage, place: int, start: Mapping[str, Tensor], source: Source) -> None:
        super().__init__(stage)
        self.name = f"stage {place + 1}" if place else "stage"
        self.stage, self.start, self.record = stage, start, stage._record
        self.source = source
        self.takes_views = takes(stage.forward, "view_logits")
        self.needs = ("values",) if type(stage) is Affine else ("values", "features", "view_logits")

    def apply(self, batch: Batch) -> None:
        own = batch if is_built_in(self.stage) else batch.to(device_of(self.stage))
        more = {"view_logits": own.view_logits} if self.takes_views else {}
        with evaluating(self.stage):
            found = self.stage(*self._inputs(own), **more)
        if not isinstance(found, Tensor) or found.shape != batch.values.shape:
            got = list(found.shape) if isinstance(found, Tensor) else f"a {type(found).__name__}"
            raise ValueError(f"{title(self.stage)} must return logits {list(batch.values.shape)}, got {got}")
        batch.values, batch.kind = found.to(batch.values), Kind("logits", batch.kind.multilabel)
        top = batch.values.amax(1)
        if (row := batch.checker.nan_row(top if batch.kind.multilabel else top - top)) is not None:
            raise RowError(row, f"{type(self.stage).__name__} made NaN or infinite logits of row {{row}}")

    def takes_rows(self) -> bool:
        return learns(self.stage)

    def fit(self, batch: Batch) -> None:
        stage, record = self.stage, self.record
        dealt, earlier = (record.labels, record.prints, record.used), stage._facts
        known = {
            name: x
            for name, x in numbers_of(stage).items()
            if name not in ((earlier and earlier.numbers) or ())
        }
        if self.start:  # Weights from an earlier fit may have seen rows that now set a threshold.
            stage.load_state_dict(self.start, strict=False)
        with training(batch.values.device, 0):
            batch = batch.with_columns(
                {name: x.clone() if x.is_inference() else x for name, x in batch.columns().items()}
            )
            logits, features = self._inputs(batch)
            more = {name: getattr(batch, name) for name in ("view_logits", "units") if takes(stage.fit, name)}
            stage.to(logits.device).fit(logits, batch.true_labels, features, **more)
        stage.zero_grad()
        record.note_rows(*dealt)
        words = facts.words if (facts := stage._facts) else ""
        numbers = {name: x for name, x in numbers_of(stage).items() if x != known.get(name)} or None
        stage._facts = StageFacts(rows=len(batch), classes=batch.class_count, words=words, numbers=numbers)

    def not_ready(self) -> str | None:
        is_ready = self.stage._facts or not self.takes_rows()
        return (
            None
            if is_ready
            else f"the {self.name} is not fitted; call fit, which fits it and then calibrates"
        )

    def settings(self) -> dict[str, Any]:
        return {self.name: described(self.stage)}

    def state(self) -> dict[str, str | None]:
        layers = layers_digest(self.source) if "features" in self.needs else None
        numbers = (facts := self.stage._facts) and facts.numbers
        return {"features": layers, "numbers": digest(numbers) if numbers else None} | super().state()

    def status(self) -> Status:
        heading = f"{self.name.capitalize()}: {title(self.stage)}."
        if not (facts := self.stage._facts):
            return Status((heading, *["  Not fitted yet."] * self.takes_rows()))
        return Status((heading, f"  Fitted on {facts.rows} rows. {facts.words}".rstrip()), rows=facts.rows)

    def _inputs(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """The user's own stage gets copies, since it may write into them."""
        features = None if batch.features is None else checks.floats("features", batch.features)
        if is_built_in(self.stage):
            return batch.logits, features
        return batch.logits.clone(), None if features is None else features.clone()


@dataclass(frozen=True, kw_only=True)
class ChoiceFacts(Facts):
    """`lines` are for the summary."""

    rows: int
    lines: list[str]


class Choice(Fitted[ChoiceFacts]):
    _facts_type = ChoiceFacts

    def __init__(self, facts: ChoiceFacts | None = None) -> None:
        super().__init__()
        self.record, self._facts = TrainingRecord(), facts


class ChoiceStep(Step):
    """Keeps the rows that compared the candidates from every threshold."""

    name, active = "choice", False

    def __init__(self, choice: Choice | None) -> None:
        super().__init__(None)
        self.choice, self.record = choice, None if choice is None else choice.record

    def apply(self, batch: Batch) -> None:
        pass

    def status(self) -> Status:
        facts = None if self.choice is None else self.choice._facts
        return Status() if facts is None else Status(tuple(facts.lines), rows=facts.rows)
