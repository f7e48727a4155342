"""What the built-in stages have in common: their door, and predictions for the rows that they learn from."""

from abc import abstractmethod
from typing import Any, Self

import torch
from torch import Tensor

from torchsets._core import checks
from torchsets._core.errors import NotCalibratedError
from torchsets._core.modules import all_or_nothing, training, without_autocast
from torchsets._core.units import as_units
from torchsets._parts.sketches import Order, sketches
from torchsets.stages._examples import FEWEST_ROWS, Examples
from torchsets.stages._stage import Stage, StageFacts

UNCHANGED = "so the probabilities stay as they are."


class Learned(Stage):
    @abstractmethod
    def _learn(self, rows: Examples, cross_fit: bool) -> tuple[str, Tensor | None]:
        """Words for the summary and, to `cross_fit`, new logits [n, N] that did not use the row's label."""

    @abstractmethod
    def _forget(self) -> None:
        """Become a stage that changes nothing."""

    @abstractmethod
    def _improved(self, logits: Tensor, features: Tensor | None, view_logits: Tensor | None) -> Tensor: ...

    def fit(
        self, logits: Any, labels: Any, features: Any = None, *, view_logits: Any = None, units: Any = None
    ) -> Self:
        """Learn from logits [n, N] and true classes [n], and maybe features [n, D] and views [n, V, N].

        Rows with one value in `units` [n] stay in one fold. A classifier sets no threshold on these rows.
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
        self._record.note_rows(
            order.labels, order.sketches, torch.ones(len(rows), dtype=torch.bool, device="cpu")
        )
        return self

    def forward(self, logits: Tensor, features: Tensor | None = None, view_logits: Any = None) -> Tensor:
        """New logits [B, N]. It needs the features and views that it learned from, and ignores others."""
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
