"""Conformal prediction under a known shift between the calibration rows and the new ones."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torchsets._core import checks
from torchsets._core.arithmetic import to_float64
from torchsets._core.checker import Checker
from torchsets._core.devices import cast_to, on_device_of, unfitted
from torchsets._core.errors import TooFewRowsWarning, warn
from torchsets._core.ranking import count_up_to
from torchsets._parts.fitted import Promise
from torchsets.calibration import _ranks
from torchsets.calibration._split import SplitConformal, SplitFacts, too_many_ruled_out
from torchsets.scores._score import scores_of


@dataclass(frozen=True, kw_only=True)
class WeightedFacts(SplitFacts):
    """`scale` is the largest weight, and `effective_rows` what the rows are worth with their weights."""

    scale: float
    effective_rows: float


class WeightedConformal(SplitConformal[WeightedFacts]):
    """Coverage of at least 1 − `alpha` for new rows whose density is w times that of the calibration rows.

    With w the new row's weight, class i is in the set if (w + Σ_k w_k·1(score_k ≤ score_i))/(w + Σ_k w_k) >
    α, summed over the calibration rows. That is its p-value. The weights must be right up to a common factor.

    Args:
        class_weights: [N], the new frequency of each class over its old frequency, for a shift of the labels.
            Without them, calibration and prediction take a `weight=` [B] for each row, for a shift of the
            inputs.
        estimated_from: the number of unlabelled rows, if `class_weights` come from `estimate_priors`. The
            weighted miss rate then gets a margin for the error of that estimate and of the calibration. The
            coverage is an aim, and no guarantee.
        non_empty, tuning, seed: as for `Conformal`.

    Examples:
        >>> probs, labels = [[0.9, 0.1], [0.8, 0.2], [0.3, 0.7], [0.6, 0.4]], [0, 0, 1, 1]
        >>> rule = ts.WeightedConformal(ts.scores.LAC(), 0.4).calibrate(probs, labels, weight=[1, 1, 1, 3])
        >>> rule([[0.55, 0.45], [0.9, 0.1]], weight=[1, 1]).tolist()
        [[True, True], [True, False]]
    """

    _settings = ("score", "alpha", "class_weights", "estimated_from", "non_empty", "tuning", "seed")
    _facts_type = WeightedFacts
    sorted_scores: Tensor  # [V, n], rising.
    masses: Tensor  # [V, n+1], the weight of the first 0…n of those and any margin, over the largest weight.

    def __init__(
        self,
        score: nn.Module,
        alpha: float,
        *,
        class_weights: Any = None,
        estimated_from: int | None = None,
        non_empty: bool = False,
        tuning: float = 0.3,
        seed: int = 0,
    ) -> None:
        super().__init__(score, alpha, non_empty, tuning, seed)
        self._weights = None if class_weights is None else checks.per_class("class_weights", class_weights)
        self.class_weights = None if self._weights is None else checks.frozen(self._weights)
        if estimated_from is not None:
            if class_weights is None:
                raise ValueError(
                    "estimated_from says how sure class_weights are; give those, or leave it out"
                )
            estimated_from = checks.integer("estimated_from", estimated_from, 1)
        self.estimated_from = estimated_from
        self.per_row = ("weight",) if class_weights is None else ()
        self.register_buffer("sorted_scores", unfitted())
        self.register_buffer("masses", unfitted())

    def _checked_value(self, value: Any, rows: Tensor, checker: Checker) -> Tensor:
        return to_float64(checks.non_negative("weight", value, rows, checker))

    def _store(
        self, facts: SplitFacts, scores: Tensor, labels: Tensor, tuning: Tensor, **per_row: Tensor
    ) -> WeightedFacts:
        if self._weights is None:
            weights = per_row["weight"][~tuning]
        else:
            checks.same_classes(facts.classes, len(self._weights), "class_weights")
            weights = self._weights.to(to_float64(scores))[labels[~tuning]]
        scale = float(weights.max())
        if scale == 0:
            raise ValueError(
                "every calibration row has the weight 0; give rows that can occur after the shift"
            )
        # Equal weights become exactly 1, so that their sums are exact and the sets are those of Conformal.
        weights = weights / scale
        self.sorted_scores, order = scores[:, ~tuning].contiguous().sort(dim=1, stable=True)
        masses = weights[order].cumsum(1)
        if self.estimated_from is not None:
            kept, rows = labels[~tuning].to(weights.device), self.estimated_from
            masses = torch.stack([_with_margin(weights[rising], kept[rising], rows) for rising in order])
        self.masses = F.pad(masses, (1, 0))
        state = torch.cat([to_float64(self.sorted_scores), self.masses], 1).cpu().numpy()
        facts = replace(facts, digest=hashlib.sha256(state.tobytes()).hexdigest())
        effective_rows = float(weights.sum() ** 2 / weights.square().sum())
        return WeightedFacts(**vars(facts), scale=scale, effective_rows=effective_rows)

    def _set_thresholds(self, facts: WeightedFacts) -> None:
        lost = self.masses[0, int(self.sorted_scores[0].isneginf().sum())]
        if facts.ruled_out and (1 + lost) / (1 + self.masses[0, -1]) > self.alpha:
            raise too_many_ruled_out(facts.ruled_out)
        self._facts = facts
        if facts.effective_rows < _ranks.rows_needed(self.alpha):
            warn(
                f"{_ranks.needs(self.alpha, None)}, and with these weights the {facts.rows} rows are worth "
                f"{facts.effective_rows:.3g}; sets will often hold all classes",
                TooFewRowsWarning,
            )

    def _sets(self, probs: Tensor, version: int, checker: Checker, **per_row: Tensor) -> Tensor:
        return self._p_values(scores_of(self.chosen_score, probs, checker), version, **per_row) > self.alpha

    def _p_values(self, scores: Tensor, version: int, **per_row: Tensor) -> Tensor:
        masses = on_device_of(self.masses, scores)[version]
        own = per_row["weight"][:, None] if self._weights is None else cast_to(self._weights, masses)
        own = own / self._calibration().scale
        reached = count_up_to(cast_to(self.sorted_scores, scores)[version], scores)
        return (own + masses[reached]) / (own + masses[-1])

    def _promise(self) -> Promise:
        facts = self._calibration()
        claim = f"for {facts.new_row} from the shifted source {self._holds()}"
        lines = [
            f"With their weights, the rows are worth {facts.effective_rows:.0f}.",
            *self._tuning_in_words(),
        ]
        if self.estimated_from is None:
            guarantee = f"Guarantee: if the weights are right, then {claim}."
            return Promise([guarantee, *lines], coverage=1 - self.alpha)
        aim = (
            f"No coverage is guaranteed, since the mix of classes is an estimate from {self.estimated_from} "
            f"unlabelled row{'s' * (self.estimated_from > 1)}."
        )
        return Promise([aim, f"The aim, with a margin for its error, is that {claim}.", *lines])


def _with_margin(weights: Tensor, labels: Tensor, estimated_from: int) -> Tensor:
    """The cumulative `weights` [n] of rows with `labels` [n], by rising score, raised for their uncertainty.

    A threshold above the first k rows misses the fraction m of the weight. That becomes m·(1 + s/2) +
    √(1.5²·V/(`estimated_from` + 1) + m·(1 − m)/effective rows). V is the variance of the classes' miss rates,
    through which an error in the mix acts. s is the weight of the rows that are alone in their class, whose
    old frequency is hardly known. The factors were chosen by simulation.
    """
    total, counts = weights.sum(), labels.bincount()
    shares, missed = weights / total, weights.cumsum(0) / total
    alone = counts[labels] == 1
    earlier_in_class = labels.argsort(stable=True).argsort() - (counts.cumsum(0) - counts)[labels]
    # The fraction of a class's pairs of rows that are both missed is unbiased for its squared miss rate.
    pairs = 2 * earlier_in_class.to(shares) / (counts[labels] - 1)
    between_classes = ((shares * pairs.masked_fill(alone, 1)).cumsum(0) - missed.square()).clamp(min=0)
    of_calibration = missed * (1 - missed).clamp(min=0) * shares.square().sum()
    margin = (1.5**2 * between_classes / (estimated_from + 1) + of_calibration).sqrt()
    return (missed * (1 + shares[alone].sum() / 2) + margin).cummax(0).values.clamp(max=1) * total
