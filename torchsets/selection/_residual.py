"""The default head: a learned correction to the plug-in risk."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torchsets import _checks
from torchsets.selection._evidence import Evidence
from torchsets.selection._head import Head, log_risk

_RANKS = 5
_LOG_FLOOR = -20.0


class Residual(Head):
    """s = log(plug-in risk) + a network of one hidden layer + a bias for the top class.

    The network reads statistics of the logits and, where the evidence has them, the features. Its output
    and the biases start at 0, so an untrained head ranks rows as the plug-in risk does, and training only
    has to learn where that is wrong. The sizes come from the training rows.
    """

    _settings = ("hidden",)
    _sized_by_data = True
    center: Tensor
    scale: Tensor

    def __init__(self, hidden: int = 64) -> None:
        super().__init__()
        self.hidden = _checks.integer("hidden", hidden, 1)
        self.register_buffer("center", torch.empty(0))
        self.register_buffer("scale", torch.empty(0))
        self.input_weight = nn.Parameter(torch.empty(0))
        self.input_bias = nn.Parameter(torch.empty(0))
        self.output_weight = nn.Parameter(torch.empty(0))
        self.class_bias = nn.Parameter(torch.empty(0))

    def prepare(self, evidence: Evidence, generator: torch.Generator) -> None:
        statistics = _statistics(evidence)
        inputs = _joined(statistics, evidence.features)
        spread, self.center = torch.std_mean(inputs, 0, correction=0)
        # Each statistic gets unit variance, and so do all features together, or they would drown the rest.
        spread[statistics.shape[1] :] = spread[statistics.shape[1] :].norm()
        self.scale = torch.where(spread > 1e-4 * self.center.abs(), spread, torch.inf).reciprocal()
        weight = torch.randn(self.hidden, inputs.shape[1], generator=generator, dtype=torch.float32)
        self.input_weight = nn.Parameter(weight.to(inputs) / statistics.shape[1] ** 0.5)
        self.input_bias = nn.Parameter(inputs.new_zeros(self.hidden))
        self.output_weight = nn.Parameter(inputs.new_zeros(self.hidden))
        self.class_bias = nn.Parameter(inputs.new_zeros(evidence.probs.shape[1]))

    def forward(self, evidence: Evidence) -> Tensor:
        if not len(self.center):
            return log_risk(evidence)
        _checks.same_classes(evidence.probs.shape[1], len(self.class_bias), "the head's training data")
        statistics = _statistics(evidence)
        width = len(self.center) - statistics.shape[1]
        inputs = _joined(statistics, evidence.features if width else None)
        if inputs.shape[1] != len(self.center):
            raise ValueError(
                f"the head was trained on {width} features a row, "
                f"got {inputs.shape[1] - statistics.shape[1]}; "
                "give the same features, as with Outputs(logits=…, features=…)"
            )
        with torch.autocast(inputs.device.type, enabled=False):
            hidden = F.gelu(F.linear((inputs - self.center) * self.scale, self.input_weight, self.input_bias))
            return (
                log_risk(evidence) + hidden @ self.output_weight + self.class_bias[evidence.probs.argmax(1)]
            )


def _statistics(evidence: Evidence) -> Tensor:
    """A few numbers for each row, [B, S], that are finite also for masked classes and empty sets."""
    probs, logits = evidence.probs.float(), evidence.logits.float()
    # Only multi-label rows can have an infinite top logit.
    top = logits.amax(1, keepdim=True).nan_to_num(posinf=-2 * _LOG_FLOOR, neginf=2 * _LOG_FLOOR)
    gaps = (logits - top).clamp(2 * _LOG_FLOOR, 0)
    depth = gaps.mean(1, keepdim=True)
    return torch.column_stack(
        [
            log_risk(evidence).clamp(min=_LOG_FLOOR),
            probs.topk(min(_RANKS, probs.shape[1])).values.log().clamp(min=_LOG_FLOOR),
            torch.special.entr(probs).sum(1),
            top,
            depth,
            (gaps - depth).square().mean(1).sqrt(),
            evidence.mask.sum(1).float().log1p(),
        ]
    )


def _joined(statistics: Tensor, features: Tensor | None) -> Tensor:
    return statistics if features is None else torch.cat([statistics, features.flatten(1).float()], 1)
