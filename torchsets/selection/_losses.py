"""The losses that a selector can control, each as what a set would lose under every possible true class."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from torchsets._arithmetic import top_class
from torchsets._part import title
from torchsets.rewards import Reward

Loss = str | Reward

_NAMED = {
    "miss": "a miss: the set lacks the true class",
    "top1": "a top-1 error: the most probable class is wrong",
}


def resolve(loss: Any, rule: nn.Module) -> Loss:
    if loss is None:
        return rule if isinstance(rule, Reward) else "miss"
    if not (isinstance(loss, Reward) or (isinstance(loss, str) and loss in _NAMED)):
        raise ValueError(f"loss must be 'miss', 'top1' or a reward, got {loss!r}")
    return loss


def in_words(loss: Loss) -> str:
    if isinstance(loss, str):
        return _NAMED[loss]
    return f"the regret from the best possible reward of {title(loss)}"


def by_class(loss: Loss, mask: Tensor, probs: Tensor, per_row: Mapping[str, Any]) -> Tensor:
    """The loss of each row's set if the true class were i, as [B, N].

    The entry at the true class is the observed loss, and the sum weighted by `probs` is the plug-in risk.
    """
    if isinstance(loss, str):
        return (~mask if loss == "miss" else ~top_class(probs)).to(probs)
    regret = loss.best_payoffs(probs, **per_row) - loss.payoffs(mask.to(probs), **per_row)
    return regret.clamp(min=0)  # Equal rewards of two different sets may differ in the last bit.
