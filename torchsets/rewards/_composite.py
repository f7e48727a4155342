"""The reward that charges less for a wrong class inside the true block."""

import math

import torch
from torch import Tensor

from torchsets._core import checks
from torchsets.rewards._base import Reward
from torchsets.taxonomy import Taxonomy
from torchsets.taxonomy._blocks import Blocks


class Composite(Reward):
    """R = 1(i∈I) − within·max(|I ∩ block of i| − 1, 0) − outside·|I outside that block|.

    With P the mass of a block, its top class is in the Bayes set if p_i ≥ (1−P)·outside, and any other class
    if p_i ≥ P·within + (1−P)·outside.

    Examples:
        >>> blocks = ts.Taxonomy.from_blocks([0, 0, 1, 1])
        >>> ts.rewards.Composite(blocks, within=0.02, outside=0.5)([[0.7, 0.2, 0.05, 0.05]])
        tensor([[ True,  True, False, False]])
    """

    _settings = ("taxonomy", "within", "outside")

    def __init__(self, taxonomy: Taxonomy, within: float, outside: float) -> None:
        super().__init__()
        self._blocks = Blocks(taxonomy)
        self.taxonomy = taxonomy
        self.within = checks.number("within", within, 0)
        self.outside = checks.number("outside", outside, 0)

    def payoffs(self, members: Tensor) -> Tensor:
        near = self._blocks.spread(self._blocks.sum(members))
        far = members.sum(1, keepdim=True) - near
        return members - self.within * (near - 1).clamp(min=0) - self.outside * far

    def _worst_payoff(self, like: Tensor, own_sets: bool) -> float:
        cheaper, dearer = sorted((self.within, self.outside))
        # All but two classes of its own set have at least half the lower cost as their probability.
        return -dearer * min(like.shape[1], 2 + 2 / cheaper if own_sets and cheaper else math.inf)

    def best_payoffs(self, like: Tensor) -> Tensor:
        return like.new_ones(())

    def solve(self, probs: Tensor) -> Tensor:
        inside, outside = self._blocks.masses(probs)
        surcharge = torch.where(self._blocks.leaders(probs), 0, self.within * inside)
        return probs >= surcharge + self.outside * outside
