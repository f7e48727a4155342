"""Conformal prediction under a shift, and an estimate of the new mix of classes."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torchsets._core import checks
from torchsets._core.arithmetic import to_float64
from torchsets._core.checks import Checker
from torchsets._core.devices import cast_to, on_device_of, unfitted
from torchsets._core.errors import TooFewRowsWarning, warn
from torchsets._core.ranking import count_up_to
from torchsets.calibration import _ranks
from torchsets.calibration._split import (
    Coverage,
    SplitConformal,
    SplitFacts,
    holds_true_class,
    too_many_ruled_out,
    weighted_law,
)
from torchsets.results._guarantee import Guarantee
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
        score, alpha: as for `Conformal`.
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

    def guarantees(self) -> list[Guarantee]:
        """The coverage of rows from the shifted source. With `estimated_from`, it is only an aim."""
        facts, holds = self._calibration(), holds_true_class(self.alpha)
        rows = "a random row of a new unit" if facts.by_unit else "rows"
        text = f"For {rows} from the shifted source, {holds}, if the weights are right."
        if self.estimated_from is not None:
            text = f"The aim, which is no guarantee: for {rows} from the new mix, {holds}."
        beta = weighted_law(self.masses[0].diff().numpy(force=True), self.alpha)
        coverage = Coverage(text, self.alpha, rows=facts.effective_rows, rule=self, beta=beta)
        coverage._is_promised = self.estimated_from is None
        return [coverage]

    def _notes(self) -> list[str]:
        notes = [f"With their weights, the rows are worth {self._calibration().effective_rows:.0f}."]
        if self.estimated_from is not None:
            notes[:0] = [
                "No coverage is guaranteed, since the mix of classes is an estimate from "
                f"{self.estimated_from} unlabelled row{'s' * (self.estimated_from > 1)}.",
                f"The aim, with a margin for its error, is that {holds_true_class(self.alpha)}.",
            ]
        return notes + super()._notes()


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


_STEPS, _TOLERANCE, _GRID = 100, 1e-3, 101
_EVIDENCE = 4
"""A weight of the old mix is ruled out if its log-likelihood is so far below the best."""


@torch.no_grad()
def estimate_priors(probs: Any, model_priors: Any = None) -> Tensor:
    """The frequencies π [N] of the classes among unlabelled rows, from their probabilities [n, N].

    That is an estimate, and no guarantee. It needs calibrated probabilities, independent rows, and classes
    that look as they did. It repeats: weigh each row by π/`model_priors`, renormalise, and set π to λ·old +
    (1 − λ)·the mean row. Each row is weighed by the π of the other rows, and λ is the largest weight that
    predicts them nearly as well as the best. So π leaves the old mix only as far as the rows show, and no
    class gets 0. An uneven old mix is first flattened as far as the rows allow, since its rare classes are
    the ones that a set misses most.

    Args:
        model_priors: [N], the frequencies that the probabilities assume, such as those of the model's
            training data. Counts will do. Without it, the rows are taken to have that very mix, as held-out
            rows do, and the result is their mean probabilities with the sampling noise smoothed out.

    Examples:
        >>> ts.estimate_priors([[1.0, 0.0]] * 2 + [[0.0, 1.0]], [1, 1]).round(decimals=2)
        tensor([0.5000, 0.5000], dtype=torch.float64)
        >>> ts.estimate_priors([[1.0, 0.0]] * 2000 + [[0.0, 1.0]] * 1000, [1, 1]).round(decimals=2)
        tensor([0.6400, 0.3600], dtype=torch.float64)
    """
    probs = to_float64(checks.probs(probs))
    checks.some_rows("probs", len(probs))
    if model_priors is None:
        return _smoothed_mean(probs)
    old = checks.per_class("model_priors", model_priors)
    checks.same_classes(probs.shape[1], len(old), "model_priors")
    if not old.all():
        raise ValueError("model_priors must be above 0 for every class")
    old = (old / old.sum()).to(probs)
    likelihoods = probs / old
    return _shrunk_to(_flattened(old, likelihoods), likelihoods)


def _grid(low: float, high: float, like: Tensor) -> Tensor:
    return torch.linspace(low, high, _GRID, dtype=like.dtype, device=like.device)


def _log_likelihoods(weights: Tensor, ratios: Tensor) -> Tensor:
    """[G], of w·A + (1 − w)·B for `weights` w [G]. Each row is `ratios` [n, 1] times likelier under B."""
    return (weights + (1 - weights) * ratios).log().sum(0)


def _flattened(old: Tensor, likelihoods: Tensor) -> Tensor:
    """The posterior mean of a mix [N] on the line from `old` to equal frequencies, from p/old [n, N]."""
    weights = _grid(0, 1, old)
    weight = _log_likelihoods(weights, likelihoods.mean(1, keepdim=True)).softmax(0) @ weights
    return weight * old + (1 - weight) / len(old)


def _shrunk_to(old: Tensor, likelihoods: Tensor) -> Tensor:
    """λ·`old` + (1 − λ)·the mean posterior, [N], with λ and each row's posterior from the other rows."""
    likelihoods /= (likelihoods @ old)[:, None]
    weights = _grid(-10, 10, old).sigmoid()
    weights[-1] = 1
    priors, posteriors = old, likelihoods * old
    for _ in range(_STEPS if len(posteriors) > 1 else 0):
        others = (posteriors.sum(0) - posteriors).clamp_(min=0).div_(len(posteriors) - 1)
        fits = _log_likelihoods(weights, (others * likelihoods).sum(1, keepdim=True))
        weight = weights[fits >= fits.max() - _EVIDENCE].max()
        posteriors = others.lerp_(old, weight).mul_(likelihoods)
        posteriors /= posteriors.sum(1, keepdim=True)
        before, priors = priors, posteriors.mean(0).lerp(old, weight)
        if (priors - before).abs().sum() < _TOLERANCE:
            break
    return priors


def _smoothed_mean(probs: Tensor) -> Tensor:
    """The posterior mean [N] of each column's mean, under a prior that is fitted to all the columns.

    A column's sum is taken for a Poisson count, in the unit that gives it its variance. With few rows for
    each class, the plain mean would mostly tell which classes happened to be drawn.
    """
    variance = probs.var(0, correction=0).sum() if len(probs) > 1 else probs.new_ones(())
    counts, levels = probs.sum(0) / variance.clamp(min=1e-6), _grid(0, 1, probs)
    evenly_spaced = counts.min().sqrt().lerp(counts.max().sqrt(), levels).square()
    rates = torch.cat([evenly_spaced, counts.quantile(levels)]).clamp(min=counts.mean().clamp(max=10) / 100)
    likelihoods, prior = (counts[:, None] * rates.log() - rates).softmax(1), torch.ones_like(rates)
    for _ in range(2 * _STEPS):
        prior = prior * ((likelihoods @ prior).reciprocal() @ likelihoods) / len(counts)
    means = likelihoods @ (prior * rates) / (likelihoods @ prior)
    return means / means.sum()
