"""The contract of a head, what it sees, and the heads that need no training."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Self

import torch
from torch import Tensor, nn

from torchsets._core import checks
from torchsets._core.arithmetic import entropy_terms, row_sum, to_float64
from torchsets._core.devices import to_device
from torchsets._parts.fitted import Facts, Fitted
from torchsets._parts.record import TrainingRecord


@dataclass(frozen=True, eq=False)
class Evidence:
    """Everything that is known about a batch without its labels. `evidence[rows]` selects rows.

    Attributes:
        logits: the logits after temperature and priors, [B, N]. A masked class has -inf.
        probs: the probabilities, [B, N].
        mask: the sets that the rule chose, [B, N].
        risk: the plug-in risk, [B], which is the expected loss of those sets if `probs` were right.
        features: the outputs of the layers that `SetClassifier(features=…)` names, [B, D], or None.
        view_logits: the logits of each view after temperature and priors, [B, V, N], or None.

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
    """Evidence together with a head's `inputs` [B, …], so that training computes those only once."""

    inputs: Tensor = field(kw_only=True)

    @classmethod
    def of(cls, evidence: Evidence, inputs: Tensor) -> Self:
        return cls(**{**vars(evidence), "inputs": inputs})


LOG_FLOOR = -20.0


@dataclass(frozen=True, kw_only=True)
class HeadFacts(Facts):
    """How many `features` a row had in training, or 0 if the head reads the logits."""

    features: int


@dataclass(frozen=True)
class Targets:
    """The losses, true classes and units of n rows, of which the first `held_out` are not trained on."""

    held_out: int
    losses: Tensor
    labels: Tensor | None
    units: Tensor
    generator: torch.Generator

    def reordered(self, rows: Tensor, held_out: int) -> "Targets":
        labels = None if self.labels is None else self.labels[rows]
        return Targets(held_out, self.losses[rows], labels, self.units[rows], self.generator)


class Head(Fitted[HeadFacts], ABC):
    """Measures how uncertain each row is. A subclass defines `forward`.

    Any module from `Evidence` to [B] works as a head. This base class adds two things: the head keeps its
    precision under `.half()`, and it carries the record of its training from one classifier to another.

    Examples:
        >>> class Size(ts.heads.Head):
        ...     def forward(self, evidence):
        ...         return evidence.mask.sum(1)
        >>> ts.SetClassifier(None, ts.rewards.Linear(0.2), head=Size())([[2.0, 1.0, 0.0]]).uncertainty
        tensor([2.])
    """

    _namespace = "heads."
    _facts_type = HeadFacts

    def __init__(self) -> None:
        super().__init__()
        self._record = TrainingRecord()

    @abstractmethod
    def forward(self, evidence: Evidence) -> Tensor:
        """The uncertainty [B], larger where a loss is likelier."""

    def prepare(self, evidence: Evidence, generator: torch.Generator) -> None:
        """Size or reset the parameters before each training, from the training rows in `evidence`.

        Draw any random numbers from `generator`.
        """

    def _add_cross_fitted(self, evidence: Evidence, targets: Targets) -> Evidence:
        """Add cross-fitted inputs to all rows. The trainer calls this once, before it splits the rows."""
        return evidence

    def _prepare_fold(self, evidence: Evidence, targets: Targets) -> Evidence:
        """Prepare on the rows that are not held out, and return all rows in the form that `forward` takes."""
        self.prepare(evidence[targets.held_out :], targets.generator)
        return evidence


def log_risk(evidence: Evidence) -> Tensor:
    """The logarithm of the plug-in risk [B], floored, since a full set has a risk of exactly 0."""
    return evidence.risk.float().clamp(min=1e-30).log()


def finite_logits(logits: Tensor) -> Tensor:
    """`logits` [B, …, N] with each entry at most 40 below its row's top, so masked classes are finite."""
    # Only multi-label rows can have an infinite top logit.
    top = logits.amax(-1, keepdim=True).nan_to_num(posinf=-2 * LOG_FLOOR, neginf=2 * LOG_FLOOR)
    return logits.clamp(top + 2 * LOG_FLOOR, top)


def vectors(evidence: Evidence, width: int | None) -> Tensor:
    """The features [B, width] that a head was trained on, or the logits if that `width` is 0.

    A `width` of None takes whatever features there are.
    """
    found = 0 if evidence.features is None else evidence.features.flatten(1).shape[1]
    if width and found != width:
        raise ValueError(
            f"the head was trained on {width} features a row, got {found}; "
            "give the same features, as with Outputs(logits=…, features=…)"
        )
    if evidence.features is None or width == 0:
        return finite_logits(evidence.logits)
    return evidence.features.flatten(1)


def inverse_spread(spread: Tensor, center: Tensor) -> Tensor:
    """1/spread, and 0 for a column that is constant but for rounding."""
    return torch.where(spread > 1e-4 * center.abs(), spread, torch.inf).reciprocal()


class PlugIn(Head):
    """The uncertainty is the expected loss if the probabilities were right. This is the default head.

    Examples:
        >>> classifier = ts.SetClassifier(None, ts.rewards.TopK(1), head=ts.heads.PlugIn())
        >>> classifier(torch.tensor([[2.0, 1.0, 0.0]])).uncertainty
        tensor([0.3348])
    """

    def forward(self, evidence: Evidence) -> Tensor:
        return evidence.risk


class Margin(Head):
    """The uncertainty is 1 − (the largest probability − the second largest), for one true class a row.

    It is computed as the mass below the top plus the second probability, so that rounding does not tie
    confident rows.

    Examples:
        >>> classifier = ts.SetClassifier(None, ts.rewards.TopK(1), head=ts.heads.Margin())
        >>> classifier(torch.tensor([[2.0, 1.0, 0.0]])).uncertainty
        tensor([0.5795])
    """

    def forward(self, evidence: Evidence) -> Tensor:
        others = evidence.probs.scatter(1, evidence.probs.argmax(1, keepdim=True), 0)
        return row_sum(others) + others.amax(1)


class Entropy(Head):
    """The uncertainty is the entropy of the probabilities, −Σ p_i·log p_i.

    Examples:
        >>> classifier = ts.SetClassifier(None, ts.rewards.TopK(1), head=ts.heads.Entropy())
        >>> classifier(torch.tensor([[2.0, 1.0, 0.0]])).uncertainty
        tensor([0.8324])
    """

    def forward(self, evidence: Evidence) -> Tensor:
        return row_sum(entropy_terms(to_float64(evidence.probs))).to(evidence.probs)


class MaxLogit(Head):
    """The uncertainty is minus the largest logit. Masked classes do not count.

    With `p`, a number of at least 1, the logits are first centred and divided by their p-norm.

    Examples:
        >>> classifier = ts.SetClassifier(None, ts.rewards.TopK(1), head=ts.heads.MaxLogit())
        >>> classifier(torch.tensor([[2.0, 1.0, 0.0]])).uncertainty
        tensor([-2.])
    """

    _settings = ("p",)

    def __init__(self, p: float | None = None) -> None:
        super().__init__()
        self.p = None if p is None else checks.number("p", p, 1)

    def forward(self, evidence: Evidence) -> Tensor:
        if self.p is None:
            return -evidence.logits.amax(1)
        known = evidence.logits.isfinite()
        z = to_float64(evidence.logits).where(known, 0)
        centered = (z - (row_sum(z) / known.sum(1).clamp(min=1))[:, None]) * known
        # Scaled to at most 1, so that no power overflows. A row with one class left is as sure as can be.
        centered = centered / centered.abs().amax(1, keepdim=True).clamp(min=1e-30)
        norm = row_sum(centered.abs() ** self.p).clamp(min=1) ** (1 / self.p)
        return torch.where(known.sum(1) > 1, -centered.amax(1) / norm, -1).to(evidence.logits)


class FromFeatures(Head):
    """The uncertainty is `module(features)`, for any `module` from [B, D] to [B] or [B, 1].

    With `residual`, the logarithm of the plug-in risk is added, so the module only has to learn a correction.

    Examples:
        >>> head = ts.heads.FromFeatures(torch.nn.Linear(2, 1))
        >>> rows = ts.Outputs(logits=torch.randn(200, 3), features=torch.randn(200, 2), labels=[0, 1] * 100)
        >>> ts.SetClassifier(None, ts.rewards.TopK(1), head=head).fit(rows).summary.rows
        {'head': 200}
    """

    _settings = ("module", "residual")

    def __init__(self, module: nn.Module, *, residual: bool = False) -> None:
        super().__init__()
        self.module = checks.module("module", module, "nn.Linear(512, 1)")
        self.residual = checks.flag("residual", residual)

    def forward(self, evidence: Evidence) -> Tensor:
        if evidence.features is None:
            raise ValueError(
                "FromFeatures got no features; name a layer with SetClassifier(features=…), or give "
                "Outputs(features=…)"
            )
        weight = next(self.module.parameters(), evidence.features)
        result = self.module(evidence.features.to(weight.dtype))
        s = checks.column("the module's result", result, evidence.risk.shape[0])
        return s + log_risk(evidence) if self.residual else s
