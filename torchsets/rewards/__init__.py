"""Rewards: say what a set is worth, and get the set of the highest expected reward.

In the formulas, I is the set, m its size, i the true class and p a row of probabilities.
"""

from torchsets.rewards._additive import Additive, Linear, Proportional
from torchsets.rewards._base import Reward
from torchsets.rewards._composite import Composite
from torchsets.rewards._hierarchical import Hierarchical
from torchsets.rewards._multiplicative import FBeta, Multiplicative, Reject, TopK

__all__ = [
    "Additive",
    "Composite",
    "FBeta",
    "Hierarchical",
    "Linear",
    "Multiplicative",
    "Proportional",
    "Reject",
    "Reward",
    "TopK",
]
