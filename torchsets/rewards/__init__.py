"""Rewards: define the value of a set, and get the set of the highest expected reward.

In the formulas, I is the set, m its size, i the true class and p a row of probabilities.

Every solver is exact, and is tested against a search over all sets. Among equally good sizes the larger wins.
Where a size splits equal probabilities, the lower class index enters first, and a threshold keeps or drops
tied classes together. `Relative` and `Mass` depend on the probabilities themselves, so they cannot be a loss.

A reward on blocks tabulates its function g at construction, for the counts that can occur. A float times an
integer tensor is float32, so write `.double()` in g where the last digits matter. With `max_size`, the answer
is the best set of at most that size, and regret is counted from the best such set.

A request beyond a limit is refused at once. With M for `max_size`, blocks need N·M² ≤ 2·10⁹ and
N·M ≤ 2.5·10⁶. A search of S classes in L nodes of a tree needs N·S·L ≤ 10⁸.

The equations in Karlsson and Hössjer (2024) are: `Additive` 13 and 61, `Linear` 21, `Proportional` 20,
`Relative` 25, `Multiplicative` 32 and 62, `TopK` 12, `Reject` 34, `FBeta` 43, `Utility` 46, `Discounted` 94
and 95, `Mass` 96, `IndifferenceZone` 82, `Composite` 70, `Hierarchical` 85, `BlockAdditive` 65,
`BlockMultiplicative` 77, `BlockErrors` 97, `TreeDiscounted` 86, and those of `multilabel` 98 to 102. `Node`
and `TreeConstrained` follow its Example 9.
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
