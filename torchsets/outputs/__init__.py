"""A model's outputs: running it, reading a loader, and keeping one pass."""

from torchsets.outputs._outputs import Outputs

__all__ = ["Outputs"]
