"""Compare stages, scores and a head on the rows that `auto` sets apart for learning."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from torchsets import heads, scores, stages
from torchsets._core.arithmetic import at_labels
from torchsets._core.intervals import standard_error
from torchsets._core.units import first_of_each_unit
from torchsets._parts.part import title
from torchsets.calibration._ranks import rank
from torchsets.classifier._chain import Chain
from torchsets.classifier._selection_steps import evidence_of
from torchsets.data._batch import Batch
from torchsets.data._kinds import Kind
from torchsets.metrics import aurc
from torchsets.selection import SeleTrainer
from torchsets.stages._examples import Examples
from torchsets.stages._learned import Learned, cross_fitted

_ENTRIES, _FEWEST_TO_COMPARE = 2**23, 2000
_COLUMNS = ("values", "features", "labels", "units", "allowed", "probs", "mask", "risk", "losses")
_AFFINE_CLASSES = 30
"""With more, `Affine` is slow to cross-fit, and `Stacked` learns more from the same rows."""

Figure = Callable[[Tensor], Tensor]
"""Of the rows with some indices. Less is better."""


@dataclass
class Candidate:
    """With its cross-entropy and its figure for the user's target."""

    stage: Learned | None
    score: nn.Module
    entropy: Figure
    figure: Figure

    def name(self, with_score: bool) -> str:
        return (
            "no stage" if self.stage is None else title(self.stage)
        ) + f", {title(self.score)}" * with_score


@dataclass
class Winner:
    """Its stage and head are trained already."""

    stage: Learned | None = None
    score: nn.Module = field(default_factory=scores.LAC)
    head: heads.Stacked | None = None
    lines: list[str] = field(default_factory=list)

    @property
    def reads_features(self) -> bool:
        return self.head is not None or (
            isinstance(self.stage, stages.Stacked) and self.stage.panel.width > 0
        )


def compare(rows: Batch, chain: Chain, alpha: float | None, trainer: SeleTrainer | None) -> Winner:
    """In turn, each candidate must beat the best so far by two standard errors.

    `rows` are in random order. The `chain` is that of a top-1 classifier. With `alpha`, the figure
    is the mean size at that coverage, and else the AURC. With a `trainer`, a head is tried too.
    """
    examples = Examples(rows.logits.float(), rows.true_labels, rows.features, rows.view_logits, rows.units)
    some = torch.arange(len(rows), device="cpu")
    some = some if rows.units is None else first_of_each_unit(rows.units, some)
    some = some[: max(_FEWEST_TO_COMPARE, _ENTRIES // rows.class_count)]

    def judge(batch: Batch) -> Batch:
        return chain.pipeline.run_through(chain.loss_step, batch, _COLUMNS)

    def candidate(stage: Learned | None, score: nn.Module, batch: Batch) -> Candidate:
        own = judge(batch[some])
        entropies = -at_labels(own.probs, own.true_labels).clamp(min=1e-30).log()
        figure = _area(own) if alpha is None else _size(own, score, alpha)
        return Candidate(stage, score, lambda r: entropies[r].mean(), figure)

    def lead(one: Figure, other: Figure) -> int:
        """1 if `one` is clearly better, −1 if `other` is, and else 0."""
        everything = torch.arange(len(some), device="cpu")
        gap = float(other(everything) - one(everything))
        error = standard_error(lambda r: other(r) - one(r), len(some))
        return (gap > 2 * error + 1e-5) - (gap < -2 * error - 1e-5)

    tried = [best := candidate(None, scores.LAC(), rows)]
    improved = rows
    for stage in [stages.Stacked(), stages.Affine()][: 1 + (rows.class_count <= _AFFINE_CLASSES)]:
        batch = rows.copy()
        batch.values, batch.kind = cross_fitted(stage, examples), Kind("logits", False)
        tried.append(new := candidate(stage, scores.LAC(), batch))
        # Cross-entropy shows a gain on far fewer rows than the figure does, so either may win it.
        if (won := lead(new.figure, best.figure)) > 0 or (won == 0 and lead(new.entropy, best.entropy) > 0):
            best, improved = new, batch
    for score in [] if alpha is None else [scores.RAPS(0.01, 2), scores.SAPS(0.2)]:
        tried.append(new := candidate(best.stage, score, improved))
        best = new if lead(new.figure, best.figure) > 0 else best

    winner, everything = Winner(best.stage, best.score), torch.arange(len(some), device="cpu")
    for one in tried:
        figure = float(one.figure(everything))
        words = f"AURC {figure:.2%}" if alpha is None else f"mean size {figure:.3f}"
        entropy = f"cross-entropy {one.entropy(everything):.3f}"
        winner.lines.append(f"{one.name(alpha is not None)}: {words}, {entropy}{' (chosen)' * (one is best)}")
    if trainer is not None and (own := judge(improved.copy())).losses.unique().numel() > 1:
        head = heads.Stacked(memory=0, sets=False)
        result = trainer.fit(head, evidence_of(own), own.losses, units=own.units)
        winner.head = head if result.beat_baseline else None
        winner.lines.append(
            f"then the head {title(head)}: AURC {result.cross_aurc:.2%}, against "
            f"{result.cross_baseline_aurc:.2%} without ({'chosen' if result.beat_baseline else 'left out'})"
        )
    return winner


def _size(batch: Batch, score: nn.Module, alpha: float) -> Figure:
    values = score(batch.probs)
    if batch.allowed is not None:
        values = values.masked_fill(~batch.allowed, -torch.inf)
    true, place = at_labels(values, batch.true_labels), max(1, rank(len(batch), alpha))
    return lambda rows: (values >= true[rows].kthvalue(place).values).sum(1)[rows].float().mean()


def _area(batch: Batch) -> Figure:
    risk, losses = batch.risk, batch.losses
    return lambda rows: aurc(risk[rows], losses[rows])
