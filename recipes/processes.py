"""Under `torchrun`, the processes divide the model's work. The first alone prints and writes files."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from io import StringIO

import torch
from torch import distributed as dist
from torch import nn


def is_first() -> bool:
    return os.environ.get("RANK", "0") == "0"


@contextmanager
def together() -> Iterator[None]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("gloo")  # It serves every device, also one that two processes share.
    try:
        with redirect_stdout(sys.stdout if is_first() else StringIO()):
            yield
    finally:
        dist.destroy_process_group()


@contextmanager
def first_leads() -> Iterator[None]:
    """The other processes enter the block when the first has left it."""
    if dist.is_initialized() and not is_first():
        dist.barrier()
    yield
    if dist.is_initialized() and is_first():
        dist.barrier()


def agree(network: nn.Module) -> None:
    """Give every process the weights and batch-norm statistics of the first."""
    if dist.is_initialized():
        for tensor in network.state_dict().values():
            dist.broadcast(tensor, 0)
