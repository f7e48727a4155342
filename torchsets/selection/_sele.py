"""The SELE loss of Franc and Průša (2019)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchsets import _checks

MAX_ROWS = 16384

_SURROGATES: dict[str, Callable[[Tensor], Tensor]] = {
    "logistic": lambda t: torch.logaddexp(t, t.new_zeros(())),
    "hinge": lambda t: (1 + t).relu(),
    "step": lambda t: (t >= 0).to(t.dtype),
}


def sele_loss(uncertainty: Any, losses: Any, surrogate: str = "logistic") -> Tensor:
    """(1/n²)·Σ_i Σ_j losses_i·φ(s_j − s_i), the diagonal included, for uncertainties s [n] and losses [n].

    It is small when the rows with a loss are the most uncertain. φ(t) is log(1 + e^t) for "logistic" and
    max(0, 1 + t) for "hinge". "step" is 1(t ≥ 0), the loss that they stand in for, and has no gradient.
    All n² pairs are formed, so n is limited to 16384: use mini-batches.
    """
    if surrogate not in _SURROGATES:
        raise ValueError(f"surrogate must be one of {list(_SURROGATES)}, got {surrogate!r}")
    s = _checks.finite("uncertainty", _checks.uncertainty(uncertainty))
    losses = _checks.non_negative("losses", losses, s).to(s)
    _checks.some_rows("uncertainty", len(s))
    if len(s) > MAX_ROWS:
        raise ValueError(f"uncertainty has {len(s)} rows, above the limit of {MAX_ROWS}; use mini-batches")
    return (losses * _SURROGATES[surrogate](s[None, :] - s[:, None]).mean(1)).mean()
