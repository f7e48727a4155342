"""What a calibrated part promises, in the one form that the summary, the verdict and the monitor read."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from fractions import Fraction
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from torchsets._core import checks
from torchsets._core.arithmetic import at_labels
from torchsets._core.grouping import Array
from torchsets._core.intervals import beta_bound, sampling_slack
from torchsets.results._prediction import Prediction


@dataclass(eq=False)
class Guarantee:
    """A promise that some failure is rare on new rows. By default, a failure is a set without the true class.

    A calibrated rule states its own from a method `guarantees()`. For another kind of failure, subclass this
    and define `failures`. The summary, the verdict, the monitor and the report then print and test it.

    Args:
        text: the promise in one plain sentence.
        limit: the rate of failures that it allows, or the mean loss.
        delta: the chance that a calibration exceeds the limit. None promises it on average over calibrations.
        name: what the rate is called, as in a table.
        rows: how many calibration rows counted towards it, in each group. That says how far the true rate can
            be from the limit by chance. With None, the limit is taken to hold for this very calibration.
        groups: their names, if the promise holds within each of several groups.
        scale: the loss of a failure of 1, where `limit` is a mean loss.

    Examples:
        >>> rows = ts.Outputs(logits=[[2.0, 0.0], [0.0, 1.0], [0.5, 0.0]], labels=[0, 1, 1])
        >>> classifier = ts.SetClassifier(None, ts.Conformal(ts.scores.LAC(), 0.25)).calibrate(rows)
        >>> (guarantee,) = classifier.guarantees
        >>> guarantee.limit, guarantee.failures(classifier([[3.0, 0.0]]), torch.tensor([1]))
        (0.25, (tensor([0]), tensor([1.])))
    """

    text: str
    limit: float
    _: KW_ONLY
    delta: float | None = None
    name: str = "failure rate"
    rows: float | None = None
    groups: Sequence[str] = ()
    scale: float = 1

    per_row = tuple[str, ...]()
    """The names of the values per row that `failures` takes as keywords."""
    needs_labels = True
    """If not, `failures` may get None for the labels, and a monitor watches every row."""

    # The built-in guarantees also set these.
    _is_promised = True
    """False for an aim, which is tested all the same."""
    _style = "rate"
    """How a rate is told: as a "rate", as a mean "loss", or as its complement, "coverage"."""
    _is_by_acceptance = False
    """Whether each group lies on one side of the selector, so that labels from one side are a fair sample."""
    _class_weights = cast("Array | None", None)
    """[N], where the rate is a mean over the classes and not over the rows."""
    _is_watched = True
    _monitor_words = cast("tuple[str, str] | None", None)
    """The monitor's names for the guarantee and for its failures."""
    _monitor_caveat = cast("str | None", None)
    """What a monitor cannot watch of it."""

    def __post_init__(self) -> None:
        if not isinstance(self.text, str) or not self.text.strip():
            raise TypeError(f"text must be the promise as a sentence, got {self.text!r}")
        checks.number("limit", self.limit, 0)
        checks.number("scale", self.scale, 0, ends="()")
        if self.delta is not None:
            checks.number("delta", self.delta, 0, 1, "()")
        if self.rows is not None:
            checks.number("rows", self.rows, 0)

    def __repr__(self) -> str:
        return self.text

    def failures(self, prediction: Prediction, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's group [B], from 0, or −1 if it does not count; and its failure [B], from 0 to 1.

        Args:
            prediction: the classifier's, for B rows.
            labels: their true classes [B], or multi-hot labels [B, N].
        """
        mask = prediction.mask
        missed = (labels & ~mask).any(1) if labels.ndim == 2 else ~at_labels(mask, labels)
        return torch.zeros_like(missed, dtype=torch.long), missed.float()

    def law(self, counted: float = 1) -> Array:
        """The parameters [2, G] of the Beta law that each group's true rate follows over calibrations.

        By default it is that of a threshold at the highest rank among `rows` that keeps the promise: the j-th
        of n fails at a rate that is Beta(j, n + 1 − j).

        Args:
            counted: the fraction of the test rows that count, for a law that depends on it.
        """
        from scipy.stats import binom  # Slow to import.

        limits = self._limits()
        if self.rows is None:
            return 1e6 * np.stack([limits, 1 - limits])
        rows = round(self.rows)
        if self.delta is None:
            ranks = np.array([math.floor(Fraction(str(x)) * (rows + 1)) for x in limits.tolist()], float)
        else:
            ranks = binom.ppf(self.delta, rows, limits)
        return np.stack([ranks, rows + 1 - ranks])

    def _out_of_date(self) -> "Guarantee":
        """A copy that is still tested, but is neither promised nor watched."""
        other = copy.copy(self)
        other.text, other._is_promised, other._is_watched = f"(Out of date.) {self.text}", False, False
        return other

    def _limits(self) -> Array:
        """[G], from 0 to 1."""
        return np.full(max(1, len(self.groups)), min(1, self.limit / self.scale))

    def _usual_rates(self) -> Array:
        """Those that a monitor expects: one for each of the `groups`, or one for all rows."""
        return self._limits()[: max(1, len(self.groups))]

    def _upper_bounds(self, chance: float) -> Array | None:
        """Rates that the true ones exceed with at most that chance. None if the usual ones are the bounds."""
        if self.rows is None or self.delta is not None:
            return None
        return self._usual_rates() + sampling_slack(max(1, self.rows), chance)

    def _has_proven_bounds(self) -> bool:
        return self._upper_bounds(0.5) is None

    def _recognises(self, prediction: Prediction, labels: Tensor) -> bool:
        """Whether these look like the rows that set the threshold, which cannot confirm it."""
        return False

    def _judged(
        self, prediction: Prediction, labels: Any, per_row: Mapping[str, Tensor]
    ) -> tuple[Array, Array]:
        """`failures` as arrays, once they are checked."""
        own = {name: x for name, x in per_row.items() if name in self.per_row}
        found = self.failures(prediction, labels, **own)
        what, count = f"{type(self).__name__}.failures", len(self._limits())
        if not isinstance(found, tuple) or len(found) != 2:
            raise TypeError(f"{what} must return each row's group and its failure, got {found!r:.80}")
        groups = checks.integers(f"the groups of {what}", found[0], len(prediction)).numpy(force=True)
        failures = (
            checks.column(f"the failures of {what}", found[1], len(prediction))
            .cpu()
            .double()
            .numpy(force=True)
        )
        counted = failures[groups >= 0]
        if not (
            (groups < count).all() and ((counted >= 0) & ((counted <= 1) | (self._style == "loss"))).all()
        ):
            raise ValueError(
                f"{what} must give groups from −1 to {count - 1}, and failures from 0 to 1. Name the groups "
                "in groups=, and divide a loss by its largest value, which goes in scale="
            )
        return groups, np.where(groups >= 0, failures, 0)


class AtOneRank(Guarantee):
    """That of one threshold at a rank among its rows, for which the Beta `law` is exact."""

    def _upper_bounds(self, chance: float) -> Array:
        ranks, rest = self.law()
        return beta_bound(ranks, rest, chance)

    def _has_proven_bounds(self) -> bool:
        return True


def percent(fraction: float) -> str:
    return f"{100 * fraction:.10g}%"


def with_confidence(delta: float | None) -> str:
    return "" if delta is None else f", with {percent(1 - delta)} confidence"


def values_recur(kept: Tensor, new: Tensor) -> bool:
    """Whether most of the low values that a calibration `kept` are among the `new` ones, and not by chance.

    High values crowd together, and coarse ones recur in any rows, so neither says anything.
    """
    old, values = (x[x.isfinite()].cpu().double().numpy(force=True) for x in (kept, new))
    values = values[values <= old.max(initial=-np.inf)]
    is_fine = len(values) >= 20 and len(np.unique(values)) >= 0.95 * len(values)
    return is_fine and bool(np.isin(old, values).mean() > 0.5)
