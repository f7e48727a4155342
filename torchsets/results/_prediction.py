"""What a `SetClassifier` answers."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from torchsets._core import extras, markup
from torchsets.taxonomy import _names
from torchsets.taxonomy._matching import listed
from torchsets.taxonomy._taxonomy import Taxonomy, require_taxonomy

if TYPE_CHECKING:
    from pandas import DataFrame

_SHOWN = 20
_TENSORS = ("mask", "probs", "uncertainty", "accepted", "unknown")
_DEFERRED = ("uncertainty", "accepted")


@dataclass(eq=False)  # Not frozen, since Lightning sets the fields of a copy to convert them.
class Prediction:
    """The sets for a batch. A rejected row keeps its set, so read `accepted` before acting on it.

    `prediction[rows]` takes a slice, indices or a boolean [B]. One index gives a prediction of one row.

    Attributes:
        mask: [B, N], true for the classes in each row's set.
        probs: [B, N].
        uncertainty: [B], from the head, or else the plug-in risk.
        accepted: [B], all true without a selector.
        classes: the N class names, where they are known.
        unknown: [B], true for a row unlike the held-out ones; None without `SetClassifier(unknown=…)`.

    Examples:
        >>> ts.SetClassifier(None, ts.rewards.TopK(2), classes=["owl", "cod", "eel"])([[0, 1, 2]]).names()
        [['eel', 'cod']]
    """

    mask: Tensor
    probs: Tensor
    uncertainty: Tensor
    accepted: Tensor
    classes: tuple[str, ...] | None = None
    unknown: Tensor | None = None

    @classmethod
    def _deferring(cls, mask: Tensor, probs: Tensor, classes: Any, rest: Callable[[], Any]) -> "Prediction":
        """One that takes `uncertainty` and `accepted` from `rest()`, when either is first read."""
        prediction = cls.__new__(cls)
        vars(prediction).update(mask=mask, probs=probs, classes=classes, unknown=None, _rest=rest)
        return prediction

    if not TYPE_CHECKING:  # Which would then take any name for an attribute.

        def __getattr__(self, name: str) -> Tensor:
            own = vars(self)
            if name in _DEFERRED and (rest := own.get("_rest")) is not None:
                found = rest()
                own.update({field: getattr(found, field) for field in _DEFERRED if field not in own})
                own.pop("_rest", None)
            return object.__getattribute__(self, name)

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*_TENSORS, "classes")}

    def __len__(self) -> int:
        return len(self.mask)

    def __getitem__(self, rows: Any) -> "Prediction":
        if not isinstance(rows, slice):
            if isinstance(rows, tuple):
                raise TypeError("a Prediction has rows alone; index its tensors, as in prediction.mask[0, 2]")
            rows = torch.arange(len(self), device=self.mask.device)[rows].flatten()
        return self._each(lambda x: x[rows])

    def to(self, *args: Any, **options: Any) -> "Prediction":
        """As `Tensor.to`, for every tensor. A dtype is for the floats alone, so masks stay boolean."""
        probs = self.probs.to(*args, **options)
        return self._each(
            lambda x: (
                probs if x is self.probs else x.to(probs) if x.is_floating_point() else x.to(probs.device)
            )
        )

    def cpu(self) -> "Prediction":
        """The same rows on the CPU."""
        return self.to("cpu")

    def detach(self) -> "Prediction":
        """The same rows, with no gradient."""
        return self._each(Tensor.detach)

    @staticmethod
    def cat(predictions: Iterable["Prediction"]) -> "Prediction":
        """The rows of several predictions of one classifier, in their order."""
        parts = list(predictions)
        if not parts or not all(isinstance(part, Prediction) for part in parts):
            raise TypeError(f"cat takes a list of one or more Predictions, got {parts!r:.80}")
        if len({(part.mask.shape[1], part.classes, part.unknown is None) for part in parts}) > 1:
            raise ValueError(
                "the predictions differ in their classes, or in having `unknown`; join those of one kind"
            )
        joined: Any = {
            name: torch.cat([getattr(part, name) for part in parts]) for name in _tensors(parts[0])
        }
        return replace(parts[0], **joined)

    def to_dict(self) -> dict[str, Any]:
        """The attributes that are not None, so that `Prediction(**that)` is this one again."""
        return _tensors(self) | ({} if self.classes is None else {"classes": self.classes})

    def to_dataframe(self) -> "DataFrame":
        """A pandas table with a line for each row. Classes go by name, where the names are known.

        Its columns are "top", the most probable class, and its "probability"; "set", a list, and its "size";
        "uncertainty", "accepted" and, with `Unknown`, "unknown".
        """
        extras.require("pandas", "pandas")
        import pandas

        return pandas.DataFrame(self._columns())

    def sets(self) -> list[list[int]]:
        """Each row's classes, the most probable first and the lower index first among ties."""
        order = self.probs.argsort(dim=1, descending=True, stable=True)
        members = order[self.mask.gather(1, order)].cpu()
        return [row.tolist() for row in members.split(self.mask.sum(1).tolist())] if len(self) else []

    def names(self) -> list[list[str]]:
        """As `sets`, by name."""
        if self.classes is None:
            raise ValueError("the class names are unknown; give SetClassifier(classes=…), or use sets()")
        return [[self.classes[label] for label in row] for row in self.sets()]

    def nodes(self, taxonomy: Taxonomy) -> list[list[str]]:
        """Each row's set by the fewest nodes of `taxonomy`, the most probable first: ["fish", "otter"]."""
        _names.check_order(
            {"the prediction": self.classes, "the taxonomy": require_taxonomy(taxonomy)._given_names}
        )
        return taxonomy.nodes(self.mask, self.probs)

    def _each(self, change: Callable[[Tensor], Any]) -> "Prediction":
        return replace(self, **{name: change(x) for name, x in _tensors(self).items()})

    def _columns(self) -> dict[str, list[Any]]:
        probability, top = self.probs.max(1)
        columns = {
            "top": [self.classes[label] for label in top.tolist()] if self.classes else top.tolist(),
            "probability": probability.tolist(),
            "set": self.names() if self.classes else self.sets(),
            "size": self.mask.sum(1).tolist(),
        }
        return columns | {name: x.tolist() for name, x in _tensors(self).items() if x.ndim == 1}

    def _repr_html_(self) -> str:
        def shown(value: Any) -> str:
            return listed(value) if isinstance(value, list) else markup.figure(value)

        columns = self[:_SHOWN]._columns()
        table = [
            {"row": str(row)} | {name: shown(x[row]) for name, x in columns.items()}
            for row in range(len(columns["top"]))
        ]
        return markup.as_html(table, f"{len(table)} of {len(self)} rows, over {self.mask.shape[1]} classes.")


def _tensors(prediction: Prediction) -> dict[str, Any]:
    return {name: x for name in _TENSORS if (x := getattr(prediction, name)) is not None}


# For torch.export and ONNX, the tensors are the outputs, and the names are a constant.
pytree.register_pytree_node(
    Prediction,
    lambda p: (list(_tensors(p).values()), p.classes),
    lambda tensors, classes: Prediction(**dict(zip(_TENSORS, tensors, strict=False)), classes=classes),
    serialized_type_name="torchsets.Prediction",
    to_dumpable_context=lambda classes: classes,
    from_dumpable_context=_names.as_names,
    flatten_with_keys_fn=lambda p: (
        [(pytree.GetAttrKey(name), x) for name, x in _tensors(p).items()],
        p.classes,
    ),
)
