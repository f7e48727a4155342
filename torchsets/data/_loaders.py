"""Read a loader's batches, in one process or in several.

Under `torch.distributed`, the batches are divided among the processes, and each gets all the results. Every
process then sees the batches that a single one would, in the same order. An error in one is raised in all,
so that none waits for ever.
"""

import bisect
import copy
import itertools
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any, TypeGuard, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.utils import data
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, Dataset, IterableDataset

from torchsets._core import checks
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
    for dataset in datasets_in(getattr(loader, "dataset", None)):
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


def datasets_in(dataset: object) -> Iterator[Any]:
    """The data set, and those within it, down to the first that has names of its own."""
    yield dataset
    if hasattr(dataset, "classes"):
        return
    if isinstance(dataset, data.Subset | data.ConcatDataset | data.ChainDataset):
        for inner in [dataset.dataset] if isinstance(dataset, data.Subset) else dataset.datasets:
            yield from datasets_in(inner)


_T = TypeVar("_T")
_Parts = Callable[[Any], tuple[Any, ...]]


def has_peers() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


@contextmanager
def together() -> Iterator[None]:
    """Join the other processes that `torchrun` started, if there are any. Only the first of them prints."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or has_peers():
        yield
        return
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("gloo")  # It serves every device, also one that two processes share.
    with ExitStack() as stack:
        stack.callback(dist.destroy_process_group)
        if dist.get_rank():
            nowhere = stack.enter_context(Path(os.devnull).open("w", encoding="utf-8", errors="replace"))
            stack.enter_context(redirect_stdout(nowhere))
            stack.enter_context(redirect_stderr(nowhere))
        yield


def from_first(call: Callable[[], _T]) -> _T:
    """The result of `call()`, which only the first process makes."""
    first: Any = from_each(lambda: None if dist.get_rank() else call())[0] if has_peers() else call()
    return first


def from_each(call: Callable[[], _T]) -> list[_T]:
    """The result of `call()` in every process, by rank."""
    try:
        own: Any = (call(), None)
    except Exception as error:
        own = (None, error)
    found: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(found, own)
    found[dist.get_rank()] = own
    for _, failure in found:
        if failure is not None:
            raise failure
    return [result for result, _ in found]


def dealt_out(batches: list[list[Any]], results: Callable[[list[list[Any]]], Iterator[_T]]) -> Iterator[_T]:
    """`results(batches)`, of which each process computes every n-th.

    Where the last round leaves a process without a batch, it runs a spare one, since a distributed model may
    wait for all. That result is dropped.
    """
    rank, world = dist.get_rank(), dist.get_world_size()
    own = results((batches + batches[:1] * (-len(batches) % world))[rank::world])
    for start in range(0, len(batches), world):
        yield from from_each(lambda: next(own))[: len(batches) - start]


def divided_map(run: Callable[[Any], _T], loader: Iterable[Any], parts: _Parts) -> Iterator[_T]:
    """`run` of each batch. `parts` gives a batch's input and labels, on which the processes must agree."""
    rank, world = dist.get_rank(), dist.get_world_size()
    if is_indexed(loader):
        dataset: Any = loader.dataset
        require_same(from_each(lambda: len(dataset)))
        batches, agreed = index_batches(loader)
        if iterates_plainly(loader):
            _require_same_data(with_batches(loader, batches[:1]), parts)
            reading = partial(with_batches, loader)
            yield from dealt_out(batches, lambda own: map(run, reading(own)))
            return
        loader = loader if agreed else with_batches(loader, batches)

    everything = iter(loader)

    def one_round() -> tuple[list[Any], Any]:
        dealt = list(itertools.islice(everything, world))
        return [_checksums(batch, parts) for batch in dealt], run(dealt[rank % len(dealt)]) if dealt else None

    while True:
        checksums, results = zip(*from_each(one_round), strict=True)
        require_same(list(checksums))
        yield from results[: len(checksums[0])]
        if len(checksums[0]) < world:
            return


def adopt_first(parts: nn.Module) -> None:
    """Give the parts of every process the state that they have in the first."""

    def state() -> dict[str, Any]:
        return {name: x.cpu() if isinstance(x, Tensor) else x for name, x in parts.state_dict().items()}

    first = from_first(state)
    if dist.get_rank():
        parts.load_state_dict(first)


def index_batches(loader: DataLoader[Any]) -> tuple[list[list[Any]], bool]:
    """The indices of each batch, and whether all processes agree on them.

    If they do not, the batches are made anew from every row that any process reads.
    """
    found = from_each(lambda: [[int(row) for row in batch] for batch in loader.batch_sampler or ()])
    if all(batches == found[0] for batches in found):
        return found[0], True
    batches = list(itertools.chain(*found))
    rows, size = sorted(set().union(*batches)), loader.batch_size or max(map(len, batches))
    return [rows[start : start + size] for start in range(0, len(rows), size)], False


def _checksums(batch: Any, parts: _Parts) -> tuple[Any, list[int]]:
    """The labels of a batch, and a checksum of each array in its input."""
    x, labels, *_ = parts(batch)
    arrays = (checks.tensor("x", leaf) for leaf in tree_leaves(x) if isinstance(leaf, Tensor | np.ndarray))
    sums = [zlib.crc32(x.detach().cpu().to_dense().float().numpy().tobytes()) for x in arrays]
    return None if labels is None else checks.tensor("labels", labels).tolist(), sums


def _require_same_data(first_batch: DataLoader[Any], parts: _Parts) -> None:
    """Compare the first batch between processes. Under a random transform, only its labels count."""

    def checksums() -> list[tuple[Any, list[int]]]:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            return [_checksums(batch, parts) for batch in first_batch]

    once, again = from_each(checksums), from_each(checksums)
    require_same(once if once == again else [[labels for labels, _ in own] for own in once])


def require_same(found: list[Any]) -> None:
    if any(one != found[0] for one in found):
        raise ValueError(
            "the processes were given different data; give each the whole data set, in a DataLoader with or "
            "without a DistributedSampler, or let each work alone with SetClassifier(distributed=False)"
        )
