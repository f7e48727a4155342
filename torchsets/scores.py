"""Scores for `Conformal`. Each is a critical cost: a class is in the set when its score ≥ the threshold."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from torchsets import _checks
from torchsets._blocks import Blocks
from torchsets._part import Part
from torchsets.taxonomy import Taxonomy

__all__ = ["LAC", "Composite", "Score"]


class Score(Part, ABC):
    """A subclass defines `forward`. A row's scores must not depend on the other rows."""

    _namespace = "scores."

    @abstractmethod
    def forward(self, probs: Tensor) -> Tensor:
        """Scores [B, N], larger for a more plausible class, of probabilities [B, N]."""


class LAC(Score):
    """The probability p_i itself: the largest cost at which `rewards.Linear` holds class i.

    Where the probabilities are right, it gives the smallest sets on average for a given coverage.
    """

    def forward(self, probs: Any) -> Tensor:
        return _checks.probs(probs)


class Composite(Score):
    """The largest b at which `rewards.Composite(taxonomy, ratio·b, b)` holds class i.

    With P the mass of its block, that is p_i/(1−P) for the block's top class and p_i/(1−P + ratio·P) for any
    other; inf where the denominator is 0. A small `ratio` keeps sets inside the likely blocks.
    """

    _settings = ("taxonomy", "ratio")

    def __init__(self, taxonomy: Taxonomy, ratio: float) -> None:
        super().__init__()
        self._blocks = Blocks(taxonomy)
        self.taxonomy = taxonomy
        self.ratio = _checks.number("ratio", ratio, 0)

    def forward(self, probs: Any) -> Tensor:
        probs = _checks.probs(probs)
        inside, outside = self._blocks.masses(probs)
        cost = torch.where(self._blocks.leaders(probs), outside, outside + self.ratio * inside)
        return torch.where(cost > 0, probs / cost, torch.inf)
