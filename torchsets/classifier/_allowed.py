"""The classes that can occur: the others get the probability 0, and are in no set."""

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchsets._core import checks
from torchsets._core.arithmetic import row_sum, top_class
from torchsets._core.devices import on_device_of, tracing
from torchsets._core.errors import RowError, warn
from torchsets.assessment._summary import Status
from torchsets.calibration._split import SplitConformal
from torchsets.classifier._step import Step, described
from torchsets.data._batch import Batch
from torchsets.rewards._flat import CostMatrix
from torchsets.scores._score import scores_of
from torchsets.taxonomy._matching import Synonyms, labels_of, listed
from torchsets.taxonomy._names import Names

ALLOWED = "allowed"
Allowed = tuple[str, ...] | tuple[int, ...]


def allowed_setting(value: Any) -> Allowed | None:
    """`SetClassifier(allowed=…)` as sorted names or labels."""
    if value is None:
        return None
    items = value.tolist() if isinstance(value, Tensor | np.ndarray) else value
    items = list(items) if isinstance(items, Iterable) and not isinstance(items, str | Mapping) else [None]
    if all(isinstance(item, bool | np.bool_) for item in items):
        items = [label for label, flag in enumerate(items) if flag]
    if not items:
        raise ValueError("allowed holds no class; name at least one, or leave it out")
    if all(isinstance(item, numbers.Integral) for item in items):
        return tuple(sorted({checks.integer("each label in allowed", item, 0) for item in items}))
    if all(isinstance(item, str) for item in items):
        return tuple(sorted(set(map(str, items))))
    raise TypeError(
        f"allowed must list class names, or labels; got {value!r:.80}. A mask [B, N] goes with its rows, as "
        "in classifier(x, allowed=mask)"
    )


def allowed_labels(setting: Allowed, names: Names | None, count: int, synonyms: Synonyms) -> list[int]:
    """The labels that `setting` means among `count` classes."""
    if isinstance(last := setting[-1], int):
        if last >= count:
            raise ValueError(f"allowed holds the label {last}, but the labels are 0..{count - 1}")
        return list(map(int, setting))
    if names is None:
        raise ValueError(
            "allowed holds names, but those of the classes are unknown; give classes=, or labels"
        )
    remedy = "Spell each as the model does, or give its label"
    synonyms = synonyms if len(synonyms) == count else ()
    exact = {name: label for label, name in enumerate(names) if name in setting and names.count(name) == 1}
    others = labels_of((str(name) for name in setting if name not in exact), names, ALLOWED, remedy, synonyms)
    return sorted({*exact.values(), *others.values()})


class AllowedStep(Step):
    """Renormalises over the classes that `setting` and, if it `reads_rows`, a row's own mask both allow.

    A row with no probability on any of them gets the same on each.
    """

    name = "allowed classes"

    def __init__(self, setting: Allowed | None, synonyms: Synonyms, reads_rows: bool) -> None:
        super().__init__(None)
        self.setting, self.synonyms, self.reads_rows = setting, synonyms, reads_rows
        self.alters = setting is not None
        self._known: tuple[Names | None, list[int], Tensor] | None = None

    def mask_for(self, batch: Batch) -> Tensor | None:
        """The allowed classes [B, N], or None if all are."""
        own = batch.per_row.get(ALLOWED) if self.reads_rows else None
        if own is None and self.setting is None:
            return None
        values = batch.values
        allowed = None if own is None else checks.mask(own, values, ALLOWED, batch.checker)
        if self.setting is not None:
            batch.allowed_labels, fixed = self.resolved(batch.names, batch.class_count)
            fixed = on_device_of(fixed, values).expand_as(values)
            allowed = fixed if allowed is None else allowed & fixed
        assert allowed is not None
        if own is not None and (row := batch.checker.bad_row(lambda: ~allowed.any(1))) is not None:
            raise RowError(row, "allowed: row {row} allows no class; allow at least one, or drop that row")
        return allowed

    def apply(self, batch: Batch) -> None:
        if not (self.setting or batch.per_row) or (allowed := self.mask_for(batch)) is None:
            return
        batch.allowed, values = allowed, batch.values
        if batch.kind.field == "logits":
            batch.values = _masked(values, allowed, batch.kind.multilabel)
        elif batch.kind.multilabel:
            batch.values = values * allowed
        else:
            kept = torch.where((values * allowed).amax(1, keepdim=True) == 0, 1, values) * allowed
            batch.values = kept / row_sum(kept)[:, None]
        if batch.view_logits is not None:
            batch.view_logits = _masked(batch.view_logits, allowed[:, None], batch.kind.multilabel)
        if (labels := batch.labels) is not None:
            batch.ruled_out = (
                labels & ~allowed if labels.ndim == 2 else ~allowed.gather(1, labels[:, None])[:, 0]
            )

    def resolved(self, names: Names | None, count: int) -> tuple[list[int], Tensor]:
        """The labels that the setting means, and their mask [N]."""
        known = self._known
        if known is None or len(known[2]) != count or (known[0] is not names and known[0] != names):
            assert self.setting is not None
            labels = allowed_labels(self.setting, names, count, self.synonyms)
            known = (
                names,
                labels,
                torch.zeros(count, dtype=torch.bool, device="cpu").index_fill(
                    0, torch.tensor(labels, device="cpu"), True
                ),
            )
            if not tracing():
                self._known = known
        return known[1:]

    def settings(self) -> dict[str, Any]:
        return {} if self.setting is None else {ALLOWED: described(self.setting)}

    def status(self) -> Status:
        if self.setting is None:
            return Status()
        return Status((f"Allowed classes: {listed(self.setting, '; ')}. No other is in any set.",))


def clear_the_rest(rule: nn.Module, batch: Batch, allowed: Tensor) -> None:
    """Keep the rule's sets as `answers`, and leave in `mask` only what is allowed."""
    if type(rule) is CostMatrix:  # Its best answer need not have any probability.
        batch.mask = rule._cheapest(batch.probs, allowed)
    batch.answers, mask = batch.mask, batch.mask & allowed
    if isinstance(rule, SplitConformal) and rule.non_empty:
        scores = scores_of(rule.chosen_score, batch.probs, batch.checker).masked_fill(~allowed, -math.inf)
        mask = mask | (top_class(scores) & allowed & ~mask.any(1, keepdim=True))
    batch.mask = mask


def warn_of_zero_priors(priors: tuple[float, ...] | None, rule: nn.Module, allowed: Allowed | None) -> None:
    if (
        priors
        and not all(priors)
        and allowed is None
        and getattr(rule, "by", None) not in (None, "group", "accepted")
    ):
        warn(
            f"{priors.count(0)} classes have the prior 0. With by=, such a class has no rows or a threshold "
            "of 0, and so can be in every set; name the classes that can occur with allowed= instead"
        )


def _masked(logits: Tensor, allowed: Tensor, multilabel: bool) -> Tensor:
    logits = logits.masked_fill(~allowed, -math.inf)
    return logits if multilabel else logits.masked_fill(allowed & logits.amax(-1, keepdim=True).isneginf(), 0)
