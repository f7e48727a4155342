"""Time and memory of one call."""

import ctypes
import multiprocessing
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import torch

T = TypeVar("T")
K = TypeVar("K")


def medians(calls: Mapping[K, Callable[[], object]], budget: float = 3) -> dict[K, float]:
    """The seconds that each call takes. They run in turns, so that a change in the machine's speed hits all.

    `budget` is about how many seconds to spend on each.
    """
    times: dict[K, list[float]] = {name: [] for name in calls}
    end = time.perf_counter() + budget * len(calls)
    while time.perf_counter() < end:
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(found) for name, found in times.items()}


def seconds(call: Callable[[], object]) -> float:
    return medians({"": call})[""]


def extra_megabytes(call: Callable[[], object], device: str = "cpu") -> float:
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
