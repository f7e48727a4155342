"""The command line of a recipe: a TOML file, then overrides; alone or under `torchrun`."""

import argparse
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from io import StringIO
from typing import TypeVar

import torch
from torch import distributed as dist

from torchsets import config
from torchsets._core.devices import named_device

T = TypeVar("T")


def launch(
    recipe: Callable[[T], object],
    settings: type[T],
    description: str | None,
    *,
    in_each_process: bool = False,
    arguments: Sequence[str] | None = None,
) -> None:
    """Call `recipe` with the dataclass `settings`, from the command line. A mistake exits with one line.

    Under `torchrun`, the first process alone runs it, unless it is for each. The others then print nothing.

    Examples:
        >>> import dataclasses, pathlib
        >>> _ = pathlib.Path("run.toml").write_text("epochs = 1")
        >>> settings = dataclasses.make_dataclass("Settings", [("epochs", int)])
        >>> ts.recipes.launch(print, settings, "Train.", arguments=["run.toml", "epochs=3"])
        Settings(epochs=3)
    """
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("config", help="a TOML file, such as those in configs/")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="replaces its value")
    given = parser.parse_args(arguments)
    try:
        with _together() if in_each_process else nullcontext():
            if in_each_process or is_first():
                recipe(config.settings(settings, config.read(given.config, given.overrides)))
    except (ValueError, OSError, ImportError) as error:
        sys.exit(f"{parser.prog}: {error}")


def is_first() -> bool:
    """Whether this is the process that prints and writes files.

    Examples:
        >>> ts.recipes.is_first()
        True
    """
    return os.environ.get("RANK", "0") == "0"


def device(name: str) -> torch.device:
    """The device of that name, if it is available. "auto" is the accelerator if there is one.

    Examples:
        >>> ts.recipes.device("cpu")
        device(type='cpu')
    """
    return named_device(name)


@contextmanager
def extras() -> Iterator[None]:
    """Exit with what to install, if an import within the block fails.

    Examples:
        >>> with ts.recipes.extras():
        ...     import matplotlib
    """
    try:
        yield
    except ModuleNotFoundError as error:
        sys.exit(f'{error}; in the clone of torchsets, run: pip install ".[recipes]"')


@contextmanager
def _together() -> Iterator[None]:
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
