"""The command line: `torchsets fit`, `predict`, `evaluate` and `collect`."""

from torchsets.cli._main import main

__all__ = ["main"]
