"""One call that chooses the parts of a classifier, and keeps its guarantee."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from torchsets import heads, rewards, scores, stages
from torchsets._core import checks
from torchsets._core.arithmetic import at_labels
from torchsets._core.grouping import first_of_each_unit
from torchsets._core.intervals import standard_error
from torchsets._core.modules import device_of, within_wrappers
from torchsets._parts.part import title
from torchsets._parts.record import Order
from torchsets.calibration import Conformal
from torchsets.calibration._ranks import rank
from torchsets.classifier._allocation import allocate, deal, note_rows, sketches_of
from torchsets.classifier._classifier import ARGUMENTS, Data, SetClassifier
from torchsets.classifier._model_steps import Choice, ChoiceFacts
from torchsets.classifier._selection_steps import evidence_of
from torchsets.data import Outputs
from torchsets.data._batch import Batch
from torchsets.data._forms import SIMILARITIES, TOP_CLASS
from torchsets.data._kinds import Kind
from torchsets.data._tables import is_frame
from torchsets.metrics import aurc
from torchsets.selection import Selector, SeleTrainer
from torchsets.stages._stage import Examples, Learned, cross_fitted
from torchsets.views import titled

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


def compare(rows: Batch, plain: SetClassifier, alpha: float | None, trainer: SeleTrainer | None) -> Winner:
    """In turn, each candidate must beat the best so far by two standard errors.

    `rows` are in random order. `plain` is a top-1 classifier. With `alpha`, the figure
    is the mean size at that coverage, and else the AURC. With a `trainer`, a head is tried too.
    """
    examples = Examples(rows.logits.float(), rows.true_labels, rows.features, rows.view_logits, rows.units)
    some = torch.arange(len(rows), device="cpu")
    some = some if rows.units is None else first_of_each_unit(rows.units, some)
    some = some[: max(_FEWEST_TO_COMPARE, _ENTRIES // rows.class_count)]

    def judge(batch: Batch) -> Batch:
        return plain._pipeline.run_through(plain._loss_step, batch, _COLUMNS)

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


_CHOSEN = (
    "rule",
    "selector",
    "head",
    "stages",
    "loss",
    "split",
    "temperature",
    "priors",
    "model_priors",
    "unknown",
)
OPTIONS = tuple(name for name in ARGUMENTS if name not in _CHOSEN)
"""The arguments of `SetClassifier` that `auto` leaves to the user."""
_MISSES, _ERRORS = 100, 150
"""A threshold is steady enough once it has these numbers over α, or over the risk, as its rows."""
_LEARNING, _FEWEST_TO_LEARN = 0.7, 250


def auto(
    model: nn.Module | None,
    data: Data,
    *,
    alpha: float | None = None,
    risk: float | None = None,
    delta: float = 0.05,
    **options: Any,
) -> SetClassifier:
    """A fitted classifier: the smallest sets at `alpha`, the most answers at a certified `risk`, or both.

    It sets some rows apart, by their number alone, and on those compares stages, scores and a head by
    cross-validation. The other rows set the thresholds, so the guarantees are exact. With few rows it learns
    nothing. The summary lists what was compared. With both targets, the sets cover 1 − α of the
    accepted rows, and of the rejected ones.

    Args:
        model: or None, for stored outputs.
        data: a loader or `Outputs` of labelled rows that the model never trained on.
        alpha: the fraction of the sets that may miss the true class.
        risk: the fraction of the answers that may be wrong.
        delta: the chance that the certificate for `risk` may fail.
        options: `features`, `outputs`, `views`, `classes`, `allowed`, `taxonomy`, `seed`, `trainer`,
            `unpack`, `progress`, `check_values`, `distributed` or `trust`, as for `SetClassifier`. A model
            from `pretrained` gives the features of its last layer, unless `features` is given.

    Examples:
        >>> logits = 2 * torch.randn(3000, 10)
        >>> rows = ts.Outputs(logits=logits, labels=logits.softmax(1).multinomial(1)[:, 0])
        >>> summary = ts.auto(None, rows, alpha=0.1).summary
        >>> summary.coverage, summary.rows["choice"], summary.rows["rule"]
        (0.9, 1400, 1600)
    """
    if model is None and is_frame(data):
        known = {name: options[name] for name in ("classes", "outputs", "trust") if name in options}
        data = Outputs.load(data, **known)
    plain = plain_classifier(model, data if isinstance(data, Outputs) else None, alpha, risk, delta, options)
    outputs = plain._outputs_of(data)
    rows, _ = plain._screened(outputs, labelled=True)
    _, rows = allocate(rows, plain._pipeline.steps, {}, plain.seed)
    count = len(rows if rows.units is None else rows.units.unique())
    needs = {
        name: x
        for name, x in {"rule": alpha and _MISSES / alpha, "selector": risk and _ERRORS / risk}.items()
        if x
    }
    learning = 0 if plain.head is None else learning_rows(count, sum(needs.values()), risk is None)
    sizes = {name: x / sum(needs.values()) * (count - learning) for name, x in needs.items()}
    if not learning:
        sizes |= {"temperature": count / 5} if outputs.form == SIMILARITIES else {}
        classifier = _classifier(plain, Winner(), alpha, risk, delta, sizes)
        cause = (
            f"the thresholds need all {count} independent rows"
            if plain.head
            else "the rows have one score each"
        )
        line = f"Nothing was learned or chosen: {cause}."
        classifier._choice = Choice(ChoiceFacts(rows=0, lines=[line]))
        return classifier.fit(outputs)

    weights = {"choice": learning, "thresholds": count - learning}
    own = deal(Order(rows.labels, sketches_of(rows)), rows.units, weights, plain.seed)["choice"]
    winner = compare(rows[own].to(device_of(model)), plain, alpha, plain.trainer if risk else None)
    trained = [name for name in ("stage", "head") if getattr(winner, name) is not None]
    sizes |= {name: learning / len(trained) for name in trained}  # These are for a later `fit`.
    classifier = _classifier(plain, winner, alpha, risk, delta, sizes)
    heading = f"Chosen by cross-validation on {len(own)} rows, which set no threshold:"
    lines = [heading, *(f"  {line}" for line in winner.lines)]
    classifier._choice = Choice(ChoiceFacts(rows=len(own), lines=lines))
    # The choice and each trained part remember these rows, so no calibration takes them, now or later.
    rows.features = rows.features if winner.reads_features else None
    steps = [step for step in classifier._pipeline.steps if step.name in ("choice", *trained)]
    note_rows(filter(None, (step.record for step in steps)), Order(rows.labels, sketches_of(rows, True)), own)
    return classifier.calibrate(outputs)


def learning_rows(count: int, needed: float, only_sets: bool) -> int:
    """How many of `count` independent rows to learn from, if the thresholds need `needed`.

    A smaller calibration set hardly widens sets on average, so those can always spare a tenth. It does
    tighten a certificate.
    """
    rows = round(max(_LEARNING * (count - needed), count / 10 * only_sets))
    return rows if rows >= _FEWEST_TO_LEARN else 0


def plain_classifier(
    model: nn.Module | None,
    outputs: Outputs | None,
    alpha: Any,
    risk: Any,
    delta: Any,
    options: dict[str, Any],
) -> SetClassifier:
    """Check the arguments of `auto`, and build a top-1 classifier that reads all that a candidate may."""
    if alpha is None and risk is None:
        raise TypeError(
            "give alpha, for sets that miss at most that often, or risk, for top-1 answers; or both"
        )
    if unknown := sorted(options.keys() - OPTIONS):
        raise TypeError(
            f"auto takes no {unknown[0]}; build a SetClassifier for that. It takes {', '.join(OPTIONS)}"
        )
    for name, value in {"alpha": alpha, "risk": risk, "delta": delta}.items():
        if value is not None or name == "delta":
            checks.number(name, value, 0, 1, "()")
    defaults: dict[str, Any] = {}
    if outputs is not None:
        defaults |= {"outputs": Kind(outputs.kind, outputs.multilabel).name, "views": titled(outputs.views)}
    if isinstance(model, nn.Module) and (outputs is None or outputs.features is not None):
        layer = getattr(within_wrappers(model)[-1], "last_layer", None)
        defaults["features"] = layer if isinstance(layer, str) else None
    options = defaults | options
    if Kind.named(options.get("outputs", "logits")).multilabel:
        raise ValueError("auto is for one true class a row; build a SetClassifier with multilabel.Conformal")
    head = (
        None if outputs is not None and outputs.form == TOP_CLASS else heads.Stacked().requires_grad_(False)
    )
    return SetClassifier(model, rewards.TopK(1), head=head, loss="top1", **options)


def _classifier(
    plain: SetClassifier,
    winner: Winner,
    alpha: float | None,
    risk: float | None,
    delta: float,
    split: dict[str, float],
) -> SetClassifier:
    options = {name: getattr(plain, name) for name in OPTIONS if name != "features" or winner.reads_features}
    sides: dict[str, Any] = {} if risk is None else {"by": "accepted", "non_empty": True}
    return SetClassifier(
        plain.model,
        rewards.TopK(1) if alpha is None else Conformal(winner.score, alpha, seed=plain.seed, **sides),
        selector=None if risk is None else Selector(risk=risk, delta=delta, seed=plain.seed),
        head=winner.head,
        loss=None if risk is None else "top1",
        stages=None if winner.stage is None else [winner.stage],
        split=split,
        temperature="fit" if "temperature" in split else 1.0,
        **options,
    )
