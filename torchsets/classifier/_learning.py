"""Fit the steps of a chain, and note what the calibration is for."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from torchsets._core import checks
from torchsets._core.checks import AT_ONCE
from torchsets._core.errors import rows_from
from torchsets._core.grouping import first_rows
from torchsets._core.modules import all_or_nothing
from torchsets._parts.fingerprints import threshold_digest
from torchsets._parts.record import Order
from torchsets.assessment import _drift
from torchsets.classifier._allocation import allocate, calibration_sets, sketches_of
from torchsets.classifier._chain import Chain, ChainFacts, Data
from torchsets.classifier._copies import Marks
from torchsets.classifier._screening import Identity, Screening, SeenRows
from torchsets.classifier._step import Step
from torchsets.data import Outputs
from torchsets.data._batch import Batch, Rows
from torchsets.data._loaders import adopt_first


@torch.no_grad()
def learn(
    chain: Chain, data: Data, steps: list[Step], split: Mapping[str, float], seed: int, parts: nn.Module
) -> None:
    """Change all of `steps` or, on any failure, none. `parts` holds their modules."""
    data = chain.as_outputs(data)
    weights, from_loader = {step.name: split[step.name] for step in steps}, not isinstance(data, Outputs)
    saw_rows = any(step.record is not None and len(step.record.used) for step in chain.pipeline.steps)
    with all_or_nothing(parts):
        if not isinstance(data, Outputs) and len(steps) == 1 and steps[0].streams and not saw_rows:
            (seen, screening), is_fresh = _fit_in_passing(chain, steps[0], data, weights, seed), True
        else:
            rows, screening = screened(chain, chain.outputs_of(data), any(x.needs_labels for x in steps))
            splits, unseen = allocate(rows, chain.pipeline.steps, weights, seed) if steps else ({}, rows)
            is_fresh = len(unseen) > 0 and (bool(steps) or not saw_rows)
            chain.pipeline.fit(splits)
            last = splits.get(chain.pipeline.steps[-1].name)
            seen = _drift.sampled(last or unseen or rows, chain.pipeline.loops)
        origin = chain.origin() if from_loader else seen.origin
        if from_loader and chain.source.has_peers():
            # Each has learned from the same rows, but training on a GPU does not repeat to the last bit.
            adopt_first(parts)
        profile = chain.measure_profile(seen, is_fresh)
        chain.pipeline.stamp()
    thresholds = {step.name: threshold_digest(step.module) for step in steps if step.record is None}
    seen_rows = SeenRows.of(screening.marks) if screening.has_labels and steps else None
    facts = ChainFacts(
        names=seen.classes,
        weights=chain.model_weights(),
        origin=origin,
        form=seen.form,
        profile=profile,
        finds_channels=chain.facts is None or chain.facts.finds_channels,
        copies=screening.copies,
        seen=None if seen_rows is None else seen_rows.to_json(),
    )
    if steps:
        facts = replace(facts, thresholds=thresholds, classes=seen.class_count, per_row=sorted(seen.per_row))
    chain.set_facts(facts)


def screened(chain: Chain, outputs: Outputs, labelled: bool) -> tuple[Batch, Screening]:
    """The rows to learn from, once they have passed the checks, with each copy once."""
    if outputs.origin is not None:
        chain.require_same_model(outputs.origin, chain.origin())
    rows = chain.rows(outputs, labelled)
    screening = chain.screening(rows, outputs)
    screening.require_fit_to_learn_from()
    return screening.without_copies(rows), screening


def _fit_in_passing(
    chain: Chain, step: Step, loader: Iterable[Any], weights: Mapping[str, float], seed: int
) -> tuple[Batch, Screening]:
    """Fit as from the loader's `Outputs`, but keep only what the step and the checks need.

    Returns a sample of the rows, and the screening of all.
    """
    kept, sample = Rows(), None
    for piece in chain.source.read(loader):
        with rows_from(len(kept)):
            batch = chain.rows(piece.outputs, True, sniff=sample is None)
            if sample is None:
                classes, sample = batch.class_count, _drift.Sample(batch.class_count, chain.pipeline.loops)
            checks.same_classes(batch.class_count, classes, "the first batch")
            prepared = chain.pipeline.prepare(step, batch)
        needed = prepared.only((*step.needs, "labels")) | chain.marks(batch, piece.outputs.features)
        sample.add(batch.columns() | {"row": len(kept) + torch.arange(len(batch), device="cpu")})
        kept.add(needed | ({"sketches": sketches_of(batch)} if piece.units else {}), piece)
    assert sample is not None
    columns, seen = kept.joined(), sample.joined()
    if "logits" not in chain.source.trust:  # The first batch may have been too small to tell.
        batch.kind.refuse_probabilities(seen["values"], AT_ONCE)
    marks, identity = Marks.take_from(columns), Identity(columns.pop("copies", None))
    screening = Screening(marks, identity, batch, columns.get("units"), chain.source.trust)
    screening.require_fit_to_learn_from()
    rows, sampled = torch.from_numpy(screening.rows), seen.pop("row")
    if screening.units is not None:
        columns["units"], seen["units"] = screening.units, screening.units[sampled]
        order = Order(columns["labels"][rows], columns.pop("sketches")[rows])
        rows = rows[calibration_sets(order, screening.units[rows], weights, seed)[step.name]]
    columns = {name: x[rows] for name, x in columns.items()}
    chain.pipeline.fit_prepared(step, prepared.with_columns(columns).to(prepared.true_labels.device))
    once = torch.from_numpy(np.sort(first_rows(screening.groups[sampled.numpy()])))
    return batch.with_columns(seen)[once], screening
