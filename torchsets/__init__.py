"""Make a trained classifier say how sure it is: optimal sets, conformal thresholds and abstention."""

from torchsets import heads, metrics, multilabel, rewards, scores
from torchsets._part import NotCalibratedError
from torchsets._prediction import Prediction
from torchsets._summary import Evaluation, Summary
from torchsets.calibration import Conformal
from torchsets.classifier import SetClassifier
from torchsets.outputs import Outputs
from torchsets.selection import Evidence, Selector, SeleResult, SeleTrainer, sele_loss
from torchsets.taxonomy import Taxonomy

__all__ = [
    "Conformal",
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
    "heads",
    "metrics",
    "multilabel",
    "rewards",
    "scores",
    "sele_loss",
]
