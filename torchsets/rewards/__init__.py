"""Rewards: define the value of a set, and get the set of the highest expected reward.

In the formulas, I is the set, m its size, i the true class and p a row of probabilities.
"""

from torchsets.rewards._base import Reward
from torchsets.rewards._block import (
    BlockAdditive,
    BlockErrors,
    BlockMultiplicative,
    Composite,
    Discounted,
    Hierarchical,
)
from torchsets.rewards._flat import (
    Additive,
    CostMatrix,
    FBeta,
    IndifferenceZone,
    Linear,
    Mass,
    Multiplicative,
    Proportional,
    Reject,
    Relative,
    TopK,
    Utility,
)
from torchsets.rewards._tree import Node, TreeConstrained, TreeDiscounted

__all__ = [
    "Additive",
    "BlockAdditive",
    "BlockErrors",
    "BlockMultiplicative",
    "Composite",
    "CostMatrix",
    "Discounted",
    "FBeta",
    "Hierarchical",
    "IndifferenceZone",
    "Linear",
    "Mass",
    "Multiplicative",
    "Node",
    "Proportional",
    "Reject",
    "Relative",
    "Reward",
    "TopK",
    "TreeConstrained",
    "TreeDiscounted",
    "Utility",
]
