"""A source and a pipeline together: the door for rows, and what a calibration leaves behind."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchsets._core import checks
from torchsets._core.checks import AT_ONCE, NEVER, Checker, Deferred
from torchsets._core.errors import NotCalibratedError, way_past
from torchsets._core.grouping import Array, Weighting
from torchsets._parts.fingerprints import threshold_digest
from torchsets._parts.fitted import Facts, remembered
from torchsets.assessment import _drift, _verdict
from torchsets.assessment._evaluation import Evaluation, evaluation_of, model_figures
from torchsets.assessment._summary import Summary, summarize
from torchsets.classifier._allowed import ALLOWED, AllowedStep
from torchsets.classifier._copies import Marks, mark_columns
from torchsets.classifier._pipeline import Pipeline
from torchsets.classifier._readiness import Readiness
from torchsets.classifier._screening import Identity, Screening, SeenRows
from torchsets.classifier._selection_steps import LossStep
from torchsets.classifier._step import Step
from torchsets.data import Outputs
from torchsets.data._batch import Batch
from torchsets.data._forms import LISTS, TOP_CLASS, require_same_form
from torchsets.data._kinds import Kind
from torchsets.data._origin import Origin, named_origin, origin_of
from torchsets.data._outputs import as_lists, in_the_order_of, outputs_from, values_of
from torchsets.data._roles import Given
from torchsets.data._source import Source
from torchsets.data._tables import is_frame
from torchsets.results._prediction import Prediction
from torchsets.rewards import TopK
from torchsets.taxonomy._names import Names, as_names, check_order, first_fitting

Data = Outputs | Iterable[Any]

_PREDICTED = ("mask", "probs", "uncertainty", "accepted", "unknown")


@dataclass(frozen=True, kw_only=True)
class ChainFacts(Facts):
    """What the classifier's last calibration was for.

    Attributes:
        names: of the classes, if the rows had any.
        weights: a digest of the model's.
        thresholds: a digest of each, by its step.
        classes, per_row: how many classes the rows had, and which values per row, if anything was fitted on
            them.
        profile: of a sample of those rows.
        origin: the model that the rows came from, if they said so.
        finds_channels: False in older files, whose features were pooled along fixed axes.
        copies: how many rows were left out, as copies of others.
        seen: `SeenRows` as JSON.
        form: of the rows' scores, as in `Outputs`.
    """

    names: Names | None
    weights: str | None
    thresholds: dict[str, str | None] | None = None
    classes: int | None = None
    per_row: list[str] | None = None
    profile: _drift.Profile | None = None
    origin: Origin | None = None
    finds_channels: bool = False
    copies: int = 0
    seen: dict[str, Any] | None = None
    form: str | None = None

    def to_json(self) -> dict[str, Any]:
        return {key: x.to_json() if isinstance(x, Facts) else x for key, x in super().to_json().items()}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        profile = _drift.Profile.from_json(record["profile"]) if "profile" in record else None
        origin = Origin.from_json(record["origin"]) if "origin" in record else None
        names = as_names(record.get("names"))
        return super().from_json({**record, "names": names, "profile": profile, "origin": origin})


class Chain:
    """All that a `SetClassifier` does. It is derived from its settings and `facts`, and never stored."""

    def __init__(self, source: Source, steps: list[Step], facts: ChainFacts | None) -> None:
        self.source, self.pipeline = source, Pipeline(steps)
        self._reads = {name for step in steps if step.active for name in step.needs}
        self._deciders = [step for step in steps if step.split_weight and step.record is None]
        self.loss_step = next(step for step in steps if isinstance(step, LossStep))
        self._allowed_step = next(step for step in steps if isinstance(step, AllowedStep))
        self.set_facts(facts)

    def set_facts(self, facts: ChainFacts | None) -> None:
        self.facts, noted = facts, {}
        if facts is not None:
            noted = {f"{name}.threshold": x for name, x in (facts.thresholds or {}).items()}
            noted["model.weights"] = facts.weights
        noted_origin = facts.origin if facts else None
        self.readiness = Readiness(
            self.pipeline, {key: x for key, x in noted.items() if x}, self.source, noted_origin
        )
        if self.source.features is not None:
            features = replace(
                self.source.features, fixed_axes=facts is not None and not facts.finds_channels
            )
            self.source = replace(self.source, features=features)

    def summary(self) -> Summary:
        stale = {name: found.reason for name, found in self.readiness.stale().items()}
        statuses = {step.name: step.status(stale.get(step.name)) for step in self.pipeline.steps}
        origin = (self.facts and self.facts.origin) or named_origin(self.source.model)
        return summarize(
            statuses, self.facts.copies if self.facts else 0, self.source.trust, self._held_rows(), origin
        )

    def _held_rows(self) -> dict[str, list[Tensor]]:
        """For each step that remembers rows, their outputs or features, [rows, width]."""
        parts = {
            step.name: step.module.modules() for step in self.pipeline.steps[1:] if step.module is not None
        }
        held = {
            name: [x for part in own if (x := remembered(part)) is not None] for name, own in parts.items()
        }
        return {name: tensors for name, tensors in held.items() if tensors}

    def predict(self, x: Any, per_row: Mapping[str, Any], check_values: bool) -> Prediction:
        in_graph = torch.compiler.is_dynamo_compiling()
        if not in_graph:
            self.readiness.require()
        # A solver that loops waits for the device anyway, and must never see NaN.
        checker = NEVER if not check_values else AT_ONCE if self.pipeline.loops or in_graph else Deferred()
        batch = self._predicted(x, per_row, checker)
        if isinstance(checker, Deferred) and checker.found_any():
            batch = self._predicted(x, per_row, AT_ONCE)  # Once more, to name the row.
        if in_graph:
            batch.accepted = self.readiness.require_in_graph(batch.accepted)
        return self.prediction(batch)

    def _predicted(self, x: Any, per_row: Mapping[str, Any], checker: Checker) -> Batch:
        x = self.as_outputs(x)
        stored = isinstance(x, Outputs)
        batch = self._batch_of(x) if stored else self.source.run(x, checker)
        batch.checker = checker
        self._admit(batch, per_row, sniff=stored)
        self._require_as_calibrated(batch, stored)
        batch.labels = batch.units = None
        return self.pipeline.run(batch, _PREDICTED)

    def prediction(self, batch: Batch) -> Prediction:
        return Prediction(
            batch.mask, batch.probs, batch.uncertainty, batch.accepted, batch.names, batch.unknown
        )

    def names(self, count: int, own: Names | None = None) -> Names | None:
        """Of `count` classes. `own` are those that some rows came with."""
        return first_fitting(
            count, *self.source.names.values(), own, self.facts.names if self.facts else None
        )

    def measured(self, data: Data, labels: bool | None) -> Batch:
        """The rows after all steps. `labels` is True to require them, False to ignore them, or None."""
        self.readiness.require()
        outputs = self.outputs_of(data)
        batch = self.rows(outputs, bool(labels))
        self._require_as_calibrated(batch)
        if labels is False:
            batch.labels = None
        if batch.labels is not None:
            self._screen_test_rows(batch, outputs)
        batch.model_figures = None if batch.form == TOP_CLASS else model_figures(batch)
        return self.pipeline.run(
            batch, (*_PREDICTED, "risk", "losses", "labels", "units", "copies", "allowed", "model_figures")
        )

    def _screen_test_rows(self, batch: Batch, outputs: Outputs) -> None:
        """Copies stay, as the rows of one unit. What would make a good verdict false is noted, or refused."""
        screening = self.screening(batch, outputs)
        screening.require_independent_rows()
        screening.require_true_labels()
        if screening.copies:
            batch.copies = torch.from_numpy(screening.groups)
            batch.units = batch.copies if screening.units is None else screening.units
        batch.misnumbering = screening.misnumbering()
        seen = self.facts and self.facts.seen
        batch.is_reused = bool(seen and SeenRows.from_json(seen).recur_in(screening.marks))

    def weighting(self, batch: Batch) -> Weighting:
        facts = (step.threshold._facts for step in self.pipeline.steps if step.threshold is not None)
        return Weighting(
            len(batch), batch.units if any(one and one.by_unit for one in facts) else batch.copies
        )

    def evaluation(self, batch: Batch, rule: nn.Module) -> Evaluation:
        """Of labelled rows that were `measured`. A promise that is out of date is tested all the same."""
        weighting, stale = self.weighting(batch), self.readiness.stale()
        claims = [
            replace(claim, words=f"(Out of date.) {claim.words}", guaranteed=False)
            if step.name in stale
            else claim
            for step in self.pipeline.steps
            for claim in step.claims(batch, weighting)
        ]
        claims = [replace(claim, reused=True) for claim in claims] if batch.is_reused else claims
        found = evaluation_of(batch, weighting, self.summary(), rule, claims)
        if batch.misnumbering:
            if not (broken := [x for x in found.promises if x["verdict"] == _verdict.BROKEN]):
                raise ValueError(batch.misnumbering)
            for promise in broken:
                promise["why"] += f" Also, {batch.misnumbering}."
        return found

    def drift(self, batch: Batch) -> _drift.Drift:
        return _drift.compare(_drift.profile_of(batch, []), self.profile(), self.summary(), batch.names)

    def profile(self) -> _drift.Profile:
        """That of the calibration rows."""
        if not (self.facts and self.facts.profile) or self.facts.profile.under != self.thresholds():
            raise NotCalibratedError(
                "the set sizes of the calibration rows are not known for these thresholds; call calibrate on "
                "the classifier"
            )
        return self.facts.profile

    def thresholds(self) -> list[str | None]:
        return [threshold_digest(step.module) for step in self._deciders]

    def measure_profile(self, batch: Batch, is_fresh: bool) -> _drift.Profile:
        """Of rows before any step, of which no part was trained on any if they are fresh.

        What follows the last decision is not computed.
        """
        last = [step for step in self._deciders if step.active][-1]
        batch.labels, batch.accepted = None, torch.ones(len(batch), dtype=torch.bool, device="cpu")
        batch = self.pipeline.run_through(last, batch, (*_PREDICTED, "units"))
        if batch.unknown is not None:
            batch.accepted = batch.accepted.to(batch.unknown.device) & ~batch.unknown
        profile = _drift.profile_of(batch, self.thresholds())
        return _drift.with_reference(profile, batch) if is_fresh else profile

    def losses(self, prediction: Prediction, labels: Tensor, per_row: Mapping[str, Tensor]) -> Tensor:
        """Those [B] that the selector controls, of a prediction that was made earlier."""
        step = self.loss_step
        own = {name: x for name, x in per_row.items() if name in getattr(step.setting, "per_row", ())}
        values = step.loss.checked_values(prediction.probs, own, AT_ONCE)
        return step.loss.observed(prediction.mask, prediction.probs, labels, values)

    def learners(self, train: bool) -> list[Step]:
        """The steps that `fit` changes or, unless they `train`, those that `calibrate` does."""
        return [step for step in self.pipeline.steps if step.takes_rows() and (train or step.record is None)]

    # The door

    def as_outputs(self, x: Any) -> Any:
        """A DataFrame as `Outputs`, if it is not for a model; and those of a table in the classes' order."""
        if isinstance(x, Outputs):
            return in_the_order_of(x, self._known_names(values_of(x).shape[1]))
        if self.source.model is None and is_frame(x):
            return outputs_from(
                x, Given(classes=self._known_names(0), kind=self.source.kind, trust=self.source.trust)
            )
        return x

    def _known_names(self, count: int) -> Names | None:
        """Best those of `count` classes. A table may have more columns, or list fewer classes."""
        return (
            self.names(count) or self.source.names["`classes`"] or (self.facts.names if self.facts else None)
        )

    def outputs_of(self, data: Data) -> Outputs:
        data = self.as_outputs(data)
        return data if isinstance(data, Outputs) else self.source.collect(data)

    def marks(self, batch: Batch, features: Tensor | None) -> dict[str, Tensor]:
        """The `Marks` of admitted rows as columns. Their `features` count even if no step reads them."""
        return mark_columns(batch, features, self._allowed_step.mask_for(batch))

    def screening(self, batch: Batch, outputs: Outputs) -> Screening:
        """Of the `rows` of `outputs`."""
        marks = Marks.take_from(self.marks(batch, outputs.features))
        return Screening(marks, Identity.of(outputs), batch, batch.units, self.source.trust)

    def copies_in(self, outputs: Outputs) -> Array | None:
        """A number [n] that a row shares with its copies, whatever their ids and labels; None without any."""
        batch = Batch.of(outputs)
        batch.labels = None
        marks = Marks.take_from(mark_columns(batch, outputs.features))
        found = Screening(marks, Identity(outputs.copies), batch, batch.units, self.source.trust)
        return found.groups if found.copies else None

    def rows(self, outputs: Outputs, labelled: bool, sniff: bool = True) -> Batch:
        batch = self._batch_of(outputs)
        self._admit(batch, {}, sniff)
        checks.some_rows("data", len(batch))
        if batch.labels is not None:
            batch.labels = batch.kind.labels(batch.labels, batch.values)
        elif labelled:
            raise ValueError(
                "data has no labels; give batches (x, y), mappings with 'labels', or Outputs(labels=…)"
            )
        return batch

    def _batch_of(self, outputs: Outputs) -> Batch:
        outputs = self.as_outputs(outputs)
        if outputs.form == TOP_CLASS and self.facts and self.facts.form == LISTS:
            outputs = as_lists(outputs)  # Each of these lists just happens to have one class.
        batch = Batch.of(outputs)
        batch.form = outputs.form
        if batch.form == TOP_CLASS and not self._reads_top_class():
            raise ValueError(
                "these rows have only the top class and its confidence, and sets, stages and heads need the "
                "scores of the other classes too. Save those, or certify the top class alone, with fit "
                "--risk and no --alpha: ts.auto(None, rows, risk=…)"
            )
        if outputs._is_one_hot and self.source.kind.multilabel and batch.labels is not None:
            batch.labels = nn.functional.one_hot(batch.labels, batch.class_count).bool()
            batch.kind = Kind(batch.kind.field, True)
        return batch

    def _reads_top_class(self) -> bool:
        """Whether each answer and decision depends on nothing but the top class and its probability."""
        active = {step.name: step.module for step in self.pipeline.steps if step.active}
        is_top_1 = type(rule := active["rule"]) is TopK and rule.k == 1
        is_plain = self.loss_step.is_rule or isinstance(self.loss_step.setting, str)
        others = active.keys() - {"model", "allowed classes", "probabilities", "rule", "loss", "selector"}
        return is_top_1 and is_plain and not others and self._allowed_step.setting is None

    def _admit(self, batch: Batch, per_row: Mapping[str, Any], sniff: bool) -> None:
        """Refuse outputs that this classifier would not have made, and drop what it does not read."""
        source, kind = self.source, batch.kind
        if kind is not source.kind:
            # Without labels, nothing need have said that outputs are multi-label.
            multilabel = kind.multilabel or (source.kind.multilabel and batch.labels is None)
            source.kind.check_outputs(Kind(kind.field, multilabel))
            batch.kind = source.kind
        views, own = 0 if batch.view_logits is None else batch.view_logits.shape[1], source.view_names
        if views != len(own or ()) or batch.views not in (None, own):
            found = f"{views} views" if views != len(own or ()) else f"the views {batch.views}"
            raise ValueError(
                f"the outputs have {found}, but the classifier has {len(own or ())}: {own or 'none'}; "
                "collect them with the views that will be used for prediction"
            )
        if "features" in self._reads and source.features is not None and batch.features is None:
            raise ValueError(
                f"the classifier reads features={source.features.layers!r}, but the outputs have none; "
                "collect them with this classifier, or give Outputs(features=…)"
            )
        if (classes := source.names["`classes`"]) is not None:
            checks.same_classes(batch.class_count, len(classes), "the list of class names")
        if batch.classes is not None:
            check_order({**source.names, "the outputs": batch.classes})
        batch.names = self.names(batch.class_count, batch.classes)
        if sniff and "logits" not in source.trust:
            source.kind.refuse_probabilities(batch.values, batch.checker)
        if per_row or batch.per_row:
            given = {name: x for name, x in {**batch.per_row, **per_row}.items() if x is not None}
            batch.per_row = {
                name: checks.per_row(name, given[name], batch.values)
                for name in source.per_row
                if name in given
            }
        if "features" not in self._reads or (source.model is not None and source.features is None):
            batch.features = None
        if "view_logits" not in self._reads:
            batch.view_logits = None

    def _require_as_calibrated(self, batch: Batch, is_stored: bool = True) -> None:
        facts = self.facts
        if batch.origin is not None and self.has_thresholds():
            self.require_same_model(batch.origin, self.calibrated_origin())
        if facts is None or facts.classes is None:
            return
        checks.same_classes(batch.class_count, facts.classes, "the calibration")
        if batch.form != facts.form and is_stored and "model" not in self.source.trust:
            require_same_form(batch.form, facts.form, batch.values, self._reads_top_class())
        if batch.classes is not None:
            check_order({"the calibration": facts.names, "the outputs": batch.classes})
        if (given := sorted(batch.per_row)) == facts.per_row:
            return
        if [name for name in given if name != ALLOWED] != facts.per_row:
            raise ValueError(
                f"the calibration had the values per row {facts.per_row}, but these rows have {given}; give "
                "the same ones, or calibrate again"
            )
        if "allowed" not in self.source.trust and self.makes_promises():
            raise ValueError(
                "the calibration rows had no allowed=, and ruling classes out afterwards would make its "
                'guarantees false; calibrate with Outputs(per_row={"allowed": mask}), or with '
                f"SetClassifier(allowed=…) (fit --allowed). {way_past('allowed')}"
            )

    def has_thresholds(self) -> bool:
        return any(step.threshold is not None for step in self.pipeline.steps)

    def makes_promises(self) -> bool:
        return any(step.promises for step in self.pipeline.steps)

    def require_same_model(self, found: Origin | None, expected: Origin | None) -> None:
        if found is not None and found.differs_from(expected) and "model" not in self.source.trust:
            raise ValueError(
                "these outputs come from another model or preprocessing than the classifier's, so "
                "its guarantees would be false; collect them with its model, or calibrate anew. "
                f"{way_past('model')}"
            )

    def calibrated_origin(self) -> Origin | None:
        """That of the outputs which the thresholds are for."""
        facts = self.facts
        if facts and (facts.origin or facts.weights):
            return facts.origin or Origin(weights=facts.weights)
        return self.origin()

    def origin(self) -> Origin | None:
        """That of the outputs which the model gives now."""
        model, features = self.source.model, self.source.features
        return None if model is None else origin_of(model, self.model_weights(), features and features.layers)

    def model_weights(self) -> str | None:
        return self.pipeline.steps[0].state()["weights"]
