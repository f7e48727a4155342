"""A conformal threshold that depends on covariates."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchsets._core import checks
from torchsets._core.arithmetic import row_sum, to_float64
from torchsets._core.checker import AT_ONCE, Checker
from torchsets._core.devices import cast_to, on_device_of, unfitted
from torchsets.calibration._conformal import Conformal, ConformalFacts
from torchsets.calibration._split import SplitFacts
from torchsets.scores._score import scores_of

_MAX_COVARIATES = 256


class CovariateConformal(Conformal):
    """Sets {i : score_i − x·coefficients ≥ threshold}, for `covariates=` x, [B] or [B, D], with each row.

    The fraction `tuning` of the rows fits the coefficients, as the α-quantile of the true-class score by
    pinball loss. The other rows set the threshold as `Conformal` does. So its guarantee, over all rows, holds
    however bad the fit is, and a good fit evens out the coverage across x.

    Args:
        log: use the logarithm of the score, so that x scales the cost and never makes it negative. That
            suits scores that are probabilities, such as `LAC`.
        delta, non_empty, seed: as for `Conformal`.

    Examples:
        >>> probs, labels, age = torch.randn(100, 3).softmax(1), torch.randint(3, (100,)), torch.rand(100)
        >>> rule = ts.CovariateConformal(ts.scores.LAC(), 0.1).calibrate(probs, labels, covariates=age)
        >>> rule(probs[:5], covariates=age[:5]).shape
        torch.Size([5, 3])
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
        self.log = checks.flag("log", log)
        self.register_buffer("coefficients", unfitted())

    def _learns(self) -> bool:
        return True

    def _checked_value(self, value: Any, rows: Tensor, checker: Checker) -> Tensor:
        x = checks.per_row("covariates", value, rows)[..., None].flatten(1)
        if not 1 <= x.shape[1] <= _MAX_COVARIATES:
            raise ValueError(
                f"covariates must have 1 to {_MAX_COVARIATES} columns, got {x.shape[1]}; project them"
            )
        # In one dtype whatever was given, so that equal covariates give equal bits.
        return to_float64(checks.finite("covariates", x.float(), checker))

    def _store(
        self, facts: SplitFacts, scores: Tensor, labels: Tensor, tuning: Tensor, **per_row: Tensor
    ) -> ConformalFacts:
        x = per_row["covariates"]
        self.coefficients = _quantile_slopes(x[tuning], self._linked(scores[0, tuning]), self.alpha)
        return super()._store(facts, self._residuals(scores.T, x).T, labels, tuning)

    def _sets(self, probs: Tensor, version: int, checker: Checker, **per_row: Tensor) -> Tensor:
        residuals = self._residuals(
            scores_of(self.chosen_score, probs, checker), per_row["covariates"], checker
        )
        return residuals >= on_device_of(self.float32_threshold if version else self.threshold, probs)

    def _p_values(self, scores: Tensor, version: int, **per_row: Tensor) -> Tensor:
        return super()._p_values(self._residuals(scores, per_row["covariates"]), version)

    def _linked(self, scores: Tensor, checker: Checker = AT_ONCE) -> Tensor:
        if self.log and checker.bad_row(lambda: (scores < 0) & scores.isfinite()) is not None:
            raise ValueError(
                f"log=True needs scores that are never negative, got {scores.min():g}; use log=False"
            )
        return to_float64(scores).clamp(min=0).log() if self.log else to_float64(scores)

    def _residuals(self, scores: Tensor, x: Tensor, checker: Checker = AT_ONCE) -> Tensor:
        if x.shape[1] != len(self.coefficients):
            raise ValueError(
                f"got {x.shape[1]} covariates a row, but the calibration had {len(self.coefficients)}; give "
                "the same"
            )
        return self._linked(scores, checker) - row_sum(x * cast_to(self.coefficients, x))[:, None]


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
