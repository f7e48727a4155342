"""Share a loader's batches among the processes of `torch.distributed`, and give each all the results.

Every process then sees the batches that a single one would, in the same order. An error in one is raised in
all, so that none waits for ever.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from torch import Tensor, nn
from torch import distributed as dist
from torch.utils.data import DataLoader, IterableDataset

_T = TypeVar("_T")
_OPTIONS = ("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context")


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


def shared_map(run: Callable[[Any], _T], loader: Iterable[Any], mark: Callable[[Any], Any]) -> Iterator[_T]:
    """`run` of each batch. `mark` gives what a batch must have in common in all processes: its labels.

    Where the last round leaves a process without a batch, it runs a spare one, since a distributed model may
    wait for all. That result is dropped.
    """
    rank, world = dist.get_rank(), dist.get_world_size()
    if isinstance(loader, DataLoader) and loader.batch_sampler is not None and not _streams(loader):
        _require_same(from_each(lambda: len(loader.dataset)))  # type: ignore[arg-type]
        batches = _index_batches(loader)
        _require_same(from_each(lambda: list(map(mark, _loading(loader, batches[:1])))))
        own = iter(_loading(loader, (batches + batches[:1] * (-len(batches) % world))[rank::world]))
        for start in range(0, len(batches), world):
            yield from from_each(lambda: run(next(own)))[: len(batches) - start]
        return

    everything = iter(loader)

    def one_round() -> tuple[list[Any], Any]:
        dealt = list(itertools.islice(everything, world))
        return list(map(mark, dealt)), run(dealt[rank % len(dealt)]) if dealt else None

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


def _streams(loader: DataLoader[Any]) -> bool:
    return isinstance(loader.dataset, IterableDataset)


def _index_batches(loader: DataLoader[Any]) -> list[list[Any]]:
    """The loader's own batches if all processes agree on them. Else each row that any would read, once."""
    found = from_each(lambda: [[int(row) for row in batch] for batch in loader.batch_sampler or ()])
    if all(batches == found[0] for batches in found):
        return found[0]
    batches = list(itertools.chain(*found))
    rows, size = sorted(set().union(*batches)), loader.batch_size or max(map(len, batches))
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _loading(loader: DataLoader[Any], batches: list[list[Any]]) -> DataLoader[Any]:
    return DataLoader(
        loader.dataset, batch_sampler=batches, **{name: getattr(loader, name) for name in _OPTIONS}
    )


def _require_same(found: list[Any]) -> None:
    if any(one != found[0] for one in found):
        raise ValueError(
            "the processes were given different data; give each the whole data set, in a DataLoader with or "
            "without a DistributedSampler, or let each work alone with SetClassifier(distributed=False)"
        )
