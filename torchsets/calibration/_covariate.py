"""A conformal threshold that depends on covariates."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchsets import _checks
from torchsets._arithmetic import row_sum, widest
from torchsets._devices import like
from torchsets._watch import bad_row
from torchsets.calibration._conformal import Conformal

_MAX_COVARIATES = 256


class CovariateConformal(Conformal):
    """Sets {i : score_i − x·coefficients ≥ threshold}, for `covariates=` x, [B] or [B, D], with each row.

    The share `tuning` of the rows fits the coefficients, as the α-quantile of the true-class score by pinball
    loss. The other rows set the threshold as `Conformal` does. So its guarantee, over all rows, holds however
    bad the fit is, and a good fit evens out the coverage across x.

    Args:
        log: use the logarithm of the score, so that x scales the cost and never makes it negative. That
            suits scores that are probabilities, such as `LAC`.
        delta, non_empty, seed: as for `Conformal`.
    """

    _settings = ("score", "alpha", "log", "delta", "non_empty", "tuning", "seed")
    per_row = ("covariates",)
    coefficients: Tensor

    def __init__(
        self,
        score: nn.Module,
        alpha: float,
        *,
        log: bool = False,
        delta: float | None = None,
        non_empty: bool = False,
        tuning: float = 0.3,
        seed: int = 0,
    ) -> None:
        super().__init__(score, alpha, delta=delta, non_empty=non_empty, tuning=tuning, seed=seed)
        self.log = _checks.flag("log", log)
        self.register_buffer("coefficients", torch.empty(0))

    def _learns(self) -> bool:
        return True

    def _checked_value(self, value: Any, like: Tensor) -> Tensor:
        x = _checks.per_row("covariates", value, like)[..., None].flatten(1)
        if not 1 <= x.shape[1] <= _MAX_COVARIATES:
            raise ValueError(
                f"covariates must have 1 to {_MAX_COVARIATES} columns, got {x.shape[1]}; project them"
            )
        # In one dtype whatever was given, so that equal covariates give equal bits.
        return widest(_checks.finite("covariates", x.float()))

    def _store(self, scores: Tensor, labels: Tensor, tuning: Tensor, **per_row: Tensor) -> None:
        x = per_row["covariates"]
        self.coefficients = _quantile_slopes(x[tuning], self._linked(scores[0, tuning]), self.alpha)
        super()._store(self._residuals(scores.T, x).T, labels, tuning)

    def _keeps(self, scores: Tensor, version: int, **per_row: Tensor) -> Tensor:
        return super()._keeps(self._residuals(scores, per_row["covariates"]), version)

    def _p_values(self, scores: Tensor, version: int, **per_row: Tensor) -> Tensor:
        return super()._p_values(self._residuals(scores, per_row["covariates"]), version)

    def _linked(self, scores: Tensor) -> Tensor:
        if self.log and bad_row(lambda: scores < 0) is not None:
            raise ValueError(
                f"log=True needs scores that are never negative, got {scores.min():g}; use log=False"
            )
        return widest(scores).log() if self.log else widest(scores)

    def _residuals(self, scores: Tensor, x: Tensor) -> Tensor:
        if x.shape[1] != len(self.coefficients):
            raise ValueError(
                f"got {x.shape[1]} covariates a row, but the calibration had {len(self.coefficients)}; give "
                "the same"
            )
        return self._linked(scores) - row_sum(x * like(self.coefficients, x))[:, None]


def _quantile_slopes(x: Tensor, y: Tensor, level: float) -> Tensor:
    """The slopes [D] of the line, with an intercept, of least pinball loss for `x` [n, D] and `y` [n].

    It is solved exactly, through the dual: maximise y·a over a in [level − 1, level]ⁿ with [1 x]ᵀa = 0.
    """
    from scipy.optimize import linprog  # Slow to import, and seldom needed.

    finite = y[y.isfinite()]
    if not len(finite) or finite.min() == finite.max():
        return x.new_zeros(x.shape[1])
    # Only the side of the line on which a point lies matters, so the extremes can stand in for infinities.
    span = finite.max() - finite.min()
    target = (y.clamp(finite.min(), finite.max()) / span).cpu().numpy()
    spread, center = torch.std_mean(x, 0, correction=0)
    spread = torch.where(spread > 0, spread, torch.inf)
    design = np.column_stack([np.ones(len(x)), ((x - center) / spread).cpu().numpy()])
    result = linprog(
        -target, A_eq=design.T, b_eq=np.zeros(design.shape[1]), bounds=(level - 1, level), method="highs-ipm"
    )
    if not result.success:
        raise ValueError(f"the quantile regression failed: {result.message}; give fewer covariates")
    return -x.new_tensor(result.eqlin.marginals[1:]) * span / spread
