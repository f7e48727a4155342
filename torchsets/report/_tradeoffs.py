"""What another α or another risk would give on the same rows."""

import statistics
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from torchsets import metrics
from torchsets._core.markup import Table
from torchsets.calibration import Conformal
from torchsets.calibration._split import SplitConformal
from torchsets.classifier._pipeline import Pipeline
from torchsets.classifier._set_steps import RuleStep
from torchsets.metrics._sets import covered
from torchsets.report._findings import Findings
from torchsets.selection._cuts import Target
from torchsets.selection._selector import largest_risk

_ALPHAS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3)
_RISKS = [digit * 10.0**power for power in range(-4, 9) for digit in (1, 2, 5)]
_DRAWS = 9


@dataclass(frozen=True)
class Sets:
    """The sets at one α. `single` is the fraction that have one class."""

    alpha: float
    coverage: float
    size: float
    single: float


def is_of_shortlists(found: Findings) -> bool:
    """In a triage, α is chosen for the sets of the rejected rows, which all rows together would hide."""
    rule = found.classifier.rule
    return isinstance(rule, Conformal) and rule.by == "accepted" and not found.rows.accepted.all()


def sets_by_alpha(found: Findings) -> Iterator[Sets]:
    """From the scores that a conformal rule's calibration kept. Any other rule gives nothing."""
    rule, mean = found.classifier.rule, found.weighting.mean
    if not isinstance(rule, SplitConformal):
        return
    among = ~found.rows.accepted if is_of_shortlists(found) else torch.ones_like(found.rows.accepted)
    for alpha in sorted({*_ALPHAS, rule.alpha}):
        rows = found.rows.copy()
        rows.values = rows.probs
        # An α is refused where rows of classes that are not allowed would use it up.
        with warnings.catch_warnings(action="ignore", category=UserWarning), suppress(ValueError):
            mask = Pipeline([RuleStep(rule.with_alpha(alpha), False)]).run(rows, ["mask"]).mask
            labels, sizes = rows.true_labels.to(mask.device), mask.sum(1)
            coverage = mean(covered(mask, labels), among)
            if isinstance(rule, Conformal) and rule.average == "macro":
                own = found.weighting.sample
                coverage = float(metrics.mean_class_coverage(mask[own], labels[own], rule.class_weights))
            yield Sets(alpha, coverage, mean(sizes, among), mean(sizes == 1, among))


def alpha_table(found: Findings, points: list[Sets]) -> Table:
    return [
        {
            "α": f"{x.alpha:g}" + " (now)" * (x.alpha == found.classifier.rule.alpha),
            "promised": f"{100 * (1 - x.alpha):.10g}%",
            "covered": f"{x.coverage:.1%}",
            "mean size": f"{x.size:.2f}",
            "one class": f"{x.single:.1%}",
        }
        for x in points
    ]


def ranking(found: Findings) -> Tensor:
    """The sample's uncertainties, with the rows that are flagged as unknown last."""
    s, flagged = found.sample.uncertainty, found.sample.unknown
    return s if flagged is None else s.masked_fill(flagged, torch.finfo(s.dtype).max)


def risk_table(found: Findings) -> Table:
    """For a selector, or for a rule with no α. With `delta`, it also certifies anew on resampled rows."""
    selector, losses = found.classifier.selector, found.sample.losses
    if selector is None and isinstance(found.classifier.rule, SplitConformal):
        return []
    own, s = None if selector is None else largest_risk(selector), ranking(found)
    table = []
    for risk in sorted({*[x for x in _RISKS if x < losses.mean()][-5:], *filter(None, [own])}):
        line = {
            "risk": f"{risk:g}" + " (now)" * (risk == own),
            "accepted at best": f"{metrics.accept_rate_at(s, losses, risk):.1%}",
        }
        if selector is not None and selector.delta is not None and selector.by is None:
            target = Target(None, risk, None, selector.delta, selector.largest_loss, selector.seed)
            line["with a certificate"] = f"{_accepted(target, s, losses, found.summary.rows['selector']):.1%}"
        table.append(line)
    return table


def _accepted(target: Target, s: Tensor, losses: Tensor, rows: int) -> float:
    """The median acceptance rate over calibrations on so many `rows`, drawn from these."""
    s, losses, generator = s.cpu(), losses.cpu(), torch.Generator().manual_seed(0)
    draws = torch.randint(len(s), (_DRAWS, rows), generator=generator, device="cpu")
    cuts = (target.cut(s[draw], losses[draw]) for draw in draws)
    return statistics.median(float((s <= theta if tau else s < theta).double().mean()) for theta, tau in cuts)
