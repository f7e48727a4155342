"""Uncertainties that need no training, and an adapter for the user's own module."""

import torch
from torch import Tensor, nn

from torchsets._core import checks
from torchsets._core.arithmetic import entropy_terms, row_sum, to_float64
from torchsets.selection._evidence import Evidence
from torchsets.selection._head import Head, log_risk


class PlugIn(Head):
    """s = the expected loss if the probabilities were right. It is what a classifier without a head uses.

    Examples:
        >>> classifier = ts.SetClassifier(None, ts.rewards.TopK(1), head=ts.heads.PlugIn())
        >>> classifier(torch.tensor([[2.0, 1.0, 0.0]])).uncertainty
        tensor([0.3348])
    """

    def forward(self, evidence: Evidence) -> Tensor:
        return evidence.risk


class Margin(Head):
    """s = 1 − (the largest probability − the second), for one true class a row.

    It is summed as the mass below the top plus the second probability, which keeps confident rows apart.

    Examples:
        >>> classifier = ts.SetClassifier(None, ts.rewards.TopK(1), head=ts.heads.Margin())
        >>> classifier(torch.tensor([[2.0, 1.0, 0.0]])).uncertainty
        tensor([0.5795])
    """

    def forward(self, evidence: Evidence) -> Tensor:
        others = evidence.probs.scatter(1, evidence.probs.argmax(1, keepdim=True), 0)
        return row_sum(others) + others.amax(1)


class Entropy(Head):
    """s = −Σ p_i·log p_i.

    Examples:
        >>> classifier = ts.SetClassifier(None, ts.rewards.TopK(1), head=ts.heads.Entropy())
        >>> classifier(torch.tensor([[2.0, 1.0, 0.0]])).uncertainty
        tensor([0.8324])
    """

    def forward(self, evidence: Evidence) -> Tensor:
        return row_sum(entropy_terms(to_float64(evidence.probs))).to(evidence.probs)


class MaxLogit(Head):
    """s = −max z for logits z or, with `p`, −max c/‖c‖_p for c = z − mean z. Masked classes don't count.

    Examples:
        >>> classifier = ts.SetClassifier(None, ts.rewards.TopK(1), head=ts.heads.MaxLogit())
        >>> classifier(torch.tensor([[2.0, 1.0, 0.0]])).uncertainty
        tensor([-2.])
    """

    _settings = ("p",)

    def __init__(self, p: float | None = None) -> None:
        super().__init__()
        self.p = None if p is None else checks.number("p", p, 1)

    def forward(self, evidence: Evidence) -> Tensor:
        if self.p is None:
            return -evidence.logits.amax(1)
        known = evidence.logits.isfinite()
        z = to_float64(evidence.logits).where(known, 0)
        centered = (z - (row_sum(z) / known.sum(1).clamp(min=1))[:, None]) * known
        # Scaled to at most 1, so that no power overflows. A row with one class left is as sure as can be.
        centered = centered / centered.abs().amax(1, keepdim=True).clamp(min=1e-30)
        norm = row_sum(centered.abs() ** self.p).clamp(min=1) ** (1 / self.p)
        return torch.where(known.sum(1) > 1, -centered.amax(1) / norm, -1).to(evidence.logits)


class FromFeatures(Head):
    """s = module(features), for any `module` from [B, D] to [B] or [B, 1].

    With `residual`, the logarithm of the plug-in risk is added, so the module only has to learn a correction.

    Examples:
        >>> head = ts.heads.FromFeatures(torch.nn.Linear(2, 1))
        >>> rows = ts.Outputs(logits=torch.randn(200, 3), features=torch.randn(200, 2), labels=[0, 1] * 100)
        >>> ts.SetClassifier(None, ts.rewards.TopK(1), head=head).fit(rows).summary.rows
        {'head': 200}
    """

    _settings = ("module", "residual")

    def __init__(self, module: nn.Module, *, residual: bool = False) -> None:
        super().__init__()
        self.module = checks.module("module", module, "nn.Linear(512, 1)")
        self.residual = checks.flag("residual", residual)

    def forward(self, evidence: Evidence) -> Tensor:
        if evidence.features is None:
            raise ValueError(
                "FromFeatures got no features; name a layer with SetClassifier(features=…), or give "
                "Outputs(features=…)"
            )
        weight = next(self.module.parameters(), evidence.features)
        s = checks.column(
            "the module's result", self.module(evidence.features.to(weight.dtype)), evidence.risk.shape[0]
        )
        return s + log_risk(evidence) if self.residual else s
