"""Say what to install if a recipe lacks a package."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needed() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        sys.exit(f'{error}; in the clone of torchsets, run: pip install ".[recipes]"')
