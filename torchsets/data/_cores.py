"""Keep the cores of a CPU busy: each takes a few images of its own, and none waits for another."""

import math
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from torchsets._core.devices import tracing

_PIXELS = 4 * 224 * 224
"""Of the images in one piece of a batch. A layer's output for more would not stay in the cache."""
_SETTING_THREADS = threading.Lock()


def thread_pool(workers: int, threads_each: int = 1) -> ThreadPoolExecutor:
    """A pool in whose workers torch uses only so many threads."""

    def start() -> None:
        with _SETTING_THREADS:
            before = torch.get_num_threads()
            torch.set_num_threads(threads_each)
            # That also set the number for threads that start later. Only another thread can undo just that.
            with ThreadPoolExecutor(1) as other:
                other.submit(torch.set_num_threads, before).result()

    return ThreadPoolExecutor(workers, initializer=start)


def allow_pieces(model: nn.Module) -> None:
    """Note that it takes any part of a batch, in any memory format, and from several threads at once."""
    vars(model)["_takes_pieces"] = True


def arrange_weights(model: Any) -> None:
    """Put the channels last in its convolutions, which spares doing so for each piece. The values stay.

    This is for a model that the user never sees, since safetensors refuses to save such weights.
    """
    for part in model.modules() if vars(model).get("_takes_pieces") else ():
        if type(part) is nn.Conv2d and part.weight.is_cpu:
            part.weight.data = part.weight.data.contiguous(memory_format=torch.channels_last)


def in_pieces(run: Callable[[Any], dict[str, Tensor]], model: nn.Module, x: Any) -> dict[str, Tensor]:
    """`run(x)`, which calls the model. The pieces do not depend on the number of cores."""
    if tracing() or not _takes_pieces(model, x):
        return run(x)

    @torch.no_grad()
    def run_piece(piece: Tensor) -> dict[str, Tensor]:
        return run(piece.contiguous(memory_format=torch.channels_last))

    pieces = x.tensor_split(min(math.ceil(x[:, 0].numel() / _PIXELS), len(x)))
    workers = min(len(pieces), cores := torch.get_num_threads())
    if workers == 1:
        results = list(map(run_piece, pieces))
    else:
        with thread_pool(workers, cores // workers) as pool:
            results = list(pool.map(run_piece, pieces))
    return {name: torch.cat([result[name] for result in results]) for name in results[0]}


def _takes_pieces(model: nn.Module, x: Any) -> bool:
    """A compiler, autocast and a hook of the user's all expect the whole batch in the caller's thread."""
    if not (
        vars(model).get("_takes_pieces") and type(x) is Tensor and x.is_cpu and x.ndim == 4 and x.numel()
    ):
        return False
    return not torch.is_autocast_enabled("cpu") and not any(
        part._forward_hooks or part._compiled_call_impl or (part._forward_pre_hooks and part is not model)
        for part in model.modules()
    )
