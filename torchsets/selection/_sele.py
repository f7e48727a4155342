"""The SELE loss of Franc and Průša (2019)."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from torchsets._core import checks
from torchsets._core.arithmetic import to_float64
from torchsets.selection import _pair_sums

_SURROGATES = {"logistic": _pair_sums.logistic, "hinge": _pair_sums.hinge, "step": _pair_sums.step}


def sele_loss(uncertainty: Any, losses: Any, surrogate: str = "logistic") -> Tensor:
    """(1/n²)·Σ_i Σ_j losses_i·φ(s_j − s_i), the diagonal included, for uncertainties s [n] and losses [n].

    It is small when the rows with a loss are the most uncertain. φ(t) is log(1 + e^t) for "logistic" and
    max(0, 1 + t) for "hinge". "step" is 1(t ≥ 0), the loss that they stand in for, and has no gradient.

    Memory is O(n). "hinge" and "step" are exact. For "logistic", value and gradient are within 1e-4 of the
    double sum, relative to their size. There is no second derivative.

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
