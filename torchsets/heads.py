"""Heads turn `Evidence` into an uncertainty [B], which is larger where a loss is likelier."""

from torchsets.selection._baselines import Entropy, FromFeatures, Margin, MaxLogit, PlugIn
from torchsets.selection._head import Head
from torchsets.selection._per_class import Linear, Quadratic
from torchsets.selection._residual import Residual
from torchsets.selection._stacked import Stacked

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
