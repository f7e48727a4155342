"""Kernel ridge regression on features, and full conformal sets from it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from torchsets._core import checks
from torchsets._core.chunks import by_rows
from torchsets._core.devices import has_float64, to_device, unfitted
from torchsets._core.errors import TooFewRowsWarning, warn
from torchsets._core.grouping import Array
from torchsets._core.modules import all_or_nothing
from torchsets._parts.fitted import Calibrated, Fitted
from torchsets._parts.part import digest
from torchsets.calibration import _ranks
from torchsets.calibration._split import RuleFacts, copy_for_alpha, holds_true_class
from torchsets.results._guarantee import Guarantee

MOST_ROWS, MOST_ENTRIES = 3000, 1_000_000
"""Up to this n, and this n·N, the n × n inverse and the work for a row stay small."""
SHARPNESS = 10
"""A prediction times this is a logit."""
_FARTHEST, _SMOOTHING, _RIDGE = 2, 1e-8, 0.003
_DIAGONAL = _FARTHEST - _SMOOTHING**0.5 + _RIDGE
_TIE = 1 + 1e-5
"""Scores that are equal in exact arithmetic, as those of equal rows are, may differ by this factor."""


class KernelRidge(Fitted[Any]):
    """Regression of one-hot labels Y on the kernel 2 − |x − x'| of unit-length rows, with a tiny ridge ρ.

    That kernel has no bandwidth, so it also suits features that all point nearly the same way. Only the rows
    and Y are stored. A = (K + ρI)⁻¹ and a = A·Y are computed from them again, in float64.
    """

    _sized_by_data = True
    points: Tensor
    targets: Tensor
    directions: Tensor
    inverse: Tensor
    weights: Tensor
    labels: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ("points", "targets", "directions", "inverse", "weights", "labels"):
            self.register_buffer(name, unfitted(), persistent=name in ("points", "targets"))

    def fit(self, features: Tensor, labels: Tensor, classes: int) -> None:
        self.points, self.targets = features.to(torch.float32, copy=True), F.one_hot(labels, classes).bool()
        self._solve()

    def _solve(self) -> None:
        device = self.points.device if has_float64(self.points.device) else "cpu"
        self.directions = _unit(self.points.to(device).double())
        kernel = self.kernel(self.points).fill_diagonal_(_DIAGONAL)
        self.inverse = torch.cholesky_inverse(torch.linalg.cholesky(kernel)).contiguous()
        self.weights = self.inverse @ self.targets.to(self.inverse)
        self.labels = self.targets.to(device).byte().argmax(1)

    def kernel(self, features: Tensor) -> Tensor:
        """[B, n]. New rows are rounded to float32, as the stored ones were."""
        x = _unit(features.float().to(self.directions.device).double())
        return _FARTHEST - (2 + _SMOOTHING - 2 * (x @ self.directions.T)).sqrt()

    def forward(self, features: Tensor) -> Tensor:
        """The predictions [B, N], in float32."""
        found = by_rows(lambda x: self.kernel(x) @ self.weights, 32 * self.points.shape[0], features)
        return found.float().to(features.device)

    def left_out(self) -> Tensor:
        """Each row's prediction [n, N] from the other rows."""
        return self.targets.to(self.weights) - self.weights / self.inverse.diagonal()[:, None]

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args)
        if self.points.numel():
            self._solve()


@dataclass(eq=False, repr=False, kw_only=True)
class _Coverage(Guarantee):
    name: str = "coverage"
    _style, _monitor_words = "coverage", ("the coverage", "misses")

    def law(self, counted: float = 1) -> Array:
        """No exact law is known. That of half as many split rows is wider than any that was measured."""
        return super().law(counted) / 2


class FullConformal(Calibrated[RuleFacts]):
    """Sets straight from features, where every labelled row both teaches the classes and calibrates.

    For each class y, give the new row that label, and predict each of the n + 1 rows from the others by
    kernel ridge regression. A row's score is the softmax of 10 times its prediction, at its label. Class y
    is in the set if at least ⌊α·(n+1)⌋ of the n other scores are at most the new row's. No setting depends
    on the rows, so the coverage is at least 1 − α on average.

    A row takes O(n² + n·N), so it suits up to 3000 labels. It keeps their features, and compares them by
    their angles alone. As a rule, it needs `SetClassifier(outputs="features")`.

    Args:
        alpha: the fraction of the sets that may miss the true class.

    Examples:
        >>> labels = torch.arange(30) % 3
        >>> rule = ts.FullConformal(0.1).calibrate(torch.eye(3)[labels] + 0.1 * torch.randn(30, 3), labels)
        >>> rule([[0.0, 1.0, 0.0]])
        tensor([[False,  True, False]])
    """

    _settings = ("alpha",)
    _facts_type = RuleFacts

    def __init__(self, alpha: float) -> None:
        super().__init__()
        self.alpha = checks.number("alpha", alpha, 0, 1, "()")
        self.ridge = KernelRidge()

    @torch.no_grad()
    def calibrate(self, features: Any, labels: Any, classes: int | None = None) -> Self:
        """Learn from the features [n, D] and true classes [n] of independent rows, with no copies.

        `classes` is N. Give it unless the last class is sure to have a label.
        """
        x = _checked(features)
        checks.some_rows("features", len(x))
        y = checks.integers("labels", labels, len(x))
        count = checks.integer("classes", int(y.max()) + 1 if classes is None else classes, 2)
        y = checks.labels(y, x[:, :1].expand(-1, count))
        if len(x) > 4 * MOST_ROWS:
            raise ValueError(
                f"{len(x)} rows are above the limit of {4 * MOST_ROWS} for FullConformal, whose memory grows "
                "with their square; use Conformal, or let ts.auto choose"
            )
        with all_or_nothing(self):
            self.ridge.fit(x, y, count)
            self._note(RuleFacts(rows=len(x), classes=count))
        return self

    def with_alpha(self, alpha: float) -> Self:
        """A calibrated copy for another α."""
        rule, facts = copy_for_alpha(self, alpha)
        rule._note(facts)
        return rule

    def _note(self, facts: RuleFacts) -> None:
        self._rank = _ranks.rank(facts.rows, self.alpha)
        self._facts = replace(facts, digest=digest([self._rank, self.ridge.points[:, 0].tolist()]))
        if not self._rank:
            warn(_ranks.too_few(facts.rows, self.alpha), TooFewRowsWarning)

    def set_extra_state(self, state: Tensor) -> None:
        super().set_extra_state(state)
        self._rank = _ranks.rank(self._facts.rows if self._facts else 0, self.alpha)

    def forward(self, features: Any) -> Tensor:
        """The sets, a boolean [B, N], of features [B, D]."""
        return self._predict(_checked(features))[1]

    def _predict(self, features: Tensor, are_own: bool = False) -> tuple[Tensor, Tensor]:
        """The logits and the sets, each [B, N]. Rows that `are_own` are predicted from the other rows."""
        facts = self._calibration()
        same_width(features, self.ridge.points.shape[1])
        # On a CPU, a chunk is far below the limit of memory, and stays in the cache.
        size = (128 if features.is_cpu else 16) * facts.rows * (facts.classes + 8)
        found = by_rows(self._of_own_rows if are_own else self._of_new_rows, size, features)
        logits, below = to_device(found, features.device).unbind(1)
        return logits.float(), below >= self._rank

    def _of_new_rows(self, features: Tensor) -> Tensor:
        """Extend the inverse by each row, through its Schur complement s."""
        ridge, k = self.ridge, self.ridge.kernel(features)
        v, own = k @ ridge.inverse, k @ ridge.weights
        s = _DIAGONAL - (k * v).sum(1, keepdim=True)
        diagonal = ridge.inverse.diagonal() + v * v / s
        pull = v / (s * diagonal)
        others = (ridge.weights * (-1 / diagonal)[..., None]).addcmul_(-pull[..., None], own[:, None])
        at_most = self._at_most(own, others, pull)
        return torch.stack([SHARPNESS * own, at_most.sum(1, dtype=torch.int32).to(own)], 1)

    def _of_own_rows(self, features: Tensor) -> Tensor:
        """Each row stands for the nearest stored one, whose label is taken away."""
        ridge, left_out = self.ridge, self.ridge.left_out()
        rows = ridge.kernel(features).argmax(1)
        own, pull = left_out[rows], -ridge.inverse[rows] / ridge.inverse.diagonal()
        targets = ridge.targets.to(own)
        others = left_out - targets - pull[..., None] * targets[rows, None]
        at_most = self._at_most(own, others, pull)
        at_most[torch.arange(len(rows), device=rows.device), rows] = False
        return torch.stack([SHARPNESS * own, at_most.sum(1, dtype=own.dtype)], 1)

    def _at_most(self, own: Tensor, others: Tensor, pull: Tensor) -> Tensor:
        """[B, n, N]: whether row i's score is at most the new row's, if that has the label y.

        Args:
            own: [B, N], the new row's prediction.
            others: [B, n, N], those of the n rows less their labels, if the new row's label were all zeros.
                It is overwritten.
            pull: [B, n], what its label y adds to their entry y.
        """
        labels = self.ridge.labels[None, :, None].expand(own.shape[0], -1, 1)
        true = (SHARPNESS * (others.gather(2, labels) + 1)).exp()
        odds = others.mul_(SHARPNESS).exp_().scatter_(2, labels, true)
        total, gain = odds.sum(2, keepdim=True), (SHARPNESS * pull).exp()[..., None] - 1
        bounds = odds.mul_(gain).add_(total).mul_(_TIE * (SHARPNESS * own).softmax(1)[:, None])
        # Only for a row's own label does its numerator gain too.
        return bounds.scatter_(2, labels, bounds.gather(2, labels) / (1 + gain)) >= true

    def guarantees(self) -> list[Guarantee]:
        """What the sets promise."""
        facts = self._calibration()
        holds = holds_true_class(self.alpha)
        return [_Coverage(f"{holds.capitalize()}, {facts.scope}.", self.alpha, rows=facts.rows)]

    def _notes(self) -> list[str]:
        facts, unseen = self._calibration(), int((~self.ridge.targets.any(0)).sum())
        notes = ["The same rows taught the classes, as full conformal prediction allows."]
        notes += [f"{unseen} of the {facts.classes} classes had no label, and are seldom in a set."] * (
            unseen > 0
        )
        return notes + [f"There were too few rows: {_ranks.too_few(facts.rows, self.alpha)}."] * (
            not self._rank
        )


def _unit(x: Tensor) -> Tensor:
    """Each row with the length 1, or 0."""
    length = (x * x).sum(1, keepdim=True).sqrt()
    return x / (length + (length == 0))


def _checked(features: Any) -> Tensor:
    x = checks.tensor("features", features).detach().float()
    if x.ndim != 2 or not x.shape[1]:
        raise ValueError(f"features must have shape [B, D], got {list(x.shape)}; for one row, use x[None]")
    return checks.finite("features", x)


def same_width(features: Tensor, width: int) -> None:
    if features.shape[1] != width:
        raise ValueError(
            f"got {features.shape[1]} features a row, but the classes were learned from {width}; give those "
            "of the same model and layer"
        )
