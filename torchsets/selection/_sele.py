"""The SELE loss of Franc and Průša (2019), computed without forming all pairs of rows.

Each of `step`, `hinge` and `logistic` takes scores s [n] and weights w [n], and returns three sums [n] for
its function φ. At row i they are Σ_j φ(s_j − s_i), Σ_j φ'(s_j − s_i) and Σ_j w_j·φ'(s_i − s_j).
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from torchsets._core import checks
from torchsets._core.arithmetic import group_sums, to_float64

Sums = tuple[Tensor, Tensor, Tensor]

_CELLS_PER_UNIT = 128
_FLAT_BEYOND = 40


def _in_rising_order(sums: Callable[[Tensor, Tensor], Sums]) -> Callable[[Tensor, Tensor], Sums]:
    @functools.wraps(sums)
    def in_any_order(s: Tensor, w: Tensor) -> Sums:
        # On a CPU, integers sort twice as fast. A float's bits order alike once the negative ones are turned.
        bits = s.view(torch.int64 if s.dtype == torch.float64 else torch.int32)
        order = torch.where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits).argsort()
        first, second, third = (torch.empty_like(s).scatter_(0, order, x) for x in sums(s[order], w[order]))
        return first, second, third

    return in_any_order


@_in_rising_order
def step(s: Tensor, w: Tensor) -> Sums:
    return (len(s) - torch.searchsorted(s, s)).to(s), torch.zeros_like(s), torch.zeros_like(s)


@_in_rising_order
def hinge(s: Tensor, w: Tensor) -> Sums:
    # The first row that counts for each row. The minimum is for scores so large that s − 1 equals s.
    first = torch.searchsorted(s, (s - 1).minimum(s.nextafter(s.new_tensor(-torch.inf))), right=True)
    count = (len(s) - first).to(s)
    values = _distances_above(s)[first] + count * (1 + (s[first] - s))
    return values, count, torch.zeros_like(s).index_add_(0, first, w).cumsum(0)


def logistic(s: Tensor, w: Tensor) -> Sums:
    """Use a grid where it needs few enough cells, and otherwise a series, which works for any spread."""
    cells = float(s.max() - s.min()) * _CELLS_PER_UNIT
    return _on_grid(s, w, int(cells) + 2) if len(s) > 64 and cells < max(2**16, len(s)) else _by_series(s, w)


def _on_grid(s: Tensor, w: Tensor, cells: int) -> Sums:
    """Divide each row between its two cells, convolve with φ or φ', and interpolate back.

    Each of the two linear steps is off by at most h²/8 times a second derivative, or 2e-6 for h = 1/128.
    """
    place = (s - s.min()) * _CELLS_PER_UNIT
    cell = place.long()
    upper = place.frac_()

    def spread(total: Tensor, uppers: Tensor) -> Tensor:
        moved = group_sums(uppers, cell, cells)
        return total - moved + moved.roll(1)

    counts = spread(cell.bincount(minlength=cells), upper)
    weights = spread(group_sums(w, cell, cells), w * upper)
    size = 2 ** (2 * cells - 1).bit_length()
    t = torch.arange(-size // 2, size // 2, device=s.device).roll(size // 2).to(s) / _CELLS_PER_UNIT
    kernels = torch.stack([-F.logsigmoid(t), (-t).sigmoid(), t.sigmoid()])
    spectra = torch.fft.rfft(torch.stack([counts, counts, weights]), size) * torch.fft.rfft(kernels)
    grids = torch.fft.irfft(spectra)
    first, second, third = (
        grid.index_select(0, cell).lerp_(grid[1:].index_select(0, cell), upper) for grid in grids
    )
    return first, second, third


@_in_rising_order
def _by_series(s: Tensor, w: Tensor) -> Sums:
    """With x = exp(−|t|), φ(t) = max(t, 0) + log(1 + x), and φ' is x/(1 + x) or one minus that.

    Both are alternating series in x, and a sum of x^k over the rows on one side is a running sum.
    """
    # Beyond a gap of 40, x is negligible. Closing such gaps keeps the exponents small enough to be precise.
    near = F.pad(s.diff().clamp(max=_FLAT_BEYOND).cumsum(0), (1, 0))
    places = torch.stack([near, near, -near.flip(0), -near.flip(0)])
    logs = torch.stack([torch.ones_like(w), w, torch.ones_like(w), w.flip(0)]).log()
    # Counts and weights below each row, then above it, each row itself included.
    logarithms, fractions = torch.zeros_like(places), torch.zeros_like(places)
    for k, factor in enumerate(_alternating(20 if len(s) <= 64 else 8), 1):
        powers = torch.add(logs, places, alpha=k).logcumsumexp(1).sub_(places, alpha=k).exp_()
        logarithms.add_(powers, alpha=factor / k)
        fractions.add_(powers, alpha=factor)
    below, weight_below, (above, weight_above) = *fractions[:2], fractions[2:].flip(1)
    own = torch.arange(len(s), 0, -1, device=s.device)
    values = _distances_above(s) + logarithms[0] + logarithms[2].flip(0) - s.new_tensor(2).log()
    return values, below + own - above - 0.5, w.cumsum(0) - weight_below + weight_above - w / 2


def _distances_above(s: Tensor) -> Tensor:
    """Σ_j max(s_j − s_i, 0) for rising scores, as a sum of gaps, in which nothing cancels."""
    crossings = s.diff().flip(0) * torch.arange(1, len(s), device=s.device)
    return F.pad(crossings.cumsum(0).flip(0), (0, 1))


def _alternating(terms: int) -> list[float]:
    """Factors c_k with Σ c_k·a_k = a_1 − a_2 + … to a relative 2/5.8^terms, for a_k = x^k or x^k/k.

    They are the weights of Cohen, Rodriguez Villegas and Zagier for speeding up alternating series.
    """
    total = ((3 + 8**0.5) ** terms + (3 - 8**0.5) ** terms) / 2
    coefficient, rest, factors = 1.0, total, []
    for k in range(terms):
        rest -= coefficient
        factors.append((-1) ** k * rest / total)
        coefficient *= (terms + k) * (terms - k) / ((k + 0.5) * (k + 1))
    return factors


_SURROGATES = {"logistic": logistic, "hinge": hinge, "step": step}


def sele_loss(uncertainty: Any, losses: Any, surrogate: str = "logistic") -> Tensor:
    """The SELE loss, (1/n²)·Σ_i Σ_j losses_i·φ(s_j − s_i), with the diagonal included.

    It is small when the rows with a loss are the most uncertain. It takes O(n) memory, and has no second
    derivative. "hinge" and "step" are exact. For "logistic", the value and the gradient are within a relative
    1e-4 of the double sum.

    Args:
        uncertainty: the uncertainties s, [n].
        losses: the loss of each row, [n], none negative.
        surrogate: φ(t) is log(1 + e^t) for "logistic", and max(0, 1 + t) for "hinge". Both stand in for
            "step", which is 1(t ≥ 0) and has no gradient.

    Examples:
        >>> ts.sele_loss([0.1, 0.9], [0, 1], "step"), ts.sele_loss([0.9, 0.1], [0, 1], "step")
        (tensor(0.2500, dtype=torch.float64), tensor(0.5000, dtype=torch.float64))
    """
    if surrogate not in _SURROGATES:
        raise ValueError(f"surrogate must be one of {list(_SURROGATES)}, got {surrogate!r}")
    s = checks.finite("uncertainty", checks.uncertainty(uncertainty))
    losses = checks.non_negative("losses", losses, s).to(s)
    checks.some_rows("uncertainty", len(s))
    return _Sele.apply(s.detach() if surrogate == "step" else s, losses, _SURROGATES[surrogate])


class _Sele(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, s: Tensor, losses: Tensor, sums: Any) -> Tensor:
        weights, pairs = to_float64(losses), len(s) ** 2
        values, pushed_up, pushed_down = sums(to_float64(s), weights)
        ctx.save_for_backward(((pushed_down - weights * pushed_up) / pairs).to(s), (values / pairs).to(s))
        return (weights @ values / pairs).to(s)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, Tensor, None]:
        by_score, by_loss = ctx.saved_tensors
        return outer * by_score, outer * by_loss, None
