"""Time and memory of one call."""

import multiprocessing
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

import torch
from torch.utils.benchmark import Timer

T = TypeVar("T")


def seconds(call: Callable[[], object]) -> float:
    timer = Timer("call()", globals={"call": call}, num_threads=torch.get_num_threads())
    return timer.blocked_autorange(min_run_time=3).median


def peak_megabytes() -> float:
    """The most memory that this process has held so far. Not for Windows."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e6 if sys.platform == "darwin" else 1e6 / 1024
    )


def in_new_process(fn: Callable[..., T], *arguments: Any) -> T:
    """`fn(*arguments)` in a process of its own, whose peak memory no earlier work has raised."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(fn, *arguments).result()
