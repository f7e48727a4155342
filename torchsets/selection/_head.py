"""The contract of a head."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from torchsets._parts.fitted import Facts, Fitted
from torchsets._parts.record import TrainingRecord
from torchsets.selection._evidence import Evidence

LOG_FLOOR = -20.0


@dataclass(frozen=True, kw_only=True)
class HeadFacts(Facts):
    """How many `features` a row had in training, or 0 if the head reads the logits."""

    features: int


@dataclass(frozen=True)
class Lesson:
    """What is known of n training rows besides their evidence. The first `held` are for validation."""

    held: int
    losses: Tensor
    labels: Tensor | None
    units: Tensor
    generator: torch.Generator


class Head(Fitted[HeadFacts], ABC):
    """A subclass defines `forward`.

    Any module from `Evidence` to [B] works as a head. This base class adds two things: the head keeps its
    precision under `.half()`, and it carries the record of its training from one classifier to another.

    Examples:
        >>> class Size(ts.heads.Head):
        ...     def forward(self, evidence):
        ...         return evidence.mask.sum(1)
        >>> ts.SetClassifier(None, ts.rewards.Linear(0.2), head=Size())([[2.0, 1.0, 0.0]]).uncertainty
        tensor([2.])
    """

    _namespace = "heads."
    _facts_type = HeadFacts

    def __init__(self) -> None:
        super().__init__()
        self._record = TrainingRecord()

    @abstractmethod
    def forward(self, evidence: Evidence) -> Tensor:
        """The uncertainty [B], larger where a loss is likelier."""

    def prepare(self, evidence: Evidence, generator: torch.Generator) -> None:
        """Called with the training rows before each training: the place to size or reset the parameters."""

    def _for_all_folds(self, evidence: Evidence, lesson: Lesson) -> Evidence:
        """All rows, before any is held: the place for inputs that are cross-fitted."""
        return evidence

    def _for_training(self, evidence: Evidence, lesson: Lesson) -> Evidence:
        """Prepare on the rows that are not held, and return all rows as `forward` is to get them."""
        self.prepare(evidence[lesson.held :], lesson.generator)
        return evidence


def record_of(head: nn.Module | None) -> TrainingRecord | None:
    """A `Head` keeps its own record, and any other module none."""
    return head._record if isinstance(head, Head) else None


def for_all_folds(head: nn.Module, evidence: Evidence, lesson: Lesson) -> Evidence:
    return head._for_all_folds(evidence, lesson) if isinstance(head, Head) else evidence


def prepared(head: nn.Module, evidence: Evidence, lesson: Lesson) -> Evidence:
    return head._for_training(evidence, lesson) if isinstance(head, Head) else evidence


def log_risk(evidence: Evidence) -> Tensor:
    """The logarithm of the plug-in risk [B], floored, since a full set has a risk of exactly 0."""
    return evidence.risk.float().clamp(min=1e-30).log()


def finite_logits(logits: Tensor) -> Tensor:
    """`logits` [B, …, N] with each entry at most 40 below its row's top, so masked classes are finite."""
    # Only multi-label rows can have an infinite top logit.
    top = logits.amax(-1, keepdim=True).nan_to_num(posinf=-2 * LOG_FLOOR, neginf=2 * LOG_FLOOR)
    return logits.clamp(top + 2 * LOG_FLOOR, top)


def vectors(evidence: Evidence, width: int | None) -> Tensor:
    """The features [B, width] that a head was trained on, or the logits if that `width` is 0.

    A `width` of None takes whatever features there are.
    """
    found = 0 if evidence.features is None else evidence.features.flatten(1).shape[1]
    if width and found != width:
        raise ValueError(
            f"the head was trained on {width} features a row, got {found}; "
            "give the same features, as with Outputs(logits=…, features=…)"
        )
    return (
        finite_logits(evidence.logits)
        if evidence.features is None or width == 0
        else evidence.features.flatten(1)
    )


def inverse_spread(spread: Tensor, center: Tensor) -> Tensor:
    """1/spread, and 0 for a column that is constant but for rounding."""
    return torch.where(spread > 1e-4 * center.abs(), spread, torch.inf).reciprocal()
