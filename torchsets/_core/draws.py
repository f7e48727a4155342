"""Random orders and uniform draws from [0, 1), which leave the global generator alone."""

import torch
from torch import Tensor

from torchsets._core.devices import outside_graphs

_RANDOM = "a part with randomized=True"
_GOLDEN, _MIXERS = 0x9E3779B97F4A7C15 - 2**64, (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)


def shuffled(count: int, seed: int | torch.Generator) -> Tensor:
    """0…count−1 in a random order, on the CPU, so that a seed gives the same order with any device."""
    generator = torch.Generator().manual_seed(seed) if isinstance(seed, int) else seed
    return torch.randperm(count, generator=generator, device="cpu")


def next_draws(x: Tensor, generator: torch.Generator) -> Tensor:
    """The generator's next draws, as [B] in the dtype and on the device of `x` [B, …]."""

    def draw() -> Tensor:
        draws = torch.rand(len(x), generator=generator, device=generator.device)
        return draws.to(x, non_blocking=x.is_cuda)

    return outside_graphs(draw, _RANDOM)()


def row_draws(x: Tensor, seed: int) -> Tensor:
    """Draws [B] that are a hash of the seed and of each row of `x` [B, N] in float32.

    A row gets the same draw in any batch, thread or process, and however often a file is loaded again.
    """

    def draw() -> Tensor:
        key = (seed * _MIXERS[0]) % 2**63
        factors = _mixed(torch.arange(1, x.shape[1] + 1, device=x.device) * _GOLDEN + key) | 1
        sums = x.detach().float().view(torch.int32).long().mul_(factors).sum(1)
        return (_mixed(sums + key) & (2**24 - 1)).to(x.dtype) / 2**24

    return outside_graphs(draw, _RANDOM)()


def _mixed(x: Tensor) -> Tensor:
    """Scramble 64-bit integers with the constants of SplitMix64. Products wrap around."""
    for factor in _MIXERS:
        x = (x ^ ((x >> 32) & (2**32 - 1))) * factor
    return x ^ ((x >> 32) & (2**32 - 1))
