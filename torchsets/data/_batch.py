"""Rows on their way through the classifier."""

import os
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsets._core.checks import AT_ONCE, Checker
from torchsets._core.devices import to_device
from torchsets._core.grouping import as_units, joined
from torchsets.data._kinds import Kind
from torchsets.data._origin import Origin
from torchsets.data._outputs import Outputs
from torchsets.data._photo_copies import photo_groups
from torchsets.data._reading import PER_ROW
from torchsets.results._prediction import Prediction

_THUMBNAILS, _EXAMPLES = "thumbnails", "examples"


class Batch:
    """The tensors of some rows, checked once where they came in. Each step reads some, and adds its own.

    Every attribute that is a tensor is a *column*, with an entry for each row.

    Attributes:
        values: [B, N], the model's outputs as the steps so far have left them. `kind` says what they are.
        class_count: N.
        checker: looks at the values that arise on the way, such as those of the user's own score.
        names: of the classes, from wherever they are known; `classes` are those that the rows came with.
        allowed: [B, N], if not every class is. `allowed_labels` are those that the classifier allows at all.
        ruled_out: which labels are not allowed, in the shape of `labels`.
        answers: the rule's sets, before what is not allowed was cleared from `mask`, or a shortlist took
            their place.
        answered: [B], false where the rule's set is no answer, if a step before the loss decides that.
        model_figures: [B, 4], how good the model's own probabilities are, where rows are evaluated.
        model_top: [B], the model's own top class, where rows are evaluated.
        copies, misnumbering, is_reused: where rows are evaluated, a number [B] that copies share; what is
            wrong with the labels; and whether the rows calibrated the classifier.
        lacks_logits: whether `values` are only the zeros of `await_logits`.
        sets_profile: whether these are the classifier's own rows, whose sets are to show what is usual.
        room: in a chunk, where some columns will be copied to. A step may write one there at once.
    """

    labels: Tensor | None = None
    features: Tensor | None = None
    view_logits: Tensor | None = None
    units: Tensor | None = None
    per_row: Mapping[str, Tensor] = {}
    classes: tuple[str, ...] | None = None
    views: tuple[str, ...] | None = None
    origin: Origin | None = None
    form: str | None = None
    names: tuple[str, ...] | None = None
    allowed: Tensor | None = None
    allowed_labels: list[int] | None = None
    ruled_out: Tensor | None = None
    answers: Tensor | None = None
    answered: Tensor | None = None
    model_figures: Tensor | None = None
    model_top: Tensor | None = None
    copies: Tensor | None = None
    misnumbering: str | None = None
    is_reused: bool = False
    lacks_logits: bool = False
    sets_profile: bool = False
    unknown: Tensor | None = None
    checker: Checker = AT_ONCE
    room: Mapping[str, Tensor] = {}

    probs: Tensor
    true_scores: Tensor
    predicted: Tensor
    mask: Tensor
    risk: Tensor
    losses: Tensor
    uncertainty: Tensor
    accepted: Tensor

    def __init__(self, values: Tensor, kind: Kind, **more: Any) -> None:
        self.values, self.kind, self.class_count = values, kind, values.shape[1]
        for name, value in more.items():
            setattr(self, name, value)

    @classmethod
    def of(cls, outputs: Outputs) -> "Batch":
        """The rows of `outputs`, without a copy."""
        values = outputs._values
        return cls(
            values,
            Kind(outputs.kind, outputs.multilabel),
            labels=outputs.labels,
            features=outputs.features,
            view_logits=outputs.view_logits,
            units=None if outputs.units is None else as_units(outputs.units, values),
            per_row=outputs.per_row,
            classes=outputs.classes,
            views=outputs.views,
            origin=outputs.origin,
            form=outputs.form,
        )

    @property
    def logits(self) -> Tensor:
        return self.kind.logits(self.values)

    @property
    def true_labels(self) -> Tensor:
        """`labels`, for a step that `needs_labels`."""
        assert self.labels is not None
        return self.labels

    def prediction(self) -> Prediction:
        """Of rows after all steps."""
        return Prediction(self.mask, self.probs, self.uncertainty, self.accepted, self.names, self.unknown)

    def rule_sets(self) -> Tensor:
        """[B, N], as the rule made them: `answers`, or `mask` while nothing has changed it."""
        return self.mask if self.answers is None else self.answers

    def labels_if_allowed(self) -> Tensor:
        """The labels [B], with −1 for one that is ruled out."""
        return self.true_labels if self.ruled_out is None else self.true_labels.where(~self.ruled_out, -1)

    def is_informative(self) -> Tensor:
        """[B], whether a set says anything: it has one class, or else some but not all that are allowed."""
        sizes, most = self.mask.sum(1), self.class_count if self.allowed is None else self.allowed.sum(1)
        return (sizes == 1) | ((sizes > 0) & (sizes < most))

    def await_logits(self, classes: int) -> None:
        """Of rows that have only features: zeros stand for their logits until a step has made those."""
        self.features, self.kind, self.class_count = self.values, Kind("logits", False), classes
        self.values = self.values.new_zeros((), dtype=torch.float32).expand(self.values.shape[0], classes)
        self.lacks_logits = True

    def change_logits(self, change: Callable[[Tensor], Tensor]) -> None:
        """Apply `change` to the logits [B, N], and to those of the views [B, V, N]."""
        self.values, self.kind = change(self.logits), Kind("logits", self.kind.multilabel)
        if self.view_logits is not None:
            self.view_logits = change(self.view_logits)

    def values_for(self, part: object) -> dict[str, Tensor]:
        """The values per row that `part` declares."""
        if not self.per_row:
            return {}
        return {name: x for name, x in self.per_row.items() if name in getattr(part, "per_row", ())}

    def columns(self) -> dict[str, Tensor]:
        own = {name: x for name, x in vars(self).items() if isinstance(x, Tensor)}
        return own | {PER_ROW + name: x for name, x in self.per_row.items()}

    def only(self, names: Container[str]) -> dict[str, Tensor]:
        """The columns of these names, and the values per row."""
        return {name: x for name, x in self.columns().items() if name in names or name.startswith(PER_ROW)}

    def with_columns(self, columns: Mapping[str, Tensor]) -> "Batch":
        """A batch of the same kind with these columns alone. Missing `values` get the width 0."""
        own = {name: x for name, x in columns.items() if not name.startswith(PER_ROW)}
        per_row = {name.removeprefix(PER_ROW): x for name, x in columns.items() if name not in own}
        rest = {name: x for name, x in vars(self).items() if not isinstance(x, Tensor)}
        no_values = torch.empty(len(next(iter(columns.values()))), 0, device="cpu")
        return Batch(**{"values": no_values, **rest, **own, "per_row": per_row})

    def copy(self) -> "Batch":
        return Batch(**vars(self))

    def to(self, device: torch.device | None) -> "Batch":
        """This batch if it is on `device` or that is None, and else a copy there."""
        if device is None or device == self.values.device:
            return self
        return self.with_columns({name: to_device(x, device) for name, x in self.columns().items()})

    def __len__(self) -> int:
        return self.values.shape[0]

    def __getitem__(self, rows: Tensor | slice) -> "Batch":
        def taken(x: Tensor) -> Tensor:
            return x[rows] if isinstance(rows, slice) else x.index_select(0, rows.to(x.device))

        return self.with_columns({name: taken(x) for name, x in self.columns().items()})


@dataclass(frozen=True)
class Piece:
    """The outputs of one batch of a loader, and what will tell which rows of all batches belong together.

    Attributes:
        units: as the loader gave them, since they can be numbered only when all are known.
        thumbnails: of the inputs, if those are images.
        examples: which example of the data set each row is, if the loader may repeat some.
    """

    outputs: Outputs
    units: list[Any]
    thumbnails: Tensor | None = None
    examples: list[int] | None = None


class Rows:
    """Columns [n, …] on the CPU that grow batch by batch.

    Each is one buffer that doubles. Many small tensors, kept between a model's large ones, would fragment the
    heap. The rows are copies, since a loader or a compiled model may reuse its memory for the next batch.
    """

    def __init__(self) -> None:
        self._columns: dict[str, Tensor] = {}
        self._rows = 0
        self._units: list[Any] = []
        self.paths: list[str] = []

    def __len__(self) -> int:
        return self._rows

    def add(self, batch: Mapping[str, Tensor], piece: Piece) -> None:
        """Some columns of the rows of `piece`."""
        count = len(piece.outputs)
        self._units += piece.units
        examples = np.array(piece.examples) if piece.examples else -1 - self._rows - np.arange(count)
        batch = {**batch, _EXAMPLES: torch.from_numpy(examples)}
        self.paths += [] if piece.outputs.paths is None else piece.outputs.paths.tolist()
        if _THUMBNAILS in self._columns or (piece.thumbnails is not None and not self._rows):
            if piece.thumbnails is None:
                del self._columns[_THUMBNAILS]
            else:
                batch = {**batch, _THUMBNAILS: piece.thumbnails}
        shapes, expected = (
            {name: list(x.shape[1:]) for name, x in d.items() if name not in (_THUMBNAILS, _EXAMPLES)}
            for d in (batch, self._columns)
        )
        if self._rows and shapes != expected:
            raise ValueError(
                f"a batch gave rows of the shapes {shapes}, but the first gave {expected}; all must agree "
                "after the first dimension. For stored outputs, pass Outputs(logits=…, labels=…)"
            )
        start = self._rows
        for name, x in batch.items():
            self._rows = start + len(x)
            column = self._columns.get(name, x[:0].cpu())
            dtype = torch.promote_types(column.dtype, x.dtype)
            if self._rows > len(column) or dtype != column.dtype:
                column, old = torch.empty(2 * self._rows, *x.shape[1:], dtype=dtype, device="cpu"), column
                column[:start] = old[:start]
            column[start : self._rows] = x
            self._columns[name] = column

    def joined(self) -> dict[str, Tensor]:
        """The columns, with the "units" and "copies" of `Outputs` if there are any. Call it once."""
        columns = {name: self._columns.pop(name)[: self._rows].clone() for name in list(self._columns)}
        if self._units:
            columns["units"] = as_units(self._units, torch.empty(self._rows, 0, device="cpu"))
        keys = [columns.pop(_EXAMPLES).numpy()]
        if (thumbs := columns.pop(_THUMBNAILS, None)) is not None:
            keys.append(photo_groups(thumbs))
        if len(self.paths) == self._rows:
            keys.append(np.array([os.path.realpath(path) for path in self.paths]))
        copies = joined(self._rows, *keys)
        return columns | ({"copies": torch.from_numpy(copies)} if copies.max() + 1 < self._rows else {})
