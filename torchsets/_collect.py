"""From the batches of a loader to one `Outputs`."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset
from tqdm.auto import tqdm

from torchsets import _checks
from torchsets.outputs import Outputs

Unpack = Callable[[Any], tuple[Any, ...]]


def collect(
    loader: Iterable[Any],
    run: Callable[[Any], dict[str, Tensor]],
    unpack: Unpack | None,
    declared: Sequence[str],
    multilabel: bool,
    progress: bool,
) -> Outputs:
    """`run` every batch and keep the results on the CPU, with the `declared` values per row."""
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
    if getattr(getattr(loader, "sampler", None), "replacement", False):
        warnings.warn(
            "the loader draws rows with replacement, and no guarantee holds for repeated rows; "
            "use a loader without a sampler",
            stacklevel=3,
        )
    chunks: dict[str, list[Tensor]] = defaultdict(list)
    per_row: dict[str, list[Tensor]] = defaultdict(list)
    units: list[Any] = []

    def joined() -> Outputs:
        return Outputs(
            **{name: torch.cat(parts) for name, parts in chunks.items()},  # type: ignore[arg-type]
            per_row={name: torch.cat(parts) for name, parts in per_row.items()},
            units=units or None,
            multilabel=multilabel,
        )

    for index, batch in enumerate(tqdm(loader, "model", leave=False, disable=not progress)):
        x, labels, extras = _split(batch if unpack is None else unpack(batch), (*declared, "units"))
        fields = run(x)
        values = next(iter(fields.values()))
        if labels is not None and multilabel:
            fields["labels"] = _checks.multi_hot(labels, values)
        elif labels is not None:
            fields["labels"] = _checks.integers("labels", labels, len(values))
        # Copies, since a loader or a compiled model may reuse its memory for the next batch.
        for name, value in fields.items():
            if chunks[name] and value.shape[1:] != chunks[name][0].shape[1:]:
                raise ValueError(
                    f"batch {index} gave {name} of shape {list(value.shape)}, but the first gave "
                    f"{list(chunks[name][0].shape)}; all must agree after the first dimension. "
                    "For stored outputs, pass Outputs(logits=…, labels=…)"
                )
            chunks[name].append(value.to("cpu", copy=True))
        for name, value in extras.items():
            if name == "units":
                units += value.tolist() if hasattr(value, "tolist") else value
            else:
                per_row[name].append(_checks.tensor(name, value).to("cpu", copy=True))
        if index == 0:
            joined()  # Most faults show in the first batch, so do not wait for the last.
    if not chunks:
        raise ValueError("the loader gave no rows; it is empty, or an iterator that was already used up")
    return joined()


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
