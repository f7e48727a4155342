"""A trained model, with a list of steps after it that make sets and decide whether to accept them."""

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from torchsets._core import checks
from torchsets._core.checks import AT_ONCE, NEVER, Checker, Deferred
from torchsets._core.devices import tracing
from torchsets._core.errors import NotCalibratedError, rows_from, trust_setting, way_past
from torchsets._core.grouping import Array, Weighting, first_rows
from torchsets._core.modules import all_or_nothing, set_eval
from torchsets._parts.fingerprints import threshold_digest
from torchsets._parts.fitted import Facts, Fitted, ThresholdFacts, keeping_dtype, read_record, remembered
from torchsets._parts.part import is_built_in, title
from torchsets._parts.record import Order, TrainingRecord, starting_weights
from torchsets.assessment import _drift
from torchsets.assessment._answers import Answers
from torchsets.assessment._drift import Drift, Profile
from torchsets.assessment._evaluation import Evaluation, evaluation_of, model_figures
from torchsets.assessment._logged import logged_rows
from torchsets.assessment._summary import Summary, summarize
from torchsets.calibration import FullConformal, OnlineConformal
from torchsets.calibration._conformal import is_by_acceptance
from torchsets.calibration._scaling import Scaling
from torchsets.calibration._split import SplitConformal
from torchsets.classifier._allocation import allocate, calibration_sets, sketches_of, split_weights
from torchsets.classifier._allowed import ALLOWED, AllowedStep, allowed_setting, warn_of_zero_priors
from torchsets.classifier._answer_steps import CoarseStep, ReviewStep, ShortlistStep, review_cost_setting
from torchsets.classifier._copies import Marks, mark_columns
from torchsets.classifier._feature_steps import FullStep, Learner, LearnerStep
from torchsets.classifier._model_steps import Choice, ChoiceStep, StageStep, stages_setting
from torchsets.classifier._pipeline import PREDICTED, Pipeline
from torchsets.classifier._screening import Identity, Screening, SeenRows
from torchsets.classifier._selection_steps import (
    HeadStep,
    LossStep,
    SelectorStep,
    UnknownStep,
    check_after_moving_sets,
    check_selecting_first,
    check_true_risk,
    loss_for,
)
from torchsets.classifier._set_steps import (
    ModelStep,
    OwnThreshold,
    ProbabilityStep,
    ProbeStep,
    RuleStep,
    ScalingStep,
    TopClassStep,
)
from torchsets.classifier._step import Step
from torchsets.data import Outputs
from torchsets.data._batch import Batch, Rows
from torchsets.data._forms import LISTS, TOP_CLASS, require_same_form
from torchsets.data._kinds import Kind
from torchsets.data._loaders import adopt_first
from torchsets.data._logs import LOG
from torchsets.data._model import (
    Features,
    Layers,
    View,
    find_layer,
    layer_names,
    model_names,
    synonyms_of,
    warn_if_multilabel,
)
from torchsets.data._origin import Origin, decode_as, named_origin, origin_of
from torchsets.data._outputs import as_lists, features_of, in_the_order_of, outputs_from
from torchsets.data._roles import Given
from torchsets.data._source import Source, Unpack
from torchsets.data._tables import is_frame
from torchsets.results._guarantee import Guarantee
from torchsets.results._prediction import Prediction
from torchsets.rewards import TopK
from torchsets.selection import Coarse, Selector, SeleTrainer, Unknown
from torchsets.selection._head import Head
from torchsets.selection._losses import LossSetting, loss_setting
from torchsets.stages import Stage
from torchsets.storage import migrate
from torchsets.taxonomy._names import Names, as_names, check_order, first_fitting, of_taxonomies
from torchsets.taxonomy._taxonomy import Taxonomy, require_taxonomy

Data = Outputs | Iterable[Any]


@dataclass(frozen=True, kw_only=True)
class ClassifierFacts(Facts):
    """What the classifier's last calibration was for.

    Attributes:
        names: of the classes, if the rows had any.
        weights: a digest of the model's.
        fixed_axes: as for `Features`.
        thresholds: a digest of each, by its step.
        own_thresholds: the `ThresholdFacts` of each step whose module is the user's, as JSON.
        classes, per_row: how many classes the rows had, and which values per row, if anything was fitted on
            them.
        profile: of a sample of those rows.
        origin: the model that the rows came from, if they said so.
        copies: how many rows were left out, as copies of others.
        seen: `SeenRows` as JSON.
        form: of the rows' scores, as in `Outputs`.
    """

    names: Names | None
    weights: str | None
    fixed_axes: bool
    thresholds: dict[str, str | None] | None = None
    own_thresholds: dict[str, Any] | None = None
    classes: int | None = None
    per_row: list[str] | None = None
    profile: Profile | None = None
    origin: Origin | None = None
    copies: int = 0
    seen: dict[str, Any] | None = None
    form: str | None = None

    def to_json(self) -> dict[str, Any]:
        return {key: x.to_json() if isinstance(x, Facts) else x for key, x in super().to_json().items()}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        profile = Profile.from_json(record["profile"]) if "profile" in record else None
        origin = Origin.from_json(record["origin"]) if "origin" in record else None
        names = as_names(record["names"])
        return super().from_json({**record, "names": names, "profile": profile, "origin": origin})


class SetClassifier(Fitted[ClassifierFacts]):
    """model → `stages` → probabilities → `rule` → sets, and `head` → uncertainty → `selector` → accepted.

    The model runs in eval mode, without gradients and on its own device, and is never changed.

    Args:
        model: returns a tensor [B, N] or an object with `.logits`. None takes stored outputs as the input.
        rule: probabilities [B, N] → sets [B, N], such as a reward or a `Conformal`.
        selector: decides which rows are accepted. Without one, all are.
        head: `Evidence` → uncertainty [B]. Without one, the uncertainty is the plug-in risk.
        features: the name of the layer whose input feeds the stages and the head; or a list of names, whose
            inputs are averaged over positions or tokens and joined. With no model, they get whatever
            features the `Outputs` hold.
        outputs: "logits", or "probs" for a model that ends in a softmax. With any number of true labels a
            row, "multilabel" for logits, or "multilabel_probs" for a model that ends in a sigmoid.
            With "features", the model's own classes are ignored, and `fit` learns yours from the input of
            the layer `features`, or else from the model's output: by a probe, or by `FullConformal`.
        temperature: divides the logits. With "fit", `fit` finds the one of least cross-entropy.
        priors, model_priors: [N], each class's frequency from now on, and in the model's training data. The
            probabilities are multiplied by their ratio, after temperature, and renormalised.
        loss: what the selector controls: "miss", "top1", or a reward, through its regret. The default is
            the rule if that is a reward, and else "miss".
        views: functions of an input batch, such as `views.images()`, over which the outputs are averaged.
            The plain input is not added.
        classes: names in label order. The default is the taxonomy's, or else the model's `id2label`.
        split: the relative sizes of the splits for "head", "rule", "selector" and "temperature"; by default
            4 : 1 : 1 : 0.25. Each stage that learns has one too, "stage", "stage 2" and so on; by default 4.
            So has a "probe". The default gives way where it would leave a threshold short of rows.
        seed: fixes the splits, and the default trainer.
        trainer: trains the head in `fit`.
        unpack: a function from a loader's batch to `(x, y)` or `(x, y, values_per_row)`.
        progress: whether to show progress bars.
        check_values: whether prediction looks for NaN and the like. On a GPU, that is its one wait for the
            device. Shapes are checked regardless, and so is everything that is calibrated or evaluated.
        distributed: whether the processes of an initialised `torch.distributed` divide a loader's batches.
            All of them must then make the call.
        allowed: the names or labels of the classes that can occur. The rest get the probability 0, and are in
            no set. A call also takes `allowed=`, as a mask [B, N].
        taxonomy: the tree of the classes, which gives their names, and is saved with the predictor.
        stages: each improves the logits in turn, after the views and before the temperature.
        unknown: flags the rows that are unlike the held-out ones. Its split is "unknown", by default 1.
        trust: the checks that you know to be mistaken, such as "labels" or "copies". Each refusal names its
            word, and the summary lists them. It may be assigned to later.
        review_cost: for a rule that is a reward. A row is not accepted if its answer is expected to cost more
            than this, or if its set is empty or holds every class. The cost is that of a `CostMatrix`, or
            else the reward that is lost against the best answer. With `math.inf`, only such sets are
            declined.
        shortlist: a `Conformal` whose sets go to the rows that are not accepted, with its coverage among
            those. Its split is "shortlist", by default 1.

    Examples:
        >>> model, heldout = torch.nn.Linear(4, 3), [(torch.randn(99, 4), torch.randint(3, (99,)))]
        >>> sets = ts.SetClassifier(model, ts.Conformal(ts.scores.LAC(), alpha=0.1)).calibrate(heldout)
        >>> sets(torch.randn(2, 4)).mask.shape, sets.summary.coverage
        (torch.Size([2, 3]), 0.9)
    """

    _settings = (
        "rule",
        "selector",
        "head",
        "outputs",
        "temperature",
        "priors",
        "model_priors",
        "loss",
        "views",
        "allowed",
        "stages",
        "unknown",
        "review_cost",
        "shortlist",
    )
    """The arguments that decide what a threshold means, and so cannot be changed."""
    _facts_type = ClassifierFacts
    split: dict[str, float]

    def __init__(
        self,
        model: nn.Module | None,
        rule: nn.Module,
        *,
        selector: Selector | None = None,
        head: nn.Module | None = None,
        features: Layers = None,
        outputs: str = "logits",
        temperature: float | str = 1.0,
        priors: Any = None,
        model_priors: Any = None,
        loss: LossSetting | None = None,
        views: Sequence[View] | None = None,
        classes: Sequence[str] | None = None,
        split: Mapping[str, float] | None = None,
        seed: int = 0,
        trainer: SeleTrainer | None = None,
        unpack: Unpack | None = None,
        progress: bool = True,
        check_values: bool = True,
        distributed: bool = True,
        allowed: Iterable[str] | Iterable[int] | None = None,
        taxonomy: Taxonomy | None = None,
        stages: Sequence[Stage] | None = None,
        unknown: Unknown | None = None,
        trust: Iterable[str] = (),
        review_cost: float | None = None,
        shortlist: nn.Module | None = None,
    ) -> None:
        super().__init__()
        kind = Kind.named(outputs)
        if not isinstance(selector, Selector | None):
            raise TypeError(f"selector must be a Selector, such as Selector(risk=0.05); got {selector!r}")
        if not isinstance(trainer, SeleTrainer | None):
            raise TypeError(f"trainer must be a SeleTrainer, got {trainer!r}")
        if views is not None and not (isinstance(views, Sequence) and views and all(map(callable, views))):
            raise TypeError(f"views must be a list of one or more functions of a batch, got {views!r}")
        self.model = None if model is None else checks.module("model", model, "a torchvision network")
        self.rule = checks.module("rule", rule, "rewards.TopK(1) or Conformal(scores.LAC(), alpha=0.1)")
        self.head = None if head is None else checks.module("head", head, "heads.Residual()")
        self.selector = selector
        for name in layer_names(features):
            if model is not None:
                find_layer(model, name)
        self.features = features
        self.outputs = outputs
        self._scaling = Scaling(temperature, priors, model_priors)
        if priors is not None and kind.multilabel:
            raise ValueError("priors are for one true class a row; leave them out with multi-label outputs")
        self.temperature = self._scaling.setting
        self.priors, self.model_priors = self._scaling.priors, self._scaling.model_priors
        self.loss = loss_setting(loss, rule)
        kind.check_part("rule", rule)
        kind.check_part("loss", self.loss)
        if selector is not None and selector.true_risk:
            check_true_risk(selector, self.head, self.loss)
        self.views = None if views is None else tuple(views)
        self.seed = checks.integer("seed", seed, 0)
        self.progress = checks.flag("progress", progress)
        self.check_values = checks.flag("check_values", check_values)
        self.distributed = checks.flag("distributed", distributed)
        self.trainer = trainer or SeleTrainer(seed=self.seed, progress=progress)
        self.unpack, self.trust = unpack, trust_setting(trust)
        self._own_record, self._temperature_record = TrainingRecord(), TrainingRecord()
        self.unknown, self.shortlist = unknown, shortlist
        self.review_cost = review_cost_setting(review_cost, rule)
        kind.check_part("shortlist", shortlist)
        if kind.field == "features" and not isinstance(rule, FullConformal):
            self._probe = Learner()
        self.stages = stages_setting(stages, kind)
        if self.stages is not None:
            self._stages = nn.ModuleList(self.stages)
        learners = [head, *(stage for stage in self.stages or () if not is_built_in(stage))]
        self._starts: dict[Any, Any] = {part: starting_weights(part) for part in learners if part is not None}
        self.allowed = allowed_setting(allowed)
        self.taxonomy = None if taxonomy is None else require_taxonomy(taxonomy)
        given = {"`classes`": as_names(classes), **of_taxonomies(rule, self.loss, self.taxonomy, selector)}
        self.classes = next(filter(None, given.values()), None)
        self._assemble()
        vars(self)["split"] = split_weights(split, self._pipeline.steps)
        warn_if_multilabel(model, kind)
        warn_of_zero_priors(self.priors, rule, self.allowed)
        self.register_load_state_dict_post_hook(SetClassifier._adopt_thresholds)

    def _steps(self, source: Source, reads_allowed: bool) -> list[Step]:
        """The one list of the links, in their order."""
        rule, is_restricted, selects_first = self.rule, self.allowed is not None, is_by_acceptance(self.rule)
        if selects_first:
            check_selecting_first(self.selector, self.loss)
        if isinstance(rule, OnlineConformal):
            check_after_moving_sets(self.selector, self.head, self.loss)
        selects, starts = self.selector is not None, self._starts
        sets = (
            CoarseStep(rule, selects) if isinstance(rule, Coarse) else RuleStep(rule, selects, is_restricted)
        )
        probe: Step = ProbeStep(self.model)
        if isinstance(rule, FullConformal):
            others = self._arguments("selector", "head", "stages", "unknown", "allowed", "priors")
            sets = FullStep(rule, source, others | {"temperature": self.temperature != 1 or None})
        elif source.kind.field == "features":
            is_certified = isinstance(rule, Coarse) or getattr(self.selector, "delta", None) is not None
            probe = LearnerStep(self._probe, source, is_certified)
        review = [] if self.review_cost is None else [ReviewStep(rule, self.review_cost)]
        declines = sets.declines or bool(review)
        if self.shortlist is not None and sets.has_target and not sets.declines:
            raise ValueError("a shortlist would replace sets that the rule guarantees; leave out one of them")
        loss = loss_for(self.loss, rule, source.kind.multilabel)
        self._allowed_step = AllowedStep(self.allowed, synonyms_of(self.model), reads_allowed)
        self._loss_step = LossStep(loss, self.loss, rule, is_plain=self.unknown is None and not declines)
        record = self.head._record if isinstance(self.head, Head) else self._own_record
        return [
            ModelStep(source),
            probe,
            ChoiceStep(getattr(self, "_choice", None)),
            *(StageStep(x, place, starts.get(x, {}), source) for place, x in enumerate(self.stages or ())),
            self._allowed_step,
            scaling := ScalingStep(self._scaling, self._temperature_record),
            ProbabilityStep(may_overflow=scaling.active),
            *([] if self.unknown is None else [UnknownStep(self.unknown, source)]),
            TopClassStep(None) if selects_first else sets,
            *review,
            self._loss_step,
            HeadStep(self.head, record, starts.get(self.head, {}), self.trainer, source, selects_first),
            SelectorStep(self.selector, self._loss_step, rule, is_restricted, not declines),
            *[sets] * selects_first,
            *([] if self.shortlist is None else [ShortlistStep(self.shortlist, selects or declines)]),
        ]

    def forward(self, x: Any = None, **per_row: Any) -> Prediction:
        """Predict for the model's input `x`, for `Outputs`, or, with no model, for outputs [B, N].

        Values per row, such as `cost=`, go to the rule and the loss if they declare them. Without `x`, the
        other keywords are the model's, as Hugging Face has them.
        """
        pipeline, declared = self._current_pipeline(), self._source.per_row
        if x is None:
            x = {name: per_row.pop(name) for name in list(per_row) if name not in declared}
            if not x or self.model is None:
                raise TypeError(
                    "give the classifier a batch: the model's input, or with no model its outputs"
                )
        if per_row and (unknown := sorted(set(per_row) - set(declared))):
            raise TypeError(f"got {unknown} as values per row, but the classifier takes {list(declared)}")
        in_graph = torch.compiler.is_dynamo_compiling()
        if not in_graph:
            pipeline.require_ready()
        # A solver that loops waits for the device anyway, and must never see NaN.
        at_once = pipeline.loops or in_graph or (self._source.model is None and getattr(x, "is_cpu", False))
        checker = NEVER if not self.check_values else AT_ONCE if at_once else Deferred()
        prediction = pipeline.predict(self._new_rows(x, per_row, checker))
        if checker.found_any():
            prediction = pipeline.predict(self._new_rows(x, per_row, AT_ONCE))  # Once more, to name the row.
        if in_graph:
            prediction.accepted = pipeline.require_ready_in_graph(prediction.accepted)
        return prediction

    def answers(self, prediction: Prediction) -> list[str | int | None]:
        """What to act on for each row of a `prediction`: a class or a group by name, or None for no answer.

        A class without a name is given by its label. A set that is no group is told as "cod or eel".
        """
        return self._answers().names(prediction)

    def collect(self, loader: Iterable[Any]) -> Outputs:
        """Run the model once over `loader`, and keep its outputs on the CPU.

        A batch is `(x, y, …)`, `x` alone, or a mapping of the model's keyword arguments and `labels`.
        `units` and values per row come from that mapping, or from a mapping in third place.
        """
        self._current_pipeline()
        return self._source.collect(loader)

    def calibrate(self, data: Data) -> Self:
        """Set the thresholds from a loader or `Outputs` that the model never trained on. Nothing is trained.

        A lone conformal rule keeps only a few numbers for each row of a loader. On the data that `fit` saw,
        each threshold gets the same rows as it did then.
        """
        self._current_pipeline().require_trained()
        return self._learn(data, train=False)

    def fit(self, data: Data) -> Self:
        """Learn the stages, the temperature and the head, and set the thresholds, each on its own rows."""
        return self._learn(data, train=True)

    def with_alpha(self, alpha: float) -> Self:
        """A copy whose conformal rule has another α, from the scores that calibration kept.

        It shares the model. A selector needs `calibrate` again, unless the rule has by="accepted".
        """
        if not isinstance(self.rule, SplitConformal | FullConformal):
            raise TypeError(
                f"the rule {title(self.rule)} keeps no scores; build one, and calibrate it on Outputs"
            )
        self._current_pipeline().require_ready()
        other = copy.deepcopy(self, {id(self.model): self.model, id(self.rule): self.rule.with_alpha(alpha)})
        if (facts := self._facts) and facts.thresholds:
            other._facts = replace(
                facts, thresholds=facts.thresholds | {"rule": threshold_digest(other.rule)}
            )
        return other

    def evaluate(self, data: Data) -> Evaluation:
        """Test each guarantee, and measure, on a loader or `Outputs` of new labelled rows."""
        return self._evaluation(self._measured(data, labels=True))

    def drift(self, data: Data) -> Drift:
        """Compare the set sizes, acceptance and predicted classes of new rows with the calibration's."""
        return self._drift(self._measured(data, labels=False))

    @property
    def guarantees(self) -> list[Guarantee]:
        """What it promises for new rows.

        A part that is not calibrated, or is out of date, promises nothing.
        """
        return [x for x in self._targets() if x._is_promised]

    @property
    def summary(self) -> Summary:
        """The rows that each part used, the loss, what is guaranteed, and whether the head was kept."""
        steps, stale, facts = self._current_pipeline().steps, self._stale_reasons(), self._facts
        statuses = {
            step.name: replace(
                step.status(), guarantees=self._guarantees_of(step), stale=stale.get(step.name)
            )
            for step in steps
        }
        modules = {step.name: step.module.modules() for step in steps[1:] if step.module is not None}
        held = {name: [x for x in map(remembered, own) if x is not None] for name, own in modules.items()}
        origin = (facts and facts.origin) or named_origin(self.model)
        return summarize(statuses, facts.copies if facts else 0, self.trust, held, origin)

    def train(self, mode: bool = True) -> Self:
        """Every part stays in eval mode: there is nothing here for an outer loop to train.

        A module around the classifier may be training the model, so the model is not taken out of train mode.
        It is in eval mode whenever the classifier runs it.
        """
        self._require_outside_its_model()
        for child in self.children():
            if not (mode and child is self.model):
                set_eval(child)
        self.training = mode
        return self

    # Rows are checked once, on the way in.

    def _new_rows(self, x: Any, per_row: Mapping[str, Any], checker: Checker) -> Batch:
        """The model's outputs for any input of `forward`."""
        if isinstance(x, Tensor) or not isinstance(x := self._as_outputs(x), Outputs):
            batch = self._source.run(x, checker)
        else:
            batch = self._stored_rows(x, checker)
            batch.labels = batch.units = None
            self._require_calibrated_source(batch)
        batch.checker = checker
        # Rows with nothing but their scores pass or fail by their number of classes alone.
        is_bare = (
            not (per_row or batch.per_row or batch.classes) and batch.features is batch.view_logits is None
        )
        if is_bare and self._passed[0] == batch.class_count:
            batch.names = self._passed[1]
            return batch
        self._complete(batch, per_row)
        self._require_as_calibrated(batch)
        if is_bare and not tracing():
            self._passed[:] = batch.class_count, batch.names
        return batch

    def _as_outputs(self, x: Any) -> Any:
        """A DataFrame as `Outputs`, if it is not for a model; and those of a table in the classes' order."""
        is_stored = isinstance(x, Outputs)
        if x.form == LOG if is_stored else not (self.model is None and is_frame(x)):
            return x
        if is_stored and self.outputs == "features":
            return features_of(x, self._own_names())
        # A table may have more columns than there are classes, or list fewer.
        names = self._names(x._values.shape[1] if is_stored else 0) or self._source.names["`classes`"]
        names = names or (self._facts.names if self._facts else None)
        if is_stored:
            return in_the_order_of(x, names)
        return outputs_from(x, Given(classes=names, kind=self._source.kind, trust=self.trust))

    def _own_names(self) -> Names | None:
        """Of the classes that it learns from features, if they are known by now."""
        return next(filter(None, self._source.names.values()), self._facts.names if self._facts else None)

    def _outputs_of(self, data: Data) -> Outputs:
        data = self._as_outputs(data)
        return data if isinstance(data, Outputs) else self._as_outputs(self.collect(data))

    def _rows(self, outputs: Outputs, labelled: bool, sniff: bool = True) -> Batch:
        """Rows to learn from or to measure. `sniff` refuses logits that look like probabilities."""
        batch = self._stored_rows(outputs, AT_ONCE if sniff else NEVER)
        self._complete(batch, {})
        checks.some_rows("data", len(batch))
        if batch.labels is not None:
            batch.labels = batch.kind.labels(batch.labels, batch.values)
        elif labelled:
            raise ValueError(
                "data has no labels; give batches (x, y), mappings with 'labels', or Outputs(labels=…)"
            )
        return batch

    def _stored_rows(self, outputs: Outputs, checker: Checker) -> Batch:
        """Refuse outputs that this classifier would not have made."""
        source = self._source
        if outputs.form == LOG:
            raise ValueError(
                "these rows are a log of answers, whose probabilities have been through a predictor already; "
                "evaluate or monitor it, and fit or predict from the model's own inputs or outputs"
            )
        if outputs.form == TOP_CLASS and self._facts and self._facts.form == LISTS:
            outputs = as_lists(outputs)  # Each of these lists just happens to have one class.
        if outputs.form == TOP_CLASS and not self._reads_only_the_top_class():
            raise ValueError(
                "these rows have only the top class and its confidence, and sets, stages and heads need the "
                "scores of the other classes too. Save those, or certify the top class alone, with fit "
                "--risk and no --alpha: ts.auto(None, rows, risk=…)"
            )
        batch = Batch.of(outputs)
        # Without labels, or with one-hot ones, nothing need have said that outputs are multi-label.
        is_open = source.kind.multilabel and (batch.labels is None or outputs._is_one_hot)
        source.kind.check_outputs(Kind(batch.kind.field, batch.kind.multilabel or is_open))
        if is_open and batch.labels is not None:
            batch.labels = nn.functional.one_hot(batch.labels, batch.class_count).bool()
        batch.kind = source.kind
        views, own = 0 if batch.view_logits is None else batch.view_logits.shape[1], source.view_names
        views = len(batch.views or ()) if batch.kind.field == "features" else views
        if views != len(own or ()) or batch.views not in (None, own):
            found = f"{views} views" if views != len(own or ()) else f"the views {batch.views}"
            raise ValueError(
                f"the outputs have {found}, but the classifier has {len(own or ())}: {own or 'none'}; "
                "collect them with the views that will be used for prediction"
            )
        if "features" in self._reads and source.features is not None and batch.features is None:
            raise ValueError(
                f"the classifier reads features={source.features.layers!r}, but the outputs have none; "
                "collect them with this classifier, or give Outputs(features=…)"
            )
        if batch.classes is not None:
            check_order({**source.names, "the outputs": batch.classes})
        if "logits" not in self.trust:
            source.kind.refuse_probabilities(batch.values, checker)
        return batch

    def _complete(self, batch: Batch, per_row: Mapping[str, Any]) -> None:
        """Give the rows their class names and values per row, and drop the columns that no step reads."""
        source, learns = self._source, batch.kind.field == "features"
        if learns:
            batch.await_logits(self._count_classes(batch))
        if (classes := source.names["`classes`"]) is not None:
            checks.same_classes(batch.class_count, len(classes), "the list of class names")
        batch.names = self._names(batch.class_count, batch.classes)
        if per_row or batch.per_row:
            given = {name: x for name, x in {**batch.per_row, **per_row}.items() if x is not None}
            wanted = [name for name in source.per_row if name in given]
            batch.per_row = {name: checks.per_row(name, given[name], batch.values) for name in wanted}
        if "features" not in self._reads or (
            source.model is not None and source.features is None and not learns
        ):
            batch.features = None
        if "view_logits" not in self._reads:
            batch.view_logits = None

    def _count_classes(self, batch: Batch) -> int:
        """N, for rows that have only features."""
        count = profile.classes if (profile := self._facts and self._facts.profile) else 0
        if names := self._own_names() or batch.classes:
            count = len(names)
        elif batch.labels is not None and len(batch):
            count = max(count, int(batch.labels.max()) + 1)
        if count < 2 and (count or batch.labels is not None):
            raise ValueError(
                "there is only one class to learn; give rows of two or more, or list them all as classes"
            )
        return count or 2  # Rows without labels are refused later.

    def _require_calibrated_source(self, batch: Batch) -> None:
        """Refuse stored rows of another model, order of classes or form than the thresholds were set on."""
        if batch.origin is not None and any(step.threshold is not None for step in self._pipeline.steps):
            self._require_same_model(batch.origin, self._calibrated_origin())
        if (facts := self._facts) is None or facts.classes != batch.class_count:
            return
        if batch.classes is not None:
            check_order({"the calibration": facts.names, "the outputs": batch.classes})
        if batch.form != facts.form and "model" not in self.trust:
            require_same_form(batch.form, facts.form, batch.values, self._reads_only_the_top_class())

    def _require_as_calibrated(self, batch: Batch) -> None:
        """Refuse another number of classes, or other values per row, than the thresholds were set on."""
        if (facts := self._facts) is None or facts.classes is None:
            return
        checks.same_classes(batch.class_count, facts.classes, "the calibration")
        if (given := sorted(batch.per_row)) == facts.per_row:
            return
        if [name for name in given if name != ALLOWED] != facts.per_row:
            raise ValueError(
                f"the calibration had the values per row {facts.per_row}, but these rows have {given}; give "
                "the same ones, or calibrate again"
            )
        if "allowed" not in self.trust and any(step.has_target for step in self._pipeline.steps):
            raise ValueError(
                "the calibration rows had no allowed=, and ruling classes out afterwards would make its "
                'guarantees false; calibrate with Outputs(per_row={"allowed": mask}), or with '
                f"SetClassifier(allowed=…) (fit --allowed). {way_past('allowed')}"
            )

    def _require_same_model(self, found: Origin | None, expected: Origin | None) -> None:
        if found is None or expected is None or "model" in self.trust:
            return
        if found.differs_from(expected) or (
            self.outputs == "features" and found.features != expected.features
        ):
            raise ValueError(
                "these outputs come from another model or preprocessing than the classifier's, so its "
                "guarantees would be false; collect them with its model, or calibrate anew. "
                f"{way_past('model')}"
            )
        found.require_same_decoding(expected)

    def _reads_only_the_top_class(self) -> bool:
        """Whether each answer and decision depends on nothing but the top class and its probability."""
        is_top_1 = type(self.rule) is TopK and self.rule.k == 1 and self._loss_step.loss.is_top1
        others = [x for x in self._pipeline.steps if x.active and (x.alters or x.takes_rows())]
        return is_top_1 and all(isinstance(step, SelectorStep) for step in others)

    def _names(self, count: int, own: Names | None = None) -> Names | None:
        """Of `count` classes. `own` are those that some rows came with."""
        return first_fitting(
            count, *self._source.names.values(), own, self._facts.names if self._facts else None
        )

    def _origin(self) -> Origin | None:
        """That of the outputs which the model gives now."""
        return None if self.model is None else origin_of(self.model, self._model_weights(), self.features)

    def _calibrated_origin(self) -> Origin | None:
        """That of the outputs which the thresholds are for."""
        if (facts := self._facts) and (facts.origin or facts.weights):
            return facts.origin or Origin(weights=facts.weights)
        return self._origin()

    def _model_weights(self) -> str | None:
        return self._pipeline.steps[0].state()["weights"]

    def _screening(self, batch: Batch, outputs: Outputs) -> Screening:
        """Of the rows of `outputs`, whose features count even if no step reads them."""
        allowed = self._allowed_step.mask_for(batch)
        batch = Batch.of(outputs) if batch.lacks_logits else batch
        marks = Marks.take_from(mark_columns(batch, outputs.features, allowed))
        return Screening(marks, Identity.of(outputs), batch, batch.units, self.trust)

    def _copies_in(self, outputs: Outputs) -> Array | None:
        """A number [n] that a row shares with its copies, whatever their ids and labels; None without any."""
        batch = Batch.of(outputs)
        batch.labels = None
        marks = Marks.take_from(mark_columns(batch, outputs.features))
        found = Screening(marks, Identity(outputs.copies), batch, batch.units, self.trust)
        return found.groups if found.copies else None

    # Learning

    @torch.no_grad()
    def _learn(self, data: Data, train: bool) -> Self:
        """Change all the steps that learn or, on any failure, none."""
        self._require_outside_its_model()
        pipeline, parts, data = self._current_pipeline(), self._parts(), self._as_outputs(data)
        steps, from_loader = pipeline.learners(train), not isinstance(data, Outputs)
        weights = {step.name: self.split[step.name] for step in steps}
        is_default = self.split == split_weights(None, pipeline.steps)
        saw_rows = any(step.record is not None and len(step.record.used) for step in pipeline.steps)
        with all_or_nothing(parts, *self._own_thresholds().values()):
            if not isinstance(data, Outputs) and len(steps) == 1 and steps[0].streams and not saw_rows:
                (seen, screening), is_fresh = self._fit_in_passing(steps[0], data, weights), True
            else:
                rows, screening = self._screened(self._outputs_of(data), any(x.needs_labels for x in steps))
                splits, unseen = dict[str, Batch](), rows[:0]
                # With no threshold to set, rows that a part was trained on are only of no use to a monitor.
                with nullcontext() if steps else suppress(ValueError):
                    splits, unseen = allocate(rows, pipeline.steps, weights, self.seed, is_default)
                is_fresh = len(unseen) > 0
                pipeline.fit(splits)
                seen = _drift.sampled(splits.get(pipeline.steps[-1].name) or unseen or rows, pipeline.loops)
            origin = self._source.origin(data) if from_loader else seen.origin
            if from_loader and self._source.has_peers():
                # Each has learned from the same rows, but training on a GPU does not repeat to the last bit.
                adopt_first(parts)
            profile = self._measure_profile(seen, is_fresh)
            pipeline.stamp()
        facts = ClassifierFacts(
            names=seen.classes,
            weights=self._model_weights(),
            fixed_axes=self._facts is not None and self._facts.fixed_axes,
            origin=origin,
            form=seen.form,
            profile=profile,
            copies=screening.copies,
        )
        if steps:
            facts = replace(
                facts,
                thresholds={
                    step.name: threshold_digest(step.module) for step in steps if step.record is None
                },
                own_thresholds={
                    name: x._calibration().to_json() for name, x in self._own_thresholds().items()
                }
                or None,
                classes=seen.class_count,
                per_row=sorted(seen.per_row),
                seen=SeenRows.of(screening.marks).to_json() if screening.has_labels else None,
            )
        self._facts = facts
        return self

    def _screened(self, outputs: Outputs, labelled: bool) -> tuple[Batch, Screening]:
        """The rows to learn from, once they have passed the checks of the data, with each copy once."""
        if outputs.origin is not None and (own := self._origin()) is not None:
            self._require_same_model(outputs.origin, own.decoding_as(outputs.origin))
        rows = self._rows(outputs, labelled)
        screening = self._screening(rows, outputs)
        screening.require_fit_to_learn_from()
        return screening.without_copies(rows), screening

    def _fit_in_passing(
        self, step: Step, loader: Iterable[Any], weights: Mapping[str, float]
    ) -> tuple[Batch, Screening]:
        """Fit as from the loader's `Outputs`, but keep only what the step and the checks need.

        Returns a sample of the rows, and the screening of all.
        """
        pipeline, kept, sample = self._pipeline, Rows(), None
        for piece in self._source.read(loader):
            with rows_from(len(kept)):
                batch = self._rows(piece.outputs, True, sniff=sample is None)
                if sample is None:
                    classes, sample = batch.class_count, _drift.Sample(batch.class_count, pipeline.loops)
                checks.same_classes(batch.class_count, classes, "the first batch")
                prepared = pipeline.prepare(step, batch)
            needed = prepared.only((*step.needs, "labels"))
            needed |= mark_columns(batch, piece.outputs.features, self._allowed_step.mask_for(batch))
            sample.add(batch.columns() | {"row": len(kept) + torch.arange(len(batch), device="cpu")})
            kept.add(needed | ({"sketches": sketches_of(batch)} if piece.units else {}), piece)
        assert sample is not None
        columns, seen = kept.joined(), sample.joined()
        if "logits" not in self.trust:  # The first batch may have been too small to tell.
            batch.kind.refuse_probabilities(seen["values"], AT_ONCE)
        marks, identity = Marks.take_from(columns), Identity(columns.pop("copies", None))
        screening = Screening(marks, identity, batch, columns.get("units"), self.trust)
        screening.require_fit_to_learn_from()
        rows, sampled = torch.from_numpy(screening.rows), seen.pop("row")
        if screening.units is not None:
            columns["units"], seen["units"] = screening.units, screening.units[sampled]
            order = Order(columns["labels"][rows], columns.pop("sketches")[rows])
            rows = rows[calibration_sets(order, screening.units[rows], weights, self.seed)[step.name]]
        columns = {name: x[rows] for name, x in columns.items()}
        pipeline.fit_prepared(step, prepared.with_columns(columns).to(prepared.true_labels.device))
        once = torch.from_numpy(np.sort(first_rows(screening.groups[sampled.numpy()])))
        return batch.with_columns(seen)[once], screening

    def _measure_profile(self, batch: Batch, is_fresh: bool) -> Profile:
        """Of rows before any step. If they are fresh, no part was trained on them."""
        deciders = self._deciders()
        last = [x for x in self._pipeline.steps if x.active and (x.declines or x in deciders)][-1]
        batch.sets_profile = True
        batch.labels, batch.accepted = None, torch.ones(len(batch), dtype=torch.bool, device="cpu")
        batch = self._pipeline.run_through(last, batch, (*PREDICTED, "units", "answered"))
        if batch.answered is not None:
            batch.accepted = batch.accepted.to(batch.answered.device) & batch.answered
        if batch.unknown is not None:
            batch.accepted = batch.accepted.to(batch.unknown.device) & ~batch.unknown
        profile = _drift.profile_of(batch, self._threshold_digests())
        return _drift.with_reference(profile, batch) if is_fresh else profile

    # What `assessment` reads

    def _targets(self) -> list[Guarantee]:
        """The guarantees, and the aims that are tested alike. One that is out of date is only an aim."""
        stale, found = self._stale_reasons(), []
        for step in self._pipeline.steps:
            for guarantee in self._guarantees_of(step):
                found.append(guarantee._out_of_date() if step.name in stale else guarantee)
        return found

    def _guarantees_of(self, step: Step) -> list[Guarantee]:
        if step.threshold is None or (facts := step.threshold._facts) is None:
            return []
        return step.guarantees(self._names(getattr(facts, "classes", 0)))

    def _stale_reasons(self) -> dict[str, str]:
        """For each step whose threshold promises nothing."""
        pipeline = self._current_pipeline()
        own = {
            x.name: x.stale_reason() for x in pipeline.steps if x.threshold is not None and x.threshold._facts
        }
        return {name: x for name, x in own.items() if x} | {
            name: x.reason for name, x in pipeline.stale().items()
        }

    def _measured(self, data: Data, labels: bool | None) -> Batch:
        """The rows after all steps. `labels` is True to require them, False to ignore them, or None."""
        self._current_pipeline().require_ready()
        if (outputs := self._outputs_of(data)).form == LOG:
            batch = logged_rows(self, outputs, bool(labels))
        else:
            batch = self._rows(outputs, bool(labels))
            self._require_calibrated_source(batch)
            self._require_as_calibrated(batch)
        if labels is False:
            batch.labels = None
        if batch.labels is not None:
            seen = self._facts and self._facts.seen
            self._screening(batch, outputs).mark_test_rows(batch, SeenRows.from_json(seen) if seen else None)
        if batch.form == LOG:
            return batch
        batch.model_top = batch.values.argmax(1)
        batch.model_figures = None if batch.form == TOP_CLASS else model_figures(batch)
        kept = ("risk", "losses", "labels", "units", "copies", "allowed", "model_figures", "model_top")
        return self._pipeline.run(batch, (*PREDICTED, *kept, "answers", "answered", "ruled_out"))

    def _weighting(self, batch: Batch) -> Weighting:
        return Weighting(len(batch), batch.units if self._was_set_by_unit() else batch.copies)

    def _was_set_by_unit(self) -> bool:
        facts = (step.threshold._facts for step in self._pipeline.steps if step.threshold is not None)
        return any(one and one.by_unit for one in facts)

    def _evaluation(self, batch: Batch) -> Evaluation:
        weighting, has_head = self._weighting(batch), self.head is not None
        return evaluation_of(batch, weighting, self.summary, self._targets(), has_head, self._answers())

    def _answers(self) -> Answers:
        declines = any(step.declines for step in self._current_pipeline().steps)
        loss, multilabel = self._loss_step.loss, self._source.kind.multilabel
        by_top_class = self.selector is not None and self.loss == "top1"
        return Answers(self.rule, self.taxonomy, self.review_cost, loss, declines, by_top_class, multilabel)

    def _drift(self, batch: Batch) -> Drift:
        if (profile := self._profile()) is None:
            raise NotCalibratedError(
                "the set sizes of the calibration rows are not known for these thresholds; call calibrate on "
                "the classifier"
            )
        return _drift.compare(_drift.profile_of(batch, []), profile, self.summary, batch.names)

    def _profile(self) -> Profile | None:
        """That of the calibration rows, if it is for the present thresholds."""
        profile = self._facts and self._facts.profile
        return profile if profile and profile.under == self._threshold_digests() else None

    def _deciders(self) -> list[Step]:
        """The steps that can have a threshold."""
        return [step for step in self._pipeline.steps if step.split_weight and step.record is None]

    def _threshold_digests(self) -> list[str | None]:
        return [threshold_digest(step.module) for step in self._deciders()]

    # The pipeline is derived from the arguments and the facts. It is built anew when one of them is replaced.

    def _assemble(self) -> None:
        parts = () if is_by_acceptance(self.rule) else (self.rule, self.loss)
        declared = {name for part in parts for name in getattr(part, "per_row", ())}
        names = {"`classes`": as_names(self.classes)} | of_taxonomies(
            self.rule, self.loss, self.taxonomy, self.selector
        )
        self._source = Source(
            model=self.model,
            kind=Kind.named(self.outputs),
            features=None if self.features is None else Features(self.features),
            views=self.views,
            view_names=None if self.views is None else tuple(map(title, self.views)),
            per_row=tuple(sorted({*declared, ALLOWED})),
            names=names
            | ({} if self.outputs == "features" else {"the model's id2label": model_names(self.model)}),
            unpack=self.unpack,
            progress=self.progress,
            distributed=self.distributed,
            trust=self.trust,
        )
        check_order(self._source.names)
        self._pipeline = Pipeline(self._steps(self._source, ALLOWED not in declared), self.trust)
        self._reads = {name for step in self._pipeline.steps if step.active for name in step.needs}
        self._note_facts()
        self._adopt_thresholds()

    def _note_facts(self) -> None:
        facts = self._facts or ClassifierFacts(names=None, weights=None, fixed_axes=False)
        digests = {f"{name}.threshold": x for name, x in (facts.thresholds or {}).items()}
        digests["model.weights"] = facts.weights
        self._passed: list[Any] = [None, None]
        if facts.origin or facts.classes:
            decode_as(facts.origin or Origin(), self.model)
        self._pipeline.note_calibration({key: x for key, x in digests.items() if x}, facts.origin)
        for name, holder in self._own_thresholds().items():
            record = (facts.own_thresholds or {}).get(name)
            holder._facts = record and ThresholdFacts.from_json(record)
        if self.features is not None:
            self._source = replace(self._source, features=Features(self.features, facts.fixed_axes))

    def _adopt_thresholds(self, *_: object) -> None:
        """Done at once, since an exporter cannot look at the parts later."""
        self._pipeline.adopt_thresholds()

    def _own_thresholds(self) -> dict[str, OwnThreshold]:
        return {x.name: x.threshold for x in self._pipeline.steps if isinstance(x.threshold, OwnThreshold)}

    def _current_pipeline(self) -> Pipeline:
        # Tools that convert a network may replace a submodule without assigning to the attribute.
        if self._modules.get("model") is not self._source.model and not tracing():
            self._assemble()
        return self._pipeline

    def _parts(self) -> nn.ModuleDict:
        """Every submodule but the model."""
        return nn.ModuleDict({name: part for name, part in self.named_children() if name != "model"})

    def _arguments(self, *names: str) -> dict[str, Any]:
        """Those of the constructor but the model, or those of these names."""
        return {name: getattr(self, name) for name in names or ARGUMENTS}

    def _require_outside_its_model(self) -> None:
        """Else each would hold the other, and `train`, `to` and `state_dict` would never end."""
        if self.model is not None and any(part is self for part in self.model.modules()):
            raise ValueError(
                "this SetClassifier is part of its own model. Wrap the network inside that, as in "
                "SetClassifier(self.network, …), or keep the classifier outside"
            )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._require_outside_its_model()
        for child in self.children() if recurse else ():
            child._apply(fn if child is self.model else keeping_dtype(fn))
        return self

    def _save_to_state_dict(self, *args: Any) -> None:
        self._require_outside_its_model()
        super()._save_to_state_dict(*args)

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any) -> None:
        if f"{prefix}_choice._extra_state" in state_dict:  # Only a classifier from `auto` has this part.
            self._choice = Choice()
        if (
            self.selector is not None
            and (own := state_dict.get(f"{prefix}selector._extra_state")) is not None
        ):
            migrate.selector_settings(self.selector, read_record(own))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, trust_setting(value) if name == "trust" else value)
        if "_pipeline" in vars(self) and name == "_facts":
            self._note_facts()
        elif "_pipeline" in vars(self) and name in ("model", "_choice", "_probe", *ARGUMENTS):
            self._assemble()

    def __getstate__(self) -> dict[str, Any]:
        derived = ("_source", "_pipeline", "_allowed_step", "_loss_step")
        return {name: x for name, x in super().__getstate__().items() if name not in derived}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._assemble()


ARGUMENTS = tuple(inspect.signature(SetClassifier).parameters)[1:]
"""The names of the constructor's arguments, after the model. Each is kept in an attribute of its name."""
