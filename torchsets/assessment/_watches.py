"""What a monitor watches: families of rates, each with a bound that holds while nothing has changed.

Each guarantee gives its own bound, which for a coverage is the upper quantile of its Beta law, and not α. The
predicted classes, and the rates above and below five quantiles of the uncertainty, have Clopper and Pearson's
bounds. The set sizes and the acceptance have that of Dvoretzky, Kiefer and Wolfowitz, which allows for a
threshold from the same rows. Rows that trained a part supply no bounds.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsets._core.grouping import Array
from torchsets._core.intervals import beta_bound, sampling_slack
from torchsets.assessment._drift import Profile
from torchsets.assessment._wealth import Wealth
from torchsets.results._guarantee import Guarantee
from torchsets.results._prediction import Prediction


@dataclass
class Rows:
    """Some rows after the classifier.

    Attributes:
        weights: [B], how much each label counts towards a rate among all rows, from 0 to 1.
        failures: for each guarantee that is watched, each row's group and failure.
    """

    prediction: Prediction
    per_row: Mapping[str, Tensor]
    labels: Tensor | None = None
    weights: Any = 1
    failures: dict[Guarantee, tuple[Array, Array]] = field(default_factory=dict)

    def __getitem__(self, index: Array) -> "Rows":
        if np.array_equal(index, np.arange(len(self.prediction))):
            return Rows(self.prediction, self.per_row, self.labels)
        at = torch.from_numpy(index)
        labels = None if self.labels is None else self.labels[at]
        return Rows(self.prediction[at], {name: x[at] for name, x in self.per_row.items()}, labels)

    @cached_property
    def predicted(self) -> Array:
        return self.prediction.probs.numpy(force=True).argmax(1)

    @cached_property
    def accepted(self) -> Array:
        return self.prediction.accepted.numpy(force=True)

    def uncertainty(self, of_selector: bool) -> Array:
        """As in the profile, without a second search for the top class."""
        if of_selector:
            return self.prediction.uncertainty.numpy(force=True)
        return 1 - self.prediction.probs.numpy(force=True)[np.arange(len(self.predicted)), self.predicted]


@dataclass(frozen=True)
class Family:
    """Statements that divide one part of δ.

    Attributes:
        statements: each one's words, for "the rate of …".
        usual: [W], each rate at calibration, or as promised.
        bounds: from a chance to rates [W], each of which the true one exceeds with at most that chance. None
            if `usual` is itself the bound.
        counts: from rows and the block [B] of each, to the hits and the rows that count, [blocks, 2, W].
        mirrored: the second half of the statements are the first half's complements, and have their words.
        scale: of a hit, in the units of the words.
        guarantee: the one that it is for, if any.
        is_proven: False if `bounds` are a cautious approximation.
    """

    name: str
    statements: Sequence[str]
    usual: Array
    bounds: Callable[[float], Any] | None
    counts: Callable[[Rows, Array], Array]
    mirrored: bool = False
    scale: float = 1
    is_proven: bool = True
    guarantee: Guarantee | None = None


def within_groups(blocks: Array, groups: Any, count: int, hits: Array, counted: Any = True) -> Array:
    """`Family.counts` for a rate within each of `count` groups, from each row's group and hit [B]."""
    cells, size = blocks * count + groups, (blocks[-1] + 1) * count
    counted = np.broadcast_to(counted, blocks.shape)
    sums = [np.bincount(cells, weights, size) for weights in (hits * counted, counted)]
    return np.stack([x.reshape(-1, count) for x in sums], 1)


def histogram(blocks: Array, bins: Array, count: int) -> Array:
    """How many rows of each block are in each of `count` bins, [blocks, count]."""
    return np.bincount(blocks * count + bins, minlength=(blocks[-1] + 1) * count).reshape(-1, count)


def of_all_rows(blocks: Array, hits: Array, mirrored: bool) -> Array:
    """`Family.counts` from the `hits` [blocks, W] of events that any row can be."""
    counts = np.empty((len(hits), 2, hits.shape[1] * (1 + mirrored)))
    counts[:, 1] = rows = np.bincount(blocks)[:, None]
    counts[:, 0] = np.concatenate([hits, rows - hits], 1) if mirrored else hits
    return counts


class Stream:
    """Each family gets an equal part of `delta`, and each of its statements an equal part of that.

    A bound that the calibration rows must supply takes half of its statement's part. `word` is for a row.
    """

    def __init__(self, families: Sequence[Family], delta: float, word: str) -> None:
        self.families, self.word = families, word
        bounds, levels = [np.empty(0)], [np.empty(0)]
        for family in families:
            level = delta / len(families) / len(family.usual) / (1 + (family.bounds is not None))
            bounds.append(family.usual if family.bounds is None else family.bounds(level))
            levels.append(np.full(len(family.usual), level))
        self.wealth = Wealth(np.concatenate(bounds).clip(max=1), np.concatenate(levels))
        self._ends = np.cumsum([len(family.usual) for family in families], dtype=int)

    def add(self, rows: Rows) -> None:
        count = len(rows.prediction)
        blocks = self.wealth.blocks(count)
        counts = [
            np.empty((blocks[-1] + 1, 2, 0)),
            *(family.counts(rows, blocks) for family in self.families),
        ]
        self.wealth.add(count, np.concatenate(counts, 2))

    def evidence(self) -> dict[str, float]:
        parts = np.split(self.wealth.evidence(), self._ends)
        return {family.name: float(x.max()) for family, x in zip(self.families, parts, strict=False)}

    def findings(self) -> list[dict[str, Any]]:
        found = []
        for family, alarms in zip(
            self.families, np.split(self.wealth.state["alarms"], self._ends, 1), strict=False
        ):
            for place in np.flatnonzero(alarms[0]).tolist():
                at, since, hits, rows = alarms[:, place].tolist()
                rates = np.array([family.usual[place], hits / rows])
                usual, rate = (
                    family.scale * (1 - rates if place >= len(family.statements) else rates)
                ).tolist()
                record = {"family": family.name, "what": family.statements[place % len(family.statements)]}
                found.append(
                    record
                    | {
                        "usual": usual,
                        "rate": rate,
                        "counted_in": self.word,
                        "since": int(since),
                        "found_at": int(at),
                    }
                )
        return found


def of_guarantee(guarantee: Guarantee) -> Family:
    """A rate for each of its groups, or one for all the rows that count."""
    name, event = guarantee._monitor_words or (
        f"the {guarantee.name}",
        guarantee.name + " among" * bool(guarantee.groups),
    )
    usual, has_bounds = guarantee._usual_rates(), guarantee._upper_bounds(0.5) is not None

    def counts(rows: Rows, blocks: Array) -> Array:
        groups, failures = rows.failures[guarantee]
        weights = (groups >= 0) * (1 if guarantee._is_by_acceptance else rows.weights)
        return within_groups(
            blocks, groups.clip(0, len(usual) - 1), len(usual), failures.clip(max=1), weights
        )

    return Family(
        name,
        [f"{event} {group}" for group in guarantee.groups] or [event],
        usual,
        guarantee._upper_bounds if has_bounds else None,
        counts,
        scale=guarantee.scale,
        is_proven=guarantee._has_proven_bounds(),
        guarantee=guarantee,
    )


def of_predictions(
    profile: Profile | None, names: Sequence[str] | None, cuts: Mapping[str, int], are_independent: bool
) -> Iterator[Family | str]:
    """Whether predictions still look like those in the `profile`. A string names what cannot be watched.

    Args:
        names: of the classes.
        cuts: how many fixed thresholds each active step has, and under "acceptance" those that decline rows.
        are_independent: whether the profile's rows set a threshold, and did not come in units.
    """
    if profile is None:
        yield "anything else without labels, since the calibration rows are not known for these thresholds"
        return
    if profile.reference is None:
        yield "the uncertainty or the predicted classes, for lack of a record; calibrate on new rows"
        if not are_independent:
            yield "the set sizes or the acceptance, for the same reason"
            return
    reference = Profile.from_json(profile.reference) if profile.reference else profile
    if reference.predicted is not None:
        yield from (_predicted_classes(reference, names), _uncertainties(reference))
    if len(reference.sizes) > 1 and cuts["rule"]:
        yield _sizes(reference, cuts["rule"])
    if cuts["acceptance"]:
        yield _acceptance(reference, cuts["acceptance"] + cuts.get("unknown", 0))


def _predicted_classes(old: Profile, names: Sequence[str] | None) -> Family:
    found = np.zeros(old.classes)
    for label, count in old.predicted or ():
        found[label] = count
    hits = np.concatenate([found, old.rows - found])

    def counts(rows: Rows, blocks: Array) -> Array:
        return of_all_rows(blocks, histogram(blocks, rows.predicted, old.classes), True)

    words = [f"rows predicted as {name}" for name in names or (f"class {k}" for k in range(old.classes))]
    return Family(
        "the predicted classes",
        words,
        hits / old.rows,
        lambda x: beta_bound(hits + 1, old.rows - hits, x),
        counts,
        True,
    )


def _uncertainties(old: Profile) -> Family:
    """The chance of lying above the k-th smallest of n values is at most Beta(n + 1 − k, k), ties or not."""
    ranks, values = np.array(old.doubts).T
    ranks = np.concatenate([old.rows + 1 - ranks, ranks])

    def counts(rows: Rows, blocks: Array) -> Array:
        uncertainty = rows.uncertainty(old.of_selector)[:, None]
        # In the calibration's precision, so that a tie with one of its values stays a tie.
        uncertainty, edges = uncertainty.astype(np.float32), values.astype(np.float32)
        starts = np.flatnonzero(np.diff(blocks, prepend=-1))
        return of_all_rows(
            blocks,
            np.add.reduceat(np.hstack([uncertainty > edges, uncertainty < edges]), starts, dtype=int),
            False,
        )

    what = "an uncertainty" if old.of_selector else "an uncertainty of the top class"
    words = [f"rows with {what} {side} {value:.3g}" for side in ("above", "below") for value in values]
    usual = ranks / (old.rows + 1)
    return Family(
        "the uncertainty", words, usual, lambda x: beta_bound(ranks, old.rows + 1 - ranks, x), counts
    )


def _sizes(old: Profile, thresholds: int) -> Family:
    sizes, found = np.array(old.sizes).T
    below = found.cumsum() / old.rows
    places = np.unique(np.searchsorted(below, [0.1, 0.5, 0.9]).clip(max=len(sizes) - 2))
    edges, usual = sizes[places], np.concatenate([1 - below[places], below[places]])

    def counts(rows: Rows, blocks: Array) -> Array:
        size = rows.prediction.mask.numpy(force=True).view(np.uint8).sum(1, dtype=np.uint32)
        bins = histogram(blocks, np.searchsorted(edges, size), len(edges) + 1)
        return of_all_rows(blocks, bins[:, :0:-1].cumsum(1)[:, ::-1], True)

    words = [f"sets of a size above {edge}" for edge in edges]
    return Family(
        "the set sizes",
        words,
        usual,
        lambda x: usual + sampling_slack(old.rows, x, thresholds),
        counts,
        True,
        is_proven=thresholds == 1,
    )


def _acceptance(old: Profile, thresholds: int) -> Family:
    usual = np.array([old.accepted, old.rows - old.accepted]) / old.rows

    def counts(rows: Rows, blocks: Array) -> Array:
        return of_all_rows(blocks, histogram(blocks, rows.accepted, 2)[:, 1:], True)

    return Family(
        "the acceptance",
        ["accepted rows"],
        usual,
        lambda x: usual + sampling_slack(old.rows, x, thresholds),
        counts,
        True,
        is_proven=thresholds == 1,
    )
