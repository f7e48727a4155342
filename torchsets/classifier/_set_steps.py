"""The links from the model's outputs to the sets, in their order."""

import math
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torchsets._core import checks
from torchsets._core.arithmetic import top_class
from torchsets._core.checks import AT_ONCE
from torchsets._core.errors import RowError
from torchsets._core.modules import evaluating
from torchsets._parts.fingerprints import Watch
from torchsets._parts.fitted import Calibrated, ThresholdFacts
from torchsets._parts.part import Part, call_checked, is_built_in, title
from torchsets._parts.record import TrainingRecord
from torchsets.assessment._summary import Status
from torchsets.calibration import AverageSize, OnlineConformal, Tuned
from torchsets.calibration._conformal import is_by_acceptance
from torchsets.calibration._ranks import rows_needed
from torchsets.calibration._scaling import Scaling
from torchsets.calibration._split import (
    Restriction,
    SplitConformal,
    has_own_calibrate,
    too_many_ruled_out,
    true_scores,
)
from torchsets.classifier._allowed import clear_the_rest
from torchsets.classifier._probe import probe_of
from torchsets.classifier._step import Step, described, groups_of, threshold_status
from torchsets.data._batch import Batch
from torchsets.data._source import Source
from torchsets.results._guarantee import Guarantee
from torchsets.scores import Score
from torchsets.stages._stage import takes
from torchsets.taxonomy._names import Names


class ModelStep(Step):
    """Stands for the model, which the `Source` has run. It gives the outputs at least float32's precision."""

    name = "model"
    trust_word = "model"

    def __init__(self, source: Source) -> None:
        self.source, self.module, self.alters = source, source.model, source.views is not None
        self.watch = None if source.model is None else Watch(source.model, is_model=True)

    def apply(self, batch: Batch) -> None:
        if batch.values.dtype is not torch.float32:
            batch.values = checks.floats("outputs", batch.values)
        if batch.view_logits is not None:
            batch.view_logits = checks.floats("view_logits", batch.view_logits)

    def settings(self) -> dict[str, Any]:
        return {"outputs": self.source.kind.name, "views": described(self.source.views)}

    def state(self) -> dict[str, str | None]:
        return {"weights": self.watch.weights() if self.watch else None}


class ProbeStep(Step):
    """Stands for a probe within the model, so that the rows that it was trained on set no threshold."""

    name, active = "probe", False

    def __init__(self, model: nn.Module | None) -> None:
        super().__init__(None)
        probe = probe_of(model)
        self.record = None if probe is None else probe.record

    def apply(self, batch: Batch) -> None:
        pass

    def status(self) -> Status:
        if self.record is None:
            return Status()
        rows = int(self.record.used.sum())
        return Status((f"Probe: a new last layer, trained on {rows} rows of its own.",), rows=rows)


class ScalingStep(Step):
    """Temperature and priors."""

    name, split_weight, needs = "temperature", 0.25, ("values",)

    def __init__(self, scaling: Scaling, record: TrainingRecord) -> None:
        self.active = self.alters = scaling.setting != 1 or scaling.priors is not None
        super().__init__(scaling if scaling.setting == "fit" else None)
        self.scaling, self.record = scaling, record

    def apply(self, batch: Batch) -> None:
        if self.scaling.temperature != 1 or self.scaling.priors is not None:
            batch.change_logits(lambda logits: self.scaling(logits, batch.checker))

    def takes_rows(self) -> bool:
        return self.scaling.setting == "fit"

    def fit(self, batch: Batch) -> None:
        self.scaling.fit(batch.logits, batch.true_labels)

    def not_ready(self) -> str | None:
        refusal = "the temperature is not fitted; call fit, which fits it and then calibrates"
        return refusal if self.scaling.temperature is None else None

    def settings(self) -> dict[str, Any]:
        names = "temperature", "priors", "model_priors"
        return {name: described(getattr(self.scaling, name)) for name in names}

    def status(self) -> Status:
        if facts := self.scaling._facts:
            line = f"Temperature: {facts.temperature:.4g}, fitted on {facts.rows} rows."
            return Status((line,), rows=facts.rows, temperature=facts.temperature)
        lines = ("Temperature: not fitted yet.",) * self.takes_rows()
        return Status(lines, temperature=self.scaling.temperature)


class ProbabilityStep(Step):
    """The softmax or sigmoid. If a temperature came before it, the logits `may_overflow`."""

    name = "probabilities"

    def __init__(self, may_overflow: bool) -> None:
        super().__init__(None)
        self.may_overflow = may_overflow

    def apply(self, batch: Batch) -> None:
        values, kind = batch.values, batch.kind
        batch.probs = values if kind.field == "probs" else kind.probs(values, batch.room.get("probs"))
        if self.may_overflow:
            # A softmax spreads NaN over the whole row.
            witness = batch.probs.sum(1) if kind.multilabel else batch.probs[:, 0]
            if (row := batch.checker.nan_row(witness)) is not None:
                raise RowError(
                    row, "row {row} holds NaN, or overflows under the temperature; mend or drop it"
                )


class TopClassStep(Step):
    """Where the selector comes before the sets, the top class stands in for them until the rule has run."""

    name = "top class"

    def apply(self, batch: Batch) -> None:
        batch.mask = top_class(batch.probs)


class OwnThreshold(Calibrated[ThresholdFacts]):
    """Holds the facts of a user's rule that states guarantees, so that they too can be found out of date."""


class RuleStep(Step):
    """Makes the sets."""

    name, split_weight = "rule", 1.0

    def __init__(self, rule: nn.Module, has_selector: bool, is_restricted: bool = False) -> None:
        super().__init__(rule)
        self.rule: Any = rule
        self.follows_selector = is_by_acceptance(rule)
        self.has_selector = has_selector and not self.follows_selector
        self.is_restricted = is_restricted
        is_plain_part = isinstance(rule, Part) and not isinstance(rule, Score)
        self.is_trusted = is_plain_part and all(map(is_built_in, rule.modules()))
        if isinstance(rule, Calibrated):
            self.threshold = rule
        elif self.takes_rows() and hasattr(rule, "guarantees"):
            self.threshold = OwnThreshold()
        self.alters, self.needs_labels = self.takes_rows(), not isinstance(rule, AverageSize)
        self.has_target = self.takes_rows() and self.needs_labels

    @property
    def streams(self) -> bool:  # type: ignore[override]
        return has_own_calibrate(self.rule) and not isinstance(self.rule.score, Tuned)

    @property
    def needs(self) -> tuple[str, ...]:  # type: ignore[override]
        return "true_scores" if self.streams else "probs", "ruled_out", "accepted"

    def apply(self, batch: Batch) -> None:
        rule, probs = self.rule, batch.probs
        if self.is_trusted:
            batch.mask = rule._call_checked(probs, batch.checker, self._values(batch))
        else:
            with evaluating(rule):
                mask = call_checked(rule, probs, batch.checker, self._values(batch))
            batch.mask = checks.mask(
                mask, probs, f"the result of the rule {type(rule).__name__}", batch.checker
            )
        if batch.allowed is not None:
            clear_the_rest(rule, batch, batch.allowed)

    def takes_rows(self) -> bool:
        return hasattr(self.rule, "calibrate")

    def fewest_rows(self, batch: Batch) -> int:
        if not isinstance(rule := self.rule, SplitConformal):
            return 0
        rows = rows_needed(rule.alpha, getattr(rule, "delta", None)) / (1 - rule.tuning * rule._learns())
        return math.ceil(rows * (2 if self.follows_selector else groups_of(rule, batch)))

    def _values(self, batch: Batch) -> dict[str, Tensor]:
        """The values per row that the rule takes."""
        return {"accepted": batch.accepted} if self.follows_selector else batch.values_for(self.rule)

    def prepare(self, batch: Batch) -> None:
        if self.streams:
            self.rule._checked_values(batch.probs, self._values(batch), batch.checker)
            with nullcontext() if self.is_trusted else evaluating(self.rule):
                batch.true_scores = true_scores(self.rule.score, batch.probs, batch.true_labels)

    def fit(self, batch: Batch) -> None:
        rule, values = self.rule, self._values(batch)
        only = Restriction(batch.ruled_out, batch.allowed_labels)
        if self.streams:
            values = dict(rule._checked_values(batch.true_scores, values, AT_ONCE))
            rule._calibrate_on_scores(batch.true_scores, batch.true_labels, batch.class_count, values, only)
            return
        with evaluating(rule):
            if has_own_calibrate(rule):
                rule._calibrate(
                    batch.probs, batch.true_labels, rule._checked_values(batch.probs, values, AT_ONCE), only
                )
                return
            rule.calibrate(batch.probs, batch.labels, **values)
            if isinstance(self.threshold, OwnThreshold):
                self.threshold._facts = ThresholdFacts(rows=len(batch))
            if (ruled_out := batch.ruled_out) is not None and ruled_out.any():
                # Such a rule cannot be told. It is still right if it has counted each of them as a miss.
                if ruled_out.ndim == 1:
                    ruled_out = F.one_hot(batch.true_labels, batch.class_count).bool() & ruled_out[:, None]
                if (rule(batch.probs, **values).bool() & ruled_out).any():
                    raise too_many_ruled_out(ruled_out.any(0).nonzero()[:, 0].tolist())

    @cached_property
    def description(self) -> Any:
        return described(self.rule)

    def settings(self) -> dict[str, Any]:
        return {"rule": self.description}

    def status(self) -> Status:
        heading = f"Rule: {title(self.rule)}."
        if self.threshold is None:
            return Status((heading, "  No coverage is guaranteed."))
        caveats = ["No coverage is guaranteed."] * (not self.has_target)
        if self.has_selector and self.has_target:
            caveats.append("That covers all rows, and does not carry over to the accepted ones.")
        if self.is_restricted and isinstance(self.rule, OnlineConformal):
            caveats.append("That holds only while every true class is allowed.")
        return threshold_status(heading, self.threshold, *caveats)

    def threshold_count(self) -> int:
        threshold = getattr(self.rule, "threshold", None)
        count = len(threshold.unique()) if isinstance(threshold, Tensor) else 1
        return 0 if isinstance(self.rule, OnlineConformal) else count

    def guarantees(self, classes: Names | None) -> list[Guarantee]:
        if not hasattr(self.rule, "guarantees"):
            return []
        found = self.rule.guarantees(**{"classes": classes} if takes(self.rule.guarantees, "classes") else {})
        if not isinstance(found, list) or not all(isinstance(x, Guarantee) for x in found):
            raise TypeError(
                f"{type(self.rule).__name__}.guarantees must return a list of Guarantee, got {found!r:.80}"
            )
        return found
