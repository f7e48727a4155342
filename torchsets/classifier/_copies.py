"""Find the rows that are copies of one another, from a few numbers that summarise each row.

Equal outputs alone are no proof, since votes and rounded or saturated probabilities are often equal by
chance. So rows are joined only where chance would rarely give them a twin. If at most 1 row in 2000 repeats,
as in real collections of photos, none are. With under 16 classes and no features, twins must also share their
labels, which the leaves of a tree do not. Even so, ten rounds of boosting on scikit-learn's digits lose up to
2% of their rows as copies. docs/methods.md says what the check cannot see.
"""

from dataclasses import dataclass, fields
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from torchsets._core import checks, grouping
from torchsets._core.arithmetic import at_labels
from torchsets._core.chunks import in_cache
from torchsets._core.errors import way_past
from torchsets._core.grouping import Array, components, first_rows, is_beyond_chance, joined, numbered, places
from torchsets._core.modules import without_autocast
from torchsets._parts.record import label_codes
from torchsets.data._batch import Batch
from torchsets.data._kinds import Kind

_LARGEST, _SPREAD, _PROJECTIONS, _CHANCES = 12, 32, 4, 4
_PREFIX = "mark."


@dataclass(frozen=True)
class Marks:
    """A summary of the model's own outputs for n rows. It is small, so the outputs need not be kept.

    Attributes:
        largest: [n, up to 12], the largest outputs, falling.
        signature: [n, 4], fixed projections of those and of up to 32 evenly spaced outputs.
        features: [n, 4], the same of the features; or [n, 0].
        chances: [n, up to 4], the largest probabilities among the allowed classes, falling.
        top: the model's own top class, among those that are allowed.
        margin: the logarithm of its probability over the runner-up's.
        labels: the true class, or a number that stands for multi-hot labels; 0 without labels.
        rank: the fraction of the other classes that the model puts above the true one. A tie counts half.
    """

    largest: Array
    signature: Array
    features: Array
    chances: Array
    top: Array
    margin: Array
    labels: Array
    rank: Array

    @classmethod
    def take_from(cls, columns: dict[str, Tensor]) -> "Marks":
        """Take the columns that `mark_columns` made out of `columns`."""
        return cls(*(columns.pop(_PREFIX + field.name).numpy(force=True) for field in fields(cls)))

    @property
    def confidence(self) -> Array:
        return self.chances[:, 0]

    def __len__(self) -> int:
        return len(self.top)

    def __getitem__(self, rows: Array) -> "Marks":
        return Marks(*(getattr(self, field.name)[rows] for field in fields(self)))


@torch.no_grad()
def mark_columns(batch: Batch, features: Tensor | None, allowed: Tensor | None = None) -> dict[str, Tensor]:
    """The `Marks` as columns on the CPU. `allowed` [n, N] restricts what the model is taken to answer."""
    values, labels = batch.values, label_codes(batch.labels, len(batch))
    true = torch.zeros_like(labels) if batch.kind.multilabel else labels
    with without_autocast(values.device):
        if batch.kind.field == "features":
            table, features, count = in_cache(_marks_of_features, values).cpu(), None, _CHANCES
        else:
            marks, count = partial(_marks_of, batch.kind), batch.class_count
            table = in_cache(marks, values, true.to(values.device), allowed=allowed).cpu()
        of_features = table[:, :0] if features is None else _projected(_spread(features)).cpu()
    found = dict(zip(("top", "margin", "rank"), table[:, :3].T, strict=True))
    widths = [_PROJECTIONS, _PROJECTIONS + min(_CHANCES, count)]
    found["signature"], found["chances"], found["largest"] = table[:, 3:].tensor_split(widths, 1)
    found |= {"top": found["top"].long(), "features": of_features, "labels": labels}
    return {_PREFIX + name: x for name, x in found.items()}


def _marks_of(kind: Kind, values: Tensor, labels: Tensor, allowed: Tensor | None = None) -> Tensor:
    """The marks of some rows side by side, in float32."""
    values = checks.floats("outputs", values).float()
    largest, order = values.topk(min(_LARGEST, values.shape[1]))
    seen = torch.cat([largest, _spread(values)], 1)
    signature, best = _projected(seen.log() if kind.field == "probs" else seen), largest
    count: Tensor | int = values.shape[1]
    if allowed is not None:
        values = values.masked_fill(~allowed, -torch.inf if kind.field == "logits" else 0)
        best, order = values.topk(largest.shape[1])
    logits = best.log() if kind.field == "probs" else best
    margin = (logits[:, 0] - logits[:, :2][:, -1]).nan_to_num(0)
    # Where the two largest tie, topk may name either, and the library answers the lower class.
    top = values.argmax(1) if (margin == 0).any() else order[:, 0]
    ahead = (values - at_labels(values, labels)[:, None]).sign_().nan_to_num_(0).sum(1)
    if allowed is not None:  # The others all stand behind an allowed class.
        ahead, count = ahead + (~allowed).sum(1), allowed.sum(1)
    rank = (0.5 + 0.5 * ahead / (count - 1)).nan_to_num(0).clamp(0, 1)
    if allowed is not None:  # A label that is not allowed has a refusal of its own.
        rank = rank * at_labels(allowed, labels)
    chances = (best if kind.field == "probs" else kind.probs(best))[:, :_CHANCES].nan_to_num(0)
    return torch.column_stack([top, margin, rank, signature, chances, largest])


def _marks_of_features(x: Tensor) -> Tensor:
    """Of rows without scores. Numbers from 0 to 1 that vary smoothly with a row stand for its chances."""
    x = x.float()
    chances = 0.5 + 0.45 * _projected(F.normalize(x)).tanh()
    return torch.cat(
        [x.new_zeros(len(x), 3), _projected(x), chances, x.topk(min(_LARGEST, x.shape[1]))[0]], 1
    )


def _spread(x: Tensor) -> Tensor:
    return x[:, :: max(1, -(-x.shape[1] // _SPREAD))].float()


def _projected(x: Tensor) -> Tensor:
    """Four fixed random projections [B, 4]. The arcsinh keeps a masked class from drowning the others."""
    directions = np.random.default_rng(0).standard_normal((x.shape[1], _PROJECTIONS), np.float32)
    return x.clamp(-1e6, 1e6).asinh() @ torch.from_numpy(directions).to(x.device)


_LEVEL, _TOLERANCE = 1e-6, 1e-5
_RARE = 0.05
"""A row's outputs are precise if chance gives another row the same ones less often than this."""
_FEWEST_FOR_A_FACTOR = 14
_NATURAL = 1 / 2000
"""Independent draws from a real source repeat this often, as when one photo is on the web twice."""


def copy_groups(marks: Marks, known: list[Array], units: Array | None, is_wide: bool) -> Array:
    """A number [n] for each row, which its copies share.

    Args:
        known: keys [n], such as ids, each of which is equal only for copies.
        units: [n]. Equal rows of one unit need no more explaining.
        is_wide: whether a row has so many outputs or features that only equal inputs can give equal rows.
    """
    groups, equal = joined(len(marks), *known), _equal_rows(marks)
    if equal.max() + 1 == len(marks):
        return groups
    same = groups if units is None else joined(len(marks), groups, numbered(equal, units))
    rows = first_rows(same)
    if len(rows) - len(np.unique(equal[rows])) <= _NATURAL * len(rows):
        return groups
    found = len(marks) + np.arange(len(marks))
    found[rows] = _copies_among(marks[rows], numbered(equal[rows]), is_wide)
    return joined(len(marks), groups, found)


def one_of_each(groups: Array, marks: Marks) -> Array:
    """The index of one row of each group, in rising order.

    The choice is as good as random, but does not depend on the order of the rows or on rounding.
    """
    order = np.sin(20 * marks.signature[:, 0] + marks.labels % 1000).argsort(kind="stable")
    return np.sort(order[first_rows(groups[order])])


def _equal_rows(marks: Marks) -> Array:
    """The groups [n] of rows that differ by no more than a second pass of the model would."""
    points = np.concatenate([marks.signature, marks.features], 1).astype(np.float64)
    points /= _TOLERANCE * points.std(0) + 1e-6 * np.abs(points).mean(0) + 1e-30
    order = points[:, 0].argsort()
    close = np.diff(points[order, 0]) <= 1
    rows = order[np.append(close, False) | np.append(False, close)]
    if not len(rows):
        return np.arange(len(points))
    from scipy.spatial import KDTree  # Slow to import.

    distinct, first, place = np.unique(points[rows], return_index=True, return_inverse=True, axis=0)
    near = KDTree(distinct).query(distinct, 4, p=np.inf, distance_upper_bound=1)[1]
    one, column = np.nonzero(near < len(distinct))
    pairs = [[rows, rows[first[place.ravel()]]], [rows[first[one]], rows[first[near[one, column]]]]]
    return components(len(points), np.concatenate(pairs, 1))


def _copies_among(marks: Marks, equal: Array, is_wide: bool) -> Array:
    """Group numbers [n] that join those of the `equal` rows [n] that are copies.

    Equal rows with precise outputs are copies. Rows with coarse outputs may be equal by chance, so they are
    joined only in the proportion in which the rows as a whole were copied.
    """
    sizes, distinct, cells = np.bincount(equal), marks[first_rows(equal)], numbered(equal, marks.labels)
    # If every count of equal rows has a common factor, the rows were copied that many times. One-hot outputs
    # are left out, since a balanced set of rows gives each of them equally often.
    is_one_hot = (distinct.largest[:, 1:2] == distinct.largest[:, -1:]).all(1) & (
        distinct.largest.shape[1] > 2
    )
    counts = np.bincount(cells)[~is_one_hot[equal[first_rows(cells)]]]
    factor = int(np.gcd.reduce(counts)) if len(counts) >= _FEWEST_FOR_A_FACTOR else 1
    is_regular = factor > 1 or is_beyond_chance(sizes[~is_one_hot])

    ties = _expected_ties(distinct)
    is_precise, repeats = ties <= _RARE, sizes > factor
    repeated = repeats[is_precise].sum()
    repeat_too_often = repeated > 0 and grouping.poisson_tail(repeated, 3 * ties[is_precise].sum()) < _LEVEL
    if not (2 * is_precise.sum() > len(sizes) and repeat_too_often):
        is_precise = ties * len(sizes) <= _LEVEL
    if not (is_wide or is_regular) and _labels_are_independent(marks, equal, is_precise):
        is_precise[:] = False

    kept = is_precise.sum() / sizes[is_precise].sum() if 4 * is_precise.sum() > len(sizes) else 1
    if is_regular and factor == 1 and kept == 1:
        raise ValueError(
            f"the {len(marks)} rows have only {len(sizes)} different outputs, which repeat more regularly "
            "than chance explains. So some are copies, which would make the guarantees false, and the "
            "outputs are too coarse to tell which. Give each row once, or an id that its copies share "
            f"(--id-column). {way_past('copies')}"
        )
    # Coarse rows were copied as often as the others, and are thinned out alike.
    kept = min(1 / factor, kept if kept < 0.95 else 1)
    parts = np.maximum(1, np.round(kept * np.bincount(cells))).astype(np.int64)
    return np.where(is_precise[equal], equal, len(sizes) + numbered(cells, places(cells) % parts[cells]))


def _expected_ties(distinct: Marks) -> Array:
    """For each of m distinct rows, about how many of m independent ones would equal it.

    The chance of one value is the share of other rows that hold it, plus the density there times the
    finest step between the values around it. A row's chance is the product over its values but one, since
    probabilities sum to 1.
    """
    from scipy.ndimage import minimum_filter1d  # Slow to import.

    x, rows = distinct.largest.astype(np.float64).clip(-1e30, 1e30), len(distinct)
    is_first = np.diff(x, axis=1, prepend=np.inf) != 0
    values, place = np.unique(x[is_first], return_inverse=True)
    # In float32, 1 - p is off by a rounding of 1, however small it is.
    slack = 1.2e-7 * (values > 5e-5) if x.shape[1] == 2 else 0
    is_new = np.diff(values, prepend=-np.inf) > np.maximum(3e-7 * np.abs(values), slack)
    values, place = values[is_new], (is_new.cumsum() - 1)[place]
    if len(values) < 3:
        return np.full(rows, np.inf)
    gaps = np.gradient(values)
    steps = minimum_filter1d(np.diff(values, append=np.inf), 65, mode="nearest")
    are_probs = values[0] >= 0 and values[-1] <= 1
    sizes = values * (1 - np.log(values.clip(min=1e-45))) if are_probs else 1 + np.abs(values)
    steps = np.maximum(steps, 3 * _TOLERANCE * sizes)  # Rows that are nearer than this count as equal.
    logs = np.zeros(x.shape)
    logs[is_first] = np.log(np.minimum(1, (np.bincount(place) - 1 + steps / gaps) / rows))[place]
    total = logs.sum(1) - np.sort(logs)[:, 1:2].sum(1)
    # A tree or forest gives a few exact fractions and zeros, whatever their number of digits.
    is_sparse = (is_first.sum(1) < 5) & (~is_first.all(1) | ((x == 0).any(1) & (x.shape[1] > 2)))
    ties = np.where(is_sparse, np.inf, rows * np.exp(total))
    has_own_features = distinct.features.size and len(np.unique(distinct.features[:, 0])) > 0.99 * rows
    return np.zeros(rows) if has_own_features else ties


def _labels_are_independent(marks: Marks, equal: Array, among: Array) -> bool:
    """Whether the equal rows `among` some groups may be different examples, as in the leaf of a tree.

    Copies share their label. Independent rows seldom do where the model is wrong about one of them.
    """
    sizes = np.bincount(equal)
    repeated = among & (sizes > 1)
    mixed = (np.bincount(equal[first_rows(numbered(equal, marks.labels))]) > 1)[repeated].sum()
    wrong = (np.bincount(equal, marks.labels != marks.top) > 0)[repeated].sum() if marks.labels.any() else 0
    # Where most rows repeat, or chance has made some equal, only many agreeing labels can show copies.
    is_discrete = 3 * sizes[repeated].sum() > sizes[among].sum() or (sizes[~among] > 1).any()
    return bool(mixed > wrong / 3 or (is_discrete and wrong - mixed < 8))
