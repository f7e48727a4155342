"""The contract of a stage, and what the built-in stages share."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torchsets._core import checks
from torchsets._core.arithmetic import at_labels
from torchsets._core.draws import shuffled
from torchsets._core.errors import NotCalibratedError
from torchsets._core.grouping import as_units, number_units
from torchsets._core.modules import all_or_nothing, training, without_autocast
from torchsets._parts.fitted import Facts, Fitted
from torchsets._parts.record import Order, TrainingRecord, sketches


@dataclass(frozen=True, kw_only=True)
class StageFacts(Facts):
    """What a fitted stage records.

    `words` is a sentence for the summary that says what the stage learned from its `rows`. `numbers` holds
    the plain numbers that a user's own `fit` assigned to attributes.
    """

    rows: int
    classes: int
    words: str = ""
    numbers: dict[str, float] | None = None


class Stage(Fitted[StageFacts], ABC):
    """A step from logits to better logits. A subclass defines `forward`, and `fit` if it learns from labels.

    If either method has an argument named `view_logits`, it also gets the logits of each view, [B, V, N] or
    None. In the same way, `fit` may take `units`. The tensors and numbers that `fit` assigns to attributes
    are saved with the predictor.

    Examples:
        >>> class Centered(ts.stages.Stage):
        ...     def fit(self, logits, labels, features):
        ...         self.mean = logits.mean(0)
        ...     def forward(self, logits, features):
        ...         return logits - self.mean
        >>> rows = ts.Outputs(logits=[[5.0, 0.0], [3.0, 0.0]], labels=[0, 1])
        >>> ts.SetClassifier(None, ts.rewards.TopK(1), stages=[Centered()]).fit(rows)(rows).sets()
        [[0], [1]]
    """

    _namespace = "stages."
    _facts_type = StageFacts
    _sized_by_data = True

    def __init__(self) -> None:
        super().__init__()
        self._record = TrainingRecord()

    @abstractmethod
    def forward(self, logits: Tensor, features: Tensor | None) -> Tensor:
        """Return new logits [B, N] from `logits` [B, N] and `features` [B, D], which may be None.

        The result for one row must not depend on the other rows.
        """

    def fit(self, logits: Tensor, labels: Tensor, features: Tensor | None) -> Any:
        """Learn from `logits` [n, N], their true classes `labels` [n], and `features` [n, D] or None.

        What was learned before is replaced.
        """

    def __setattr__(self, name: str, value: Any) -> None:
        if type(value) is Tensor and name not in self._parameters:
            vars(self).pop(name, None)
            self._buffers[name] = value
        else:
            super().__setattr__(name, value)
        # A classifier watches the facts, and so notices when a fitted number is changed.
        if (facts := self._facts) and facts.numbers and name in facts.numbers:
            self._facts = replace(facts, numbers=facts.numbers | {name: value})

    def set_extra_state(self, state: Tensor) -> None:
        super().set_extra_state(state)
        vars(self).update((self._facts and self._facts.numbers) or {})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        """A fresh stage may lack the tensors that `fit` assigns."""
        for key, value in state_dict.items():
            name = key.removeprefix(prefix)
            is_own = key.startswith(prefix) and "." not in name and name != "_extra_state"
            if is_own and getattr(self, name, None) is None and self._users_forward:
                setattr(
                    self, name, nn.Parameter(value.clone()) if name in self._parameters else value.clone()
                )
        super()._load_from_state_dict(state_dict, prefix, *args)


def learns(stage: Stage) -> bool:
    return type(stage).fit is not Stage.fit


def numbers_of(stage: Stage) -> dict[str, float]:
    own = {name: x for name, x in vars(stage).items() if name != "training"}
    return {name: x for name, x in own.items() if isinstance(x, int | float)}


def takes(method: Callable[..., Any], argument: str) -> bool:
    return argument in inspect.signature(method).parameters


FOLDS = 5
FEWEST_ROWS = 100
"""With fewer independent rows, a built-in stage learns nothing."""

_FEWEST_OF_A_CLASS = 3
_MASKED = -9000


@dataclass(frozen=True)
class Examples:
    """Checked logits [n, N], labels [n], features [n, D], logits of views [n, V, N], and units [n]."""

    logits: Tensor
    labels: Tensor
    features: Tensor | None = None
    view_logits: Tensor | None = None
    units: Tensor | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return replace(self, **{name: x[rows] for name, x in vars(self).items() if x is not None})

    @property
    def independent(self) -> int:
        return len(self if self.units is None else self.units.unique())

    def folds(self) -> Tensor:
        """A seeded fold [n] for each row, the same for all rows of a unit."""
        units = slice(None) if self.units is None else number_units(self.units.cpu())[0]
        return (shuffled(self.independent, 0) % FOLDS)[units].to(self.labels.device)


def known_classes(labels: Tensor, classes: int) -> Tensor:
    """The mask [N] of the classes that have enough rows to learn from."""
    return labels.bincount(minlength=classes) >= _FEWEST_OF_A_CLASS


def is_masked(logits: Tensor) -> Tensor:
    """Models mask a class with −inf, or with a logit such as −1e4 or −1e9."""
    return logits - logits.amax(-1, keepdim=True) < _MASKED


def centred(logits: Tensor) -> Tensor:
    """Finite logits [B, …, N] of mean 0. A masked class stands a little below the lowest of the others."""
    masked, z = is_masked(logits), logits - logits.amax(-1, keepdim=True)
    z = torch.where(masked, z.masked_fill(masked, 0).amin(-1, keepdim=True) - 2, z)
    return z - z.mean(-1, keepdim=True)


def redistributed(log_probs: Tensor, scores: Tensor, known: Tensor) -> Tensor:
    """`log_probs` [B, N], with the mass of the `known` [N] classes divided by a softmax of `scores`.

    Any other class keeps its probability, and so does one whose probability is 0.
    """
    changed = known & (log_probs > -torch.inf)
    scores, old = (x.masked_fill(~changed, -1e30) for x in (scores, log_probs))
    return torch.where(changed, scores.log_softmax(1) + old.logsumexp(1, keepdim=True), log_probs)


def cross_entropy(log_probs: Tensor, labels: Tensor) -> float:
    """The mean loss, leaving out rows whose true class is masked, because no stage can improve those."""
    losses = -at_labels(log_probs, labels).cpu().double()
    return float(losses[losses < -_MASKED].mean())


UNCHANGED = "so the probabilities stay as they are."


class Learned(Stage):
    """A built-in stage. It checks its input, and changes nothing unless that is a clear gain."""

    @abstractmethod
    def _learn(self, rows: Examples, cross_fit: bool) -> tuple[str, Tensor | None]:
        """Fit the stage, and return a sentence for the summary.

        With `cross_fit`, also return new logits [n, N], each from a fit that did not see that row.
        """

    @abstractmethod
    def _forget(self) -> None:
        """Become a stage that changes nothing."""

    @abstractmethod
    def _improved(self, logits: Tensor, features: Tensor | None, view_logits: Tensor | None) -> Tensor: ...

    def fit(
        self, logits: Any, labels: Any, features: Any = None, *, view_logits: Any = None, units: Any = None
    ) -> Self:
        """Learn from labelled rows. A classifier will set no threshold on these rows.

        Args:
            logits: the model's logits, [n, N].
            labels: the true classes, [n].
            features: the model's features, [n, D], if there are any.
            view_logits: the logits of each view, [n, V, N], if there are views.
            units: an id for each row, [n]. Rows with the same id stay in the same fold.
        """
        logits = checks.logits(logits).detach()
        checks.some_rows("logits", len(logits))
        if features is not None:
            features = checks.floats("features", checks.per_row("features", features, logits)).detach()
            features = checks.finite("features", features.reshape(len(logits), -1))
        if view_logits is not None:
            view_logits = checks.floats("view_logits", checks.per_row("view_logits", view_logits, logits))
        units = None if units is None else as_units(units, logits)
        rows = Examples(logits, checks.labels(labels, logits), features, view_logits, units)
        self._fit(rows, cross_fit=False)
        order = Order(rows.labels, sketches(logits, features, robust=True))
        every_row = torch.ones(len(rows), dtype=torch.bool, device="cpu")
        self._record.note_rows(order.labels, order.sketches, every_row)
        return self

    def forward(self, logits: Tensor, features: Tensor | None = None, view_logits: Any = None) -> Tensor:
        """Return new logits [B, N] from `logits` [B, N].

        `features` [B, D] and `view_logits` [B, V, N] are needed if the stage learned from them, and are
        otherwise ignored.
        """
        if self._facts is None:
            raise NotCalibratedError(f"{type(self).__name__} is not fitted; call fit on the classifier")
        logits = checks.floats("logits", logits)
        checks.same_classes(logits.shape[-1], self._facts.classes, "the stage's training data")
        with without_autocast(logits.device):
            return self._improved(logits, features, view_logits)

    def _fit(self, rows: Examples, cross_fit: bool) -> Tensor:
        with all_or_nothing(self), training(rows.logits.device, 0), torch.no_grad():
            self._forget()
            words, logits = f"That is fewer than {FEWEST_ROWS} independent ones, {UNCHANGED}", None
            if rows.independent >= FEWEST_ROWS:
                words, logits = self._learn(rows, cross_fit)
            self._facts = StageFacts(rows=len(rows), words=words, classes=rows.logits.shape[1])
        return rows.logits if logits is None else logits


def cross_fitted(stage: Learned, rows: Examples) -> Tensor:
    """Fit the stage, and return for each row the logits [n, N] of a stage that was fitted on other folds."""
    return stage._fit(rows, cross_fit=True)


def minimise(weights: list[Tensor], objective: Callable[[], Tensor], **options: Any) -> None:
    """Change `weights` in place so that `objective()` is least, by `torch.optim.LBFGS` with `options`."""
    leaves = [x.requires_grad_() for x in weights]
    optimizer = torch.optim.LBFGS(leaves, line_search_fn="strong_wolfe", **options)

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = objective()
        loss.backward()
        return loss

    optimizer.step(closure)
    for x in weights:
        x.requires_grad_(False).grad = None


_RIDGE = 0.1
_CHUNK_ENTRIES = 2**20


def better_weights(
    terms: Tensor, labels: Tensor, baseline: Tensor, independent: int
) -> tuple[Tensor, float] | None:
    """Fit weights w [E] for softmax(terms·w), and return them with the mean gain in log-likelihood.

    The gain is measured against the log-probabilities `baseline` [n, N], and only the classes that those do
    not rule out take part. The result is None unless the total gain over the `independent` rows exceeds E +
    5, which chance alone gives about once in a thousand times. `terms` [n, N, E] is overwritten.
    """
    usable = at_labels(baseline, labels).isfinite()
    if (count := int(usable.sum())) < 2:
        return None
    size = max(1, _CHUNK_ENTRIES // terms[0].numel())
    parts = zip(*(t.split(size) for t in (terms, labels, baseline, usable)), strict=True)
    chunks = [(x, y, r) if u.all() else (x[u], y[u], r[u]) for x, y, r, u in parts]
    for x, y, r in chunks:  # Subtracting the true class's terms avoids the cancellation of large ones.
        x.sub_(x[torch.arange(len(y), device="cpu"), y][:, None]).masked_fill_(r.isneginf()[:, :, None], 0)
    squares = torch.stack([x.square().mean(1).sum(0) for x, _, _ in chunks]).sum(0)
    scale = (squares / count).sqrt().clamp(min=1e-6).cpu().double()

    def derivatives(w: Tensor) -> tuple[float, Tensor, Tensor]:
        """The total loss, its gradient and its Hessian, with every term scaled to a spread of 1."""
        loss, slope, curvature = 0.0, torch.zeros_like(w), w.new_zeros(len(w), len(w))
        for x, y, r in chunks:
            log_probs = (x @ (w / scale).to(x)).masked_fill_(r.isneginf(), -math.inf).log_softmax(1)
            weighted = log_probs.exp()[:, :, None] * x
            means = weighted.sum(1)
            loss -= float(at_labels(log_probs, y).sum())
            slope += means.sum(0).cpu()
            curvature += (weighted.flatten(0, 1).T @ x.flatten(0, 1) - means.T @ means).cpu()
        return loss, slope / scale, curvature / scale.outer(scale)

    w = torch.zeros_like(scale)
    loss, slope, curvature = derivatives(w)
    for _ in range(50):  # Newton's method. The loss is convex.
        gradient = slope + _RIDGE * w
        step = torch.linalg.solve(curvature + _RIDGE * torch.eye(len(w), device="cpu"), gradient)
        if gradient @ step < 0.01:
            break
        for _ in range(20):
            found = derivatives(w - step)
            if found[0] + _RIDGE / 2 * (w - step).square().sum() <= loss + _RIDGE / 2 * w.square().sum():
                break
            step = step / 2
        else:
            break
        w, (loss, slope, curvature) = w - step, found
    gain = (sum(float(F.cross_entropy(r, y, reduction="sum")) for _, y, r in chunks) - loss) / count
    return ((w / scale).to(terms), gain) if gain * min(count, independent) > len(w) + 5 else None
