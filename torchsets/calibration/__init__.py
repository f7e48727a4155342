"""Rules whose threshold comes from held-out rows."""

from torchsets.calibration._conformal import Conformal

__all__ = ["Conformal"]
