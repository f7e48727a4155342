"""Abstention: heads that measure uncertainty, their training, and the selector that thresholds it."""

from torchsets.selection._coarse import Coarse
from torchsets.selection._head import Evidence
from torchsets.selection._selector import Selector
from torchsets.selection._trainer import SeleResult, SeleTrainer, sele_loss
from torchsets.selection._unknown import Unknown

__all__ = ["Coarse", "Evidence", "SeleResult", "SeleTrainer", "Selector", "Unknown", "sele_loss"]
