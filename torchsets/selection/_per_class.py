"""The heads of Franc and Průša (2019): one linear function of a feature map for each predicted class."""

from abc import abstractmethod

import torch
from torch import Tensor, nn

from torchsets._core import checks
from torchsets._core.arithmetic import to_float64
from torchsets._core.chunks import by_rows
from torchsets._core.devices import unfitted
from torchsets._core.errors import NotCalibratedError
from torchsets.selection._evidence import Evidence
from torchsets.selection._head import Head, HeadFacts, inverse_spread, vectors

_MAX_WEIGHTS = 2**22
_GAIN = 10


class _PerClass(Head):
    _sized_by_data = True
    center: Tensor  # [N, D], for each predicted class.
    scale: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("center", unfitted())
        self.register_buffer("scale", unfitted())
        self.weight = nn.Parameter(unfitted())
        self.bias = nn.Parameter(unfitted())

    @abstractmethod
    def _terms(self, width: int) -> int:
        """How many columns ψ makes of `width`."""

    @abstractmethod
    def _feature_map(self, x: Tensor) -> Tensor:
        """ψ(x), [B, terms], of [B, D]."""

    def prepare(self, evidence: Evidence, generator: torch.Generator) -> None:
        x, predicted, classes = vectors(evidence, None).float(), _predicted(evidence), evidence.probs.shape[1]
        if (count := classes * self._terms(x.shape[1])) > _MAX_WEIGHTS:
            raise ValueError(
                f"{type(self).__name__} would have {count} weights for {classes} classes and {x.shape[1]} "
                f"features, above the limit of {_MAX_WEIGHTS}; give fewer features, or use Residual"
            )
        # Centring on each class changes no function that the head can express, but makes them easier to
        # reach.
        sums = x.new_zeros(classes, x.shape[1]).index_add(0, predicted, x)
        self.center = (sums + x.mean(0)) / (predicted.bincount(minlength=classes)[:, None] + 1)
        self.scale = inverse_spread((x - self.center[predicted]).square().mean(0).sqrt(), x.mean(0))
        self.weight = nn.Parameter(x.new_zeros(classes, self._terms(x.shape[1])))
        self.bias = nn.Parameter(x.new_zeros(classes))
        self._facts = HeadFacts(features=0 if evidence.features is None else x.shape[1])

    def forward(self, evidence: Evidence) -> Tensor:
        if self._facts is None:
            raise NotCalibratedError(f"{type(self).__name__} is not trained; call fit on the classifier")
        checks.same_classes(evidence.probs.shape[1], len(self.bias), "the head's training data")

        def uncertainty(x: Tensor, predicted: Tensor) -> Tensor:
            terms = self._feature_map((to_float64(x) - self.center[predicted]) * self.scale)
            # The gain lets a few terms reach large weights at the trainer's rate, and keeps many from racing.
            return (
                _GAIN
                * ((terms * self.weight[predicted]).sum(1) / terms.shape[1] ** 0.5 + self.bias[predicted])
            ).float()

        x = vectors(evidence, self._facts.features)
        return by_rows(uncertainty, 48 * self.weight.shape[1], x, _predicted(evidence))


class Linear(_PerClass):
    """s = xᵀu_h + v_h, with one (u, v) for each predicted class h. x is the features, or else the logits.

    h is the set's most probable class. It starts from nothing, so it suits few features and many rows.

    Examples:
        >>> logits, features, labels = torch.randn(200, 3), torch.randn(200, 2), torch.randint(3, (200,))
        >>> classifier = ts.SetClassifier(None, ts.rewards.TopK(1), head=ts.heads.Linear())
        >>> classifier.fit(ts.Outputs(logits=logits, features=features, labels=labels)).summary.rows
        {'head': 200}
    """

    def _terms(self, width: int) -> int:
        return width

    def _feature_map(self, x: Tensor) -> Tensor:
        return x


class Quadratic(_PerClass):
    """As `Linear`, on x and all products of two of its entries.

    Examples:
        >>> logits, features, labels = torch.randn(200, 3), torch.randn(200, 2), torch.randint(3, (200,))
        >>> classifier = ts.SetClassifier(None, ts.rewards.TopK(1), head=ts.heads.Quadratic())
        >>> classifier.fit(ts.Outputs(logits=logits, features=features, labels=labels)).summary.rows
        {'head': 200}
    """

    def _terms(self, width: int) -> int:
        return width * (width + 3) // 2

    def _feature_map(self, x: Tensor) -> Tensor:
        left, right = torch.triu_indices(x.shape[1], x.shape[1], device=x.device)
        return torch.cat([x, x[:, left] * x[:, right]], 1)


def _predicted(evidence: Evidence) -> Tensor:
    """The most probable class of each set, [B], or of all classes where the set is empty."""
    return evidence.probs.masked_fill(~evidence.mask & evidence.mask.any(1, keepdim=True), -1).argmax(1)
