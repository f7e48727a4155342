"""Give each step that learns a split of its own."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchsets._core import checks
from torchsets._core.draws import shuffled
from torchsets._core.grouping import first_of_each_unit, number_units
from torchsets._parts.record import Order, TrainingRecord, sketches, unused_rows
from torchsets.assessment._plan import divide
from torchsets.classifier._step import Step
from torchsets.data._batch import Batch


def split_weights(split: Any, steps: Sequence[Step]) -> dict[str, float]:
    """`SetClassifier(split=…)`, checked and with its default."""
    default = {step.name: step.split_weight for step in steps if step.split_weight}
    needed = [step.name for step in steps if step.takes_rows()]
    if split is None:
        return default
    if not isinstance(split, Mapping):
        raise TypeError(f"split must map parts to weights, as in {default}; got {split!r}")
    if unknown := [part for part in split if part not in default]:
        raise ValueError(f"split has the unknown part {unknown[0]!r}; the parts are {list(default)}")
    if missing := [part for part in needed if part not in split]:
        raise ValueError(f"split has no weight for {missing[0]!r}; give one to each of {needed}")
    return {part: checks.number(f"split[{part!r}]", split[part], 0, ends="()") for part in split}


def independent_rows(batch: Batch) -> int:
    return len(batch if batch.units is None else batch.units.unique())


def by_need(batch: Batch, steps: Sequence[Step], weights: Mapping[str, float]) -> dict[str, float]:
    """`weights` for these rows, changed if they would leave a threshold short."""
    fewest = {step.name: step.fewest_rows(batch) for step in steps if step.name in weights}
    return divide(independent_rows(batch), weights, {name: x for name, x in fewest.items() if x})


def allocate(
    batch: Batch, steps: Sequence[Step], weights: Mapping[str, float], seed: int, may_adapt: bool = False
) -> tuple[dict[str, Batch], Batch]:
    """Disjoint splits for the steps named in `weights`, and the rows that no trained step has seen.

    Trained steps are dealt to first, from the last to the first, and each records all the rows that any got.
    A seed gives the same splits in every release, so that order is fixed. If it `may_adapt`, the weights go
    through `by_need`.
    """
    records = {step.name: step.record for step in reversed(steps) if step.record is not None}
    # What was learned before any `fit`, such as a probe, saw its rows before the others were dealt theirs.
    for step in [*(x for x in steps if not x.split_weight), *(x for x in reversed(steps) if x.split_weight)]:
        if step.record is not None and len(step.record.used) and step.name not in weights:
            batch = _without_used_rows(step.record, batch, step.name)
    sizes = by_need(batch, steps, weights) if may_adapt else weights
    trained = {name: sizes[name] for name in records if name in weights}
    thresholds = {name: weight for name, weight in weights.items() if name not in trained}
    splits = {}
    if trained:
        order = Order(batch.labels, sketches_of(batch, robust=True))
        rest = {"thresholds": sum(sizes[name] for name in thresholds)} if thresholds else {}
        dealt = deal(order, batch.units, trained | rest, seed)
        splits = {name: batch[dealt[name]] for name in trained}
        used = note_rows(
            [records[name] for name in trained], order, torch.cat([dealt[name] for name in trained])
        )
        batch = batch[order.without(used)]
    if not thresholds or (batch.units is None and len(thresholds) == 1):
        return splits | dict.fromkeys(thresholds, batch), batch
    # From the rows that are left, so that `calibrate` divides them as `fit` did.
    thresholds = by_need(batch, steps, thresholds) if may_adapt else thresholds
    dealt = calibration_sets(Order(batch.labels, sketches_of(batch)), batch.units, thresholds, seed)
    return splits | {name: batch[rows] for name, rows in dealt.items()}, batch


def sketches_of(batch: Batch, robust: bool = False) -> Tensor:
    return sketches(batch.values, batch.features, batch.kind.field == "probs", robust)


def note_rows(records: Iterable[TrainingRecord], order: Order, rows: Tensor) -> Tensor:
    """Have each record know all the rows in `order`, and that `rows` were used. Returns those as a mask."""
    used = torch.isin(order.rows, rows)
    for record in records:
        record.note_rows(order.labels, order.sketches, used)
    return used


def _without_used_rows(record: TrainingRecord, batch: Batch, step: str) -> Batch:
    """The step may have seen the rows with their features, or without."""
    for seen in [batch, batch.with_columns({"values": batch.values})][: 1 + (batch.features is not None)]:
        if (rows := unused_rows(record, Order(batch.labels, sketches_of(seen, True)), step)) is not None:
            return batch[rows]
    return batch


def calibration_sets(
    order: Order, units: Tensor | None, weights: Mapping[str, float], seed: int
) -> dict[str, Tensor]:
    """The indices of a split for each threshold, with one random row of each of its units."""
    splits = deal(order, units, weights, seed)
    return (
        splits if units is None else {name: first_of_each_unit(units, rows) for name, rows in splits.items()}
    )


def deal(order: Order, units: Tensor | None, weights: Mapping[str, float], seed: int) -> dict[str, Tensor]:
    """The indices of disjoint random splits in the proportions of `weights`. A unit goes to one step whole.

    Each is in random order, and holds the same rows however a loader shuffled them.
    """
    generator = order.generator(seed)
    rows = order.rows[shuffled(len(order.rows), generator)]
    unit_of_row, first = number_units(rows if units is None else units.cpu()[rows])
    # Units are shuffled anew: in the order of their first rows, the large ones would come first.
    place = shuffled(len(first), generator)[first.argsort().argsort()][unit_of_row]

    splits, start, so_far = {}, 0, 0.0
    for step, weight in weights.items():
        so_far += weight
        stop = round(len(first) * so_far / sum(weights.values()))
        if stop == start:
            raise ValueError(f"{len(first)} independent rows leave none for the {step}; give more rows")
        splits[step], start = rows[(start <= place) & (place < stop)], stop
    return splits
