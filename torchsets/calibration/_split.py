"""What every kind of split conformal prediction shares, and a score that is tuned."""

import copy
import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from torchsets import metrics
from torchsets._core import checks
from torchsets._core.arithmetic import at_labels, top_class
from torchsets._core.checks import AT_ONCE, Checker
from torchsets._core.chunks import by_class_rows, in_cache
from torchsets._core.devices import on_host
from torchsets._core.draws import shuffled
from torchsets._core.grouping import Array, as_units, one_of_each_unit
from torchsets._core.intervals import effective_rows
from torchsets._core.modules import all_or_nothing
from torchsets._parts.fitted import Calibrated, ThresholdFacts
from torchsets._parts.part import Part, is_built_in, title
from torchsets.calibration._ranks import rank
from torchsets.results._guarantee import Guarantee, percent, values_recur
from torchsets.results._prediction import Prediction
from torchsets.rewards import Reward
from torchsets.scores._score import scores_at, scores_of
from torchsets.taxonomy._matching import listed


@dataclass(frozen=True, kw_only=True)
class RuleFacts(ThresholdFacts):
    classes: int


@dataclass(frozen=True, kw_only=True)
class ScoreFacts(RuleFacts):
    versions: int


R = TypeVar("R", bound=ScoreFacts)
C = TypeVar("C", bound=Calibrated[Any])


class ScoreRule(Calibrated[R]):
    """A rule that compares scores with thresholds.

    Rounding a float64 threshold is not enough for float32 rows: their scores round at every step, and a
    group of ties could land just below it. So a calibration in float64 is done in float32 too. What it
    keeps has a first dimension of V = 1 or 2 *versions*, and the first is in the calibration's own dtype.
    """

    def __init__(self, score: nn.Module) -> None:
        super().__init__()
        self.score = checks.module("score", score, "scores.LAC()")

    def _checked_probs(self, probs: Any) -> Tensor:
        self._calibration()
        return checks.probs(probs)

    def _matched(self, probs: Tensor) -> tuple[Tensor, int]:
        """Checked probabilities in a dtype that was calibrated, and the version to use for them."""
        facts, is_float32 = self._calibration(), probs.dtype == torch.float32
        checks.same_classes(probs.shape[1], facts.classes, "the calibration")
        if facts.versions == 1:
            return probs if is_float32 else probs.float(), 0
        return probs, int(is_float32)


def versions(probs: Tensor) -> list[Tensor]:
    return [probs] if probs.dtype == torch.float32 else [probs, probs.float()]


class Tuned(Part):
    """In place of a score: the one of `candidates` that gives the smallest sets, or the best mean `reward`.

    A conformal rule compares them at its α on its fraction `tuning` of the rows, which then set no threshold.
    Its `chosen_score` is the winner, the first among ties, and the summary shows each one's figure.

    Examples:
        >>> probs = (3 * torch.randn(1000, 10)).softmax(1)
        >>> rule = ts.Conformal(ts.Tuned([ts.scores.APS(), ts.scores.LAC()]), alpha=0.1)
        >>> rule.calibrate(probs, probs.multinomial(1)).chosen_score
        LAC()
    """

    _settings = ("candidates", "reward")

    def __init__(self, candidates: Iterable[nn.Module], reward: Reward | None = None) -> None:
        super().__init__()
        found = tuple(candidates) if isinstance(candidates, Iterable) else ()
        if not found:
            raise TypeError(f"candidates must be a list of one or more scores, got {candidates!r}")
        if not isinstance(reward, Reward | None):
            raise TypeError(
                f"reward must be one of torchsets.rewards that has a method `reward`, got {reward!r}"
            )
        self.candidates = tuple(checks.module("each candidate", one, "scores.RAPS(0.01, 2)") for one in found)
        self.reward = reward
        self._submodules = nn.ModuleList(found)

    def forward(self, probs: Any) -> Tensor:
        raise TypeError(
            "Tuned gives no scores itself; use it as the score of a conformal rule, which chooses"
        )


def merits(tuned: Tuned, probs: Tensor, labels: Tensor, quantile: Callable[[Tensor], Tensor]) -> list[float]:
    """Of each candidate: its mean reward, or minus its mean size, at the `quantile` of true-class scores."""

    def worth(candidate: nn.Module) -> float:
        scores = scores_of(candidate, probs)
        mask = scores >= quantile(at_labels(scores, labels))
        value = (
            -metrics.mean_size(mask)
            if tuned.reward is None
            else metrics.mean_reward(mask, labels, tuned.reward)
        )
        if not math.isfinite(value):
            raise ValueError(
                f"the reward of {type(candidate).__name__}'s sets is {value}; use a finite reward"
            )
        return float(value)

    return list(map(worth, tuned.candidates))


@dataclass(frozen=True, kw_only=True)
class SplitFacts(ScoreFacts):
    """`choice` is the candidate that `Tuned` chose on another `tuning_rows` rows. `worths` are their figures.

    `ruled_out` has the labels of the rows that score −∞ since their class was not allowed. `allowed` has the
    classes that can be in a set, unless all can.
    """

    choice: int | None
    tuning_rows: int
    worths: list[float] | None = None
    ruled_out: list[int] | None = None
    allowed: list[int] | None = None


@dataclass(frozen=True)
class Restriction:
    """Which of n rows have a label that is not allowed, [n]; and the classes that are allowed at all."""

    ruled_out: Tensor | None = None
    allowed: list[int] | None = None


S = TypeVar("S", bound=SplitFacts)


class SplitConformal(ScoreRule[S]):
    """Calibration has two steps, so that a loader can be read without keeping its probabilities:
    `true_scores` reduces each batch, and `calibrate_on_scores` turns them into thresholds."""

    per_row: tuple[str, ...] = ()
    sorted_scores: Tensor

    def __init__(self, score: nn.Module, alpha: float, non_empty: bool, tuning: float, seed: int) -> None:
        super().__init__(score)
        self.alpha = checks.number("alpha", alpha, 0, 1, "()")
        self.non_empty = checks.flag("non_empty", non_empty)
        self.tuning = checks.number("tuning", tuning, 0, 1, "()")
        self.seed = checks.integer("seed", seed, 0)

    @abstractmethod
    def _store(
        self, facts: SplitFacts, scores: Tensor, labels: Tensor, tuning: Tensor, **per_row: Tensor
    ) -> S:
        """Keep what any α needs, from true-class scores [V, n]. The `tuning` [n] rows set no threshold."""

    @abstractmethod
    def _set_thresholds(self, facts: S) -> None:
        """Apply α to what `_store` kept, and keep the facts."""

    @abstractmethod
    def _sets(self, probs: Tensor, version: int, checker: Checker, **per_row: Tensor) -> Tensor:
        """The sets [B, N] of probabilities [B, N], which may be empty."""

    @abstractmethod
    def _p_values(self, scores: Tensor, version: int, **per_row: Tensor) -> Tensor:
        """The p-values [B, N] of scores [B, N]."""

    @abstractmethod
    def _checked_value(self, value: Any, rows: Tensor, checker: Checker) -> Tensor:
        """The one value per row that `per_row` may name, checked."""

    def _learns(self) -> bool:
        """Whether something is chosen from data before the threshold."""
        return isinstance(self.score, Tuned)

    @property
    def chosen_score(self) -> nn.Module:
        """The score in use: the candidate that calibration chose if `score` is `Tuned`, and else `score`."""
        score: Any = self._modules["score"]  # Several times quicker than the attribute.
        return score.candidates[self._calibration().choice or 0] if isinstance(score, Tuned) else score

    @torch.no_grad()
    def calibrate(self, probs: Any, labels: Any, *, units: Any = None, **per_row: Any) -> Self:
        """Calibrate on probabilities [n, N] and true classes [n], replacing any earlier calibration.

        Rows with the same value in `units` [n] are not independent, so one seeded row of each is used.
        """
        probs = checks.probs(probs)
        checks.some_rows("probs", len(probs))
        labels, values = checks.labels(labels, probs), self._checked_values(probs, per_row, AT_ONCE)
        if units is not None:
            rows = one_of_each_unit(as_units(units, probs), self.seed)
            probs, labels, values = probs[rows], labels[rows], {k: v[rows] for k, v in values.items()}
        with all_or_nothing(self):
            self._calibrate(probs, labels, values, Restriction(), by_unit=units is not None)
        return self

    def forward(self, probs: Any, **per_row: Any) -> Tensor:
        """The sets, a boolean [B, N], of probabilities [B, N]."""
        probs = self._checked_probs(probs)
        values = self._checked_values(probs, per_row, AT_ONCE)
        return in_cache(lambda rows, **own: self._forward_checked(rows, AT_ONCE, **own), probs, **values)

    def _forward_checked(self, probs: Tensor, checker: Checker, /, **per_row: Tensor) -> Tensor:
        probs, version = self._matched(probs)
        mask = self._sets(probs, version, checker, **per_row)
        if not self.non_empty:
            return mask
        if not on_host(mask):
            return mask | (
                top_class(scores_of(self.chosen_score, probs, checker)) & ~mask.any(1, keepdim=True)
            )
        if (empty := mask.view(torch.uint8).amax(1) == 0).any():
            mask[empty] = top_class(scores_of(self.chosen_score, probs[empty], checker))
        return mask

    def p_values(self, probs: Any, **per_row: Any) -> Tensor:
        """Each class's p-value, [B, N] in float64: (1 + calibration scores ≤ its score)/(n+1).

        It exceeds α exactly where the class is in the set, leaving `delta` and `non_empty` aside.
        """
        probs, version = self._matched(self._checked_probs(probs))

        def p_values(probs: Tensor, **per_row: Tensor) -> Tensor:
            return self._p_values(scores_of(self.chosen_score, probs.detach()), version, **per_row)

        return by_class_rows(p_values, probs, **self._checked_values(probs, per_row, AT_ONCE))

    def with_alpha(self, alpha: float) -> Self:
        """A calibrated copy for another α, from the scores that calibration kept. What was tuned stays."""
        rule, facts = copy_for_alpha(self, alpha)
        rule._set_thresholds(facts)
        return rule

    def _calibrate(
        self,
        probs: Tensor,
        labels: Tensor,
        per_row: Mapping[str, Tensor],
        only: Restriction,
        by_unit: bool = False,
    ) -> None:
        score, found = self.score, None
        if isinstance(score, Tuned):
            tuning = self._tuning_rows(labels)
            found = merits(
                score,
                probs[tuning],
                labels[tuning],
                lambda x: self._quantile(x, labels[tuning], probs.shape[1]),
            )
            score = score.candidates[found.index(max(found))]
        scores = true_scores(score, probs, labels)
        self._calibrate_on_scores(scores, labels, probs.shape[1], per_row, only, found, by_unit)

    def _calibrate_on_scores(
        self,
        scores: Tensor,
        labels: Tensor,
        classes: int,
        per_row: Mapping[str, Tensor],
        only: Restriction,
        found: list[float] | None = None,
        by_unit: bool = False,
    ) -> None:
        tuning = self._tuning_rows(labels)
        held, ruled_out = int(tuning.sum()), None
        if only.ruled_out is not None and only.ruled_out.any():
            scores = scores.masked_fill(only.ruled_out[:, None], -torch.inf)
            ruled_out = labels[only.ruled_out].unique().tolist()
        facts = SplitFacts(
            rows=len(labels) - held,
            by_unit=by_unit,
            classes=classes,
            versions=scores.shape[1],
            choice=None if found is None else found.index(max(found)),
            worths=found,
            tuning_rows=held,
            ruled_out=ruled_out,
            allowed=only.allowed,
        )
        self._set_thresholds(self._store(facts, scores.T, labels, tuning, **per_row))

    def _quantile(self, scores: Tensor, labels: Tensor, classes: int) -> Tensor:
        """The threshold at which to compare candidates, from true-class scores [n]."""
        return scores.kthvalue(max(1, rank(len(labels), self.alpha))).values

    def _tuning_rows(self, labels: Tensor) -> Tensor:
        """A seeded fraction of the rows, as a mask [n]; none if there is nothing to choose."""
        if not self._learns():
            return torch.zeros_like(labels, dtype=torch.bool)
        count = round(self.tuning * len(labels))
        if not 0 < count < len(labels):
            raise ValueError(
                f"{len(labels)} rows are too few to set tuning={self.tuning} apart; give more rows"
            )
        return (self._shuffled(len(labels)) < count).to(labels.device)

    def _shuffled(self, rows: int) -> Tensor:
        return shuffled(rows, self.seed)

    def _checked_values(self, rows: Tensor, given: Mapping[str, Any], checker: Checker) -> Mapping[str, Any]:
        if set(given) != set(self.per_row):
            wanted = " and ".join(f"{name}=" for name in self.per_row) or "nothing"
            raise TypeError(
                f"this {type(self).__name__} takes {wanted} as values per row, got "
                f"{sorted(given) or 'none'}; pass them as keywords, in Outputs(per_row=…), or in a batch's "
                "mapping"
            )
        return {name: self._checked_value(value, rows, checker) for name, value in given.items()}

    def _notes(self) -> list[str]:
        chose = f", and chose {title(self.chosen_score)}" if isinstance(self.score, Tuned) else ""
        facts, score = self._calibration(), self.score
        lines = [f"Another {facts.tuning_rows} rows served for tuning{chose}."] * self._learns()
        if isinstance(score, Tuned) and facts.worths:
            name, sign = ("mean size", -1) if score.reward is None else ("mean reward", 1)
            pairs = zip(score.candidates, facts.worths, strict=True)
            lines += [f"  {title(one)}: {name} {sign * merit:.3f}" for one, merit in pairs]
        return lines


def true_scores(score: nn.Module, probs: Tensor, labels: Tensor) -> Tensor:
    """[n, V], in each version, of checked probabilities [n, N] and true classes [n]."""

    def reduced(probs: Tensor, labels: Tensor) -> Tensor:
        return torch.column_stack([scores_at(score, p, labels) for p in versions(probs)])

    if not all(map(is_built_in, score.modules())):
        _refuse_a_score_of_the_batch(score, probs[:64])
    return in_cache(reduced, probs, labels)


def _refuse_a_score_of_the_batch(score: nn.Module, probs: Tensor) -> None:
    """Score the least sure of the rows [B, N] among them and alone. A random score passes."""
    row = int(probs.amax(1).argmin())

    def both() -> Tensor:
        return torch.stack([scores_of(score, probs)[row], scores_of(score, probs[row : row + 1])[0]])

    found = both()
    scale = float(found.nan_to_num(0, 0, 0).abs().max())
    if not found[0].allclose(found[1], atol=1e-3 * scale) and found.equal(both()):
        raise ValueError(
            f"the score {type(score).__name__} gives a row other scores alone than in a batch, so no "
            "threshold keeps its guarantee in other batches; compute each row's scores from that row only, "
            "as with probs.amax(1, keepdim=True) in place of probs.max()"
        )


def copy_for_alpha(rule: C, alpha: float) -> tuple[C, Any]:
    """A copy of a calibrated rule with another α, and its facts without the digests of its own threshold."""
    facts, other = rule._calibration(), copy.deepcopy(rule)
    vars(other)["alpha"] = checks.number("alpha", alpha, 0, 1, "()")
    upstream = facts.state and {key: x for key, x in facts.state.items() if not key.startswith("rule.")}
    return other, replace(facts, state=upstream)


def has_own_calibrate(rule: nn.Module) -> bool:
    """Whether its `calibrate` is that of `SplitConformal`, whose two steps may be called apart."""
    is_inherited = getattr(type(rule), "calibrate", None) is SplitConformal.calibrate
    return is_inherited and "calibrate" not in vars(rule)


@dataclass(eq=False, repr=False, kw_only=True)
class Coverage(Guarantee):
    """That the sets of a split conformal `rule` hold the true class.

    Attributes:
        beta: [2, G], the `law` of each threshold's miss rate.
    """

    name: str = "coverage"
    rule: SplitConformal[Any]
    beta: Array

    _style, _monitor_words = "coverage", ("the coverage", "misses")

    def law(self, counted: float = 1) -> Array:
        return self.beta

    def _limits(self) -> Array:
        return np.full(self.beta.shape[1], self.limit)

    def _recognises(self, prediction: Prediction, labels: Tensor) -> bool:
        kept = self.rule.sorted_scores[0].unique()
        return values_recur(
            kept[: len(kept) // 2], true_scores(self.rule.chosen_score, prediction.probs, labels)[:, 0]
        )


def holds_true_class(alpha: float) -> str:
    return f"the set holds the true class at least {percent(1 - alpha)} of the time"


def weighted_law(weights: Array, alpha: float) -> Array:
    """An approximate `Guarantee.law` for calibration rows with these weights [n], by rising score."""
    missed = weights * (weights.cumsum() - weights <= alpha * weights.sum())
    return np.array([[alpha], [1 - alpha]]) * (
        1 + effective_rows(weights, missed, np.zeros(len(weights), int), 1)
    )


def too_many_ruled_out(labels: list[int]) -> ValueError:
    return ValueError(
        f"calibration rows have the labels {listed(labels)}, which allowed= rules out. No set can cover "
        "them, and they alone use up alpha; allow those classes, or drop their rows if they cannot occur"
    )
