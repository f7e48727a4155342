"""Rules for rows with any number of true labels.

They take each label's own probability [B, N], as from a sigmoid, and multi-hot labels [B, N].
"""

from torchsets.calibration._multilabel import Conformal
from torchsets.rewards._multilabel import Additive, ExactMatch, FMeasure, Hamming, Multiplicative

__all__ = ["Additive", "Conformal", "ExactMatch", "FMeasure", "Hamming", "Multiplicative"]
