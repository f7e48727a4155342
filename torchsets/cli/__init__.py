"""The command line. Only the module of a command imports torch."""

from torchsets.cli._main import main

__all__ = ["main"]
