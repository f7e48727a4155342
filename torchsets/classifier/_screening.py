"""The checks that labelled rows pass before anything is learned from them or measured on them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsets._core.errors import Trust, way_past
from torchsets._core.grouping import Array, first_rows, joined, numbered
from torchsets._parts.fitted import Facts
from torchsets._parts.record import near_too_often
from torchsets.classifier import _labels
from torchsets.classifier._copies import Marks, copy_groups, one_of_each
from torchsets.data._batch import Batch
from torchsets.data._outputs import Outputs

_WIDE, _FEWEST_UNITS = 16, 10


@dataclass(frozen=True)
class Identity:
    """What is known of n rows besides their outputs.

    Attributes:
        copies: [n], as in `Outputs`.
        names: their "ids" and "paths".
        columns: those of their table that have no role.
    """

    copies: Tensor | None = None
    names: Mapping[str, Array] = field(default_factory=dict)
    columns: Mapping[str, Array] = field(default_factory=dict)

    @classmethod
    def of(cls, outputs: Outputs) -> "Identity":
        return cls(outputs.copies, outputs._texts(), outputs._other_columns)


class Screening:
    """The copies among some rows, and the checks of the rest.

    Attributes:
        groups: [n], a number that a row shares with its copies.
        rows: one of each group.
        copies: how many others there are.
        marks: of `rows`.
        units: [n], the given ones, joined where they share a copy; or None.
    """

    def __init__(
        self, marks: Marks, identity: Identity, like: Batch, units: Tensor | None, trust: Trust
    ) -> None:
        """`like` has the rows' kind and classes."""
        self._like, self._trust, self._columns = like, trust, identity.columns
        self.has_labels = like.labels is not None
        self.units, self.groups = units, np.arange(len(marks))
        given = None if units is None else units.numpy(force=True)
        if "copies" not in trust:
            known = [] if identity.copies is None else [identity.copies.numpy(force=True)]
            ids = map(_groups_of, identity.names.values())
            known += [groups for groups in ids if _name_copies(marks, groups)]
            self.groups = copy_groups(
                marks, known, given, like.class_count >= _WIDE or marks.features.size > 0
            )
        self.copies = len(marks) - int(self.groups.max()) - 1
        self.rows = one_of_each(self.groups, marks) if self.copies else np.arange(len(marks))
        self.marks = marks[self.rows] if self.copies else marks
        if given is not None and self.copies:
            self.units = torch.from_numpy(joined(len(marks), self.groups, given)).to(units)

    def without_copies(self, batch: Batch) -> Batch:
        if not self.copies:
            return batch
        batch = batch.copy()
        batch.units = self.units
        return batch[torch.from_numpy(self.rows)]

    def require_independent_rows(self) -> None:
        """Refuse a table with a column that looks like a unit, unless the user has named the units."""
        if self.units is not None or "units" in self._trust:
            return
        for name, column in self._columns.items():
            if _are_alike(self.marks, groups := _groups_of(column[self.rows])):
                raise ValueError(
                    f"rows with the same value in the column {name!r} have outputs far more alike than "
                    f"chance explains, so the {len(groups)} rows are worth nearer {groups.max() + 1}, and "
                    f"the guarantees would be false. If they belong together, say --unit-column {name} "
                    f"(unit_column=); if not, --ignore-column {name}. {way_past('units')}"
                )

    def misnumbering(self) -> str | None:
        """The refusal of labels that do not mean what the model's classes do."""
        if not self._checks_labels():
            return None
        marks, count = self._independent_marks, self._like.class_count
        found = _labels.other_numbering(marks, count, self._like.names) or _labels.at_chance(marks, count)
        return found and f"{found}. {way_past('labels')}"

    def require_true_labels(self) -> None:
        if not self._checks_labels():
            return
        if found := _labels.own_answers(self._independent_marks, self._like.names, self._columns):
            raise ValueError(f"{found}. {way_past('labels')}")

    def mark_test_rows(self, batch: Batch, calibration: "SeenRows | None") -> None:
        """Note on the rows what would make a good verdict false, or refuse it. Copies stay, as one unit."""
        self.require_independent_rows()
        self.require_true_labels()
        if self.copies:
            batch.copies = torch.from_numpy(self.groups)
            batch.units = batch.copies if self.units is None else self.units
        batch.misnumbering = self.misnumbering()
        batch.is_reused = calibration is not None and calibration.recur_in(self.marks)

    def require_fit_to_learn_from(self) -> None:
        self.require_independent_rows()
        self.require_true_labels()
        if found := self.misnumbering():
            raise ValueError(found)

    def _checks_labels(self) -> bool:
        has_answers = not self._like.kind.multilabel and self._like.kind.field != "features"
        return self.has_labels and has_answers and "labels" not in self._trust

    @cached_property
    def _independent_marks(self) -> Marks:
        if self.units is None:
            return self.marks
        return self.marks[one_of_each(self.units.numpy(force=True)[self.rows], self.marks)]


def _groups_of(texts: Any) -> Array:
    """A blank cell joins no rows."""
    return numbered(texts, np.where(texts == "", np.arange(len(texts)), -1))


def _name_copies(marks: Marks, ids: Array) -> bool:
    """Whether rows with the same id [n] are copies, and not from joined files whose ids start anew."""
    count = ids.max() + 1
    if 4 * count >= 3 * len(ids):
        return True
    share_labels = numbered(ids, marks.labels).max() < 1.2 * count and len(ids) <= 10 * count
    return bool(share_labels and not _follow_the_class(marks, ids)) or _are_alike(marks, ids)


def _follow_the_class(marks: Marks, groups: Array) -> bool:
    """Whether the label or the top class decides the group, as in a column of predictions."""
    return any(numbered(x, groups).max() == numbered(x).max() for x in (marks.labels, marks.top))


def _are_alike(marks: Marks, groups: Array) -> bool:
    """Whether two rows of one group [n] and label have far nearer outputs than two of that label alone.

    Each pair is ranked among strangers. If the groups mean nothing, a fifth of the pairs are in the
    nearest fifth. Here over half must be, and clearly more than 30%.
    """
    from scipy.special import bdtr  # Slow to import.

    count = int(groups.max()) + 1
    if not _FEWEST_UNITS <= count < len(groups) or _follow_the_class(marks, groups):
        return False
    cells, draws = numbered(groups, marks.labels), np.random.default_rng(0).random(len(groups))
    order = np.lexsort((draws, cells))
    starts = first_rows(cells[order])[np.bincount(cells) > 1]
    one, twin = order[starts], order[starts + 1]
    by_label = np.argsort(marks.labels, kind="stable")
    first = np.searchsorted(marks.labels[by_label], marks.labels[one])
    last = np.searchsorted(marks.labels[by_label], marks.labels[one], "right")
    others = by_label[np.random.default_rng(1).integers(first, last, (32, len(one)))]
    own, rest = (np.square(marks.signature[one] - marks.signature[x]).sum(-1) for x in (twin, others))
    is_other = groups[others] != groups[one]
    nearer = ((rest < own) & is_other).sum(0) + draws[one] * (1 + ((rest == own) & is_other).sum(0))
    is_near = nearer / (1 + is_other.sum(0)) < 0.2
    pairs, near = len(one), int(is_near.sum())
    return bool(2 * near > pairs and bdtr(pairs - near, pairs, 0.7) < 1e-4)


_SAMPLE, _WAVES = 256, 12


@dataclass(frozen=True, kw_only=True)
class SeenRows(Facts):
    """Enough of some labelled rows to recognise all of them, or many of them among others.

    Attributes:
        spread: of the top probabilities, which sets the scale of the waves.
        means: of those waves, which are smooth functions of each row.
        labels, chances: of up to 256 unsure rows; the largest probabilities are in units of 1e-5.
    """

    rows: int
    spread: float
    means: list[float]
    labels: list[int]
    chances: list[list[int]]

    @classmethod
    def of(cls, marks: Marks) -> "SeenRows":
        # The sample is as good as random, and the same in any order of the rows.
        some = _unsure(marks)
        some = some[np.sin(1e3 * some.signature[:, 1] + some.labels % 1000).argsort(kind="stable")[:_SAMPLE]]
        chances = (1e5 * some.chances).round().astype(int).tolist()
        spread = round(float(marks.confidence.std()), 6) + 0.01
        means = [round(float(wave.mean()), 6) for wave in _waves(marks, spread)]
        return cls(rows=len(marks), spread=spread, means=means, labels=some.labels.tolist(), chances=chances)

    def recur_in(self, marks: Marks) -> bool:
        """Whether the means agree far better than those of two samples do, or too many rows have a twin."""
        own = numbered(marks.labels)

        def agrees(wave: Array, mean: float) -> bool:
            # Two samples may have just the same labels, so only what varies within a label counts.
            error = (wave - (np.bincount(own, wave) / np.bincount(own))[own]).std() / len(marks) ** 0.5
            return bool(abs(wave.mean() - mean) < 0.3 * error)

        if len(marks) == self.rows and all(map(agrees, _waves(marks, self.spread), self.means)):
            return True
        some = _unsure(marks)
        if not (len(some) and self.labels):
            return False
        labels = torch.from_numpy(np.concatenate([some.labels, self.labels]))
        new, old = (1e5 * some.chances).round(), np.array(self.chances, np.float32)
        return near_too_often(labels, torch.from_numpy(new), torch.from_numpy(old))


def _unsure(marks: Marks) -> Marks:
    """The rows that rounding leaves something to know by."""
    return marks[marks.confidence < 0.98]


def _waves(marks: Marks, spread: float) -> Iterator[Array]:
    """Each is [n]. They are nearly uncorrelated, and rounding a row hardly moves them."""
    phase = 0.25 * marks.confidence / spread + 2.4 * (marks.labels % 1009) + 1
    return (np.sin(number * phase) for number in range(1, _WAVES + 1))
