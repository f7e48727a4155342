"""Rules whose threshold comes from held-out rows, and the choice of a cost."""

from torchsets.calibration._average_size import AverageSize
from torchsets.calibration._conformal import Conformal, CovariateConformal
from torchsets.calibration._cost_curve import BestCost, CostCurve
from torchsets.calibration._full import FullConformal
from torchsets.calibration._online import OnlineConformal
from torchsets.calibration._split import Tuned
from torchsets.calibration._weighted import WeightedConformal, estimate_priors

__all__ = [
    "AverageSize",
    "BestCost",
    "Conformal",
    "CostCurve",
    "CovariateConformal",
    "FullConformal",
    "OnlineConformal",
    "Tuned",
    "WeightedConformal",
    "estimate_priors",
]
