"""Metrics that add up over batches and processes, for Lightning and torchmetrics. They need torchmetrics.

Each has `update(prediction, target)`, for a `Prediction` and the true classes [B]. Those of the sets also
take a mask [B, N]. Labels may be multi-hot. With nothing to measure, a metric is NaN.

Examples:
    >>> import torchsets.torchmetrics
    >>> metric = ts.torchmetrics.Coverage()
    >>> metric.update(torch.tensor([[True, False], [True, False]]), torch.tensor([0, 1]))
    >>> float(metric.compute())
    0.5
"""

from typing import Any

import torch
from torch import Tensor

from torchsets import metrics
from torchsets._core import checks, extras
from torchsets._core.arithmetic import to_float64
from torchsets._parts.part import digest
from torchsets.metrics._measures import class_rows, covered
from torchsets.results._guarantee import Guarantee
from torchsets.results._prediction import Prediction
from torchsets.selection._losses import NAMED

extras.require("torchmetrics", "torchmetrics")
from torchmetrics import Metric  # noqa: E402
from torchmetrics.utilities import dim_zero_cat  # noqa: E402

__all__ = ["AURC", "AcceptRate", "Coverage", "FailureRate", "MeanClassCoverage", "MeanSize", "SelectiveRisk"]


class _Ratio(Metric):
    """Of two counts, which are integers, and so exact in any order and precision."""

    is_differentiable, full_state_update = False, False

    def __init__(self, *, shape: tuple[int, ...] = (), variant: str = "", **options: Any) -> None:
        super().__init__(**options)
        # A MetricCollection merges the metrics whose states have the same names and first values.
        self._state = f"{type(self).__name__.lower()}_{variant}_counts"
        self.add_state(self._state, torch.zeros(2, *shape, dtype=torch.long, device=self.device), "sum")

    def compute(self) -> Tensor:
        top, bottom = to_float64(getattr(self, self._state))
        return (top / bottom).nanmean().float()

    def _add(self, top: Tensor, bottom: Any) -> None:
        counts = torch.stack([top.long(), torch.as_tensor(bottom, device=top.device)])
        setattr(self, self._state, getattr(self, self._state) + counts)


class Coverage(_Ratio):
    """The fraction of the sets that hold the true class, or all true labels."""

    higher_is_better = True

    def update(self, prediction: Prediction | Tensor, target: Tensor) -> None:
        mask = _mask(prediction)
        self._add(covered(mask, target).long().sum(), len(mask))


class MeanClassCoverage(_Ratio):
    """The mean of the classes' coverages, over those of the `num_classes` that have rows."""

    higher_is_better = True

    def __init__(self, num_classes: int, **options: Any) -> None:
        super().__init__(shape=(checks.integer("num_classes", num_classes, 1),), **options)
        self.num_classes = num_classes

    def update(self, prediction: Prediction | Tensor, target: Tensor) -> None:
        mask = _mask(prediction)
        checks.same_classes(mask.shape[1], self.num_classes, "num_classes")
        if len(mask):
            rows = class_rows(mask, target)
            self._add((metrics.class_coverage(mask, target).nan_to_num() * rows).round(), rows)


class MeanSize(_Ratio):
    """The mean number of classes in the sets."""

    higher_is_better = False

    def update(self, prediction: Prediction | Tensor, target: Tensor | None = None) -> None:
        mask = _mask(prediction)
        self._add(mask.sum(), len(mask))


class AcceptRate(_Ratio):
    """The fraction of the rows that is accepted."""

    higher_is_better = True

    def update(self, prediction: Prediction, target: Tensor | None = None) -> None:
        self._add(_whole(prediction).accepted.sum(), len(prediction))


class SelectiveRisk(_Ratio):
    """The mean loss of the accepted rows. `loss` is "top1", a wrong top class, or "miss", of the set."""

    higher_is_better = False

    def __init__(self, loss: str = "top1", **options: Any) -> None:
        super().__init__(variant=_loss_setting(loss), **options)
        self.loss = loss

    def update(self, prediction: Prediction, target: Tensor) -> None:
        losses = _losses(prediction, target, self.loss)
        self._add((losses & prediction.accepted).sum(), prediction.accepted.sum())


class FailureRate(Metric):
    """The rate of failures, or the mean loss, that a guarantee limits. Compare it with `guarantee.limit`.

    Args:
        guarantee: one of `classifier.guarantees`. The rate is over all the rows that count, of any group.
    """

    is_differentiable, higher_is_better, full_state_update = False, False, False

    def __init__(self, guarantee: Guarantee, **options: Any) -> None:
        super().__init__(**options)
        if not isinstance(guarantee, Guarantee):
            raise TypeError(f"guarantee must be one of classifier.guarantees, got {guarantee!r:.80}")
        # A MetricCollection merges the metrics whose states have the same names and first values.
        self.guarantee, self._state = guarantee, f"failures_{digest(guarantee.text)}"
        self.add_state(self._state, to_float64(torch.zeros(2, device=self.device)), "sum")

    def update(self, prediction: Prediction, target: Tensor, **per_row: Tensor) -> None:
        mask = _whole(prediction).mask
        labels = (
            checks.multi_hot(target, mask)
            if checks.is_multi_hot(target, mask)
            else checks.labels(target, mask)
        )
        groups, failures = self.guarantee._judged(prediction, labels, per_row)
        totals = getattr(self, self._state)
        setattr(self, self._state, totals + totals.new_tensor([failures.sum(), (groups >= 0).sum()]))

    def compute(self) -> Tensor:
        failures, rows = getattr(self, self._state)
        return (self.guarantee.scale * failures / rows).float()


class AURC(Metric):
    """The area under the risk–coverage curve, with a `loss` as in `SelectiveRisk`. It keeps every row."""

    is_differentiable, higher_is_better, full_state_update = False, False, False
    uncertainties: list[Tensor]

    def __init__(self, loss: str = "top1", **options: Any) -> None:
        super().__init__(**options)
        self.loss = _loss_setting(loss)
        self.add_state("uncertainties", [], "cat")
        self.add_state(f"{loss}_losses", [], "cat")

    def update(self, prediction: Prediction, target: Tensor) -> None:
        losses = _losses(prediction, target, self.loss)
        getattr(self, f"{self.loss}_losses").append(losses.to(prediction.uncertainty))
        self.uncertainties.append(prediction.uncertainty.detach())

    def _sync_dist(self, *args: Any, **options: Any) -> None:
        """Gloo needs one dtype from all, and a process without rows cannot know that of the others."""
        for name in ("uncertainties", f"{self.loss}_losses"):
            parts = getattr(self, name) or [torch.empty(0, device=self.device)]
            setattr(self, name, list(map(to_float64, parts)))
        super()._sync_dist(*args, **options)

    def compute(self) -> Tensor:
        if not len(self.uncertainties) or not len(s := dim_zero_cat(self.uncertainties)):
            return torch.tensor(torch.nan, device=self.device)
        return metrics.aurc(s, dim_zero_cat(getattr(self, f"{self.loss}_losses"))).float()


def _mask(prediction: Prediction | Tensor) -> Tensor:
    return prediction.mask if isinstance(prediction, Prediction) else checks.mask(prediction)


def _whole(prediction: Any) -> Prediction:
    if not isinstance(prediction, Prediction):
        raise TypeError(
            f"this metric takes a Prediction, as classifier(x) gives; got a {type(prediction).__name__}"
        )
    return prediction


def _loss_setting(loss: str) -> str:
    if loss not in NAMED:
        raise ValueError(
            f"loss must be 'top1' or 'miss', got {loss!r}; for a reward, use classifier.evaluate"
        )
    return loss


def _losses(prediction: Prediction, target: Tensor, loss: str) -> Tensor:
    mask, probs = _whole(prediction).mask, prediction.probs
    is_multi_hot = checks.tensor("target", target).shape == mask.shape
    labels = checks.multi_hot(target, mask) if is_multi_hot else checks.labels(target, mask)
    return NAMED[loss][is_multi_hot]().observed(mask, probs, labels, {}).bool()
