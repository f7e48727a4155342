"""A trained model with a rule, a head and a selector after it."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from torch import Tensor, nn

from torchsets._core import checks
from torchsets._core.devices import tracing
from torchsets._core.errors import trust_setting
from torchsets._core.modules import set_eval
from torchsets._parts.fingerprints import threshold_digest
from torchsets._parts.fitted import Fitted, keeping_dtype
from torchsets._parts.part import is_built_in, title
from torchsets._parts.record import TrainingRecord, starting_weights
from torchsets.assessment._drift import Drift
from torchsets.assessment._evaluation import Evaluation
from torchsets.assessment._summary import Summary
from torchsets.calibration._scaling import Scaling
from torchsets.calibration._split import SplitConformal
from torchsets.classifier._allocation import split_weights
from torchsets.classifier._allowed import allowed_setting, warn_of_zero_priors
from torchsets.classifier._assembly import assemble
from torchsets.classifier._chain import Chain, ChainFacts, Data
from torchsets.classifier._choice import Choice, holds_choice
from torchsets.classifier._learning import learn
from torchsets.classifier._nesting import is_nested, watch_assignments_of
from torchsets.classifier._selection_steps import check_true_risk
from torchsets.classifier._stage_steps import stages_setting
from torchsets.classifier._unknown_step import unknown_setting
from torchsets.data import Outputs
from torchsets.data._kinds import Kind
from torchsets.data._model import Layers, View, find_layer, layer_names, warn_if_multilabel
from torchsets.data._source import Unpack
from torchsets.results._prediction import Prediction
from torchsets.selection import Selector, SeleTrainer, Unknown
from torchsets.selection._losses import LossSetting, loss_setting
from torchsets.stages import Stage
from torchsets.taxonomy._names import as_names, of_taxonomies
from torchsets.taxonomy._taxonomy import Taxonomy, require_taxonomy

_CHANGEABLE = (
    "model",
    "features",
    "classes",
    "trainer",
    "unpack",
    "progress",
    "distributed",
    "trust",
    "_choice",
)
"""The attributes that may be assigned to, and that the chain is made from."""


class SetClassifier(Fitted[ChainFacts]):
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
    )
    _facts_type = ChainFacts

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
        self.unknown = unknown_setting(unknown, kind)
        self.stages = stages_setting(stages, kind)
        if self.stages is not None:
            self._stages = nn.ModuleList(self.stages)
        learners = [head, *(stage for stage in self.stages or () if not is_built_in(stage))]
        self._starts = {part: starting_weights(part) for part in learners if part is not None}
        self.allowed = allowed_setting(allowed)
        self.taxonomy = None if taxonomy is None else require_taxonomy(taxonomy)
        given = {"`classes`": as_names(classes), **of_taxonomies(rule, self.loss, self.taxonomy, selector)}
        self.classes = next(filter(None, given.values()), None)
        self._rebuild(None)
        self.split = split_weights(split, self._chain.pipeline.steps)
        warn_if_multilabel(model, kind)
        warn_of_zero_priors(self.priors, rule, self.allowed)
        self.register_load_state_dict_post_hook(SetClassifier._note_state)

    def forward(self, x: Any = None, **per_row: Any) -> Prediction:
        """Predict for the model's input `x`, for `Outputs`, or, with no model, for outputs [B, N].

        Values per row, such as `cost=`, go to the rule and the loss if they declare them. Without `x`, the
        other keywords are the model's, as Hugging Face has them.
        """
        chain = self._current_chain()
        declared = chain.source.per_row
        if x is None:
            x = {name: per_row.pop(name) for name in list(per_row) if name not in declared}
            if not x or self.model is None:
                raise TypeError(
                    "give the classifier a batch: the model's input, or with no model its outputs"
                )
        if per_row and (unknown := sorted(set(per_row) - set(declared))):
            raise TypeError(f"got {unknown} as values per row, but the classifier takes {list(declared)}")
        return chain.predict(x, per_row, self.check_values)

    def collect(self, loader: Iterable[Any]) -> Outputs:
        """Run the model once over `loader`, and keep its outputs on the CPU.

        A batch is `(x, y, …)`, `x` alone, or a mapping of the model's keyword arguments and `labels`.
        `units` and values per row come from that mapping, or from a mapping in third place.
        """
        return self._current_chain().source.collect(loader)

    def calibrate(self, data: Data) -> Self:
        """Set the thresholds from a loader or `Outputs` that the model never trained on. Nothing is trained.

        A lone conformal rule keeps only a few numbers for each row of a loader. On the data that `fit` saw,
        each threshold gets the same rows as it did then.
        """
        self._current_chain().readiness.require_trained()
        return self._learn(data, train=False)

    def fit(self, data: Data) -> Self:
        """Learn the stages, the temperature and the head, and set the thresholds, each on its own rows."""
        return self._learn(data, train=True)

    def with_alpha(self, alpha: float) -> Self:
        """A copy whose conformal rule has another α, from the scores that calibration kept.

        It shares the model. A selector needs `calibrate` again, unless the rule has by="accepted".
        """
        if not isinstance(self.rule, SplitConformal):
            raise TypeError(
                f"the rule {title(self.rule)} keeps no scores; build one, and calibrate it on Outputs"
            )
        self._current_chain().readiness.require()
        other = copy.deepcopy(self, {id(self.model): self.model, id(self.rule): self.rule.with_alpha(alpha)})
        if (facts := self._facts) and facts.thresholds:
            thresholds = facts.thresholds | {"rule": threshold_digest(other.rule)}
            other._facts = replace(facts, thresholds=thresholds)
        return other

    def evaluate(self, data: Data) -> Evaluation:
        """Test each promise, and measure, on a loader or `Outputs` of labelled rows that no part has seen."""
        chain = self._current_chain()
        return chain.evaluation(chain.measured(data, labels=True), self.rule)

    def drift(self, data: Data) -> Drift:
        """Compare the set sizes, acceptance and predicted classes of new rows with the calibration's."""
        chain = self._current_chain()
        return chain.drift(chain.measured(data, labels=False))

    @property
    def summary(self) -> Summary:
        """The rows that each part used, the loss, what is guaranteed, and whether the head was kept."""
        return self._current_chain().summary()

    def train(self, mode: bool = True) -> Self:
        """Every part stays in eval mode: there is nothing here for an outer loop to train.

        Within another module, which may be training the model, the model's mode is left to that module.
        """
        for child in self.children():
            if not (mode and child is self.model and is_nested(self)):
                set_eval(child)
        self.training = mode
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for child in self.children() if recurse else ():
            child._apply(fn if child is self.model else keeping_dtype(fn))
        return self

    def _learn(self, data: Data, train: bool) -> Self:
        chain = self._current_chain()
        learn(chain, data, chain.learners(train), self.split, self.seed, parts_of(self))
        return self

    # The chain holds the facts. It is built anew for a copy, and when what it was made from is replaced.

    @property
    def _facts(self) -> ChainFacts | None:
        return self._chain.facts

    @_facts.setter
    def _facts(self, facts: ChainFacts | None) -> None:
        self._chain.set_facts(facts)

    def _current_chain(self) -> Chain:
        # Tools that convert a network may replace a submodule without assigning to the attribute.
        if self._modules.get("model") is not self._chain.source.model and not tracing():
            self._rebuild(self._facts)
        return self._chain

    def _rebuild(self, facts: ChainFacts | None) -> None:
        watch_assignments_of(SetClassifier)
        self._chain = assemble(self, self._modules, self._starts, facts)
        self._note_state()

    def _note_state(self, *_: object) -> None:
        """Look at the parts now: a threshold takes the digests that it lacks, and an exporter cannot look."""
        self._chain.readiness.stale()

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any) -> None:
        if holds_choice(state_dict, prefix):
            add_choice(self)
        if self.selector is not None:
            self.selector._take_stored_delta(state_dict, prefix + "selector.")
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, trust_setting(value) if name == "trust" else value)
        if name in _CHANGEABLE and "_chain" in vars(self):
            self._rebuild(self._facts)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_chain": self._facts}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"trust": ()} | state)
        self._rebuild(state["_chain"])


def chain_of(classifier: SetClassifier) -> Chain:
    return classifier._current_chain()


def add_choice(classifier: SetClassifier) -> Choice:
    """Only a classifier from `auto` has this part."""
    classifier._choice = choice = Choice()
    return choice


def parts_of(classifier: SetClassifier) -> nn.ModuleDict:
    """Every submodule but the model."""
    return nn.ModuleDict({name: part for name, part in classifier.named_children() if name != "model"})
