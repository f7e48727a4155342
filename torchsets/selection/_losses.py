"""The losses that a selector can control: what a set loses at the truth, and what it is expected to lose."""

from typing import Any

from torch import Tensor, nn

from torchsets._arithmetic import at_labels, members_of, top_class, weighted_sum, widest
from torchsets._chunks import by_class_rows, in_cache
from torchsets._part import title
from torchsets.rewards import Reward
from torchsets.rewards._multilabel import LabelReward, chance_of_holding_all

Loss = str | Reward | LabelReward

_NAMED = {
    "miss": ("a miss: the set lacks the true class", "a miss: the set lacks a true label"),
    "top1": (
        "a top-1 error: the most probable class is wrong",
        "a top-1 error: the most probable label is not true",
    ),
}


def resolve(loss: Any, rule: nn.Module) -> Loss:
    if loss is None:
        return rule if isinstance(rule, Reward | LabelReward) else "miss"
    if not (isinstance(loss, Reward | LabelReward) or (isinstance(loss, str) and loss in _NAMED)):
        raise ValueError(f"loss must be 'miss', 'top1' or a reward that has a method `reward`, got {loss!r}")
    return loss


def in_words(loss: Loss, multilabel: bool) -> str:
    if isinstance(loss, str):
        return _NAMED[loss][multilabel]
    return f"the regret from the best possible reward of {title(loss)}"


def plug_in_risk(loss: Loss, multilabel: bool, mask: Tensor, probs: Tensor, **per_row: Any) -> Tensor:
    """The expected loss [B] of the sets [B, N], if `probs` [B, N] were right."""

    def risk(mask: Tensor, probs: Tensor, **per_row: Any) -> Tensor:
        if isinstance(loss, LabelReward):
            return (loss._expected_best(widest(probs)) - loss._expected(mask, widest(probs))).clamp(min=0)
        if multilabel:
            return 1 - (chance_of_holding_all(mask, widest(probs)) if loss == "miss" else probs.amax(1))
        return weighted_sum(probs, by_class(loss, mask, probs, **per_row))

    chunked = by_class_rows if multilabel else in_cache
    return (chunked if isinstance(loss, str) else loss._traceable(chunked))(risk, mask, probs, **per_row).to(
        probs
    )


def observed(loss: Loss, mask: Tensor, probs: Tensor, labels: Tensor, **per_row: Any) -> Tensor:
    """The loss [B] of the sets [B, N] at the true classes [B], or at multi-hot labels [B, N]."""

    def losses(mask: Tensor, probs: Tensor, labels: Tensor, **per_row: Any) -> Tensor:
        if isinstance(loss, LabelReward):
            return (loss._best(labels) - loss._reward(mask, labels)).clamp(min=0)
        if labels.ndim == 2:
            return (labels & ~mask if loss == "miss" else top_class(probs) & ~labels).any(1)
        return at_labels(by_class(loss, mask, probs, **per_row), labels)

    return by_class_rows(losses, mask, probs, labels, **per_row).to(probs)


def by_class(loss: Loss, mask: Tensor, probs: Tensor, **per_row: Any) -> Tensor:
    """The loss of each row's set if the true class were i, as [B, N]."""
    assert not isinstance(loss, LabelReward)
    if isinstance(loss, str):
        return members_of(~mask if loss == "miss" else ~top_class(probs), probs)
    regret = loss.best_payoffs(probs, **per_row) - loss.payoffs(members_of(mask, probs), **per_row)
    return regret.clamp(min=0)  # Equal rewards of two different sets may differ in the last bit.
