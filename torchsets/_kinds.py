"""What a model's outputs mean, and the way from them to probabilities."""

import warnings
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torchsets import _checks
from torchsets._chunks import by_class_rows
from torchsets._part import Part
from torchsets._watch import bad_row


@dataclass(frozen=True)
class Kind:
    """`field` is "logits" or "probs". `multilabel` says that each class has a probability of its own."""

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

    def checked(self, values: Any) -> Tensor:
        """`values` as [B, N] in at least float32."""
        if self.multilabel:
            return (_checks.label_logits if self.field == "logits" else _checks.label_probs)(values)
        return (_checks.logits if self.field == "logits" else _checks.probs)(values)

    def labels(self, labels: Any, like: Tensor) -> Tensor:
        """Class indices [B], or multi-hot labels [B, N], for the rows of `like` [B, N]."""
        return (_checks.multi_hot if self.multilabel else _checks.labels)(labels, like)

    def logits(self, values: Tensor) -> Tensor:
        if self.field == "logits":
            return values
        return values.log() - (-values).log1p() if self.multilabel else values.log()

    def probs(self, logits: Tensor) -> Tensor:
        # The last bit of torch.sigmoid depends on where in the batch a value stands.
        return (1 + (-logits).exp()).reciprocal() if self.multilabel else logits.softmax(1)

    def check_outputs(self, found: "Kind") -> None:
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

    def warn_if_probabilities(self, values: Tensor) -> None:
        if self.field == "probs":
            return
        if self.multilabel:
            alike, sign, step = _checks.in_unit_range, "all lie between 0 and 1", "sigmoid"
        else:
            alike, sign, step = _checks.is_distribution, "none is negative and each row sums to 1", "softmax"
        # The first row clears nearly all logits. A few multi-label ones can lie in [0, 1] by chance.
        suspect = (
            bad_row(lambda: alike(values[:1].float())) is not None
            and (values.numel() >= 16 or not self.multilabel)
            and by_class_rows(lambda rows: alike(rows.float()), values).all()
        )
        if suspect:
            warnings.warn(
                f"these logits look like probabilities: {sign}. If they are, use "
                f'outputs="{Kind("probs", self.multilabel).name}", or they will go through a second {step}',
                stacklevel=5,
            )


_KINDS = {
    "logits": Kind("logits", False),
    "probs": Kind("probs", False),
    "multilabel": Kind("logits", True),
    "multilabel_probs": Kind("probs", True),
}
