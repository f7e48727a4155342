"""Conformal prediction under a known shift between the calibration rows and the new ones."""

import hashlib
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torchsets import _checks
from torchsets._arithmetic import widest
from torchsets._devices import beside, like
from torchsets._ranking import count_up_to
from torchsets.calibration import _ranks
from torchsets.calibration._split import SplitConformal


class WeightedConformal(SplitConformal):
    """Coverage of at least 1 − `alpha` for new rows whose density is w times that of the calibration rows.

    With w the new row's weight, class i is in the set if (w + Σ_k w_k·1(score_k ≤ score_i))/(w + Σ_k w_k) >
    α, summed over the calibration rows. That is its p-value. The weights must be right up to a common factor.

    Args:
        class_weights: [N], the new share of each class over its old share, for a shift of the labels.
            Without them, calibration and prediction take a `weight=` [B] for each row, for a shift of the
            inputs.
        non_empty, tuning, seed: as for `Conformal`.
    """

    _settings = ("score", "alpha", "class_weights", "non_empty", "tuning", "seed")
    sorted_scores: Tensor  # [V, n], rising.
    masses: Tensor  # [V, n+1], the weight of the first 0…n of those, over the largest weight.

    def __init__(
        self,
        score: nn.Module,
        alpha: float,
        *,
        class_weights: Any = None,
        non_empty: bool = False,
        tuning: float = 0.3,
        seed: int = 0,
    ) -> None:
        super().__init__(score, alpha, non_empty, tuning, seed)
        self._weights = None if class_weights is None else _checks.per_class("class_weights", class_weights)
        self.class_weights = None if self._weights is None else _checks.frozen(self._weights)
        self.per_row = ("weight",) if class_weights is None else ()
        self.register_buffer("sorted_scores", torch.empty(0))
        self.register_buffer("masses", torch.empty(0))

    def _checked_value(self, value: Any, like: Tensor) -> Tensor:
        return widest(_checks.non_negative("weight", value, like))

    def _store(self, scores: Tensor, labels: Tensor, tuning: Tensor, **per_row: Tensor) -> None:
        if self._weights is None:
            weights = per_row["weight"][~tuning]
        else:
            _checks.same_classes(self._facts["classes"], len(self._weights), "class_weights")
            weights = self._weights.to(widest(scores))[labels[~tuning]]
        scale = float(weights.max())
        if scale == 0:
            raise ValueError(
                "every calibration row has the weight 0; give rows that can occur after the shift"
            )
        # Equal weights become exactly 1, so that their sums are exact and the sets are those of Conformal.
        weights = weights / scale
        self.sorted_scores, order = scores[:, ~tuning].contiguous().sort(dim=1, stable=True)
        self.masses = F.pad(weights[order].cumsum(1), (1, 0))
        state = torch.cat([widest(self.sorted_scores), self.masses], 1).cpu().numpy()
        self._facts |= {
            "scale": scale,
            "effective_rows": float(weights.sum() ** 2 / weights.square().sum()),
            "digest": hashlib.sha256(state.tobytes()).hexdigest(),
        }

    def _set_thresholds(self) -> None:
        if self._facts["effective_rows"] < _ranks.rows_needed(self.alpha):
            warnings.warn(
                f"{_ranks.needs(self.alpha, None)}, and with these weights the {self._facts['rows']} rows "
                f"are worth {self._facts['effective_rows']:.3g}; sets will often hold all classes",
                stacklevel=5,
            )

    def _keeps(self, scores: Tensor, version: int, **per_row: Tensor) -> Tensor:
        return self._p_values(scores, version, **per_row) > self.alpha

    def _p_values(self, scores: Tensor, version: int, **per_row: Tensor) -> Tensor:
        masses = beside(self.masses, scores)[version]
        own = per_row["weight"][:, None] if self._weights is None else like(self._weights, masses)
        own = own / self._facts["scale"]
        reached = count_up_to(like(self.sorted_scores, scores)[version], scores)
        return (own + masses[reached]) / (own + masses[-1])

    def _promise(self) -> list[str]:
        return [
            "Guarantee: if the weights are right, then for a new row from the shifted source "
            f"{self._holds()}.",
            f"With their weights, the rows are worth {self._facts['effective_rows']:.0f}.",
            *self._tuning_in_words(),
        ]
