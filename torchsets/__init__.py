"""Make a trained classifier say how sure it is: optimal sets, conformal thresholds and abstention."""

from torchsets import config, heads, metrics, multilabel, plots, report, rewards, scores, views
from torchsets._drift import Drift
from torchsets._part import NotCalibratedError
from torchsets._prediction import Prediction
from torchsets._summary import Evaluation, Summary
from torchsets.calibration import (
    AverageSize,
    BestCost,
    Conformal,
    CostCurve,
    CovariateConformal,
    Tuned,
    WeightedConformal,
)
from torchsets.classifier import SetClassifier
from torchsets.outputs import Outputs
from torchsets.selection import Evidence, Selector, SeleResult, SeleTrainer, sele_loss
from torchsets.storage import load, save
from torchsets.taxonomy import Taxonomy

__version__ = "0.1.0"

__all__ = [
    "AverageSize",
    "BestCost",
    "Conformal",
    "CostCurve",
    "CovariateConformal",
    "Drift",
    "Evaluation",
    "Evidence",
    "NotCalibratedError",
    "Outputs",
    "Prediction",
    "SeleResult",
    "SeleTrainer",
    "Selector",
    "SetClassifier",
    "Summary",
    "Taxonomy",
    "Tuned",
    "WeightedConformal",
    "config",
    "heads",
    "load",
    "metrics",
    "multilabel",
    "plots",
    "report",
    "rewards",
    "save",
    "scores",
    "sele_loss",
    "views",
]
