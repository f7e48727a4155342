"""Divide a loader's batches among the processes of `torch.distributed`, and give each all the results.

Every process then sees the batches that a single one would, in the same order. An error in one is raised in
all, so that none waits for ever.
"""

import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from torchsets._core import checks
from torchsets.data._loaders import is_indexed, iterates_plainly, with_batches

_T = TypeVar("_T")
_Parts = Callable[[Any], tuple[Any, ...]]


def has_peers() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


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


def divided_map(run: Callable[[Any], _T], loader: Iterable[Any], parts: _Parts) -> Iterator[_T]:
    """`run` of each batch. `parts` gives a batch's input and labels, on which the processes must agree.

    Where the last round leaves a process without a batch, it runs a spare one, since a distributed model may
    wait for all. That result is dropped.
    """
    rank, world = dist.get_rank(), dist.get_world_size()
    if is_indexed(loader):
        dataset: Any = loader.dataset
        _require_same(from_each(lambda: len(dataset)))
        batches, agreed = index_batches(loader)
        if iterates_plainly(loader):
            _require_same_data(with_batches(loader, batches[:1]), parts)
            own = iter(with_batches(loader, (batches + batches[:1] * (-len(batches) % world))[rank::world]))
            for start in range(0, len(batches), world):
                yield from from_each(lambda: run(next(own)))[: len(batches) - start]
            return
        loader = loader if agreed else with_batches(loader, batches)

    everything = iter(loader)

    def one_round() -> tuple[list[Any], Any]:
        dealt = list(itertools.islice(everything, world))
        return [_mark(batch, parts) for batch in dealt], run(dealt[rank % len(dealt)]) if dealt else None

    while True:
        marks, results = zip(*from_each(one_round), strict=True)
        _require_same(list(marks))
        yield from results[: len(marks[0])]
        if len(marks[0]) < world:
            return


def adopt_first(parts: nn.Module) -> None:
    """Give the parts of every process the state that they have in the first."""

    def state() -> dict[str, Any]:
        own = {} if dist.get_rank() else parts.state_dict()
        return {name: x.cpu() if isinstance(x, Tensor) else x for name, x in own.items()}

    first = from_each(state)[0]
    if dist.get_rank():
        parts.load_state_dict(first)


def index_batches(loader: DataLoader[Any]) -> tuple[list[list[Any]], bool]:
    """The loader's own batches and True if all processes agree on them. Else each row that any reads."""
    found = from_each(lambda: [[int(row) for row in batch] for batch in loader.batch_sampler or ()])
    if all(batches == found[0] for batches in found):
        return found[0], True
    batches = list(itertools.chain(*found))
    rows, size = sorted(set().union(*batches)), loader.batch_size or max(map(len, batches))
    return [rows[start : start + size] for start in range(0, len(rows), size)], False


def _mark(batch: Any, parts: _Parts) -> tuple[Any, list[int]]:
    """The labels of a batch, and a checksum of each array in its input."""
    x, labels, *_ = parts(batch)
    arrays = (checks.tensor("x", leaf) for leaf in tree_leaves(x) if isinstance(leaf, Tensor | np.ndarray))
    sums = [zlib.crc32(x.detach().cpu().to_dense().float().numpy().tobytes()) for x in arrays]
    return None if labels is None else checks.tensor("labels", labels).tolist(), sums


def _require_same_data(first_batch: DataLoader[Any], parts: _Parts) -> None:
    """Inputs count only if loading twice gives the same ones, which a random transform may prevent."""

    def marks() -> list[tuple[Any, list[int]]]:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            return [_mark(batch, parts) for batch in first_batch]

    once, again = from_each(marks), from_each(marks)
    _require_same(once if once == again else [[labels for labels, _ in own] for own in once])


def _require_same(found: list[Any]) -> None:
    if any(one != found[0] for one in found):
        raise ValueError(
            "the processes were given different data; give each the whole data set, in a DataLoader with or "
            "without a DistributedSampler, or let each work alone with SetClassifier(distributed=False)"
        )
