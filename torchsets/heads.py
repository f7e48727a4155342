"""Heads turn `Evidence` into an uncertainty [B], which is larger where a loss is likelier."""

from torchsets.selection._head import Head
from torchsets.selection._residual import Residual

__all__ = ["Head", "Residual"]
