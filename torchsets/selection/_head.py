"""The contract of a head."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from torchsets._part import Fitted
from torchsets.selection._evidence import Evidence
from torchsets.selection._record import TrainingRecord


class Head(Fitted, ABC):
    """A subclass defines `forward`.

    Any module from `Evidence` to [B] works as a head. This base class adds two things: the head keeps its
    precision under `.half()`, and it carries the record of its training from one classifier to another.
    """

    _namespace = "heads."

    def __init__(self) -> None:
        super().__init__()
        self._record = TrainingRecord()

    @abstractmethod
    def forward(self, evidence: Evidence) -> Tensor:
        """The uncertainty [B], larger where a loss is likelier."""

    def prepare(self, evidence: Evidence, generator: torch.Generator) -> None:
        """Called with the training rows before each training: the place to size or reset the parameters."""


def log_risk(evidence: Evidence) -> Tensor:
    """The logarithm of the plug-in risk [B], floored, since a full set has a risk of exactly 0."""
    return evidence.risk.float().clamp(min=1e-30).log()
