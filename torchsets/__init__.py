"""Make a trained classifier say how sure it is: optimal sets, conformal thresholds and abstention.

The examples in the docstrings assume `import torch` and `import torchsets as ts`.
"""

import sys
from pathlib import PurePath

# Python imports this package before it runs the command, and importing torch takes seconds. The imports below
# cannot wait until they are used, since `torch.export.load` relies on them. So the options are checked first.
if PurePath(sys.argv[0]).name in ("torchsets", "torchsets.exe") or (
    sys.argv[0] == "-m" and sys.orig_argv[-len(sys.argv)] == "torchsets"
):
    from torchsets.cli._main import parse

    parse()

from torchsets import (
    config,
    heads,
    metrics,
    multilabel,
    plots,
    recipes,
    report,
    rewards,
    scores,
    stages,
    views,
)
from torchsets._core import __version__ as __version__
from torchsets._core.errors import NotCalibratedError
from torchsets.assessment._drift import Drift
from torchsets.assessment._evaluation import Evaluation
from torchsets.assessment._monitor import Monitor
from torchsets.assessment._plan import Plan, plan
from torchsets.assessment._summary import Summary
from torchsets.calibration import (
    AverageSize,
    BestCost,
    Conformal,
    CostCurve,
    CovariateConformal,
    FullConformal,
    OnlineConformal,
    Tuned,
    WeightedConformal,
    estimate_priors,
)
from torchsets.classifier import SetClassifier
from torchsets.classifier._auto import auto
from torchsets.classifier._probe import probe
from torchsets.data import Outputs
from torchsets.data._costs import read_costs
from torchsets.data._folders import image_folder
from torchsets.data._pretrained import pretrained
from torchsets.labelling._labeler import Labeler, Labelling
from torchsets.results._guarantee import Guarantee
from torchsets.results._prediction import Prediction
from torchsets.selection import Coarse, Evidence, Selector, SeleResult, SeleTrainer, Unknown, sele_loss
from torchsets.storage._export import export
from torchsets.storage._predictor import load, save
from torchsets.taxonomy import Taxonomy

__all__ = [
    "AverageSize",
    "BestCost",
    "Coarse",
    "Conformal",
    "CostCurve",
    "CovariateConformal",
    "Drift",
    "Evaluation",
    "Evidence",
    "Guarantee",
    "Labeler",
    "Labelling",
    "Monitor",
    "NotCalibratedError",
    "FullConformal",
    "OnlineConformal",
    "Outputs",
    "Plan",
    "Prediction",
    "SeleResult",
    "SeleTrainer",
    "Selector",
    "SetClassifier",
    "Summary",
    "Taxonomy",
    "Tuned",
    "Unknown",
    "WeightedConformal",
    "auto",
    "config",
    "estimate_priors",
    "export",
    "heads",
    "image_folder",
    "load",
    "metrics",
    "multilabel",
    "plan",
    "plots",
    "pretrained",
    "probe",
    "read_costs",
    "recipes",
    "report",
    "rewards",
    "save",
    "scores",
    "sele_loss",
    "stages",
    "views",
]
