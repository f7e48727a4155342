"""Time and memory of one call."""

import ctypes
import multiprocessing
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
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


def extra_megabytes(call: Callable[[], object], device: str) -> float:
    """The most memory that `call` holds beyond what was held before. On a CPU, it needs Linux."""
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats(device)
        held = torch.cuda.memory_allocated(device)
        call()
        return (torch.cuda.max_memory_allocated(device) - held) / 1e6
    ctypes.CDLL(None).malloc_trim(0)  # Memory that is free but still held would hide the call's own.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = _resident_peak()
    call()
    return _resident_peak() - before


def _resident_peak() -> float:
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def in_new_process(fn: Callable[..., T], *arguments: Any) -> T:
    """`fn(*arguments)` in a process of its own, whose peak memory no earlier work has raised."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(fn, *arguments).result()
