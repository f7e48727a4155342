"""A weighted sum of experts."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchsets._core import checks
from torchsets._core.arithmetic import to_float64
from torchsets._core.chunks import by_class_rows, by_rows
from torchsets._core.devices import cast_to, on_device_of, unfitted
from torchsets._core.draws import shuffled
from torchsets.stages._examples import FOLDS, Examples, centred, is_masked, known_classes, redistributed
from torchsets.stages._learned import UNCHANGED, Learned
from torchsets.stages._panel import Panel, panel_maker
from torchsets.stages._weights import better_weights

_OWN_TERMS = 3
_ENTRIES, _FEWEST_TO_WEIGH = 2**22, 1000
"""So few weights need no more rows than hold this many logits."""


class Stacked(Learned):
    """softmax(Σ_k w_k·score_k): the model's own logits, and what similar labelled rows say of each class.

    The scores are the logits in three scalings; linear discriminants and kernel votes of the labelled rows,
    by their logits and by any features; the frequency of each class; and the logits of each view. The
    weights w have the least cross-entropy on scores that are cross-fitted in five folds.

    Where the other scores gain too little, it only rescales the logits, and where that gains too little, or
    with fewer than 100 rows, it changes nothing. The experts leave a class with fewer than 3 rows alone.

    Args:
        memory: the most rows to keep for the votes, as up to 257 numbers each. 0 does without the experts.

    Examples:
        >>> logits, features = torch.randn(1000, 4), torch.randn(1000, 4)
        >>> rows = ts.Outputs(logits=logits, features=features, labels=(logits + features).argmax(1))
        >>> classifier = ts.SetClassifier(None, ts.rewards.TopK(1), stages=[ts.stages.Stacked()])
        >>> found = classifier.fit(rows).evaluate(rows)
        >>> found.nll < found.model_nll / 2
        True
    """

    _settings = ("memory",)
    own_weights: Tensor  # Each of the two is empty where it gained too little.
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
            rival = self._rescaled(own).masked_fill(~known, -math.inf)
            if found := better_weights(terms, sample.labels, rival, sample.independent):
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
        scores = (
            _own_terms(logits) @ cast_to(self.own_weights, logits) if self.own_weights.shape[0] else logits
        )
        return scores.masked_fill(is_masked(logits), -math.inf).log_softmax(1)

    def _mixed(self, panel: Panel, logits: Tensor, features: Tensor | None, views: Tensor | None) -> Tensor:
        scores = _terms(panel, logits, features, views) @ cast_to(self.weights, logits)
        return redistributed(self._rescaled(logits), scores, on_device_of(panel.known, logits))


def _terms(panel: Panel, logits: Tensor, features: Tensor | None, views: Tensor | None) -> Tensor:
    """[B, N, E], all that the weights multiply."""
    terms = [_own_terms(logits), panel(logits, features)]
    return torch.cat(terms if views is None else [*terms, centred(views).transpose(1, 2)], 2)


def _own_terms(logits: Tensor) -> Tensor:
    """[B, N, 3]: the logits; those of length 1, which is a temperature for each row; and a flatter tail."""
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
