"""Rows in order of uncertainty, with equal values kept together."""

from typing import Any

from torch import Tensor

from torchsets import _checks
from torchsets._arithmetic import widest


def tie_groups(uncertainty: Any, losses: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The G distinct uncertainties, rising, and the count and total loss of the rows up to each: all [G]."""
    uncertainty = _checks.uncertainty(uncertainty).detach()
    losses = _checks.non_negative("losses", losses, uncertainty).detach()
    _checks.some_rows("uncertainty", len(uncertainty))
    ranked, order = uncertainty.sort(stable=True)
    values, counts = ranked.unique_consecutive(return_counts=True)
    rows = counts.cumsum(0)
    return values, rows, widest(losses)[order].cumsum(0)[rows - 1]
