"""Heads of few weights: one on cross-fitted inputs, and the linear ones of Franc and Průša (2019)."""

import math
from abc import abstractmethod

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torchsets._core import checks
from torchsets._core.arithmetic import group_sums, to_float64, top_class
from torchsets._core.chunks import by_class_rows, by_rows
from torchsets._core.devices import cast_to, unfitted
from torchsets._core.errors import NotCalibratedError
from torchsets._core.modules import without_autocast
from torchsets.metrics import aurc
from torchsets.selection._head import (
    LOG_FLOOR,
    Encoded,
    Evidence,
    Head,
    HeadFacts,
    Targets,
    finite_logits,
    inverse_spread,
    log_risk,
    vectors,
)
from torchsets.stages import Stacked as Experts
from torchsets.stages._stage import FOLDS, Examples, centred, cross_fitted

_GAIN = 3
_RIDGES = (0.1, 1.0, 10.0)
_WIDEST = 4096


class Stacked(Head):
    """The uncertainty is a weighted sum of about a dozen standardised inputs, for any rule and loss.

    The inputs are the plug-in risk; the odds against the top class and against the set, by the experts of
    `stages.Stacked`; the gap between the top two logits, and the top one over three norms; and a ridge
    regression of the loss on the top class and any features. A training row's inputs come from experts and
    a regression that never saw it. Training starts from the one input that ranks the rows best.

    Args:
        memory: as for `stages.Stacked`. With 0 there are no experts, which suits a head after that stage.
        sets: whether it reads the sets. With False, it serves loss="top1" whatever the rule.

    Examples:
        >>> logits, features = 3 * torch.randn(1000, 3), torch.randn(1000, 2)
        >>> labels = torch.where(features[:, 0] > 1, torch.randint(3, (1000,)), logits.argmax(1))
        >>> classifier = ts.SetClassifier(None, ts.rewards.TopK(1), head=ts.heads.Stacked())
        >>> classifier.fit(ts.Outputs(logits=logits, features=features, labels=labels)).summary.head_kept
        True
    """

    _settings = ("memory", "sets")
    _sized_by_data = True
    center: Tensor
    scale: Tensor
    class_effects: Tensor  # This one, [N], and the next, [D], are the coefficients of the regression.
    feature_effects: Tensor

    def __init__(self, memory: int = 20000, sets: bool = True) -> None:
        super().__init__()
        self.experts = Experts(memory)
        self.memory, self.sets = self.experts.memory, checks.flag("sets", sets)
        for name in ("center", "scale", "class_effects", "feature_effects"):
            self.register_buffer(name, unfitted())
        self.weight = nn.Parameter(unfitted())

    def forward(self, evidence: Evidence) -> Tensor:
        if self._facts is None:
            return log_risk(evidence)
        with without_autocast(evidence.risk.device):
            x = evidence.inputs if isinstance(evidence, Encoded) else self._encode(evidence)
            # In float64, the order of the sum is lost in the last rounding, so equal rows stay tied.
            x = x if self.training else to_float64(x)
            return (_GAIN * ((x - self.center) * self.scale) @ self.weight.to(x)).float()

    def _add_cross_fitted(self, evidence: Evidence, targets: Targets) -> Evidence:
        inputs, none = self._cross_fitted(evidence, targets), evidence.risk.new_empty(len(evidence), 0)
        # The trainer copies its rows for each fold, and training reads nothing but the inputs.
        return Encoded.of(Evidence(none, none, none, evidence.risk) if self._is_plain() else evidence, inputs)

    def _prepare_fold(self, evidence: Evidence, targets: Targets) -> Evidence:
        assert isinstance(evidence, Encoded)
        inputs, losses = evidence.inputs[targets.held_out :], targets.losses[targets.held_out :]
        spread, self.center = torch.std_mean(inputs, 0, correction=0)
        self.scale = inverse_spread(spread, self.center)
        self.weight = nn.Parameter(F.one_hot(_best_column(inputs, losses), inputs.shape[1]).to(inputs) / 2)
        return evidence

    def _cross_fitted(self, evidence: Evidence, targets: Targets) -> Tensor:
        features = None if evidence.features is None else evidence.features.flatten(1).float()
        self._facts = HeadFacts(features=0 if features is None else features.shape[1])
        self.experts, logits = Experts(self.memory), evidence.logits
        top = evidence.probs.argmax(1)
        labels = top if targets.labels is None else targets.labels
        rows = Examples(logits, labels, features, evidence.view_logits, targets.units)
        if targets.labels is not None and self.memory:
            logits = cross_fitted(self.experts, rows)
        inputs = by_class_rows(self._statistics, logits, evidence.logits, evidence.mask, log_risk(evidence))
        if features is None or features.shape[1] > _WIDEST:
            features = logits.new_empty(len(top), 0).float()
        residuals = _unexplained(inputs[:, _best_column(inputs, targets.losses)], targets.losses)
        self.class_effects, self.feature_effects, effects = _regression(
            residuals, top, features, rows.folds(), logits.shape[1]
        )
        return torch.column_stack([inputs, effects])

    def _encode(self, evidence: Evidence) -> Tensor:
        checks.same_classes(evidence.probs.shape[1], len(self.class_effects), "the head's training data")
        width = self._facts.features if self._facts else 0
        features, logits = vectors(evidence, width) if width else None, evidence.logits
        if self.experts._facts:
            logits = self.experts(logits, features, evidence.view_logits)
        effects = to_float64(self.class_effects)[evidence.probs.argmax(1)]
        if features is not None and self.feature_effects.shape[0]:
            effects = effects + to_float64(features) @ cast_to(self.feature_effects, effects)
        inputs = by_class_rows(self._statistics, logits, evidence.logits, evidence.mask, log_risk(evidence))
        return torch.column_stack([inputs, effects.float()])

    def _statistics(self, improved: Tensor, logits: Tensor, mask: Tensor, risk: Tensor) -> Tensor:
        """[B, S], from the experts' logits and the model's [B, N], the sets, and the log plug-in risk [B]."""
        improved, z = (finite_logits(to_float64(x)) for x in (improved, logits))
        columns = [risk.clamp(min=2 * LOG_FLOOR)]
        for inside in [top_class(logits), mask][: 1 + self.sets]:
            for x in [improved, z][: 1 + bool(self.memory)]:
                odds = x.masked_fill(inside, -1e30).logsumexp(1) - x.masked_fill(~inside, -1e30).logsumexp(1)
                # SELE ranks best on the scale of probabilities, and the surest rows differ only in the odds.
                columns += [odds.clamp(2 * LOG_FLOOR, -2 * LOG_FLOOR), odds.sigmoid()]
        z = centred(z)
        top, second = z.topk(2).values.unbind(1)
        norms = [(z.square().sum(1) + 1e-12).sqrt(), (z.square().square().sum(1) + 1e-24) ** 0.25]
        columns += [second - top, -top, *(-top / norm for norm in norms)]
        return torch.column_stack([column.float() for column in columns])


def _best_column(inputs: Tensor, losses: Tensor) -> Tensor:
    """The column of `inputs` [n, S] with the least AURC, and the first of them if several tie."""
    return torch.stack([aurc(column, losses) for column in inputs.T]).argmin()


def _unexplained(uncertainty: Tensor, losses: Tensor) -> Tensor:
    """The losses [n], less the mean of those whose uncertainty is in the same twentieth."""
    edges = uncertainty.sort().values[:: math.ceil(len(losses) / 20)]
    bins, losses = torch.bucketize(uncertainty.contiguous(), edges.contiguous()), losses.float()
    counts = bins.bincount()
    return losses - (group_sums(losses, bins, len(counts)) / counts)[bins].float()


def _regression(
    y: Tensor, top: Tensor, x: Tensor, folds: Tensor, classes: int
) -> tuple[Tensor, Tensor, Tensor]:
    """y [n] ≈ a[top] + x·b: the effects a [N] and b [D], and each row's prediction [n] from the other folds.

    The classes come first, drawn towards 0 as if each had 30 more rows. The features explain what is left.
    """

    def of_classes(rows: Tensor) -> Tensor:
        sums = group_sums(y[rows].float(), top[rows], classes)
        return sums / (top[rows].bincount(minlength=classes) + 30)

    each = [folds == fold for fold in range(FOLDS)]
    by_class = torch.stack([of_classes(~own) for own in each])[folds, top]
    effects, rest = of_classes(folds >= 0), y - by_class
    if not x.shape[1]:
        return effects, x.new_empty(0), by_class
    spread, center = torch.std_mean(x, 0, correction=0)
    scale = inverse_spread(spread, center)
    parts = ((x[own].sub_(center).mul_(scale), rest[own]) for own in each)
    grams, moments = (torch.stack(sums) for sums in zip(*((z.T @ z, z.T @ r) for z, r in parts), strict=True))

    def solved(ridge: float, gram: Tensor, moment: Tensor) -> Tensor:
        identity = torch.eye(len(gram), device=gram.device)
        return scale * torch.linalg.solve(gram + ridge * len(x) * identity.to(gram), moment)

    def predicted(ridge: float) -> Tensor:
        without_fold = zip(grams.sum(0) - grams, moments.sum(0) - moments, strict=True)
        b = torch.stack([solved(ridge, gram, moment) for gram, moment in without_fold])
        return (x @ b.T - b @ center).gather(1, folds[:, None])[:, 0]

    found = {ridge: predicted(ridge) for ridge in _RIDGES}
    ridge = min(found, key=lambda ridge: float((rest - found[ridge]).square().sum()))
    b = solved(ridge, grams.sum(0), moments.sum(0))
    return effects - center @ b, b, by_class + found[ridge]


_MAX_WEIGHTS = 2**22
_PER_CLASS_GAIN = 10


class _PerClass(Head):
    _sized_by_data = True
    center: Tensor  # [N, D], for each predicted class.
    scale: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("center", unfitted())
        self.register_buffer("scale", unfitted())
        self.weight = nn.Parameter(unfitted())
        self.bias = nn.Parameter(unfitted())

    @abstractmethod
    def _terms(self, width: int) -> int:
        """How many columns ψ makes of `width`."""

    @abstractmethod
    def _feature_map(self, x: Tensor) -> Tensor:
        """ψ(x), [B, terms], of [B, D]."""

    def prepare(self, evidence: Evidence, generator: torch.Generator) -> None:
        x, predicted, classes = vectors(evidence, None).float(), _predicted(evidence), evidence.probs.shape[1]
        if (count := classes * self._terms(x.shape[1])) > _MAX_WEIGHTS:
            raise ValueError(
                f"{type(self).__name__} would have {count} weights for {classes} classes and {x.shape[1]} "
                f"features, above the limit of {_MAX_WEIGHTS}; give fewer features, or use Residual"
            )
        # Centring within each class does not change what the head can express, but it speeds up training.
        sums = x.new_zeros(classes, x.shape[1]).index_add(0, predicted, x)
        self.center = (sums + x.mean(0)) / (predicted.bincount(minlength=classes)[:, None] + 1)
        self.scale = inverse_spread((x - self.center[predicted]).square().mean(0).sqrt(), x.mean(0))
        self.weight = nn.Parameter(x.new_zeros(classes, self._terms(x.shape[1])))
        self.bias = nn.Parameter(x.new_zeros(classes))
        self._facts = HeadFacts(features=0 if evidence.features is None else x.shape[1])

    def forward(self, evidence: Evidence) -> Tensor:
        if self._facts is None:
            raise NotCalibratedError(f"{type(self).__name__} is not trained; call fit on the classifier")
        checks.same_classes(evidence.probs.shape[1], len(self.bias), "the head's training data")

        def uncertainty(x: Tensor, predicted: Tensor) -> Tensor:
            terms = self._feature_map((to_float64(x) - self.center[predicted]) * self.scale)
            linear = (terms * self.weight[predicted]).sum(1) / terms.shape[1] ** 0.5 + self.bias[predicted]
            # With these factors, the trainer's one learning rate suits both few terms and many.
            return (_PER_CLASS_GAIN * linear).float()

        x = vectors(evidence, self._facts.features)
        return by_rows(uncertainty, 48 * self.weight.shape[1], x, _predicted(evidence))


class Linear(_PerClass):
    """The uncertainty is xᵀu_h + v_h, where x is the features, or the logits if there are none.

    Each predicted class h, which is the set's most probable class, has its own weights u and bias v. Training
    starts from zero, so this head suits few features and many rows.

    Examples:
        >>> logits, features, labels = torch.randn(200, 3), torch.randn(200, 2), torch.randint(3, (200,))
        >>> classifier = ts.SetClassifier(None, ts.rewards.TopK(1), head=ts.heads.Linear())
        >>> classifier.fit(ts.Outputs(logits=logits, features=features, labels=labels)).summary.rows
        {'head': 200}
    """

    def _terms(self, width: int) -> int:
        return width

    def _feature_map(self, x: Tensor) -> Tensor:
        return x


class Quadratic(_PerClass):
    """Like `Linear`, but on x together with all products of two of its entries.

    Examples:
        >>> logits, features, labels = torch.randn(200, 3), torch.randn(200, 2), torch.randint(3, (200,))
        >>> classifier = ts.SetClassifier(None, ts.rewards.TopK(1), head=ts.heads.Quadratic())
        >>> classifier.fit(ts.Outputs(logits=logits, features=features, labels=labels)).summary.rows
        {'head': 200}
    """

    def _terms(self, width: int) -> int:
        return width * (width + 3) // 2

    def _feature_map(self, x: Tensor) -> Tensor:
        left, right = torch.triu_indices(x.shape[1], x.shape[1], device=x.device)
        return torch.cat([x, x[:, left] * x[:, right]], 1)


def _predicted(evidence: Evidence) -> Tensor:
    """The most probable class of each set, [B], or of all classes where the set is empty."""
    return evidence.probs.masked_fill(~evidence.mask & evidence.mask.any(1, keepdim=True), -1).argmax(1)
