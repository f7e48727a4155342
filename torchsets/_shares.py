"""Give each part its own rows, and know a learned part's rows when they come again."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchsets import _checks, _units
from torchsets._arithmetic import row_sum
from torchsets._chunks import by_class_rows, by_rows
from torchsets.outputs import Outputs
from torchsets.selection._record import TrainingRecord

DEFAULT_SPLIT = {"head": 4.0, "rule": 1.0, "selector": 1.0, "temperature": 0.25}


def check_split(split: Any, parts: Sequence[str]) -> dict[str, float]:
    if split is None:
        return dict(DEFAULT_SPLIT)
    if not isinstance(split, Mapping):
        raise TypeError(f"split must map parts to shares, as in {DEFAULT_SPLIT}; got {split!r}")
    if unknown := [part for part in split if part not in DEFAULT_SPLIT]:
        raise ValueError(f"split has the unknown part {unknown[0]!r}; the parts are {list(DEFAULT_SPLIT)}")
    if missing := [part for part in parts if part not in split]:
        raise ValueError(f"split has no share for {missing[0]!r}; give one to each of {list(parts)}")
    return {part: _checks.number(f"split[{part!r}]", split[part], 0, ends="()") for part in split}


class Order:
    """An order of n rows that depends on the rows alone, by their labels [n] and `prints` [n, 2].

    Attributes:
        rows: [n], their indices in that order.
        labels, prints: in that order.
    """

    def __init__(self, labels: Tensor, prints: Tensor) -> None:
        rows = prints[:, 0].argsort(stable=True)
        self.rows = rows[labels[rows].argsort(stable=True)]
        self.labels, self.prints = labels[self.rows], prints[self.rows].float()

    def generator(self, seed: int) -> torch.Generator:
        # With the seed alone, every data set of one size would be dealt the same places in its sorted order.
        return torch.Generator().manual_seed(seed + zlib.crc32(self.labels.numpy().tobytes()))

    def without(self, used: Tensor) -> Tensor:
        """The rows not marked in `used` [n], shuffled, since a part may split its own share by position."""
        rest = self.rows[~used]
        return rest[torch.randperm(len(rest), generator=self.generator(0))]

    @classmethod
    def of(cls, outputs: Outputs) -> "Order":
        labels = (
            torch.zeros(len(outputs), dtype=torch.long) if outputs.labels is None else outputs.labels.cpu()
        )
        if labels.ndim == 2:
            codes = torch.randint(2**31, labels.shape[1:], generator=torch.Generator().manual_seed(0))
            labels = by_class_rows(lambda y: (y * codes).sum(1), labels)
        return cls(labels, prints(outputs))


def prints(outputs: Outputs) -> Tensor:
    """Two fixed projections of each row's outputs and features, [n, 2] on the CPU."""
    parts = [outputs._values] if outputs.features is None else [outputs._values, outputs.features]
    width = sum(part.shape[1] for part in parts)
    directions = torch.randn(2, width, generator=torch.Generator().manual_seed(0), dtype=torch.float64)

    def projected(*parts: Tensor) -> Tensor:
        values, *features = (part.cpu().double() for part in parts)
        x = torch.cat([(values.log() if outputs.kind == "probs" else values).clamp(min=-1000), *features], 1)
        return torch.column_stack([row_sum(x * direction) for direction in directions])

    return by_rows(projected, 64 * width, *parts)


def set_apart(
    records: Mapping[str, TrainingRecord], outputs: Outputs, split: Mapping[str, float], seed: int
) -> tuple[dict[str, Outputs], Outputs]:
    """A share under `split` for each part in `records`, and the rows left for the thresholds.

    Every record keeps which rows were set apart, since the head also depends on the temperature's.
    """
    if not records:
        return {}, outputs
    order = Order.of(outputs)
    rest = sum(weight for part, weight in split.items() if part not in records)
    weights = {part: split[part] for part in records} | ({"thresholds": rest} if rest else {})
    shares = _deal(order, outputs.units, weights, seed)
    used = torch.isin(order.rows, torch.cat([shares[part] for part in records]))
    for record in records.values():
        record.labels, record.prints, record.used = order.labels.clone(), order.prints.clone(), used.clone()
    return {part: outputs[shares[part]] for part in records}, outputs[order.without(used)]


def threshold_shares(outputs: Outputs, split: Mapping[str, float], seed: int) -> dict[str, Outputs]:
    """A disjoint share for each threshold in `split`, with one random row of each of its units."""
    if not split or (outputs.units is None and len(split) == 1):
        return dict.fromkeys(split, outputs)
    return {
        part: outputs[rows]
        for part, rows in threshold_rows(Order.of(outputs), outputs.units, split, seed).items()
    }


def threshold_rows(
    order: Order, units: Tensor | None, split: Mapping[str, float], seed: int
) -> dict[str, Tensor]:
    shares = _deal(order, units, split, seed)
    return (
        shares
        if units is None
        else {part: _units.first_of_each(units, rows) for part, rows in shares.items()}
    )


def without_used_rows(record: TrainingRecord, outputs: Outputs, part: str) -> Outputs:
    """All of `outputs` if its rows are new, and those that were not set apart if `fit` saw them all.

    Anything between is refused, since a threshold set on a learned part's own rows is too optimistic.
    """
    if not len(record.used):
        return outputs
    order = Order.of(outputs)
    labels, prints = order.labels, order.prints
    old_labels, old_prints, used = record.labels.cpu(), record.prints.cpu(), record.used.cpu()
    # A second pass of the model may differ in its last bits. That can swap neighbours in the order of the
    # first print, which the second print then shows.
    close = [False, False]
    if torch.equal(labels, old_labels):
        close = ((prints - old_prints).abs() <= 1e-3 * old_prints.std(0)).all(0).tolist()
    if all(close) and not used.all():
        return outputs[order.without(used)]
    if close[0] or _repeats(_keys(labels, prints), _keys(old_labels, old_prints), used):
        raise ValueError(
            f"these rows include some that the {part} was trained on, and its share cannot be set apart; "
            "give rows that it never saw, or the very Outputs that fit saw, or call fit again"
        )
    return outputs


def _deal(order: Order, units: Tensor | None, split: Mapping[str, float], seed: int) -> dict[str, Tensor]:
    """The indices of disjoint random shares in the proportions of `split`. A unit goes to one part whole.

    Each is in random order, and holds the same rows however a loader shuffled them.
    """
    generator = order.generator(seed)
    rows = order.rows[torch.randperm(len(order.rows), generator=generator)]
    unit_of_row, first = _units.numbered(rows if units is None else units.cpu()[rows])
    # Units are shuffled anew: in the order of their first rows, the large ones would come first.
    place = torch.randperm(len(first), generator=generator)[first.argsort().argsort()][unit_of_row]

    shares, start, so_far = {}, 0, 0.0
    for part, weight in split.items():
        so_far += weight
        stop = round(len(first) * so_far / sum(split.values()))
        if stop == start:
            raise ValueError(f"{len(first)} independent rows leave none for the {part}; give more rows")
        shares[part], start = rows[(start <= place) & (place < stop)], stop
    return shares


def _keys(labels: Tensor, prints: Tensor) -> Tensor:
    return prints.contiguous().view(torch.int64)[:, 0] + labels


def _repeats(new: Tensor, old: Tensor, used: Tensor) -> bool:
    """Whether more `new` rows equal one of the `used` rows of `old` than chance explains.

    Distinct rows can be equal, as with vote fractions. A new row then equals a used one about as often as
    a used row equals another, which Fisher's exact test compares.
    """
    from scipy.stats import hypergeom  # Slow to import, and seldom needed.

    hits = int(torch.isin(new, old[used]).sum())
    counts = old[used].unique(return_counts=True)[1]
    by_chance, total = int(counts[counts > 1].sum()), len(new) + int(used.sum())
    return hypergeom.sf(hits - 1, total, hits + by_chance, len(new)) < 1e-6
