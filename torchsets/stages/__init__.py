"""Stages turn a model's logits into better ones, for `SetClassifier(stages=[…])`."""

from torchsets.stages._affine import Affine
from torchsets.stages._stacked import Stacked
from torchsets.stages._stage import Stage

__all__ = ["Affine", "Stacked", "Stage"]
