"""What a model's outputs mean, and the way from them to probabilities."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchsets._core import checks
from torchsets._core.checks import AT_ONCE, Checker
from torchsets._core.chunks import by_class_rows, check_rows
from torchsets._core.devices import on_host
from torchsets._core.errors import way_past
from torchsets._parts.part import Part

_FULL_PRECISION = (torch.float32, torch.float64)


@dataclass(frozen=True)
class Kind:
    """`field` is "logits", "probs" or "features". `multilabel` gives each class its own probability."""

    field: str
    multilabel: bool

    @classmethod
    def named(cls, name: Any) -> "Kind":
        if not isinstance(name, str) or name not in _KINDS:
            raise ValueError(f"outputs must be one of {list(_KINDS)}, got {name!r}")
        return _KINDS[name]

    @property
    def name(self) -> str:
        """As in `SetClassifier(outputs=…)`."""
        return next(name for name, kind in _KINDS.items() if kind == self)

    def check_values(self, values: Tensor, checker: Checker = AT_ONCE, sniff: bool = False) -> None:
        """Refuse `values` [B, N] that are not of this kind. `sniff` adds `refuse_probabilities`."""
        if self.field == "logits" and _are_plain_logits(values, self.multilabel):
            return
        if self.field == "features":
            if values.ndim != 2 or not values.shape[1]:
                raise ValueError(
                    f"features must have shape [n, D], got {list(values.shape)}; for one row, use x[None]"
                )
            check_rows(lambda rows: checks.finite("features", rows, checker), values)
            return
        if self.multilabel:
            check = checks.label_logits if self.field == "logits" else checks.label_probs
        else:
            check = checks.logits if self.field == "logits" else checks.probs
        check_rows(lambda rows: check(rows, checker), values)
        if sniff:
            self.refuse_probabilities(values, checker)

    def with_both_classes(self, values: Tensor, rows: int | None = None) -> Tensor:
        """[B, 2] from a single output, which is the log-odds or the probability of the second class.

        That is [B, 1], or [B] if `rows` says that B is the number of rows. Other values come back as given.
        """
        if self.field == "features":
            return values.flatten(1) if values.ndim > 2 else values
        if not values.is_floating_point():  # Whole numbers in one column are classes, not scores.
            return values
        if values.ndim < 2 and rows is not None and values.numel() == rows:
            values = values.reshape(-1, 1)
        if self.multilabel or values.ndim != 2 or values.shape[1] != 1:
            return values
        values = checks.floats(self.field, values)
        return torch.cat([torch.zeros_like(values) if self.field == "logits" else 1 - values, values], 1)

    def labels(self, labels: Any, reference: Tensor) -> Tensor:
        """Class indices [B], or multi-hot labels [B, N], for the rows of `reference` [B, N]."""
        if self.multilabel:
            return checks.multi_hot(labels, reference)
        if checks.is_multi_hot(labels, reference):
            hot = checks.multi_hot(labels, reference)
            labels = hot.byte().argmax(1) if is_one_hot(hot) else labels
        elif reference.shape[1] == 2 and (x := checks.tensor("labels", labels)).is_floating_point():
            labels = x.long() if ((x == 0) | (x == 1)).all() else x  # As a binary loss takes them.
        return checks.labels(labels, reference)

    def logits(self, values: Tensor) -> Tensor:
        if self.field == "logits":
            return values
        return values.log() - (-values).log1p() if self.multilabel else values.log()

    def probs(self, logits: Tensor, out: Tensor | None = None) -> Tensor:
        if self.multilabel:  # The last bit of torch.sigmoid depends on where in the batch a value stands.
            return (1 + (-logits).exp()).reciprocal()
        return logits.softmax(1) if out is None else torch.softmax(logits, 1, out=out)

    def check_outputs(self, found: "Kind") -> None:
        if found.field == "features" != self.field:
            raise ValueError(
                f"the Outputs hold only features, but the classifier takes {self.field}; give those too, or "
                'learn the classes from the features, with ts.auto or outputs="features"'
            )
        if found != self:
            labels = "multi-hot labels [n, N]" if self.multilabel else "class indices [n] as labels"
            held, taken = ("multi-label " * kind.multilabel + kind.field for kind in (found, self))
            raise ValueError(
                f"the Outputs hold {held}, but the classifier takes {taken}; build it with "
                f'outputs="{found.name}", or give Outputs({self.field}=…) with {labels}'
            )

    def check_part(self, name: str, part: object) -> None:
        """Refuse a rule or loss of this library that is made for the other kind of labels."""
        if isinstance(part, Part) and part._multilabel != self.multilabel:
            needs = "any number of true labels" if part._multilabel else "one true class"
            raise ValueError(
                f"the {name} {type(part).__name__} is for {needs} a row, but outputs is {self.name!r}; use "
                f"outputs={Kind(self.field, not self.multilabel).name!r}, or a {name} that is "
                f"{'not ' if part._multilabel else ''}from torchsets.multilabel"
            )

    def refuse_probabilities(self, values: Tensor, checker: Checker) -> None:
        """Refuse logits [B, N] that look like probabilities, unless chance explains that."""
        if self.field != "logits":
            return
        alike = checks.in_unit_range if self.multilabel else _may_be_distribution
        # The first row clears nearly all logits.
        if checker.bad_row(lambda: (values[:1].amin(1) >= 0) & (values[:1].amax(1) < 1.5)) is None:
            return
        if not self.multilabel and _is_one_probability(values):
            raise ValueError(
                "the one logit of each row looks like a probability: all lie between 0 and 1, so the first "
                'class would never be the likelier. Give the logits, or calibrate with outputs="probs". '
                f"{way_past('logits')}"
            )
        if not (
            alike(values[:1].float()).all() and by_class_rows(lambda rows: alike(rows.float()), values).all()
        ):
            return
        rows = values[:64].cpu().double().unique(dim=0)
        if self.multilabel:
            is_chance, sign = rows.numel() < 16, "all lie between 0 and 1"
        else:
            # The volume of the rows whose sum is as near to 1. Whole numbers, and two logits, often hit it.
            gaps, is_typed = (rows.sum(1) - 1).abs(), (rows == rows.round()).all(1) | (rows.shape[1] == 2)
            chances = (2 * gaps.clamp(min=1e-6).where(~is_typed, 1e-3 + gaps)).log() - math.lgamma(
                rows.shape[1]
            )
            is_chance, sign = bool(chances.sum() > math.log(1e-5)), "none is negative and each row sums to 1"
        if not is_chance:
            raise ValueError(
                f"these logits look like probabilities: {sign}. They would go through a second "
                f"{'sigmoid' if self.multilabel else 'softmax'}, and a threshold for logits does not hold "
                "for them. Give the logits, or calibrate with "
                f'outputs="{Kind("probs", self.multilabel).name}". '
                f"{way_past('logits')}"
            )


def _may_be_distribution(x: Tensor) -> Tensor:
    """Which rows of `x` [B, N] are probabilities, maybe with so few decimals that their sum is far off."""
    is_rounded = ((100 * x - (100 * x).round()).abs() < 1e-3).all(1) & ((x.sum(1) - 1).abs() <= 0.5)
    return checks.is_distribution(x) | (is_rounded & checks.in_unit_range(x))


def _is_one_probability(x: Tensor) -> bool:
    """Whether logits [B, N] are [0, p], with so many p across [0, 1] that chance does not explain it."""
    if x.shape[1] != 2 or x[:, 0].any():
        return False
    p = x[:, 1].cpu().float().unique()
    return len(p) >= 16 and bool(0 <= p[0] < 0.25 and 0.75 < p[-1] <= 1)


def is_one_hot(labels: Tensor) -> bool:
    return bool((labels.count_nonzero(1) == 1).all())


def _are_plain_logits(values: Tensor, multilabel: bool) -> bool:
    """A quick test that most logits on a CPU pass: their sum is finite, and unlike that of probabilities."""
    if not on_host(values) or len(shape := values.shape) != 2 or not 2 <= shape[1] <= checks.MAX_CLASSES:
        return False
    total, rows = values.sum().item() if values.dtype in _FULL_PRECISION else math.nan, shape[0]
    return -math.inf < total < (0 if multilabel else rows / 3) or (
        not multilabel and 2 * rows < total < math.inf
    )


_KINDS = {
    "logits": Kind("logits", False),
    "probs": Kind("probs", False),
    "multilabel": Kind("logits", True),
    "multilabel_probs": Kind("probs", True),
    "features": Kind("features", False),
}
