"""A stage that combines the model's logits with classifiers fitted on labelled rows, called experts."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from torchsets._core import checks
from torchsets._core.arithmetic import to_float64
from torchsets._core.chunks import by_class_rows, by_rows
from torchsets._core.devices import cast_to, on_device_of, unfitted
from torchsets._core.draws import shuffled
from torchsets._parts.fitted import Facts, Fitted
from torchsets.stages._stage import (
    FOLDS,
    UNCHANGED,
    Examples,
    Learned,
    better_weights,
    centred,
    is_masked,
    known_classes,
    redistributed,
)

TERMS = 3

_SHRINKAGE = 0.1
_WIDEST, _KERNEL_WIDTH = 2048, 256
_SHARPNESS = 8
_CHUNK = 4096


class Scaler(Fitted[Facts]):
    """Makes vectors [B, D] comparable: standardised, of at most 2048 entries, and just short of length 1.

    Features are first brought to their signed square root, which keeps a few large ones from deciding.
    """

    _sized_by_data = True
    center: Tensor
    scale: Tensor

    def __init__(self, is_features: bool) -> None:
        super().__init__()
        self.is_features = is_features
        self.register_buffer("center", unfitted())
        self.register_buffer("scale", unfitted())

    def fit(self, x: Tensor) -> None:
        spread, center = torch.std_mean(self._rooted(x.float()), 0, correction=0)
        typical = spread.square().mean().sqrt().clamp(min=1e-20)
        self.center = center * self.is_features
        self.scale = 1 / (spread + 0.01 * typical if self.is_features else typical.expand_as(spread))
        if len(center) > _WIDEST:  # With random signs, sums of columns keep distances about as they are.
            generator = torch.Generator().manual_seed(0)
            signs = torch.randint(2, center.shape, generator=generator, device="cpu") * 2 - 1
            self.scale = self.scale * signs.to(center)

    def forward(self, x: Tensor) -> Tensor:
        x = (self._rooted(x) - cast_to(self.center, x)) * cast_to(self.scale, x)
        if x.shape[1] > _WIDEST:
            x = F.pad(x, (0, -x.shape[1] % _WIDEST)).unflatten(1, (-1, _WIDEST)).sum(1)
        return _on_sphere(x)[:, :-1]

    def _rooted(self, x: Tensor) -> Tensor:
        return x.sign() * x.abs().sqrt() if self.is_features else x


class Expert(Fitted[Facts]):
    """Three scores for each class, in the space where the covariance within the classes is the identity.

    The first is linear discriminant analysis, with that covariance shrunk by 0.1 towards a multiple of the
    identity. The others are log mean exp(β·cosine) over the class's remembered rows, for β = 8 and 24, in
    the 256 directions in which the classes differ most.

    Attributes:
        center: [D].
        weight, bias: [D, N] and [N], of the discriminants.
        projection: [D, W].
        points, labels: [M, W + 1] of length 1, and [M].
        counts: [N], of `labels`, and at least 1.
    """

    _sized_by_data = True
    center: Tensor
    weight: Tensor
    bias: Tensor
    projection: Tensor
    points: Tensor
    labels: Tensor
    counts: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ("center", "weight", "bias", "projection", "points", "labels", "counts"):
            self.register_buffer(name, unfitted())

    def fit(self, x: Tensor, labels: Tensor, rows: Tensor, classes: int, memory: int) -> None:
        """Fit on some `rows` of the scaled vectors `x` [n, D], and remember up to `memory` of them."""
        sums, products = x.new_zeros(classes, x.shape[1]), x.new_zeros(x.shape[1], x.shape[1])
        self.center = sum(x[part].sum(0) for part in rows.split(_CHUNK)) / x.new_tensor(len(rows))
        for part in rows.split(_CHUNK):
            chunk = x[part] - self.center
            sums.index_add_(0, labels[part], chunk)
            products.addmm_(chunk.T, chunk)
        means = sums / labels[rows].bincount(minlength=classes).clamp(min=1)[:, None]
        between = means.T @ sums / len(rows)
        within = products / len(rows) - between
        level = (_SHRINKAGE * within.trace() + 1e-3 * between.trace()) / len(within) + 1e-12
        identity = torch.eye(len(within), device="cpu").to(x)
        root = torch.linalg.cholesky((1 - _SHRINKAGE) * within + level * identity)
        whiten = torch.linalg.solve_triangular(root, identity, upper=False).T
        means = means @ whiten
        self.weight, self.bias = whiten @ means.T, -means.square().sum(1) / 2
        if len(whiten) > _KERNEL_WIDTH:
            whiten = whiten @ torch.linalg.eigh(whiten.T @ products @ whiten)[1][:, -_KERNEL_WIDTH:]
        self.projection = whiten.contiguous()
        kept = rows[_rank_in_class(labels[rows]).argsort(stable=True)[:memory]]
        self.points = torch.cat([_on_sphere((x[part] - self.center) @ whiten) for part in kept.split(_CHUNK)])
        self.labels, self.counts = labels[kept], labels[kept].bincount(minlength=classes).clamp(min=1)

    def forward(self, x: Tensor) -> Tensor:
        """The three scores, [B, N, 3], in the dtype of the scaled vectors `x` [B, D]."""
        x = x - cast_to(self.center, x)
        terms = [x @ cast_to(self.weight, x) + cast_to(self.bias, x)]
        cosines = cast_to(self.points, x) @ _on_sphere(x @ cast_to(self.projection, x)).T
        soft = ((cosines - 1) * _SHARPNESS).exp()
        labels = on_device_of(self.labels, x)[:, None].expand_as(soft)
        for kernel in (soft, soft * soft * soft):
            sums = x.new_zeros(self.counts.shape[0], x.shape[0]).scatter_add(0, labels, kernel)
            terms.append((sums.T / cast_to(self.counts, x) + 1e-24).log())
        return torch.stack(terms, 2)


def _on_sphere(x: Tensor) -> Tensor:
    """Append a constant entry and scale to length 1, so that the original length can still be told."""
    x = torch.cat([x, torch.full_like(x[:, :1], 2)], 1)
    return x / x.square().sum(1, keepdim=True).sqrt()


def _rank_in_class(labels: Tensor) -> Tensor:
    """How many earlier rows have the same label, [n]. A full memory drops rows of the largest classes."""
    ranked, order = labels.sort(stable=True)
    ranks = torch.arange(len(labels), device=labels.device) - torch.searchsorted(ranked, ranked)
    return torch.empty_like(ranks).scatter(0, order, ranks)


class Panel(Fitted[Facts]):
    """An expert on the logits, maybe one on the features, and the frequencies of the classes.

    Attributes:
        known: [N], the classes that had enough rows.
        log_frequencies: [N].
    """

    _sized_by_data = True
    known: Tensor
    log_frequencies: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.logit_scaler, self.feature_scaler = Scaler(is_features=False), Scaler(is_features=True)
        self.of_logits, self.of_features = Expert(), Expert()
        self.register_buffer("known", unfitted(torch.bool))
        self.register_buffer("log_frequencies", unfitted())

    @property
    def width(self) -> int:
        """How many features a row must have, or 0."""
        return self.feature_scaler.center.shape[0]

    @property
    def terms(self) -> int:
        return 1 + TERMS * (1 + bool(self.width))

    def forward(self, logits: Tensor, features: Tensor | None) -> Tensor:
        """Scores [B, N, terms]."""
        terms = [cast_to(self.log_frequencies, logits).expand_as(logits)[:, :, None]]
        terms.append(self.of_logits(self.logit_scaler(centred(logits))))
        if features is not None:
            terms.append(self.of_features(self.feature_scaler(features.flatten(1))))
        return torch.cat(terms, 2)


def panel_maker(rows: Examples, sample: Examples, memory: int) -> Callable[[Tensor], Panel]:
    """Return a function that fits a panel on the `rows` in a mask [n]. The scalers come from `sample`."""
    classes, scaled = rows.logits.shape[1], Panel()
    scaled.logit_scaler.fit(centred(sample.logits))
    vectors = [by_class_rows(lambda z: scaled.logit_scaler(centred(z.float())), rows.logits)]
    if rows.features is not None and sample.features is not None:
        scaled.feature_scaler.fit(sample.features)
        vectors.append(by_class_rows(lambda x: scaled.feature_scaler(x.float()), rows.features))

    def fitted_on(mask: Tensor) -> Panel:
        panel, labels = Panel(), rows.labels[mask]
        panel.logit_scaler, panel.feature_scaler = scaled.logit_scaler, scaled.feature_scaler
        for expert, x in zip((panel.of_logits, panel.of_features), vectors, strict=False):
            expert.fit(x, rows.labels, mask.nonzero()[:, 0], classes, memory)
        remembered = panel.of_logits.labels.bincount(minlength=classes) > 0
        panel.known = known_classes(labels, classes) & remembered
        panel.log_frequencies = _log_frequencies(labels.bincount(minlength=classes).float(), panel.known)
        return panel

    return fitted_on


def _log_frequencies(counts: Tensor, known: Tensor) -> Tensor:
    """Log frequencies [N], shrunk towards equal as far as chance explains the spread of the `counts`."""
    if known.sum() < 2 or (excess := counts[known].var() / counts[known].mean() - 1) <= 0:
        return torch.zeros_like(counts)
    return (counts * excess / counts[known].mean()).log1p()


_OWN_TERMS = 3
_ENTRIES, _FEWEST_TO_WEIGH = 2**22, 1000
"""The few weights are fitted on a sample of the rows: about this many logits, and at least 1000 rows."""


class Stacked(Learned):
    """Combines the model's logits with what similar labelled rows say of each class.

    The result is softmax(Σ_k w_k·score_k). The scores are the logits in three scalings, the frequency of each
    class, the logits of each view, and the scores of the experts. The experts are linear discriminants and
    kernel votes of the labelled rows, by their logits and by any features. The weights w minimise the
    cross-entropy of scores that are cross-fitted in five folds.

    If the other scores gain too little, the stage only rescales the logits. If that gains too little too, or
    there are fewer than 100 rows, it changes nothing. The experts skip a class with fewer than 3 rows.

    Args:
        memory: the most rows to keep for the votes, as up to 257 numbers each. With 0 there are no experts.

    Examples:
        >>> logits, features = torch.randn(1000, 4), torch.randn(1000, 4)
        >>> rows = ts.Outputs(logits=logits, features=features, labels=(logits + features).argmax(1))
        >>> classifier = ts.SetClassifier(None, ts.rewards.TopK(1), stages=[ts.stages.Stacked()])
        >>> found = classifier.fit(rows).evaluate(rows)
        >>> found.nll < found.model_nll / 2
        True
    """

    _settings = ("memory",)
    own_weights: Tensor  # Each of the two stays empty if fitting it gained too little.
    weights: Tensor

    def __init__(self, memory: int = 20000) -> None:
        super().__init__()
        self.memory = checks.integer("memory", memory, 0)
        self._forget()

    def _forget(self) -> None:
        self.own_weights, self.weights, self.panel = unfitted(), unfitted(), Panel()

    def _learn(self, rows: Examples, cross_fit: bool) -> tuple[str, Tensor | None]:
        classes, folds = rows.logits.shape[1], rows.folds()
        some = shuffled(len(rows), 1).to(folds.device)
        some = some[: max(_FEWEST_TO_WEIGH, _ENTRIES // classes)]
        sample, gain, learned = rows[some], 0.0, "It only rescales the logits"
        own = sample.logits.float().masked_fill(is_masked(sample.logits), -math.inf)
        if found := better_weights(_own_terms(own), sample.labels, own, sample.independent):
            self.own_weights, gain = found

        if self.memory and known_classes(rows.labels, classes).sum() > 1:
            fitted_on = panel_maker(rows, sample, self.memory)
            panels = [fitted_on(folds != fold) for fold in range(FOLDS)]
            terms = _by_fold(_terms, panels, folds[some], sample)
            known = torch.stack([panel.known for panel in panels])[folds[some]]
            baseline = self._rescaled(own).masked_fill(~known, -math.inf)
            if found := better_weights(terms, sample.labels, baseline, sample.independent):
                self.weights, gain, self.panel = found[0], gain + found[1], fitted_on(folds >= 0)
                read = {"logits": True, "features": self.panel.width, "views": self._views()}
                learned = f"It weighs experts on the {' and the '.join(name for name in read if read[name])}"
        if not gain:
            return f"Nothing was clearly better, {UNCHANGED}", None
        words = f"{learned}, which lowered the cross-entropy by {gain:.3g}."
        if not cross_fit:
            return words, None
        if len(self.weights):
            return words, _by_fold(self._mixed, panels, folds, rows)
        return words, self._improved(rows.logits, None, None)

    def _improved(self, logits: Tensor, features: Tensor | None, view_logits: Tensor | None) -> Tensor:
        # A matrix product's order depends on the batch. In float64, that is lost in the last rounding.
        if not self.weights.shape[0]:
            if not self.own_weights.shape[0]:
                return logits
            return by_class_rows(lambda z: self._rescaled(to_float64(z)).to(z), logits)
        width, views = self.panel.width, self._views()
        if width not in (0, found := 0 if features is None else features.flatten(1).shape[1]):
            raise ValueError(
                f"Stacked was fitted on {width} features a row, got {found}; give the same features, as with "
                "Outputs(logits=…, features=…)"
            )
        if views not in (0, found := 0 if view_logits is None else view_logits.shape[1]):
            raise ValueError(f"Stacked was fitted on {views} views, got {found}; give the same views")
        given = logits, features if width else None, view_logits if views else None
        return _in_chunks(self._mixed, self.panel, to_float64, *given)

    def _views(self) -> int:
        return self.weights.shape[0] - _OWN_TERMS - self.panel.terms

    def _rescaled(self, logits: Tensor) -> Tensor:
        """Log-probabilities [B, N] from the model's logits alone."""
        weights = self.own_weights
        scores = _own_terms(logits) @ cast_to(weights, logits) if weights.shape[0] else logits
        return scores.masked_fill(is_masked(logits), -math.inf).log_softmax(1)

    def _mixed(self, panel: Panel, logits: Tensor, features: Tensor | None, views: Tensor | None) -> Tensor:
        scores = _terms(panel, logits, features, views) @ cast_to(self.weights, logits)
        return redistributed(self._rescaled(logits), scores, on_device_of(panel.known, logits))


def _terms(panel: Panel, logits: Tensor, features: Tensor | None, views: Tensor | None) -> Tensor:
    """All the scores that the weights multiply, [B, N, E]."""
    terms = [_own_terms(logits), panel(logits, features)]
    return torch.cat(terms if views is None else [*terms, centred(views).transpose(1, 2)], 2)


def _own_terms(logits: Tensor) -> Tensor:
    """The logits in three forms, [B, N, 3]: centred, scaled to a spread of 1, and with a flatter tail."""
    z = centred(logits)
    length = (z.square().mean(1, keepdim=True) + 1e-12).sqrt()
    return torch.stack([z, z / length, -(1 - z.log_softmax(1)).log()], 2)


def _by_fold(fn: Callable[..., Tensor], panels: list[Panel], folds: Tensor, rows: Examples) -> Tensor:
    """`fn` of each row, in float32, with the panel that did not see its fold."""
    for fold, panel in enumerate(panels):
        own = rows[folds == fold]
        part = _in_chunks(fn, panel, Tensor.float, own.logits.float(), own.features, own.view_logits)
        if fold == 0:
            result = part.new_empty(len(rows), *part.shape[1:])
        result[folds == fold] = part
    return result


def _in_chunks(
    fn: Callable[..., Tensor],
    panel: Panel,
    cast: Callable[[Tensor], Tensor],
    logits: Tensor,
    *more: Tensor | None,
) -> Tensor:
    """`fn(panel, logits, *more)` after `cast`, with a result in the dtype of the logits."""
    given = [x for x in (logits, *more) if x is not None]

    def on_chunk(*chunk: Tensor) -> Tensor:
        parts = [cast(x) for x in chunk]
        return fn(panel, *(None if x is None else parts.pop(0) for x in (logits, *more))).to(logits.dtype)

    size = 128 * panel.of_logits.points.shape[0] + 256 * sum(math.prod(x.shape[1:]) for x in given)
    return by_rows(on_chunk, size, *given)
