"""Temperature and class priors: what happens to the logits before they become probabilities."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torchsets._core import checks
from torchsets._core.arithmetic import at_labels, to_float64, weighted_sum
from torchsets._core.checks import AT_ONCE, Checker
from torchsets._core.chunks import by_class_rows
from torchsets._core.devices import cast_to
from torchsets._core.errors import RowError, warn
from torchsets._parts.fitted import Facts, Fitted

_LIMIT = 100


@dataclass(frozen=True, kw_only=True)
class TemperatureFacts(Facts):
    temperature: float
    rows: int


class Scaling(Fitted[TemperatureFacts]):
    """logits/T + log(priors/model_priors), where T is a number or "fit". The priors need not sum to 1."""

    _facts_type = TemperatureFacts

    def __init__(self, temperature: Any, priors: Any, model_priors: Any) -> None:
        super().__init__()
        if isinstance(temperature, str) and temperature != "fit":
            raise ValueError(f"temperature must be a number or 'fit', got {temperature!r}")
        fit = isinstance(temperature, str)
        self.setting: float | str = "fit" if fit else checks.number("temperature", temperature, 0, ends="()")
        if (priors is None) != (model_priors is None):
            raise ValueError(
                "give both priors, the frequency of each class from now on, and model_priors, that in the "
                "model's training data. Counts will do, and [1] * N stands for balanced classes"
            )
        self.priors = self.model_priors = self._shift = None
        if priors is not None:
            new, old = checks.per_class("priors", priors), checks.per_class("model_priors", model_priors)
            checks.same_classes(len(new), len(old), "model_priors")
            if not (old.all() and new.any()):
                raise ValueError("model_priors must be above 0 for every class, and priors for at least one")
            self.priors, self.model_priors = checks.frozen(new), checks.frozen(old)
            self._shift = (new / new.sum()).log() - (old / old.sum()).log()

    @property
    def temperature(self) -> float | None:
        """T, or None while it is still to be fitted."""
        if not isinstance(self.setting, str):
            return self.setting
        return self._facts.temperature if self._facts else None

    def forward(self, logits: Tensor, checker: Checker) -> Tensor:
        """The new logits, from logits [B, …, N]."""
        return self._shifted(logits / (self.temperature or math.nan), checker)

    def fit(self, logits: Tensor, labels: Tensor) -> None:
        """Find the T of least cross-entropy for logits [n, N], and true classes [n] or multi-hot labels.

        The loss is convex in 1/T, so T is the one root of its derivative.
        """
        from scipy.optimize import brentq  # Slow to import, and seldom needed.

        def slope(log_temperature: float) -> float:
            def slopes(z: Tensor, y: Tensor) -> Tensor:
                z = to_float64(z)
                scaled = self._shifted(z / math.exp(log_temperature))
                # A masked true class has an infinite loss at every temperature, and so says nothing.
                if y.ndim == 2:
                    return ((scaled.sigmoid() - y.to(z)) * z).where(z.isfinite(), 0).sum(1)
                return (weighted_sum(scaled.softmax(1), z) - at_labels(z, y)).where(
                    at_labels(scaled, y).isfinite(), 0
                )

            return float(by_class_rows(slopes, logits, labels).sum())

        # Cosines differ by hundredths, and need a temperature that is as much smaller.
        spread = float(logits[:1000].nan_to_num(0, 0, 0).std(1).mean()) if logits.shape[1] > 1 else 1
        lowest, temperature = min(1, spread or 1) / _LIMIT, 1.0
        if slope(math.log(lowest)) > 0 > slope(math.log(_LIMIT)):
            temperature = math.exp(brentq(slope, math.log(lowest), math.log(_LIMIT), xtol=1e-8))
        else:
            warn(
                f"no temperature from {lowest:.2g} to {_LIMIT} is best for its {len(labels)} rows, as when "
                "the model makes no error on them, so it stays 1; give more rows"
            )
        self._facts = TemperatureFacts(temperature=temperature, rows=len(labels))

    def _shifted(self, logits: Tensor, checker: Checker = AT_ONCE) -> Tensor:
        if self._shift is None:
            return logits
        checks.same_classes(logits.shape[-1], len(self._shift), "priors")
        logits = logits + cast_to(self._shift, logits)
        if (row := checker.bad_row(lambda: logits.flatten(1).amax(1).isneginf())) is not None:
            raise RowError(
                row, "row {row} has all its probability on classes whose prior is 0; raise those priors"
            )
        return logits
