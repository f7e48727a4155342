"""The command line that the recipes share: a TOML file, then overrides."""

import argparse
import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import TypeVar

import torch

from processes import is_first, together
from torchsets import config

T = TypeVar("T")


def launch(
    recipe: Callable[[T], object], settings: type[T], description: str | None, shared: bool = False
) -> None:
    """Under `torchrun`, every process runs a `shared` recipe, and only the first runs any other."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("config", help="a TOML file, such as those in configs/")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="replaces its value")
    arguments = parser.parse_args()
    try:
        with together() if shared else nullcontext():
            if shared or is_first():
                recipe(config.settings(settings, config.read(arguments.config, arguments.overrides)))
    except (ValueError, OSError, ImportError) as error:
        sys.exit(f"{parser.prog}: {error}")


def pick_device(name: str) -> torch.device:
    if name == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"device {name!r} is not available; use 'auto' or 'cpu'") from error
