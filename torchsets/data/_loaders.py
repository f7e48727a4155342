"""What a loader and its batches tell: their parts, the names of the classes, and rows that repeat."""

import bisect
import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np
from torch import Tensor
from torch.utils import data
from torch.utils.data import DataLoader, Dataset, IterableDataset

from torchsets.taxonomy._names import Names, as_names


class BatchWithPaths(tuple[Any, ...]):
    """A batch that knows the file of each row."""

    paths: list[str]


def require_loader(loader: object) -> None:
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


def split_batch(batch: Any, wanted: Sequence[str]) -> tuple[Any, Any, dict[str, Any]]:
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


def dataset_names(loader: object) -> dict[str, Names]:
    """The class names of the loader's data set, or of each of those that it is joined from."""
    found: dict[str, Names] = {}
    for dataset in _datasets(getattr(loader, "dataset", None)):
        classes = getattr(dataset, "classes", None)
        labels = getattr(getattr(dataset, "reader", dataset), "class_to_idx", None)  # timm has a reader.
        if (
            classes is None
            and isinstance(labels, Mapping)
            and set(labels.values()) == set(range(len(labels)))
        ):
            classes = sorted(labels, key=labels.__getitem__)
        names = as_names(classes) if isinstance(classes, Sequence) or hasattr(classes, "tolist") else None
        if names and names not in found.values():
            found[f"data set {len(found) + 1} of the loader" if found else "the data set"] = names
    return found


def may_repeat_rows(loader: object) -> TypeGuard[DataLoader[Any]]:
    """Whether it reads by indices, and its sampler or data set could give one example twice."""
    if not (is_indexed(loader) and iterates_plainly(loader)):
        return False
    batches: Any = loader.batch_sampler
    sampler = batches.sampler if type(batches) is data.BatchSampler else None
    is_shuffle = (
        type(sampler) is data.RandomSampler
        and not sampler.replacement
        and len(sampler) <= len(sampler.data_source)
    )
    is_whole = not isinstance(loader.dataset, data.Subset | data.ConcatDataset)
    return not (is_whole and (is_shuffle or type(sampler) is data.SequentialSampler))


def example_numbers(dataset: Any, batches: Sequence[Sequence[Any]]) -> list[list[int]]:
    """For each index in the `batches`, a number that is the same wherever one example is read again."""

    def example(dataset: Any, index: Any) -> tuple[int, str]:
        if isinstance(dataset, data.Subset):
            return example(dataset.dataset, dataset.indices[index])
        if isinstance(dataset, data.ConcatDataset):
            part = bisect.bisect_right(dataset.cumulative_sizes, index)
            return example(dataset.datasets[part], index - [0, *dataset.cumulative_sizes][part])
        return id(dataset), str(index.tolist() if hasattr(index, "tolist") else index)

    numbers: dict[tuple[int, str], int] = {}
    return [[numbers.setdefault(example(dataset, i), len(numbers)) for i in batch] for batch in batches]


def is_indexed(loader: object) -> TypeGuard[DataLoader[Any]]:
    """Whether it is a `DataLoader` that reads batches of indices."""
    is_loader = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
    return is_loader and getattr(loader, "batch_sampler", None) is not None


def iterates_plainly(loader: DataLoader[Any]) -> bool:
    return type(loader).__iter__ is DataLoader.__iter__


def with_batches(loader: DataLoader[Any], batches: Iterable[Any]) -> DataLoader[Any]:
    """A copy of the loader, of its own class, that reads these batches of indices."""
    other = copy.copy(loader)
    vars(other).update(batch_sampler=batches, persistent_workers=False)
    return other


def _datasets(dataset: object) -> Iterator[Any]:
    """The data set, and those within it, down to the first that has names of its own."""
    yield dataset
    if hasattr(dataset, "classes"):
        return
    if isinstance(dataset, data.Subset | data.ConcatDataset | data.ChainDataset):
        for inner in [dataset.dataset] if isinstance(dataset, data.Subset) else dataset.datasets:
            yield from _datasets(inner)
