"""Measure a `SetClassifier` on labelled rows."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from torchsets import metrics
from torchsets._arithmetic import widest
from torchsets._prediction import Prediction
from torchsets._summary import Evaluation
from torchsets.outputs import Outputs

if TYPE_CHECKING:
    from torchsets.classifier import SetClassifier


@dataclass(frozen=True)
class Measured:
    """The figures, and what they came from: each row's prediction, plug-in risk [n] and loss [n]."""

    evaluation: Evaluation
    prediction: Prediction
    risk: Tensor
    losses: Tensor


def measure(c: "SetClassifier", outputs: Outputs) -> Measured:
    prediction, risk = c._predict(outputs)
    losses = widest(c._observed(prediction.mask, prediction.probs, outputs))
    accepted = prediction.accepted
    coverage, missed = float(metrics.coverage(prediction.mask, outputs.labels)), None
    if c._kind.multilabel:
        missed = float(metrics.missed_share(prediction.mask, outputs.labels))
    evaluation = Evaluation(
        rows=len(outputs),
        coverage=coverage,
        missed_share=1 - coverage if missed is None else missed,
        mean_size=float(metrics.mean_size(prediction.mask)),
        mean_loss=float(losses.mean()),
        accept_rate=float(widest(accepted).mean()),
        risk=float(losses[accepted].mean()) if accepted.any() else None,
        aurc=float(metrics.aurc(prediction.uncertainty, losses)),
        baseline_aurc=float(metrics.aurc(risk, losses)),
        summary=c.summary,
    )
    return Measured(evaluation, prediction, risk, losses)
