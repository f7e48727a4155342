"""One call that chooses the parts of a classifier, and keeps its guarantee."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchsets import heads, rewards, scores, stages
from torchsets._core import checks
from torchsets._core.arithmetic import at_labels
from torchsets._core.chunks import by_class_rows
from torchsets._core.grouping import first_of_each_unit
from torchsets._core.intervals import standard_error
from torchsets._core.modules import device_of, within_wrappers
from torchsets._parts.part import title
from torchsets._parts.record import Order
from torchsets.assessment._answers import Answers
from torchsets.calibration import Conformal, FullConformal
from torchsets.calibration._ranks import rank
from torchsets.calibration._scaling import Scaling
from torchsets.classifier._allocation import allocate, by_need, deal, independent_rows, note_rows, sketches_of
from torchsets.classifier._allowed import ALLOWED
from torchsets.classifier._classifier import ARGUMENTS, Data, SetClassifier
from torchsets.classifier._feature_steps import suits_full_sets
from torchsets.classifier._model_steps import Choice, ChoiceFacts
from torchsets.classifier._selection_steps import evidence_of
from torchsets.data import Outputs
from torchsets.data._batch import Batch
from torchsets.data._forms import SIMILARITIES, TOP_CLASS
from torchsets.data._kinds import Kind
from torchsets.data._tables import is_frame
from torchsets.metrics import aurc
from torchsets.selection import Coarse, Selector, Unknown
from torchsets.selection._coarse import PRICES
from torchsets.stages._stage import Examples, Learned, cross_fitted
from torchsets.views import titled

_ENTRIES, _FEWEST_TO_COMPARE = 2**23, 2000
_COLUMNS = (
    "values",
    "features",
    "labels",
    "units",
    "allowed",
    "probs",
    "mask",
    "risk",
    "losses",
    "accepted",
    "answers",
    "ruled_out",
)
_AFFINE_CLASSES = 30
"""With more, `Affine` is slow to cross-fit, and `Stacked` learns more from the same rows."""

Figure = Callable[[Tensor], Tensor]
"""Of the rows with some indices. Less is better."""


@dataclass(frozen=True)
class Goal:
    """What the user asks of `auto`, checked. See there for the arguments."""

    alpha: float | None = None
    risk: float | None = None
    delta: float = 0.05
    reward: rewards.Reward | None = None
    review_cost: float | None = None
    unknown: Unknown | None = None

    def __post_init__(self) -> None:
        if self.alpha is None and self.risk is None and self.reward is None:
            raise TypeError(
                "give alpha, for sets that miss at most that often; risk, for top-1 answers; or a reward"
            )
        for name, value in {"alpha": self.alpha, "risk": self.risk, "delta": self.delta}.items():
            if value is not None or name == "delta":
                checks.number(name, value, 0, 1, "()")
        if not isinstance(self.reward, rewards.Reward | None):
            raise TypeError(f"reward must be one of torchsets.rewards, got {self.reward!r:.80}")
        if not isinstance(self.unknown, Unknown | None):
            raise TypeError(f"unknown must be an Unknown, such as Unknown(0.05); got {self.unknown!r:.80}")
        if self.reward is None and self.review_cost is not None:
            raise TypeError("review_cost needs a reward; where each error costs 1, give rewards.TopK(1)")
        if self.reward is not None and self.alpha and self.risk is None and self.review_cost is None:
            raise TypeError(
                "with a reward, alpha is for the shortlists of the rows that get no answer, and all would "
                "get one; add a risk or a review cost"
            )

    @property
    def coarse(self) -> Coarse | None:
        """The rule that climbs the tree, where that is what is asked for."""
        if isinstance(self.reward, rewards.Node) and self.risk is not None and self.review_cost is None:
            return Coarse(self.reward, self.risk, delta=self.delta)
        return None

    def needs(self) -> dict[str, float]:
        """The rows with which each threshold is steady enough, by its step."""
        found = {"rule" if self.reward is None else "shortlist": self.alpha and _MISSES / self.alpha}
        # In a tree, the class answers are only a part of all answers.
        step, errors = ("selector", _ERRORS) if self.coarse is None else ("rule", 1.2 * _ERRORS)
        found[step] = self.risk and errors / self.risk
        found["unknown"] = None if self.unknown is None else _FLAGS / self.unknown.alpha
        return {name: rows for name, rows in found.items() if rows}

    def parts(self, score: nn.Module, seed: int) -> dict[str, Any]:
        """The arguments of the `SetClassifier` that meets it."""
        alpha, risk, reward = self.alpha, self.risk, self.reward
        found: dict[str, Any] = {"unknown": self.unknown}
        selector = None if risk is None else Selector(risk=risk, delta=self.delta, seed=seed)
        if reward is None:
            sides: dict[str, Any] = {} if risk is None else {"by": "accepted", "non_empty": True}
            found["rule"] = rewards.TopK(1) if alpha is None else Conformal(score, alpha, seed=seed, **sides)
            return found | {"selector": selector, "loss": None if risk is None else "top1"}
        found["shortlist"] = alpha and Conformal(scores.LAC(), alpha, non_empty=True, seed=seed)
        if coarse := self.coarse:
            return found | {"rule": Coarse(coarse.reward, coarse.risk, delta=coarse.delta, seed=seed)}
        if risk is None:
            return found | {"rule": reward, "review_cost": self.review_cost}
        # Sets of all classes are never wrong, and must not pay for the errors of real answers.
        is_of_one_size = isinstance(reward, rewards.CostMatrix | rewards.TopK)
        review_cost = math.inf if self.review_cost is None and not is_of_one_size else self.review_cost
        return found | {"rule": reward, "review_cost": review_cost, "selector": selector, "loss": "miss"}


@dataclass
class Candidate:
    """With its cross-entropy and its figure for the user's target."""

    stage: Learned | None
    score: nn.Module
    temperature: float
    entropy: Figure
    figure: Figure

    def name(self, with_score: bool) -> str:
        words = ["no stage" if self.stage is None else title(self.stage), *[title(self.score)] * with_score]
        return ", ".join(words + [f"temperature {self.temperature:.3g}"] * (self.temperature != 1))


@dataclass
class Winner:
    """Its stage and head are trained already."""

    stage: Learned | None = None
    score: nn.Module = field(default_factory=scores.LAC)
    temperature: float = 1.0
    head: heads.Stacked | None = None
    lines: list[str] = field(default_factory=list)

    @property
    def reads_features(self) -> bool:
        return self.head is not None or (
            isinstance(self.stage, stages.Stacked) and self.stage.panel.width > 0
        )


def compare(rows: Batch, plain: SetClassifier, goal: Goal) -> Winner:
    """In turn, each candidate must beat the best so far by two standard errors.

    `rows` are in random order, and `plain` is from `plain_classifier`. With a reward, the figure is what a
    row earns or costs. Else it is the mean size at `alpha`, or without that the AURC; and with a risk, a head
    is tried too.
    """
    alpha, coarse, answers = goal.alpha if goal.reward is None else None, goal.coarse, plain._answers()
    examples = Examples(rows.logits.float(), rows.true_labels, rows.features, rows.view_logits, rows.units)
    some = torch.arange(len(rows), device="cpu")
    some = some if rows.units is None else first_of_each_unit(rows.units, some)
    some = some[: max(_FEWEST_TO_COMPARE, _ENTRIES // rows.class_count)]

    def judge(batch: Batch) -> Batch:
        return plain._pipeline.run_through(plain._loss_step, batch, _COLUMNS)

    def candidate(stage: Learned | None, score: nn.Module, batch: Batch, temperature: float = 1) -> Candidate:
        own = batch[some]
        if temperature != 1:
            own.change_logits(lambda logits: logits / temperature)
        own = judge(own)
        entropies = -at_labels(own.probs, own.true_labels).clamp(min=1e-30).log()
        if coarse is not None:
            figure = _lost_in_tree(own, coarse)
        elif goal.reward is not None:
            figure = _lost(own, answers)
        else:
            figure = _area(own) if alpha is None else _size(own, score, alpha)
        return Candidate(stage, score, temperature, lambda r: entropies[r].mean(), figure)

    def lead(one: Figure, other: Figure) -> int:
        """1 if `one` is clearly better, −1 if `other` is, and else 0."""
        everything = torch.arange(len(some), device="cpu")
        gap = float(other(everything) - one(everything))
        error = standard_error(lambda r: other(r) - one(r), len(some))
        return (gap > 2 * error + 1e-5) - (gap < -2 * error - 1e-5)

    def beats_best(new: Candidate) -> bool:
        """Cross-entropy shows a gain on far fewer rows than the figure does, so either may win it."""
        tried.append(new)
        return (won := lead(new.figure, best.figure)) > 0 or (
            won == 0 and lead(new.entropy, best.entropy) > 0
        )

    tried = [best := candidate(None, scores.LAC(), rows)]
    improved = rows
    if goal.reward is not None and beats_best(
        new := candidate(None, best.score, rows, _temperature(examples))
    ):
        best = new
    for stage in [stages.Stacked(), stages.Affine()][: 1 + (rows.class_count <= _AFFINE_CLASSES)]:
        batch = rows.copy()
        batch.values, batch.kind = cross_fitted(stage, examples), Kind("logits", False)
        if beats_best(new := candidate(stage, scores.LAC(), batch)):
            best, improved = new, batch
    for temperature in [] if goal.reward is None else [0.7 * best.temperature, 1.4 * best.temperature]:
        tried.append(new := candidate(best.stage, best.score, improved, temperature))
        best = new if lead(new.figure, best.figure) > 0 else best
    for score in [] if alpha is None else [scores.RAPS(0.01, 2), scores.SAPS(0.2)]:
        tried.append(new := candidate(best.stage, score, improved))
        best = new if lead(new.figure, best.figure) > 0 else best

    winner, everything = (
        Winner(best.stage, best.score, best.temperature),
        torch.arange(len(some), device="cpu"),
    )
    figures = [float(one.figure(everything)) for one in tried]
    for one, figure in zip(tried, figures, strict=True):
        words = f"AURC {figure:.2%}" if alpha is None else f"mean size {figure:.3f}"
        if goal.reward is not None:
            words = f"mean cost {figure:.3f}" if answers.in_costs else f"mean reward {-figure:.3f}"
        entropy = f"cross-entropy {one.entropy(everything):.3f}"
        winner.lines.append(f"{one.name(alpha is not None)}: {words}, {entropy}{' (chosen)' * (one is best)}")
    if min(figures) < figures[tried.index(best)] - 5e-4:
        winner.lines.append("A lead that is within chance does not decide.")
    if goal.risk and goal.reward is None and (own := judge(improved.copy())).losses.unique().numel() > 1:
        head = heads.Stacked(memory=0, sets=False)
        result = plain.trainer.fit(head, evidence_of(own), own.losses, units=own.units)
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


def _temperature(rows: Examples) -> float:
    """The one of least cross-entropy, or 1 if there is none."""
    scaling = Scaling("fit", None, None)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        scaling.fit(rows.logits, rows.labels)
    return scaling.temperature or 1


def _lost(batch: Batch, answers: Answers) -> Figure:
    """The mean cost of a row, or minus its mean reward."""
    each = answers.earned(batch)
    assert each is not None
    return lambda rows: each[rows].mean() * (1 if answers.in_costs else -1)


def _lost_in_tree(batch: Batch, rule: Coarse) -> Figure:
    """Minus the most that a row earns at any price of an error that keeps both risks on those rows."""
    outcomes = by_class_rows(
        partial(rule._outcomes, prices=PRICES[::3]), batch.probs, batch.labels_if_allowed()
    )

    def figure(rows: Tensor) -> Tensor:
        weights = rows.bincount(minlength=len(batch)).to(outcomes) / len(rows)
        answers, wrong, of_class, wrong_class, earned = torch.tensordot(weights, outcomes, 1)
        return -(earned * ((wrong <= rule.risk * answers) & (wrong_class <= rule.risk * of_class))).max()

    return figure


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
    "review_cost",
    "shortlist",
)
OPTIONS = tuple(name for name in ARGUMENTS if name not in _CHOSEN)
"""The arguments of `SetClassifier` that `auto` leaves to the user."""
_MISSES, _ERRORS, _FLAGS = 100, 150, 25
"""A threshold is steady enough once its rows have so many failures at the rate that it allows."""
_LEARNING, _FEWEST_TO_LEARN = 0.7, 250
_FEWEST_FOR_TEMPERATURE = 20


def auto(
    model: nn.Module | None,
    data: Data,
    *,
    alpha: float | None = None,
    risk: float | None = None,
    delta: float = 0.05,
    reward: rewards.Reward | None = None,
    review_cost: float | None = None,
    unknown: Unknown | None = None,
    **options: Any,
) -> SetClassifier:
    """A fitted classifier: the smallest sets at `alpha`, the most answers at a `risk`, or the best `reward`.

    It sets some rows apart, by their number alone, and on those compares stages, scores and a head by
    cross-validation. The other rows set the thresholds, so the guarantees are exact. With few rows it learns
    nothing. The summary lists what was compared. With both targets, the sets cover 1 − α of the
    accepted rows, and of the rejected ones.

    From `Outputs` with features and no logits, or with outputs="features", it learns the classes too. For
    sets from up to 3000 rows that is `FullConformal`, and else a probe on rows of its own.

    Args:
        model: or None, for stored outputs.
        data: a loader or `Outputs` of labelled rows that the model never trained on.
        alpha: the fraction of the sets that may miss the true class.
        risk: the fraction of the answers that may be wrong.
        delta: the chance that the certificate for `risk` may fail.
        reward: answer with its best sets, and choose the stage and temperature that earn the most of it.
            `risk` is then for those answers, and `alpha` for shortlists of the rows that get none. With
            `rewards.Node` and `risk`, the answer is the class, else a group, else nothing: see `Coarse`.
        review_cost: leave a row to a person if the reward's answer is expected to cost more than this.
        unknown: an `Unknown`, which flags the rows that are unlike these.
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
    goal = Goal(alpha, risk, delta, reward, review_cost, unknown)
    plain = plain_classifier(model, data if isinstance(data, Outputs) else None, goal, options)
    outputs = plain._outputs_of(data)
    rows, _ = plain._screened(outputs, labelled=True)
    _, rows = allocate(rows, plain._pipeline.steps, {}, plain.seed)
    count, needs, probe = independent_rows(rows), goal.needs(), dict[str, float]()
    if rows.lacks_logits:
        is_plain = (
            goal == Goal(alpha or 0.1, delta=delta)
            and rows.allowed_labels is None
            and ALLOWED not in rows.per_row
        )
        if alpha and is_plain and suits_full_sets(count, rows.class_count):
            return SetClassifier(model, FullConformal(alpha), **plain._arguments(*OPTIONS)).fit(outputs)
        probe["probe"] = probe_rows(count, sum(needs.values()) if risk else 0)
        count -= int(probe["probe"])
    learning = 0 if plain.head is None else learning_rows(count, sum(needs.values()), risk is None)
    if not needs and plain.head is not None:  # The rest are what a monitor compares new rows with.
        learning = count - count // 10 if count >= _FEWEST_FOR_TEMPERATURE else 0
    sizes = {name: x / sum(needs.values()) * (count - learning) for name, x in needs.items()} | probe
    if not learning:
        sizes |= {"temperature": count / 5} if outputs.form == SIMILARITIES else {}
        classifier = _classifier(plain, Winner(), goal, sizes)
        classifier.split = by_need(rows, classifier._pipeline.steps, sizes)
        cause = (
            f"the thresholds need all {count} independent rows"
            if plain.head and needs
            else f"{count} rows are too few"
            if plain.head
            else "the rows have one score each"
        )
        line = f"Nothing was learned or chosen: {cause}."
        classifier._choice = Choice(ChoiceFacts(rows=0, lines=[] if probe else [line]))
        return classifier.fit(outputs)

    weights = {"choice": learning, **probe, "thresholds": count - learning}
    dealt = deal(Order(rows.labels, sketches_of(rows)), rows.units, weights, plain.seed)
    own, used = dealt["choice"], torch.cat([dealt[name] for name in ("choice", *probe)])
    plain._pipeline.fit({name: rows[dealt[name]] for name in probe})
    choice = (
        plain._pipeline.run_through(plain._pipeline.steps[1], rows[own], _COLUMNS) if probe else rows[own]
    )
    winner = compare(choice.to(device_of(model)), plain, goal)
    trained = [name for name in ("stage", "head") if getattr(winner, name) is not None]
    sizes |= {name: learning / len(trained) for name in trained}  # These are for a later `fit`.
    classifier = _classifier(plain, winner, goal, sizes)
    if probe:
        classifier._probe = plain._probe
    heading = f"Chosen by cross-validation on {len(own)} rows, which set no threshold:"
    lines = [heading, *(f"  {line}" for line in winner.lines)]
    classifier._choice = Choice(ChoiceFacts(rows=len(own), lines=lines))
    # The choice and each trained part remember these rows, so no calibration takes them, now or later.
    rows.features = rows.features if winner.reads_features or unknown or probe else None
    steps = [step for step in classifier._pipeline.steps if step.name in ("choice", *probe, *trained)]
    note_rows(
        filter(None, (step.record for step in steps)), Order(rows.labels, sketches_of(rows, True)), used
    )
    return classifier.calibrate(outputs)


def probe_rows(count: int, needed: float) -> int:
    """How many of `count` independent rows teach the classes: half to 70%, as a certificate's need allows."""
    if count < 2:
        raise ValueError("a probe and a threshold need rows of their own, and there is only one; give more")
    return int(min(max(count / 2, count - needed), round(_LEARNING * count)))


def learning_rows(count: int, needed: float, only_sets: bool) -> int:
    """How many of `count` independent rows to learn from, if the thresholds need `needed`.

    A smaller calibration set hardly widens sets on average, so those can always spare a tenth. It does
    tighten a certificate.
    """
    rows = round(max(_LEARNING * (count - needed), count / 10 * only_sets))
    return rows if rows >= _FEWEST_TO_LEARN else 0


def plain_classifier(
    model: nn.Module | None, outputs: Outputs | None, goal: Goal, options: dict[str, Any]
) -> SetClassifier:
    """Check the options of `auto`, and build a classifier that reads all that a candidate may."""
    if unknown := sorted(options.keys() - OPTIONS):
        raise TypeError(
            f"auto takes no {unknown[0]}; build a SetClassifier for that. It takes {', '.join(OPTIONS)}"
        )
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
    rule, loss = (rewards.TopK(1), "top1") if goal.reward is None else (goal.reward, "miss")
    return SetClassifier(model, rule, head=head, loss=loss, review_cost=goal.review_cost, **options)


def _classifier(plain: SetClassifier, winner: Winner, goal: Goal, split: dict[str, float]) -> SetClassifier:
    reads_features = winner.reads_features or goal.unknown is not None or plain.outputs == "features"
    return SetClassifier(
        plain.model,
        head=winner.head,
        stages=None if winner.stage is None else [winner.stage],
        split=split,
        temperature="fit" if "temperature" in split else winner.temperature,
        **goal.parts(winner.score, plain.seed),
        **{name: getattr(plain, name) for name in OPTIONS if name != "features" or reads_features},
    )
