"""The reward that answers at one level of the taxonomy."""

from torch import Tensor

from torchsets._core import checks
from torchsets._core.arithmetic import row_sum, top_class
from torchsets.rewards._base import Reward
from torchsets.taxonomy import Taxonomy
from torchsets.taxonomy._blocks import Blocks


class Hierarchical(Reward):
    """The true class alone earns 1, its whole block r1, all classes r2, and any other set 0.

    A set that is two of these earns the larger. The Bayes set is the best of max p, r1·max P and r2, where P
    is the mass of a block; ties go to the coarser answer. The best block need not hold the top class.

    Examples:
        >>> blocks = ts.Taxonomy.from_blocks([0, 0, 1, 1])
        >>> ts.rewards.Hierarchical(blocks, r1=0.8, r2=0.3)([[0.4, 0.0, 0.3, 0.3]])
        tensor([[False, False,  True,  True]])
    """

    _settings = ("taxonomy", "r1", "r2")

    def __init__(self, taxonomy: Taxonomy, r1: float, r2: float) -> None:
        super().__init__()
        self._blocks = Blocks(taxonomy)
        self.taxonomy = taxonomy
        self.r1 = checks.number("r1", r1, 0, 1, "[]")
        self.r2 = checks.number("r2", r2, 0, 1, "[]")

    def payoffs(self, members: Tensor) -> Tensor:
        size, counts = members.sum(1, keepdim=True), self._blocks.sum(members)
        whole = (counts == size) & (counts == self._blocks.sum(members.new_ones(1, members.shape[1])))
        as_class = members * (size == 1)
        as_block = members * self._blocks.spread(whole) * self.r1
        as_all = members * (size == members.shape[1]) * self.r2
        return as_class.maximum(as_block).maximum(as_all)

    def _worst_payoff(self, like: Tensor, own_sets: bool) -> float | None:
        return 0

    def best_payoffs(self, like: Tensor) -> Tensor:
        return like.new_ones(())

    def solve(self, probs: Tensor) -> Tensor:
        mass, block = self._blocks.sum(probs).max(1, keepdim=True)
        as_class, as_block = probs.amax(1, keepdim=True), self.r1 * mass
        coarse = as_block >= as_class
        finer = (coarse & (self._blocks.ids(probs) == block)) | (~coarse & top_class(probs))
        return finer | (self.r2 * row_sum(probs)[:, None] >= as_class.maximum(as_block))
