"""The contract of a stage."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from torchsets._parts.fitted import Facts, Fitted
from torchsets._parts.record import TrainingRecord


@dataclass(frozen=True, kw_only=True)
class StageFacts(Facts):
    """`words` say what the stage learned from its `rows`. `numbers` are what a user's `fit` set."""

    rows: int
    classes: int
    words: str = ""
    numbers: dict[str, float] | None = None


class Stage(Fitted[StageFacts], ABC):
    """A subclass defines `forward` and, if it learns from labelled rows, `fit`.

    Either also gets the logits of each view, [B, V, N] or None, if it has the argument `view_logits`. `fit`
    may likewise take `units`. The tensors and numbers that it assigns to attributes are saved with the
    predictor.

    Examples:
        >>> class Centered(ts.stages.Stage):
        ...     def fit(self, logits, labels, features):
        ...         self.mean = logits.mean(0)
        ...     def forward(self, logits, features):
        ...         return logits - self.mean
        >>> rows = ts.Outputs(logits=[[5.0, 0.0], [3.0, 0.0]], labels=[0, 1])
        >>> ts.SetClassifier(None, ts.rewards.TopK(1), stages=[Centered()]).fit(rows)(rows).sets()
        [[0], [1]]
    """

    _namespace = "stages."
    _facts_type = StageFacts
    _sized_by_data = True

    def __init__(self) -> None:
        super().__init__()
        self._record = TrainingRecord()

    @abstractmethod
    def forward(self, logits: Tensor, features: Tensor | None) -> Tensor:
        """New logits [B, N], from logits [B, N] and features [B, D] or None. A row's must not depend on the
        other rows."""

    def fit(self, logits: Tensor, labels: Tensor, features: Tensor | None) -> Any:
        """Learn from n rows with the true classes `labels` [n], in place of what was learned before."""

    def __setattr__(self, name: str, value: Any) -> None:
        if type(value) is Tensor and name not in self._parameters:
            vars(self).pop(name, None)
            self._buffers[name] = value
        else:
            super().__setattr__(name, value)
        if (
            (facts := self._facts) and facts.numbers and name in facts.numbers
        ):  # So that a classifier notices.
            self._facts = replace(facts, numbers=facts.numbers | {name: value})

    def set_extra_state(self, state: Tensor) -> None:
        super().set_extra_state(state)
        vars(self).update((self._facts and self._facts.numbers) or {})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        """A fresh stage may lack the tensors that `fit` assigns."""
        for key, value in state_dict.items():
            name = key.removeprefix(prefix)
            is_own = key.startswith(prefix) and "." not in name and name != "_extra_state"
            if is_own and getattr(self, name, None) is None and self._users_forward:
                self.__setattr__(
                    name, nn.Parameter(value.clone()) if name in self._parameters else value.clone()
                )
        super()._load_from_state_dict(state_dict, prefix, *args)


def learns(stage: Stage) -> bool:
    return type(stage).fit is not Stage.fit


def numbers_of(stage: Stage) -> dict[str, float]:
    own = {name: x for name, x in vars(stage).items() if name != "training"}
    return {name: x for name, x in own.items() if isinstance(x, int | float)}


def record_of_stage(stage: Stage) -> TrainingRecord:
    return stage._record


def takes(method: Callable[..., Any], argument: str) -> bool:
    return argument in inspect.signature(method).parameters
