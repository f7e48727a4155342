"""Give each part its own rows, and know the head's rows when they come again."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchsets import _checks
from torchsets._arithmetic import row_sum
from torchsets._chunks import by_class_rows
from torchsets.outputs import Outputs
from torchsets.selection._record import TrainingRecord

DEFAULT_SPLIT = {"head": 4.0, "rule": 1.0, "selector": 1.0}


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


def set_head_apart(
    record: TrainingRecord, outputs: Outputs, split: Mapping[str, float], seed: int
) -> tuple[Outputs, Outputs]:
    """The head's share under `split`, and the rows left for the thresholds. `record` keeps which is which."""
    order, record.labels, record.prints = _fingerprints(outputs)
    rest = sum(weight for part, weight in split.items() if part != "head")
    two_way = {"head": split["head"], "thresholds": rest} if rest else split
    head_rows = _deal(order, outputs.units, two_way, seed)["head"]
    record.used = torch.isin(order, head_rows)
    return outputs[head_rows], outputs[order[~record.used]]


def threshold_shares(outputs: Outputs, split: Mapping[str, float], seed: int) -> dict[str, Outputs]:
    """A disjoint share for each threshold in `split`, with one random row of each of its units."""
    if not split or (outputs.units is None and len(split) == 1):
        return dict.fromkeys(split, outputs)
    shares = _deal(_fingerprints(outputs)[0], outputs.units, split, seed)
    if outputs.units is not None:
        # A share is in random order, so each unit's first row is a seeded draw.
        shares = {part: rows[_units(outputs.units.cpu()[rows])[1]] for part, rows in shares.items()}
    return {part: outputs[rows] for part, rows in shares.items()}


def without_head_rows(record: TrainingRecord, outputs: Outputs) -> Outputs:
    """All of `outputs` if its rows are new, and those that the head did not get if `fit` saw them all.

    Anything between is refused, since a threshold set on the head's own rows is too optimistic.
    """
    if not len(record.used):
        return outputs
    order, labels, prints = _fingerprints(outputs)
    old_labels, old_prints, used = record.labels.cpu(), record.prints.cpu(), record.used.cpu()
    # A second pass of the model may differ in its last bits. That can swap neighbours in the order of the
    # first print, which the second print then shows.
    close = [False, False]
    if torch.equal(labels, old_labels):
        close = ((prints - old_prints).abs() <= 1e-3 * old_prints.std(0)).all(0).tolist()
    if all(close) and not used.all():
        return outputs[order[~used]]
    if close[0] or _repeats(_keys(labels, prints), _keys(old_labels, old_prints), used):
        raise ValueError(
            "these rows include some that the head was trained on, and its share cannot be set apart; "
            "give rows that it never saw, or the very Outputs that fit saw, or call fit again"
        )
    return outputs


def _deal(order: Tensor, units: Tensor | None, split: Mapping[str, float], seed: int) -> dict[str, Tensor]:
    """The indices of disjoint random shares in the proportions of `split`. A unit goes to one part whole.

    `order` comes from `_fingerprints`, so the shares hold the same rows however a loader shuffled them.
    """
    generator = torch.Generator().manual_seed(seed)
    rows = order[torch.randperm(len(order), generator=generator)]
    unit_of_row, first = _units(rows if units is None else units.cpu()[rows])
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


def _units(units: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's unit in 0…U−1, [n], and each unit's first row, [U]."""
    distinct, unit_of_row = units.unique(return_inverse=True)
    first = torch.full((len(distinct),), len(units))
    return unit_of_row, first.scatter_reduce(0, unit_of_row, torch.arange(len(units)), "amin")


def _fingerprints(outputs: Outputs) -> tuple[Tensor, Tensor, Tensor]:
    """An order [n] that depends on the rows alone, and in it their labels [n] and two projections [n, 2]."""
    assert outputs.labels is not None
    width = outputs._values.shape[1] + (0 if outputs.features is None else outputs.features.shape[1])
    directions = torch.randn(2, width, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    chunks = []
    for start in range(0, len(outputs), 1024):
        x = outputs._values[start : start + 1024].cpu().double()
        x = (x.log() if outputs.kind == "probs" else x).clamp(min=-1000)
        if outputs.features is not None:
            x = torch.cat([x, outputs.features[start : start + 1024].cpu().double()], 1)
        chunks.append(torch.column_stack([row_sum(x * direction) for direction in directions]))
    prints, labels = torch.cat(chunks), outputs.labels.cpu()
    if outputs.multilabel:
        codes = torch.randint(2**31, labels.shape[1:], generator=torch.Generator().manual_seed(0))
        labels = by_class_rows(lambda y: (y * codes).sum(1), labels)
    order = prints[:, 0].argsort(stable=True)
    order = order[labels[order].argsort(stable=True)]
    return order, labels[order], prints[order].float()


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
