"""The losses that a selector can control: what a set loses at the truth, and what it is expected to lose."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchsets._core.arithmetic import as_floats, at_labels, sum_outside, to_float64, top_class, weighted_sum
from torchsets._core.checks import Checker
from torchsets._parts.part import title, traceable
from torchsets.rewards import CostMatrix, Reward, TopK
from torchsets.rewards._multilabel import LabelReward, chance_of_holding_all

LossSetting = str | Reward | LabelReward
Values = Mapping[str, Any]
_ROUNDING = 1.00001
"""Room for a loss that float32 rounds up."""


class Loss:
    """A miss, for one true class a row. The other losses are its subclasses.

    The methods take sets [B, N], checked probabilities [B, N], and the values per row that a reward declares.
    """

    words = "a miss: the set lacks the true class"
    failure: str | None = "sets lack the true class"
    """Of rows whose loss is 1; or None if a loss can be more than a yes or a no."""
    per_row: tuple[str, ...] = ()
    """The names of the values per row that it takes."""
    is_top1 = False
    """Whether it is the error of an answer of one class."""

    def checked_values(self, probs: Tensor, values: Values, checker: Checker) -> Values:
        return values

    def largest(self, classes: int, own_sets: bool) -> float | None:
        """A bound on the loss of any set, or of a reward's `own_sets`. None if it is 0 or 1, or unknown."""
        return None

    def by_class(self, mask: Tensor, probs: Tensor, values: Values) -> Tensor:
        """The loss of each row's set if the true class were i, as [B, N]."""
        return as_floats(~mask, probs)

    def expected(self, mask: Tensor, probs: Tensor, values: Values) -> Tensor:
        """The plug-in risk [B]: the expected loss if `probs` were right."""
        return sum_outside(probs, mask)

    def observed(self, mask: Tensor, probs: Tensor, labels: Tensor, values: Values) -> Tensor:
        """The loss [B] at the true classes [B], or at multi-hot labels [B, N]."""
        return at_labels(self.by_class(mask, probs, values), labels)


class _TopError(Loss):
    words = "a top-1 error: the most probable class is wrong"
    failure, is_top1 = "answers are wrong", True

    def by_class(self, mask: Tensor, probs: Tensor, values: Values) -> Tensor:
        return as_floats(~top_class(probs), probs)

    def expected(self, mask: Tensor, probs: Tensor, values: Values) -> Tensor:
        return sum_outside(probs, top_class(probs))


class AnswerError(_TopError):
    """A top-1 error, for a reward whose sets may lack the top class. The answer is the set's first."""

    words = "a wrong answer: the first class of the set is wrong"

    def by_class(self, mask: Tensor, probs: Tensor, values: Values) -> Tensor:
        return as_floats(~top_class(probs.masked_fill(~mask & mask.any(1, keepdim=True), -1)), probs)


class _Regret(Loss):
    def __init__(self, reward: Reward) -> None:
        self.reward, self.words, self.failure = reward, _regret_in_words(reward), None
        self.per_row = getattr(reward, "per_row", ())

    def checked_values(self, probs: Tensor, values: Values, checker: Checker) -> Values:
        return self.reward._checked_values(probs, values, checker)

    def largest(self, classes: int, own_sets: bool) -> float | None:
        bound = self.reward._largest_regret(
            torch.zeros(1, classes, dtype=torch.float64, device="cpu"), own_sets
        )
        return bound * _ROUNDING if bound and math.isfinite(bound) else None

    def by_class(self, mask: Tensor, probs: Tensor, values: Values) -> Tensor:
        regret = self.reward.best_payoffs(probs, **values) - self.reward.payoffs(
            as_floats(mask, probs), **values
        )
        return regret.clamp_(min=0)  # Equal rewards of two different sets may differ in the last bit.

    def expected(self, mask: Tensor, probs: Tensor, values: Values) -> Tensor:
        return weighted_sum(probs, traceable(self.reward, self.by_class)(mask, probs, values))


class Cost(_Regret):
    """What an answer costs: its entry in a table of costs, or under any other reward, its regret."""

    def by_class(self, mask: Tensor, probs: Tensor, values: Values) -> Tensor:
        if isinstance(self.reward, CostMatrix):
            return -self.reward.payoffs(as_floats(mask, probs))
        return super().by_class(mask, probs, values)


class _LabelMiss(Loss):
    words = "a miss: the set lacks a true label"
    failure = "sets lack a true label"

    def expected(self, mask: Tensor, probs: Tensor, values: Values) -> Tensor:
        return 1 - chance_of_holding_all(mask, to_float64(probs))

    def observed(self, mask: Tensor, probs: Tensor, labels: Tensor, values: Values) -> Tensor:
        return (labels & ~mask).any(1)


class _LabelTopError(Loss):
    words = "a top-1 error: the most probable label is not true"
    failure, is_top1 = "answers are wrong", True

    def expected(self, mask: Tensor, probs: Tensor, values: Values) -> Tensor:
        return 1 - probs.amax(1)

    def observed(self, mask: Tensor, probs: Tensor, labels: Tensor, values: Values) -> Tensor:
        return (top_class(probs) & ~labels).any(1)


class _LabelRegret(Loss):
    def __init__(self, reward: LabelReward) -> None:
        self.reward, self.words, self.failure = reward, _regret_in_words(reward), None
        self.per_row = getattr(reward, "per_row", ())

    def largest(self, classes: int, own_sets: bool) -> float | None:
        bound = self.reward._largest_regret(classes)
        return bound * _ROUNDING if bound else None

    def expected(self, mask: Tensor, probs: Tensor, values: Values) -> Tensor:
        return traceable(self.reward, self.reward._regret)(mask, to_float64(probs))

    def observed(self, mask: Tensor, probs: Tensor, labels: Tensor, values: Values) -> Tensor:
        return self.reward._regret(mask, labels)


NAMED = {"miss": (Loss, _LabelMiss), "top1": (_TopError, _LabelTopError)}


def loss_setting(loss: Any, rule: nn.Module) -> LossSetting:
    """`SetClassifier(loss=…)`, checked and with its default."""
    if loss is None:
        return rule if isinstance(rule, Reward | LabelReward) else "miss"
    if not (isinstance(loss, Reward | LabelReward) or (isinstance(loss, str) and loss in NAMED)):
        raise ValueError(f"loss must be 'miss', 'top1' or a reward that has a method `reward`, got {loss!r}")
    return loss


def loss_of(setting: LossSetting, rule: nn.Module, multilabel: bool) -> Loss:
    top_k = rule.k if type(rule) is TopK else None
    if isinstance(setting, str):
        loss = NAMED[setting][multilabel]()
    elif setting is rule and top_k:  # The regret of its own sets is a miss, which is quicker to compute.
        loss = Loss()
    else:
        return _LabelRegret(setting) if isinstance(setting, LabelReward) else _Regret(setting)
    if top_k == 1:
        loss.words, loss.failure, loss.is_top1 = _TopError.words, _TopError.failure, True
    elif setting == "miss" and type(rule) is CostMatrix:
        loss.words, loss.failure, loss.is_top1 = "a wrong answer", _TopError.failure, True
    return loss


def _regret_in_words(reward: nn.Module) -> str:
    return f"the reward that is lost against the best answer, under {title(reward)}"
