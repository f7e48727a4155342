"""Make a trained classifier say how sure it is: optimal sets, conformal thresholds and abstention."""

from torchsets import heads, metrics, multilabel, rewards, scores, views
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
from torchsets.taxonomy import Taxonomy

__all__ = [
    "AverageSize",
    "BestCost",
    "Conformal",
    "CostCurve",
    "CovariateConformal",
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
    "heads",
    "metrics",
    "multilabel",
    "rewards",
    "scores",
    "sele_loss",
    "views",
]
