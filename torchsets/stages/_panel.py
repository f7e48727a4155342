"""All that `Stacked` learns from labelled rows, besides its weights."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchsets._core.chunks import by_class_rows
from torchsets._core.devices import cast_to, unfitted
from torchsets._parts.fitted import Facts, Fitted
from torchsets.stages._examples import Examples, centred, known_classes
from torchsets.stages._expert import TERMS, Expert, Scaler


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
    """A function from a mask [n] to a panel of those `rows`. All have the same scalers, from the `sample`."""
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
        panel.known = known_classes(labels, classes) & (
            panel.of_logits.labels.bincount(minlength=classes) > 0
        )
        panel.log_frequencies = _log_frequencies(labels.bincount(minlength=classes).float(), panel.known)
        return panel

    return fitted_on


def _log_frequencies(counts: Tensor, known: Tensor) -> Tensor:
    """[N], drawn towards equal by as much as chance explains the spread of the `known` classes' `counts`."""
    if known.sum() < 2 or (excess := counts[known].var() / counts[known].mean() - 1) <= 0:
        return torch.zeros_like(counts)
    return (counts * excess / counts[known].mean()).log1p()
