"""The steps that every kind of split conformal prediction takes."""

import copy
from abc import abstractmethod
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchsets import _checks, _units
from torchsets._arithmetic import top_class
from torchsets._chunks import by_class_rows, in_cache
from torchsets._modules import all_or_nothing
from torchsets._part import title
from torchsets.calibration._rule import ScoreRule, scores_at, scores_of, versions
from torchsets.calibration._tuned import Tuned


class SplitConformal(ScoreRule):
    """Calibration has two steps, so that a loader can be read without keeping its probabilities:
    `_true_scores` reduces each batch, and `_settle` turns the results into thresholds."""

    per_row: tuple[str, ...] = ()

    def __init__(self, score: nn.Module, alpha: float, non_empty: bool, tuning: float, seed: int) -> None:
        super().__init__(score)
        self.alpha = _checks.number("alpha", alpha, 0, 1, "()")
        self.non_empty = _checks.flag("non_empty", non_empty)
        self.tuning = _checks.number("tuning", tuning, 0, 1, "()")
        self.seed = _checks.integer("seed", seed, 0)

    @abstractmethod
    def _store(self, scores: Tensor, labels: Tensor, tuning: Tensor, **per_row: Tensor) -> None:
        """Keep what any α needs, from true-class scores [V, n]. The `tuning` [n] rows set no threshold."""

    @abstractmethod
    def _set_thresholds(self) -> None:
        """Apply α to what `_store` kept."""

    @abstractmethod
    def _keeps(self, scores: Tensor, version: int, **per_row: Tensor) -> Tensor:
        """The sets [B, N] of scores [B, N]."""

    @abstractmethod
    def _p_values(self, scores: Tensor, version: int, **per_row: Tensor) -> Tensor:
        """The p-values [B, N] of scores [B, N]."""

    @abstractmethod
    def _checked_value(self, value: Any, like: Tensor) -> Tensor:
        """The one value per row that `per_row` may name, checked."""

    def _learns(self) -> bool:
        """Whether something is chosen from data before the threshold."""
        return isinstance(self.score, Tuned)

    @property
    def chosen_score(self) -> nn.Module:
        """The score in use: the candidate that calibration chose if `score` is `Tuned`, and else `score`."""
        if not isinstance(self.score, Tuned):
            return self.score
        self._require_calibration()
        return self.score.candidates[self._facts["choice"]]

    @torch.no_grad()
    def calibrate(self, probs: Any, labels: Any, *, units: Any = None, **per_row: Any) -> Self:
        """Calibrate on probabilities [n, N] and true classes [n], replacing any earlier calibration.

        Rows with the same value in `units` [n] are not independent, so one seeded row of each is used.
        """
        probs = _checks.probs(probs)
        _checks.some_rows("probs", len(probs))
        labels, per_row = _checks.labels(labels, probs), self._values(probs, per_row)
        if units is not None:
            rows = _units.first_of_each(_units.checked(units, probs), self._shuffled(len(probs)))
            probs, labels, per_row = probs[rows], labels[rows], {k: v[rows] for k, v in per_row.items()}
        with all_or_nothing(self):
            if isinstance(self.score, Tuned):
                tuning = self._tuning_rows(labels)
                self._facts = {"choice": self.score._choose(probs[tuning], labels[tuning], self.alpha)}
            self._settle(self._true_scores(probs, labels), labels, probs.shape[1], per_row)
        return self

    def forward(self, probs: Any, **per_row: Any) -> Tensor:
        """The sets, a boolean [B, N], of probabilities [B, N]."""
        probs, version = self._matched(probs)
        return in_cache(
            lambda p, **values: self._sets(p, version, **values), probs, **self._values(probs, per_row)
        )

    def _sets(self, probs: Tensor, version: int, **per_row: Tensor) -> Tensor:
        scores = scores_of(self.chosen_score, probs)
        mask = self._keeps(scores, version, **per_row)
        return mask | (top_class(scores) & ~mask.any(1, keepdim=True)) if self.non_empty else mask

    def p_values(self, probs: Any, **per_row: Any) -> Tensor:
        """Each class's p-value, [B, N] in float64: (1 + calibration scores ≤ its score)/(n+1).

        It exceeds α exactly where the class is in the set, leaving `delta` and `non_empty` aside.
        """
        probs, version = self._matched(probs)

        def p_values(probs: Tensor, **per_row: Tensor) -> Tensor:
            return self._p_values(scores_of(self.chosen_score, probs.detach()), version, **per_row)

        return by_class_rows(p_values, probs, **self._values(probs, per_row))

    def with_alpha(self, alpha: float) -> Self:
        """A calibrated copy for another α, from the scores that calibration kept. What was tuned stays."""
        self._require_calibration()
        rule = copy.deepcopy(self)
        vars(rule)["alpha"] = _checks.number("alpha", alpha, 0, 1, "()")
        rule._set_thresholds()
        return rule

    def _true_scores(self, probs: Tensor, labels: Tensor) -> Tensor:
        """[n, V], of checked probabilities [n, N] and true classes [n]."""

        def reduced(probs: Tensor, labels: Tensor) -> Tensor:
            return torch.column_stack([scores_at(self.chosen_score, p, labels) for p in versions(probs)])

        return in_cache(reduced, probs, labels)

    def _settle(self, scores: Tensor, labels: Tensor, classes: int, per_row: dict[str, Tensor]) -> None:
        tuning = self._tuning_rows(labels)
        self._facts = {
            "choice": self._facts.get("choice"),
            "rows": int((~tuning).sum()),
            "tuning_rows": int(tuning.sum()),
            "classes": classes,
            "versions": scores.shape[1],
        }
        self._store(scores.T, labels, tuning, **per_row)
        self._set_thresholds()

    def _tuning_rows(self, labels: Tensor) -> Tensor:
        """A seeded share of the rows, as a mask [n]; none if there is nothing to choose."""
        if not self._learns():
            return torch.zeros_like(labels, dtype=torch.bool)
        count = round(self.tuning * len(labels))
        if not 0 < count < len(labels):
            raise ValueError(
                f"{len(labels)} rows are too few to set the share tuning={self.tuning} apart; give more rows"
            )
        return (self._shuffled(len(labels)) < count).to(labels.device)

    def _shuffled(self, rows: int) -> Tensor:
        return torch.randperm(rows, generator=torch.Generator().manual_seed(self.seed))

    def _values(self, like: Tensor, given: dict[str, Any]) -> dict[str, Tensor]:
        if set(given) != set(self.per_row):
            wanted = " and ".join(f"{name}=" for name in self.per_row) or "nothing"
            raise TypeError(
                f"this {type(self).__name__} takes {wanted} as values per row, got "
                f"{sorted(given) or 'none'}; pass them as keywords, in Outputs(per_row=…), or in a batch's "
                "mapping"
            )
        return {name: self._checked_value(value, like) for name, value in given.items()}

    def _coverage(self) -> float:
        return 1 - self.alpha

    def _holds(self) -> str:
        return f"the set holds the true class with probability at least {100 * self._coverage():.10g}%"

    def _tuning_in_words(self) -> list[str]:
        chose = f", and chose {title(self.chosen_score)}" if isinstance(self.score, Tuned) else ""
        return [f"Another {self._facts['tuning_rows']} rows served for tuning{chose}."] * self._learns()
