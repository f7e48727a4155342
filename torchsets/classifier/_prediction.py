"""What a `SetClassifier` answers."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

from torchsets.taxonomy import _names
from torchsets.taxonomy._taxonomy import Taxonomy, leaf_names, require_taxonomy

_TENSORS = ("mask", "probs", "uncertainty", "accepted", "unknown")


@dataclass(frozen=True, eq=False)
class Prediction:
    """The sets for a batch. A rejected row keeps its set, so read `accepted` before acting on it.

    Attributes:
        mask: [B, N], true for the classes in each row's set.
        probs: [B, N].
        uncertainty: [B], from the head, or else the plug-in risk.
        accepted: [B], all true without a selector.
        classes: the N class names, where they are known.
        unknown: [B], true for a row unlike the held-out ones; None without `SetClassifier(unknown=…)`.

    Example:
        >>> ts.SetClassifier(None, ts.rewards.TopK(2), classes=["owl", "cod", "eel"])([[0, 1, 2]]).names()
        [['eel', 'cod']]
    """

    mask: Tensor
    probs: Tensor
    uncertainty: Tensor
    accepted: Tensor
    classes: tuple[str, ...] | None = None
    unknown: Tensor | None = None

    def __len__(self) -> int:
        return len(self.mask)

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
            {"the prediction": self.classes, "the taxonomy": leaf_names(require_taxonomy(taxonomy))}
        )
        return taxonomy.nodes(self.mask, self.probs)


def some_rows(prediction: Prediction, rows: Tensor | slice) -> Prediction:
    return replace(prediction, **{name: x[rows] for name, x in _tensors(prediction).items()})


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
