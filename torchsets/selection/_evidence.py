"""What a head sees."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Self

import torch
from torch import Tensor

from torchsets._core.devices import to_device


@dataclass(frozen=True, eq=False)
class Evidence:
    """All that is known about a batch without its labels. `evidence[rows]` selects rows.

    Attributes:
        logits: [B, N], after temperature and priors. A masked class, or a probability of 0, is -inf.
        probs: [B, N].
        mask: [B, N], the sets that the rule chose.
        risk: [B], the plug-in risk: the expected loss of those sets if `probs` were right.
        features: [B, D], from the layers that `SetClassifier(features=…)` names, or None.
        view_logits: [B, V, N], the logits of each view after temperature and priors, or None.

    Examples:
        >>> p = torch.tensor([[0.5, 0.3, 0.2]])
        >>> evidence = ts.Evidence(logits=p.log(), probs=p, mask=p > 0.4, risk=torch.tensor([0.5]))
        >>> ts.heads.Margin()(evidence)
        tensor([0.8000])
    """

    logits: Tensor
    probs: Tensor
    mask: Tensor
    risk: Tensor
    features: Tensor | None = None
    view_logits: Tensor | None = None

    def __post_init__(self) -> None:
        if not all(isinstance(value, Tensor) for value in self._tensors().values()):
            found = {name: type(value).__name__ for name, value in self._tensors().items()}
            raise TypeError(f"Evidence holds tensors, got {found}; convert them with torch.as_tensor")
        shapes = {name: list(value.shape) for name, value in self._tensors().items()}
        matrix = shapes["probs"]
        aligned = all(shape[:1] == matrix[:1] for shape in shapes.values()) and self.risk.ndim == 1
        if not (aligned and len(matrix) == 2 and shapes["logits"] == shapes["mask"] == matrix):
            raise ValueError(
                f"Evidence needs logits, probs and mask [B, N], risk [B], and B rows throughout; got {shapes}"
            )

    def __len__(self) -> int:
        return self.risk.shape[0]

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return self._map(lambda x: x[rows])

    def to(self, device: torch.device | str) -> Self:
        """The same evidence on another device."""
        return self._map(lambda x: to_device(x, torch.device(device)))

    def _tensors(self) -> dict[str, Tensor]:
        return {f.name: value for f in fields(self) if (value := getattr(self, f.name)) is not None}

    def _map(self, fn: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, **{name: fn(value) for name, value in self._tensors().items()})


@dataclass(frozen=True, eq=False)
class Encoded(Evidence):
    """For training: with a head's `inputs` [B, …], which are computed once."""

    inputs: Tensor = field(kw_only=True)

    @classmethod
    def of(cls, evidence: Evidence, inputs: Tensor) -> Self:
        return cls(**{**vars(evidence), "inputs": inputs})
