"""Which rows a part was trained on, and how they are recognised later."""

import hashlib
import zlib
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from torchsets._core.arithmetic import row_sum
from torchsets._core.chunks import by_class_rows, by_rows
from torchsets._core.devices import unfitted
from torchsets._core.draws import shuffled
from torchsets._parts.fitted import Facts, Fitted


@dataclass(frozen=True, kw_only=True)
class TrainingFacts(Facts):
    """`kept` says that the head beat the plug-in risk. `digest`, of its weights, tells trainings apart.

    The AURCs are over all the rows if there were several `folds`, and else over the validation rows.
    """

    rows: int
    kept: bool
    aurc: float
    baseline_aurc: float
    digest: str
    folds: int = 1


class TrainingRecord(Fitted[TrainingFacts]):
    """The outcome of a training and, after `SetClassifier.fit`, a sketch of each of the n rows that it saw.

    Attributes:
        labels: [n].
        prints: [n, S], the sketches: a few projections of each row's outputs and features. Stored files have
            fixed that name.
        used: [n], true for the rows that a learned step got.
    """

    _facts_type = TrainingFacts
    _sized_by_data = True
    labels: Tensor
    prints: Tensor
    used: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("labels", unfitted(torch.long))
        self.register_buffer("prints", torch.empty(0, 2, device="cpu"))
        self.register_buffer("used", unfitted(torch.bool))

    def note_rows(self, labels: Tensor, sketches: Tensor, used: Tensor) -> None:
        self.labels, self.prints, self.used = labels.clone(), sketches.clone(), used.clone()

    def note(
        self, head: nn.Module, rows: int, kept: bool, aurc: float, baseline_aurc: float, folds: int
    ) -> None:
        digest = hashlib.sha256()
        for parameter in head.parameters():
            digest.update(parameter.detach().cpu().double().numpy().tobytes())
        self._facts = TrainingFacts(
            rows=rows,
            kept=kept,
            aurc=aurc,
            baseline_aurc=baseline_aurc,
            digest=digest.hexdigest(),
            folds=folds,
        )


def starting_weights(part: nn.Module) -> dict[str, Tensor]:
    """A copy of the part's state, without its record and without lazy tensors, which have no values yet."""
    return {
        name: value.clone()
        for name, value in part.state_dict().items()
        if isinstance(value, Tensor) and not name.startswith("_record.") and not nn.parameter.is_lazy(value)
    }


_ROBUST_COLUMNS = 6
_FALSE_ALARM = 1e-6


def sketches(values: Tensor, features: Tensor | None, is_probs: bool = False, robust: bool = False) -> Tensor:
    """Two fixed projections of each row's outputs and features, [n, 2] on the CPU.

    `robust` adds six that rounding hardly moves: they take no logarithm, and ignore the far tail of the
    logits.
    """
    parts = [values] if features is None else [values, features]
    width = sum(part.shape[1] for part in parts)
    generator = torch.Generator().manual_seed(0)
    exact, more = (
        torch.randn(k, width, generator=generator, dtype=torch.float64, device="cpu")
        for k in (2, _ROBUST_COLUMNS)
    )

    def projected(*parts: Tensor) -> Tensor:
        values, *features = (part.cpu().double() for part in parts)
        x = torch.cat([(values.log() if is_probs else values).clamp(min=-1000), *features], 1)
        columns = [row_sum(x * direction) for direction in exact]
        if robust:
            floor = (values.amax(1, keepdim=True) - 40).clamp(min=-1000)
            columns.append(torch.cat([values.maximum(floor), *features], 1) @ more.T)
        return torch.column_stack(columns)

    return by_rows(projected, 64 * width, *parts)


def label_codes(labels: Tensor | None, rows: int) -> Tensor:
    """One integer [n] on the CPU for each row's labels, which may be multi-hot; 0 where there are none."""
    if labels is None:
        return torch.zeros(rows, dtype=torch.long, device="cpu")
    if labels.ndim == 1:
        return labels.cpu()
    codes = torch.randint(2**31, labels.shape[1:], generator=torch.Generator().manual_seed(0), device="cpu")
    return by_class_rows(lambda y: (y * codes).sum(1), labels.cpu())


class Order:
    """An order of n rows that depends on the rows alone, by their labels and their sketches [n, S].

    Attributes:
        rows: [n], their indices in that order.
        labels, sketches: in that order. One integer stands for a row's multi-hot labels.
    """

    def __init__(self, labels: Tensor | None, sketches: Tensor) -> None:
        labels = label_codes(labels, len(sketches))
        rows = sketches[:, 0].argsort(stable=True)
        self.rows = rows[labels[rows].argsort(stable=True)]
        self.labels, self.sketches = labels[self.rows], sketches[self.rows].float()

    def generator(self, seed: int) -> torch.Generator:
        # With the seed alone, every data set of one size would be dealt the same places in its sorted order.
        return torch.Generator().manual_seed(seed + zlib.crc32(self.labels.numpy().tobytes()))

    def without(self, used: Tensor) -> Tensor:
        """The rows not marked in `used` [n], shuffled, since a part may divide its own split by position."""
        rest = self.rows[~used]
        return rest[shuffled(len(rest), self.generator(0))]


def unused_rows(record: TrainingRecord, order: Order, step: str) -> Tensor | None:
    """None if the rows in `order` are new, and those that were not set apart if `fit` saw them all.

    Anything between is refused, since a threshold set on a trained step's own rows is too optimistic.
    """
    old_labels, old, used = record.labels.cpu(), record.prints.cpu(), record.used.cpu()
    new = order.sketches[:, : old.shape[1]]  # An older file holds the first two alone.
    # A second pass of the model may differ in its last bits. That can swap neighbours in the order of the
    # first column, which the others then show.
    close = [False]
    if torch.equal(order.labels, old_labels):
        close = ((new - old).abs() <= 1e-3 * old.std(0)).all(0).tolist()
    if all(close) and not used.all():
        return order.without(used)
    labels, old = torch.cat([order.labels, old_labels[used]]), old[used]
    robust = slice(2 if new.shape[1] > 2 else 0, None)
    if (
        close[0]
        or _equal_too_often(labels, new, old)
        or near_too_often(labels, new[:, robust], old[:, robust])
    ):
        raise ValueError(
            f"these rows include some that the {step} was trained on, maybe in another precision, and "
            "its split cannot be set apart; give rows that it never saw, or the very Outputs that fit saw, "
            "or call fit again"
        )
    return None


def _equal_too_often(labels: Tensor, new: Tensor, old: Tensor) -> bool:
    """Whether more `new` sketches equal an `old` one than chance explains. `labels` has both in turn.

    Distinct rows can be equal, as with vote fractions. A new row then equals an old one about as often as
    an old row equals another, which Fisher's exact test compares.
    """
    from scipy.stats import hypergeom  # Slow to import, and seldom needed.

    keys = torch.cat([new[:, :2], old[:, :2]]).view(torch.int64)[:, 0] + labels
    hits = int(torch.isin(keys[: len(new)], keys[len(new) :]).sum())
    counts = keys[len(new) :].unique(return_counts=True)[1]
    return hypergeom.sf(hits - 1, len(keys), hits + int(counts[counts > 1].sum()), len(new)) < _FALSE_ALARM


def near_too_often(labels: Tensor, new: Tensor, old: Tensor) -> bool:
    """Whether more `new` points lie near an `old` one than chance explains, as rounded rows would.

    Pool the rows, and pair those of one label that are each other's nearest. That takes no notice of which
    are new, so if the two samples are independent, a pair is mixed by chance alone, or less often if their
    sources differ. A row that comes twice makes a close mixed pair. The closest 16, 32, … pairs are each
    tested.
    """
    from scipy.spatial import KDTree  # Slow to import, and seldom needed.
    from scipy.stats import binom

    pooled = torch.cat([new, old]).double()
    points = torch.column_stack(
        [pooled / pooled.std(0).clamp(min=1e-30), 1e3 * labels.unique(return_inverse=True)[1]]
    )
    # A point that comes more than twice has no one nearest. Shuffling keeps other ties blind to the sample.
    _, point_of_row, copies = points.unique(dim=0, return_inverse=True, return_counts=True)
    rows = np.random.default_rng(0).permutation(np.flatnonzero(copies[point_of_row] <= 2))
    if len(rows) < 2:
        return False
    own, is_new = np.arange(len(rows)), rows < len(new)
    distances, found = KDTree(points[rows]).query(points[rows], k=2)
    nearest = np.where(found[:, 0] == own, found[:, 1], found[:, 0])
    pairs = np.flatnonzero((nearest[nearest] == own) & (own < nearest))
    mixed = (is_new != is_new[nearest])[pairs[distances[pairs, 1].argsort(kind="stable")]].cumsum()
    counts = np.unique(np.minimum(2 ** np.arange(4, 40), len(pairs)))
    chance = 2 * is_new.mean() * (1 - is_new.mean()) * len(rows) / (len(rows) - 1)
    level = _FALSE_ALARM / len(counts)
    return len(pairs) > 0 and binom.sf(mixed[counts - 1] - 1, counts, chance).min() < level
