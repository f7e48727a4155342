"""From the batches of a loader to one `Outputs`."""

import operator
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset
from tqdm.auto import tqdm

from torchsets import _checks, _distributed
from torchsets.outputs import Outputs

Unpack = Callable[[Any], tuple[Any, ...]]


class Rows:
    """Columns [n, …] on the CPU that grow batch by batch.

    Each is one buffer that doubles. Many small tensors, kept between a model's large ones, would fragment the
    heap. The rows are copies, since a loader or a compiled model may reuse its memory for the next batch.
    """

    def __init__(self) -> None:
        self._columns: dict[str, Tensor] = {}
        self._rows = 0

    def __len__(self) -> int:
        return self._rows

    def add(self, batch: Mapping[str, Tensor]) -> None:
        shapes, expected = (
            {name: list(x.shape[1:]) for name, x in d.items()} for d in (batch, self._columns)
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
        return {name: column[: self._rows].clone() for name, column in self._columns.items()}


def collect(batches: Iterable[tuple[Outputs, list[Any]]]) -> Outputs:
    """All the rows that `read` gives, on the CPU."""
    fields, per_row = Rows(), Rows()
    units: list[Any] = []
    for batch, batch_units in batches:
        fields.add(batch._tensors())
        per_row.add(batch.per_row)
        units += batch_units
    return Outputs(
        **fields.joined(),
        per_row=per_row.joined(),
        units=units or None,
        classes=batch.classes,
        views=batch.views,
        multilabel=batch.multilabel,
    )


def read(
    loader: Iterable[Any],
    run: Callable[..., Outputs],
    unpack: Unpack | None,
    declared: Sequence[str],
    progress: bool,
    shared: bool,
) -> Iterator[tuple[Outputs, list[Any]]]:
    """`run(x, labels=…, per_row=…)` for each batch with rows, and its units, which are not yet numbered.

    If `shared`, the processes of `torch.distributed` divide the work, and each gets every result.
    """
    lone_dataset = isinstance(loader, Dataset) and not isinstance(loader, IterableDataset)
    if (
        lone_dataset
        or isinstance(loader, Tensor | np.ndarray | Mapping | str)
        or not isinstance(loader, Iterable)
    ):
        raise TypeError(
            f"expected a loader of batches, got a {type(loader).__name__}; put a data set in a DataLoader, "
            "and stored outputs in Outputs(logits=…, labels=…)"
        )
    if (
        isinstance(loader, list | tuple)
        and len({x.ndim for x in loader if isinstance(x, Tensor | np.ndarray)}) > 1
    ):
        raise ValueError(
            "expected a loader of batches, got arrays of different dimensions; for stored outputs, pass "
            "Outputs(logits=…, labels=…), and for one batch, [(x, y)]"
        )
    if getattr(getattr(loader, "sampler", None), "replacement", False):
        warnings.warn(
            "the loader draws rows with replacement, and no guarantee holds for repeated rows; "
            "use a loader without a sampler",
            stacklevel=4,
        )

    def parts(batch: Any) -> tuple[Any, Any, dict[str, Any]]:
        return _split(batch if unpack is None else unpack(batch), (*declared, "units"))

    def result(batch: Any) -> tuple[Outputs, list[Any]] | ValueError:
        x, labels, extras = parts(batch)
        units = extras.pop("units", [])
        try:
            outputs = run(x, labels=labels, per_row=extras)
        except ValueError as error:
            return error  # Raised below, where it is known how many rows came before.
        # A copy is pickled without the rest of the memory that a tensor may be a view of.
        outputs = outputs._map(lambda x: x.to("cpu", copy=True)) if shared else outputs
        return outputs, units.tolist() if hasattr(units, "tolist") else list(units)

    def labels_of(batch: Any) -> Any:
        labels = parts(batch)[1]
        return None if labels is None else _checks.tensor("labels", labels).tolist()

    results = _distributed.shared_map(result, loader, labels_of) if shared else map(result, loader)
    total = None if shared else operator.length_hint(loader) or None
    hidden = not progress or (shared and torch.distributed.get_rank() > 0)
    rows = 0
    for found in tqdm(results, "model", total, leave=False, disable=hidden):
        if isinstance(found, ValueError):
            with _checks.rows_from(rows):
                raise found
        rows += len(found[0])
        if len(found[0]):
            yield found
    if not rows:
        raise ValueError("the loader gave no rows; it is empty, or an iterator that was already used up")


def _split(batch: Any, wanted: Sequence[str]) -> tuple[Any, Any, dict[str, Any]]:
    """A batch as the model's input, the labels or None, and the `wanted` values per row."""
    x: Any
    extras: Any
    if isinstance(batch, Mapping):
        x = {key: value for key, value in batch.items() if key != "labels" and key not in wanted}
        labels, extras = batch.get("labels"), batch
    elif isinstance(batch, list | tuple) and batch:
        x, labels, extras = (*batch, None, None)[:3]
    elif isinstance(batch, Tensor | np.ndarray):
        x, labels, extras = batch, None, None
    else:
        raise TypeError(
            f"a batch must be (x, y, …) or a mapping with 'labels', got a {type(batch).__name__}; "
            "give SetClassifier(unpack=…) a function from a batch to (x, y)"
        )
    return x, labels, {key: extras[key] for key in wanted if isinstance(extras, Mapping) and key in extras}
