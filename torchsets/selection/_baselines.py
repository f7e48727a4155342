"""Uncertainties that need no training, and an adapter for the user's own module."""

import torch
from torch import Tensor, nn

from torchsets import _checks
from torchsets._arithmetic import row_sum, widest
from torchsets.selection._evidence import Evidence
from torchsets.selection._head import Head, log_risk


class PlugIn(Head):
    """s = the expected loss if the probabilities were right. It is what a classifier without a head uses."""

    def forward(self, evidence: Evidence) -> Tensor:
        return evidence.risk


class Margin(Head):
    """s = 1 − (the largest probability − the second), for one true class a row.

    It is summed as the mass below the top plus the second probability, which keeps confident rows apart.
    """

    def forward(self, evidence: Evidence) -> Tensor:
        others = evidence.probs.scatter(1, evidence.probs.argmax(1, keepdim=True), 0)
        return row_sum(others) + others.amax(1)


class Entropy(Head):
    """s = −Σ p_i·log p_i."""

    def forward(self, evidence: Evidence) -> Tensor:
        return row_sum(torch.special.entr(widest(evidence.probs))).to(evidence.probs)


class MaxLogit(Head):
    """s = −max z for logits z or, with `p`, −max c/‖c‖_p for c = z − mean z. Masked classes don't count."""

    _settings = ("p",)

    def __init__(self, p: float | None = None) -> None:
        super().__init__()
        self.p = None if p is None else _checks.number("p", p, 1)

    def forward(self, evidence: Evidence) -> Tensor:
        if self.p is None:
            return -evidence.logits.amax(1)
        known = evidence.logits.isfinite()
        z = widest(evidence.logits).where(known, 0)
        centered = (z - (row_sum(z) / known.sum(1).clamp(min=1))[:, None]) * known
        # Scaled to at most 1, so that no power overflows. A row with one class left is as sure as can be.
        centered = centered / centered.abs().amax(1, keepdim=True).clamp(min=1e-30)
        norm = row_sum(centered.abs() ** self.p).clamp(min=1) ** (1 / self.p)
        return torch.where(known.sum(1) > 1, -centered.amax(1) / norm, -1).to(evidence.logits)


class FromFeatures(Head):
    """s = module(features), for any `module` from [B, D] to [B] or [B, 1].

    With `residual`, the logarithm of the plug-in risk is added, so the module only has to learn a correction.
    """

    _settings = ("module", "residual")

    def __init__(self, module: nn.Module, *, residual: bool = False) -> None:
        super().__init__()
        self.module = _checks.module("module", module, "nn.Linear(512, 1)")
        self.residual = _checks.flag("residual", residual)

    def forward(self, evidence: Evidence) -> Tensor:
        if evidence.features is None:
            raise ValueError(
                "FromFeatures got no features; name a layer with SetClassifier(features=…), or give "
                "Outputs(features=…)"
            )
        weight = next(self.module.parameters(), evidence.features)
        s = _checks.column(
            "the module's result", self.module(evidence.features.to(weight.dtype)), evidence.risk.shape[0]
        )
        return s + log_risk(evidence) if self.residual else s
