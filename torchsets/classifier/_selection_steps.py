"""The steps that decide whether a row is accepted: the loss, the head, the selector, and unknown rows."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from torchsets import rewards, scores
from torchsets._core import checks
from torchsets._core.errors import RowError
from torchsets._core.modules import device_of, evaluating, is_trainable, without_autocast
from torchsets._parts.part import call_checked, is_built_in, title
from torchsets._parts.record import TrainingRecord
from torchsets.assessment._summary import Status
from torchsets.calibration import OnlineConformal, _ranks
from torchsets.calibration._split import SplitConformal
from torchsets.calibration._weighted import WeightedConformal
from torchsets.classifier._step import Step, described, groups_of, layers_digest, threshold_status
from torchsets.data._batch import Batch
from torchsets.data._source import Source
from torchsets.heads import Head, PlugIn
from torchsets.results._guarantee import Guarantee
from torchsets.rewards import TopK
from torchsets.rewards._flat import Flat
from torchsets.selection import Evidence, Selector, SeleTrainer, _certificate
from torchsets.selection._losses import AnswerError, Loss, LossSetting, loss_of
from torchsets.selection._selector import (
    Classes,
    check_losses,
    is_by_class,
    largest_risk,
    needs_rows,
    warn_if_never_worth_it,
)
from torchsets.selection._trainer import note_result
from torchsets.selection._unknown import Unknown
from torchsets.taxonomy._names import Names


class LossStep(Step):
    """The plug-in risk, which is the uncertainty until a head replaces it; and with labels, the losses.

    `is_plain` says that no earlier step flags or declines rows, so that the sets and probabilities are all
    that it reads.
    """

    name = "loss"

    def __init__(self, loss: Loss, setting: LossSetting, rule: nn.Module, is_plain: bool) -> None:
        super().__init__(None if setting is rule or isinstance(setting, str) else setting)
        self.loss, self.setting, self.is_rule = loss, setting, setting is rule
        self.can_wait = is_plain and loss.failure is not None  # Only a sum of probabilities.

    def judged(self, batch: Batch) -> Tensor:
        """The sets that have the loss. A reward judges its own answers before they are cleared: to `Reject`,
        all allowed classes must stand for all classes."""
        return batch.answers if self.is_rule and batch.answers is not None else batch.mask

    def apply(self, batch: Batch) -> None:
        mask, probs = self.judged(batch), batch.probs
        values = self.loss.checked_values(probs, batch.values_for(self.setting), batch.checker)
        risk = self.loss.expected(mask, probs, values)
        batch.risk = batch.uncertainty = risk = risk if risk.dtype == probs.dtype else risk.to(probs)
        batch.accepted = risk == risk  # False for NaN, which only a row that is not checked can keep.
        if batch.unknown is not None:
            batch.accepted = batch.accepted & ~batch.unknown
        if batch.answered is not None:
            batch.accepted = batch.accepted & batch.answered
        if (row := batch.checker.nan_row(risk)) is not None:
            raise RowError(
                row,
                "row {row} has a plug-in risk of NaN; mend a reward that is NaN for its set",
            )
        if batch.labels is not None:
            if batch.ruled_out is not None:  # A true class that was cleared is no hit.
                mask = torch.where(batch.ruled_out.view(len(mask), -1).any(1, keepdim=True), batch.mask, mask)
            losses = self.loss.observed(mask, probs, batch.labels, values)
            batch.losses = checks.finite("the loss", losses.to(probs))

    def settings(self) -> dict[str, Any]:
        return {"loss": described(self.setting)}

    def status(self) -> Status:
        return Status((f"Loss: {self.loss.words}.",), loss=self.loss.words)


class HeadStep(Step):
    """`start` holds the weights from which every training begins."""

    name, split_weight = "head", 4.0
    needs = ("values", "probs", "mask", "risk", "losses", "features", "view_logits")
    record: TrainingRecord

    def __init__(
        self,
        head: nn.Module | None,
        record: TrainingRecord,
        start: Mapping[str, Tensor],
        trainer: SeleTrainer,
        source: Source,
        before_sets: bool,
    ) -> None:
        super().__init__(head)
        self.head: Any = head
        self.record, self.start, self.trainer, self.source = record, start, trainer, source
        self.active = self.alters = head is not None
        self.may_misread = before_sets and head is not None and not is_built_in(head)

    def apply(self, batch: Batch) -> None:
        if (training := self.record._facts) and not training.kept:
            return
        device = device_of(self.head) or batch.risk.device
        with without_autocast(device), evaluating(self.head):
            uncertainty = self.head(evidence := evidence_of(batch).to(device))
            if self.may_misread and batch.labels is not None:
                _require_blind_to_sets(self.head, evidence, uncertainty)
        uncertainty = checks.uncertainty(uncertainty, batch.risk.shape[0], batch.checker)
        batch.uncertainty = uncertainty.to(batch.risk.device)

    def takes_rows(self) -> bool:
        return self.head is not None and is_trainable(self.head)

    def fit(self, batch: Batch) -> None:
        # Weights from an earlier fit may have seen rows that now set a threshold.
        self.head.load_state_dict(self.start, strict=False)
        labels = None if batch.kind.multilabel else batch.labels
        result = self.trainer.fit(
            self.head, evidence_of(batch), batch.losses, labels=labels, units=batch.units
        )
        note_result(self.record, self.head, result)

    def not_ready(self) -> str | None:
        if self.record._facts or not self.takes_rows():
            return None
        return (
            "the head is not trained; call fit, which trains it and then calibrates. For a head that was "
            "trained elsewhere, call head.requires_grad_(False)"
        )

    def settings(self) -> dict[str, Any]:
        return {"head": described(self.head)}

    def state(self) -> dict[str, str | None]:
        training, layers = self.record._facts, None if self.head is None else layers_digest(self.source)
        return {"training": training.digest if training else None, "features": layers} | super().state()

    def status(self) -> Status:
        name = "none, so the uncertainty is the plug-in risk" if self.head is None else title(self.head)
        heading = f"Head: {name}."
        if not (training := self.record._facts):
            return Status((heading, *["  Not trained yet."] * self.takes_rows()))
        verdict = (
            "The head was kept" if training.kept else "It was not clearly better, so the baseline was kept"
        )
        measure = "validation AURC" if training.folds == 1 else "cross-validation AURC"
        line = (
            f"  Trained on {training.rows} rows. {verdict}: {measure} {training.aurc:.2%}, against "
            f"{training.baseline_aurc:.2%} for the plug-in risk."
        )
        return Status((heading, line), rows=training.rows, head_kept=training.kept)


class SelectorStep(Step):
    """Accepts or rejects each row.

    `is_restricted` says that only some classes are allowed, and `is_alone` that no other step declines rows.
    """

    name, split_weight, needs = "selector", 1.0, ("uncertainty", "losses", "predicted", "accepted")

    def __init__(
        self, selector: Selector | None, loss: LossStep, rule: nn.Module, is_restricted: bool, is_alone: bool
    ) -> None:
        super().__init__(selector)
        self.is_restricted, self.is_alone = is_restricted, is_alone
        self.selector: Any = selector
        self.loss_step, self.rule, self.active = loss, rule, selector is not None
        self.alters = self.declines = self.active
        self.by_class = selector is not None and is_by_class(selector)
        self.threshold = selector if self.takes_rows() else None
        self.needs_labels = selector is not None and not selector.true_risk
        self.has_target = selector is not None and selector.risk is not None

    def apply(self, batch: Batch) -> None:
        values = {"predicted": batch.probs.argmax(1)} if self.by_class else {}
        accepted = call_checked(self.selector, batch.uncertainty, batch.checker, values, probs=batch.probs)
        batch.accepted = batch.accepted & accepted

    def takes_rows(self) -> bool:
        return self.selector is not None and needs_rows(self.selector)

    def fewest_rows(self, batch: Batch) -> int:
        if (risk := largest_risk(self.selector)) is None or self.selector.delta is None:
            return 0
        groups = groups_of(self.selector, batch)
        return groups * _certificate.rows_needed(risk, self.selector.delta / groups, self._max_loss(batch))

    def prepare(self, batch: Batch) -> None:
        if self.by_class:
            batch.predicted = batch.probs.argmax(1)
        if self.selector.delta is not None and not batch.kind.multilabel:
            # A rare large loss that these rows happen to lack would void the certificate.
            values = batch.values_for(self.loss_step.setting)
            possible = self.loss_step.loss.by_class(self.loss_step.judged(batch), batch.probs, values)
            check_losses(self.selector, possible, "could have", self._max_loss(batch))

    def _max_loss(self, batch: Batch) -> float | None:
        """The user's, or for a certificate that of the loss. It never depends on the rows."""
        if self.selector.max_loss or self.selector.delta is None:
            return self.selector.max_loss
        return self.loss_step.loss.largest(batch.class_count, self.loss_step.is_rule)

    def fit(self, batch: Batch) -> None:
        if not batch.accepted.all():  # Rows that an earlier step has declined count for nothing.
            batch = batch[batch.accepted.nonzero()[:, 0]]
            if not len(batch):
                raise ValueError(
                    "all of the selector's rows go to review or are flagged, so it has no answers to judge; "
                    "raise the cost of a review, or give more rows"
                )
        losses = batch.losses if self.needs_labels else None
        predicted, max_loss = batch.predicted if self.by_class else None, self._max_loss(batch)
        if predicted is None and max_loss == self.selector.max_loss:  # A subclass may have its own.
            self.selector.calibrate(batch.uncertainty, losses)
        else:
            classes = Classes(batch.class_count, batch.names, batch.allowed_labels)
            self.selector._calibrate(batch.uncertainty, losses, predicted, classes, max_loss)
        if isinstance(self.loss_step.loss, AnswerError):
            self.selector._facts = replace(self.selector._facts, of_answers=True)

    def settings(self) -> dict[str, Any]:
        return {"selector": described(self.selector)}

    def status(self) -> Status:
        selector, loss = self.selector, self.loss_step.loss
        if selector is None:
            return Status(("Selector: none, so every row is accepted.",) * self.is_alone)
        caveats, headline = [], None
        if isinstance(self.rule, WeightedConformal) and self.takes_rows():
            caveats.append(
                "The selector ignores the rule's weights: that holds for rows like the calibration rows, "
                "and not for those from the shifted source."
            )
        if selector.risk is not None and not loss.is_top1 and self.is_alone:
            headline = (
                f"The selector's risk={largest_risk(selector):g} is for {loss.words}. It does not bound how "
                'often the top class is wrong; for that, use loss="top1".'
            )
        return replace(
            threshold_status(f"Selector: {title(selector)}.", selector, *caveats), headline=headline
        )

    def threshold_count(self) -> int:
        return max(1, len(self.selector.groups))

    def stale_reason(self) -> str | None:
        if (
            isinstance(self.loss_step.loss, AnswerError)
            and self.has_target
            and not self.selector._facts.of_answers
        ):
            return "it was set for the most probable class, which the rule's sets may lack"
        return None

    def guarantees(self, classes: Names | None) -> list[Guarantee]:
        found: list[Guarantee] = self.selector._guarantees(self.loss_step.loss)
        for risk in (
            found if self.is_restricted and not isinstance(self.loss_step.setting, str | TopK) else ()
        ):
            risk._is_watched = False
            risk._monitor_caveat = (
                "the risk of the accepted rows, since its reward judges the sets before allowed= acts"
            )
        return found


def loss_for(setting: LossSetting, rule: nn.Module, multilabel: bool) -> Loss:
    """With "top1" and a reward, the answer that is judged is the one that the reward gives."""
    if setting == "top1" and isinstance(rule, rewards.Reward) and not leads_with_top_class(rule):
        return AnswerError()
    return loss_of(setting, rule, multilabel)


def leads_with_top_class(rule: nn.Module) -> bool:
    """Whether each set that has any class is sure to have the most probable one."""
    if isinstance(rule, SplitConformal | OnlineConformal):
        is_ranked = type(rule.score) in (scores.LAC, scores.APS, scores.RAPS, scores.SAPS, scores.Ancestor)
        is_shared = getattr(rule, "by", None) in (None, "group", "accepted")
        return is_ranked and is_shared and not (isinstance(rule, WeightedConformal) and rule.class_weights)
    if isinstance(rule, Flat):
        return is_built_in(rule) and rule.weights is None and not isinstance(rule, rewards.IndifferenceZone)
    return type(rule) in (rewards.Linear, rewards.Proportional, rewards.Relative, rewards.Mass)


def check_true_risk(selector: Selector, head: nn.Module | None, loss: LossSetting) -> None:
    ranks_only = isinstance(head, Head) and not isinstance(head, PlugIn)
    if ranks_only or (head is not None and is_trainable(head)):
        raise ValueError(
            "true_risk=True needs an uncertainty in the units of the loss, but a head only ranks the "
            "rows; leave out one of them"
        )
    if not needs_rows(selector) and isinstance(loss, str | TopK):
        warn_if_never_worth_it(selector, 1)


def check_selecting_first(selector: Selector | None, loss: LossSetting) -> None:
    if selector is None:
        raise ValueError('by="accepted" needs a selector; give one, as in selector=Selector(risk=0.05)')
    if loss != "top1":
        raise ValueError(
            'with by="accepted" the sets depend on the selector, so its uncertainty must not depend on the '
            'sets; use loss="top1"'
        )


def check_after_moving_sets(selector: Selector | None, head: nn.Module | None, loss: LossSetting) -> None:
    if selector is not None and (loss != "top1" or head is not None):
        raise ValueError(
            "the sets of OnlineConformal move, which would void a selector that depends on them; use "
            'loss="top1" and no head'
        )


def _require_blind_to_sets(head: nn.Module, evidence: Evidence, uncertainty: Any) -> None:
    other = head(replace(evidence, mask=torch.ones_like(evidence.mask)))
    before, after = (checks.tensor("uncertainty", x) for x in (uncertainty, other))
    if not torch.allclose(after, before, equal_nan=True):
        raise ValueError(
            f'with by="accepted" the sets depend on the selector, so its uncertainty must not depend on the '
            f"sets, but {title(head)} reads evidence.mask; use the top class of evidence.probs"
        )


def evidence_of(batch: Batch) -> Evidence:
    features = None if batch.features is None else checks.floats("features", batch.features)
    return Evidence(batch.logits, batch.probs, batch.mask, batch.risk, features, batch.view_logits)


class UnknownStep(Step):
    """Flags the rows that are unlike the held-out ones."""

    name, split_weight, needs, needs_labels = "unknown", 1.0, ("values", "features"), False
    has_target = True

    def __init__(self, unknown: Unknown, source: Source) -> None:
        if not isinstance(unknown, Unknown):
            raise TypeError(f"unknown must be an Unknown, such as Unknown(0.05); got {unknown!r}")
        if source.kind.multilabel:
            raise ValueError("Unknown is for one true class a row; leave it out with multi-label outputs")
        super().__init__(unknown)
        self.threshold = self.unknown = unknown
        self.source = source

    def apply(self, batch: Batch) -> None:
        features = None if batch.features is None else checks.floats("features", batch.features)
        batch.unknown = self.unknown(batch.logits, features)

    def takes_rows(self) -> bool:
        return True

    def fewest_rows(self, batch: Batch) -> int:
        return 2 * _ranks.rows_needed(self.unknown.alpha)  # It keeps half of them to compare with.

    def fit(self, batch: Batch) -> None:
        self.unknown.calibrate(batch.logits, batch.features)

    def state(self) -> dict[str, str | None]:
        return {"features": layers_digest(self.source)} | super().state()

    def status(self) -> Status:
        return threshold_status(f"Unknown rows: {title(self.unknown)}.", self.unknown)

    def guarantees(self, classes: Names | None) -> list[Guarantee]:
        return self.unknown.guarantees()
