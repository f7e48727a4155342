"""A trained model with a rule, a head and a selector after it."""

import copy
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchsets import (
    _checks,
    _collect,
    _distributed,
    _drift,
    _inputs,
    _learning,
    _measuring,
    _names,
    _provenance,
    _runner,
    _shares,
    _watch,
)
from torchsets._chunks import by_class_rows, in_cache
from torchsets._kinds import Kind
from torchsets._modules import device_of, evaluating, is_trainable, without_autocast
from torchsets._part import Fitted, NotCalibratedError, abridged, describe, is_built_in, keeping_dtype, title
from torchsets._prediction import Prediction
from torchsets._summary import Evaluation, Summary, summarize
from torchsets.calibration._scaling import Scaling
from torchsets.calibration._split import SplitConformal
from torchsets.heads import Head, PlugIn
from torchsets.outputs import Outputs
from torchsets.rewards import TopK
from torchsets.selection import Evidence, Selector, SeleTrainer, _losses
from torchsets.selection._record import TrainingRecord, starting_weights

__all__ = ["SetClassifier"]

Data = Outputs | Iterable[Any]


class SetClassifier(Fitted):
    """model → probabilities → `rule` → sets, and `head` → uncertainty → `selector` → accepted or not.

    The model runs in eval mode, without gradients and on its own device, and is never changed.

    Args:
        model: returns a tensor [B, N] or an object with `.logits`. None takes stored outputs as the input.
        rule: probabilities [B, N] → sets [B, N], such as a reward or a `Conformal`.
        selector: decides which rows are accepted. Without one, all are.
        head: `Evidence` → uncertainty [B]. Without one, the uncertainty is the plug-in risk.
        features: the name of the layer whose input feeds the head; or a list of names, whose inputs are
            averaged over positions or tokens and joined. With no model, the head gets whatever features
            the `Outputs` hold.
        outputs: "logits", or "probs" for a model that ends in a softmax. With any number of true labels a
            row, "multilabel" for logits, or "multilabel_probs" for a model that ends in a sigmoid.
        temperature: divides the logits. With "fit", `fit` finds the one of least cross-entropy.
        priors, model_priors: [N], each class's share from now on, and in the model's training data. The
            probabilities are multiplied by their ratio, after temperature, and renormalised.
        loss: what the selector controls: "miss", "top1", or a reward, through its regret. The default is
            the rule if that is a reward, and else "miss".
        views: functions of an input batch, such as `views.images()`, over which the outputs are averaged.
            The plain input is not added.
        classes: names in label order. The default is the taxonomy's, or else the model's `id2label`.
        split: relative shares of the rows for "head", "rule", "selector" and "temperature"; by default
            4 : 1 : 1 : 0.25.
        seed: fixes the shares, and the default trainer.
        trainer: trains the head in `fit`.
        unpack: a function from a loader's batch to `(x, y)` or `(x, y, values_per_row)`.
        progress: whether to show progress bars.
        check_values: whether prediction looks for NaN and the like. On a GPU, that is its one wait for the
            device. Shapes are checked regardless, and so is everything that is calibrated or evaluated.
        distributed: whether the processes of an initialised `torch.distributed` share a loader's batches.
            All of them must then make the call.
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
    )

    def __init__(
        self,
        model: nn.Module | None,
        rule: nn.Module,
        *,
        selector: Selector | None = None,
        head: nn.Module | None = None,
        features: _runner.Layers = None,
        outputs: str = "logits",
        temperature: float | str = 1.0,
        priors: Any = None,
        model_priors: Any = None,
        loss: _losses.Loss | None = None,
        views: Sequence[_runner.View] | None = None,
        classes: Sequence[str] | None = None,
        split: Mapping[str, float] | None = None,
        seed: int = 0,
        trainer: SeleTrainer | None = None,
        unpack: _collect.Unpack | None = None,
        progress: bool = True,
        check_values: bool = True,
        distributed: bool = True,
    ) -> None:
        super().__init__()
        self._kind = Kind.named(outputs)
        if not isinstance(selector, Selector | None):
            raise TypeError(f"selector must be a Selector, such as Selector(risk=0.05); got {selector!r}")
        if not isinstance(trainer, SeleTrainer | None):
            raise TypeError(f"trainer must be a SeleTrainer, got {trainer!r}")
        if views is not None and not (isinstance(views, Sequence) and views and all(map(callable, views))):
            raise TypeError(f"views must be a list of one or more functions of a batch, got {views!r}")
        self.model = None if model is None else _checks.module("model", model, "a torchvision network")
        self.rule = _checks.module("rule", rule, "rewards.TopK(1) or Conformal(scores.LAC(), alpha=0.1)")
        self.head = None if head is None else _checks.module("head", head, "heads.Residual()")
        self.selector = selector
        for name in _runner.layer_names(features):
            if model is not None:
                _runner.find_layer(model, name)
        self.features = features
        self.outputs = outputs
        self._scaling = Scaling(temperature, priors, model_priors)
        if priors is not None and self._kind.multilabel:
            raise ValueError("priors are for one true class a row; leave them out with multi-label outputs")
        self.temperature = self._scaling.setting
        self.priors, self.model_priors = self._scaling.priors, self._scaling.model_priors
        self.loss = _losses.resolve(loss, rule)
        self._kind.check_part("rule", rule)
        self._kind.check_part("loss", self.loss)
        if selector is not None and selector.true_risk:
            self._check_true_risk(selector)
        self.views = None if views is None else tuple(views)
        self._view_names = None if views is None else tuple(map(title, views))
        self.split = _shares.check_split(split, self._parts_with_rows())
        self.seed = _checks.integer("seed", seed, 0)
        self.progress = _checks.flag("progress", progress)
        self.check_values = _checks.flag("check_values", check_values)
        self.distributed = _checks.flag("distributed", distributed)
        self.trainer = trainer or SeleTrainer(seed=self.seed, progress=progress)
        self.unpack = unpack
        self._own_record, self._temperature_record = TrainingRecord(), TrainingRecord()
        self._head_start = {} if head is None else starting_weights(head)

        given = {"`classes`": _names.as_names(classes), **_names.of_taxonomies(rule, self.loss)}
        self.classes = next(filter(None, given.values()), None)
        self._model_names = _names.of_model(model)
        self._name_sources = given | {"the model's id2label": self._model_names}
        _names.check_order(self._name_sources)
        self._description = abridged(describe(self))
        # The outputs are checked before a rule sees them, and its sets' risk after.
        needs_more = getattr(rule, "per_row", ()) or getattr(rule, "_loops", False)
        self._rule_needs_no_checks = all(map(is_built_in, rule.modules())) and not needs_more
        self._stale_parts()  # Ties a selector that is already calibrated to the rule as it is now.

    def forward(self, x: Any = None, **per_row: Any) -> Prediction:
        """Predict for the model's input `x`, for `Outputs`, or, with no model, for outputs [B, N].

        Values per row, such as `cost=`, go to the rule and the loss if they declare them. Without `x`, the
        other keywords are the model's, as Hugging Face has them.
        """
        if x is None:
            x = {name: per_row.pop(name) for name in list(per_row) if name not in self._declared()}
            if not x or self.model is None:
                raise TypeError(
                    "give the classifier a batch: the model's input, or with no model its outputs"
                )
        if unknown := sorted(set(per_row) - set(self._declared())):
            raise TypeError(
                f"got {unknown} as values per row, but the rule and loss take {self._declared() or 'none'}"
            )

        def predict() -> Prediction:
            outputs = x if isinstance(x, Outputs) else self._run(x)
            return self._predict(_inputs.checked(self, outputs, per_row))[0]

        if not self.check_values:
            return _watch.unchecked(predict)
        # A solver that loops waits for the device anyway, and must never see NaN.
        return predict() if getattr(self.rule, "_loops", False) else _watch.checked_together(predict)

    def collect(self, loader: Iterable[Any]) -> Outputs:
        """Run the model once over `loader`, and keep its outputs on the CPU.

        A batch is `(x, y, …)`, `x` alone, or a mapping of the model's keyword arguments and `labels`.
        `units` and values per row come from that mapping, or from a mapping in third place.
        """
        return _collect.collect(self._batches(loader))

    def calibrate(self, data: Data) -> Self:
        """Set the thresholds from a loader or `Outputs` that the model never trained on. Nothing is trained.

        A lone conformal rule keeps only a few numbers for each row of a loader. On the data that `fit` saw,
        each threshold gets the same rows as it did then.
        """
        self._require_fitted()
        _learning.learn(
            self, data, [part for part in self._parts_with_rows() if part not in _learning.LEARNED]
        )
        return self

    def fit(self, data: Data) -> Self:
        """Learn the temperature and the head, and set the thresholds, each on its own share of the rows."""
        _learning.learn(self, data, self._parts_with_rows())
        return self

    def with_alpha(self, alpha: float) -> Self:
        """A copy whose conformal rule has another α, from the scores that calibration kept.

        It shares the model. A selector depends on the sets, so it needs `calibrate` again.
        """
        if not isinstance(self.rule, SplitConformal):
            raise TypeError(
                f"the rule {title(self.rule)} keeps no scores; build one, and calibrate it on Outputs"
            )
        self._require_ready()
        other = copy.deepcopy(self, {id(self.model): self.model, id(self.rule): self.rule.with_alpha(alpha)})
        other._description = abridged(describe(other))
        if "thresholds" in other._facts:
            other._facts["thresholds"]["rule"] = _provenance.threshold_of(other.rule)
        return other

    def evaluate(self, data: Data) -> Evaluation:
        """Measure on a loader or `Outputs` of labelled rows, which should be new to every part."""
        self._require_ready()
        return _measuring.measure(self, self._labelled(data, required=True)).evaluation

    def drift(self, data: Data) -> _drift.Drift:
        """Compare the set sizes and acceptance rate of new rows with the calibration's, without labels."""
        self._require_ready()
        old = self._profile()
        return _drift.compare(
            _drift.profile(self._predict(self._labelled(data, required=False))[0]), old, self.summary
        )

    @property
    def summary(self) -> Summary:
        """The rows that each part used, the loss, what is guaranteed, and whether the head was kept."""
        loss = _losses.in_words(self.loss, self._kind.multilabel)
        return summarize(
            self.rule, self._scaling, loss, self.head, self._training(), self.selector, self._stale_parts()
        )

    def train(self, mode: bool = True) -> Self:
        """Every part stays in eval mode: there is nothing here for an outer loop to train."""
        super().train(False)
        self.training = mode
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for child in self.children() if recurse else ():
            child._apply(fn if child is self.model else keeping_dtype(fn))
        return self

    # From the input to a prediction

    @torch.no_grad()
    def _run(self, x: Any, **more: Any) -> Outputs:
        if self.model is None:
            more[self._kind.field] = x
        else:
            more |= _runner.run(self.model, x, self._kind, self.features, self.views)
            more["views"] = self._view_names
        return Outputs(**more, multilabel=self._kind.multilabel)

    def _batches(self, loader: Iterable[Any]) -> Iterator[tuple[Outputs, list[Any]]]:
        names = _names.of_loader(loader)
        _names.check_order(self._name_sources | {"the data set": names})
        shared = self._has_peers()
        for batch, units in _collect.read(
            loader, self._run, self.unpack, self._declared(), self.progress, shared
        ):
            # The data set's names come first: they say what the labels mean.
            batch.classes = _names.first_fitting(
                batch._values.shape[1], names, self.classes, self._model_names
            )
            yield batch, units
        if shared and len(set(_distributed.from_each(lambda: _provenance.weights_of(self.model)))) > 1:
            warnings.warn(
                "the model's weights or statistics differ between the processes, so the outputs are those of "
                "no single model; broadcast its state_dict first",
                stacklevel=2,
            )

    def _parts(self) -> nn.ModuleDict:
        """Every submodule but the model."""
        return nn.ModuleDict({name: part for name, part in self.named_children() if name != "model"})

    def _has_peers(self) -> bool:
        return self.distributed and _distributed.has_peers()

    def _on_device(self, values: Tensor) -> Tensor:
        """Outputs in at least float32, on the model's device if there is one."""
        return _checks.floats(self.outputs, values.to(device_of(self.model)))

    def _logits(self, values: Tensor) -> Tensor:
        """The logits [B, N] after temperature and priors."""
        return self._scaling(self._kind.logits(self._on_device(values)))

    def _probs(self, outputs: Outputs) -> Tensor:
        """The probabilities [B, N] after temperature and priors."""
        if self._kind.field == "probs" and self._scaling.changes_nothing():
            return self._on_device(outputs._values)
        return in_cache(lambda values: self._kind.probs(self._logits(values)), outputs._values)

    def _sets(self, outputs: Outputs) -> tuple[Tensor, Tensor, Tensor]:
        """The probabilities and sets [B, N], and their plug-in risk [B]."""
        probs = self._probs(outputs)
        with without_autocast(probs.device), evaluating(self.rule):
            rule = partial(self.rule, probs, **outputs._values_for(self.rule, probs))
            mask = _watch.unchecked(rule) if self._rule_needs_no_checks else rule()
            mask = _checks.mask(mask, probs, f"the result of the rule {type(self.rule).__name__}")
            per_row = outputs._values_for(self.loss, probs)
            risk = _losses.plug_in_risk(self.loss, self._kind.multilabel, mask, probs, **per_row)
        if (row := _watch.bad_row(risk.isnan)) is not None:
            raise ValueError(
                f"row {row} has a plug-in risk of NaN; mend logits that are NaN or overflow under the "
                "temperature, or a reward that is NaN for its set"
            )
        return probs, mask, risk

    def _evidence(
        self,
        values: Tensor,
        probs: Tensor,
        mask: Tensor,
        risk: Tensor,
        features: Tensor | None = None,
        view_logits: Tensor | None = None,
    ) -> Evidence:
        features = None if features is None else self._on_device(features)
        view_logits = None if view_logits is None else self._scaling(self._on_device(view_logits))
        return Evidence(self._logits(values), probs, mask, risk, features, view_logits)

    def _observed(self, mask: Tensor, probs: Tensor, outputs: Outputs) -> Tensor:
        """Each row's loss [B] at its labels."""
        labels, per_row = self._kind.labels(outputs.labels, probs), outputs._values_for(self.loss, probs)
        with without_autocast(probs.device):
            return _checks.finite("the loss", _losses.observed(self.loss, mask, probs, labels, **per_row))

    def _uncertainty(self, outputs: Outputs, probs: Tensor, mask: Tensor, risk: Tensor) -> Tensor:
        head, training = self.head, self._training()
        if head is None or (training and not training["kept"]):
            return risk
        device = device_of(head) or risk.device

        def uncertainty(values: Tensor, *sets: Tensor, **more: Tensor) -> Tensor:
            evidence = self._evidence(values, *sets, **more).to(device)
            return _checks.uncertainty(head(evidence), values.shape[0]).to(risk.device)

        with without_autocast(device), evaluating(head):
            more = {"features": outputs.features, "view_logits": outputs.view_logits}
            return by_class_rows(uncertainty, outputs._values, probs, mask, risk, **more)

    @torch.no_grad()
    def _predict(self, outputs: Outputs) -> tuple[Prediction, Tensor]:
        """The prediction, and the plug-in risk [B]."""
        self._require_ready()
        _inputs.require_as_calibrated(self, outputs)
        probs, mask, risk = self._sets(outputs)
        uncertainty = self._uncertainty(outputs, probs, mask, risk)
        accepted = ~risk.isnan()  # Only a row that was not checked can be NaN.
        if self.selector is not None:
            accepted = accepted & self.selector(uncertainty)
        known = (self.classes, self._model_names, outputs.classes, self._facts.get("names"))
        classes = _names.first_fitting(mask.shape[1], *known)
        return Prediction(mask, probs, uncertainty, accepted, classes), risk

    # Rows to learn from

    def _parts_with_rows(self) -> list[str]:
        needs_rows = {
            "head": self.head is not None and is_trainable(self.head),
            "rule": hasattr(self.rule, "calibrate"),
            "selector": self.selector is not None and self.selector._needs_rows,
            "temperature": self.temperature == "fit",
        }
        return [part for part, needed in needs_rows.items() if needed]

    def _labelled(self, data: Data, required: bool, sniff: bool = True) -> Outputs:
        outputs = _inputs.checked(self, data if isinstance(data, Outputs) else self.collect(data), {}, sniff)
        _checks.some_rows("data", len(outputs))
        if required and outputs.labels is None:
            raise ValueError(
                "data has no labels; give batches (x, y), mappings with 'labels', or Outputs(labels=…)"
            )
        return outputs

    # What must hold before a prediction

    def _check_true_risk(self, selector: Selector) -> None:
        ranks_only = isinstance(self.head, Head) and not isinstance(self.head, PlugIn)
        if ranks_only or (self.head is not None and is_trainable(self.head)):
            raise ValueError(
                "true_risk=True needs an uncertainty in the units of the loss, but a head only ranks the "
                "rows; leave out one of them"
            )
        if not selector._needs_rows and isinstance(self.loss, str | TopK):
            selector._warn_if_never_worth_it(1)

    def _declared(self) -> list[str]:
        return sorted({name for part in (self.rule, self.loss) for name in getattr(part, "per_row", ())})

    def _record(self) -> TrainingRecord:
        """A `Head` keeps its own record. For any other module, the classifier does."""
        return self.head._record if isinstance(self.head, Head) else self._own_record

    def _training(self) -> dict[str, Any] | None:
        """The facts of the head's training: empty if it is due, and None if there is nothing to train."""
        facts = self._record()._facts
        return facts if facts or "head" in self._parts_with_rows() else None

    def _upstream(self) -> dict[str, Any]:
        """The settings, with the temperature that is in use."""
        return self._description | {"temperature": self._scaling.temperature}

    def _thresholds(self) -> list[str | None]:
        return [_provenance.threshold_of(self.rule), _provenance.threshold_of(self.selector)]

    def _profile(self) -> dict[str, Any]:
        """The set sizes and acceptances of the calibration rows."""
        if self._facts.get("profile", {}).get("under") != self._thresholds():
            raise NotCalibratedError(
                "the set sizes of the calibration rows are not known for these thresholds; call calibrate on "
                "the classifier"
            )
        return self._facts["profile"]

    def _stale_parts(self) -> dict[str, str]:
        """For each part whose threshold no longer fits, why."""
        stale, own = {}, self._facts.get("thresholds", {})
        if "selector" in self._parts_with_rows() and _provenance.is_outdated(
            self.selector, self.rule, (self._training() or {}).get("digest")
        ):
            stale["selector"] = "the rule's threshold or the head has changed since it was set"
        for name in ("rule", "selector"):
            if _provenance.is_foreign(name, getattr(self, name), self._upstream(), own.get(name)):
                stale[name] = f"another classifier set it, and each needs a {name} of its own"
        return stale

    def _require_fitted(self) -> None:
        self._scaling.require_temperature()
        if self._training() == {}:
            raise NotCalibratedError(
                "the head is not trained; call fit, which trains it and then calibrates. For a head that was "
                "trained elsewhere, call head.requires_grad_(False)"
            )

    def _require_ready(self) -> None:
        self._require_fitted()
        for name, reason in self._stale_parts().items():
            raise NotCalibratedError(
                f"the {name}'s threshold is out of date: {reason}; call calibrate on the classifier again"
            )
