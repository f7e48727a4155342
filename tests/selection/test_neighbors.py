"""A large memory is searched without a copy, and exactly."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torchsets.selection import _residual


class Largest(TorchDispatchMode):
    """The most entries in a tensor that an operation has made."""

    entries = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not op.is_view:
            self.entries = max(self.entries, result.numel())
        return result


def memory(x):
    neighbors = _residual.Neighbors()
    neighbors.remember(x, torch.randint(4, (len(x),)), torch.Generator().manual_seed(0))
    return neighbors


@pytest.mark.parametrize("spread", [1, 1e-4], ids=["apart", "in tight bursts"])
def test_the_shortlist_finds_the_same_neighbours(spread, monkeypatch):
    x = torch.randn(100, 64).repeat(200, 1) + spread * torch.randn(20000, 64)
    neighbors, logits = memory(x), torch.randn(30, 4)
    rows = x[:30] + 0.1 * torch.randn(30, 64), logits, logits > 0
    found = neighbors(*rows)
    monkeypatch.setattr(_residual, "_SMALL_MEMORY", 2**40)
    torch.testing.assert_close(found, neighbors(*rows), atol=1e-8, rtol=0)


def test_one_row_copies_no_memory():
    neighbors, logits = memory(torch.randn(20000, 64)), torch.randn(1, 4)
    with Largest() as largest:
        neighbors(torch.randn(1, 64), logits, logits > 0)
    assert largest.entries == len(neighbors.points)
