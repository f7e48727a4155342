"""Heads turn `Evidence` into an uncertainty [B], which is larger where a loss is likelier."""

from torchsets.selection._head import Entropy, FromFeatures, Head, Margin, MaxLogit, PlugIn
from torchsets.selection._residual import Residual
from torchsets.selection._stacked import Linear, Quadratic, Stacked

__all__ = [
    "Entropy",
    "FromFeatures",
    "Head",
    "Linear",
    "Margin",
    "MaxLogit",
    "PlugIn",
    "Quadratic",
    "Residual",
    "Stacked",
]
