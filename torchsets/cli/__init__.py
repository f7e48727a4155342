"""The command line: `torchsets fit`, `predict` and `evaluate`."""

from torchsets.cli._main import main

__all__ = ["main"]
