"""Fit the steps of a chain, and note what the calibration is for."""

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from torchsets._core import checks
from torchsets._core.errors import rows_from, warn
from torchsets._core.modules import all_or_nothing
from torchsets._parts.fingerprints import threshold_digest
from torchsets._parts.sketches import Order
from torchsets.classifier import _drift
from torchsets.classifier._allocation import allocate, calibration_sets, sketches_of
from torchsets.classifier._chain import OTHER_MODEL, Chain, ChainFacts, Data
from torchsets.classifier._chance import warn_if_at_chance
from torchsets.classifier._step import Step
from torchsets.outputs import Outputs
from torchsets.outputs._batch import Batch, Rows
from torchsets.outputs._distributed import adopt_first


@torch.no_grad()
def learn(
    chain: Chain, data: Data, steps: list[Step], split: Mapping[str, float], seed: int, parts: nn.Module
) -> None:
    """Change all of `steps` or, on any failure, none. `parts` holds their modules."""
    data = chain.source.as_outputs(data)
    weights, from_loader = {step.name: split[step.name] for step in steps}, not isinstance(data, Outputs)
    saw_rows = any(step.record is not None and len(step.record.used) for step in chain.pipeline.steps)
    with all_or_nothing(parts):
        if not isinstance(data, Outputs) and len(steps) == 1 and steps[0].streams and not saw_rows:
            seen, is_fresh = _fit_in_passing(chain, steps[0], data, weights, seed), True
        else:
            rows = chain.rows(data, any(step.needs_labels for step in steps))
            splits, unseen = allocate(rows, chain.pipeline.steps, weights, seed) if steps else ({}, rows)
            is_fresh = len(unseen) > 0 and (bool(steps) or not saw_rows)
            chain.pipeline.fit(splits)
            last = splits.get(chain.pipeline.steps[-1].name)
            seen = _drift.sampled(last or unseen or rows, chain.pipeline.loops)
        # Outputs that name another model than the classifier's calibrate that one.
        origin = chain.origin() if from_loader else seen.origin
        if origin is not None and origin.differs_from(chain.origin()):
            warn(f"{OTHER_MODEL}, so no promise holds; collect them with this classifier")
        if from_loader and chain.source.has_peers():
            # Each has learned from the same rows, but training on a GPU does not repeat to the last bit.
            adopt_first(parts)
        warn_if_at_chance(seen)
        profile = chain.measure_profile(seen, is_fresh)
        chain.pipeline.stamp({"model.weights": origin.weights} if origin and origin.weights else {})
    thresholds = {step.name: threshold_digest(step.module) for step in steps if step.record is None}
    facts = ChainFacts(
        names=seen.classes,
        weights=chain.model_weights(),
        origin=origin,
        profile=profile,
        finds_channels=chain.facts is None or chain.facts.finds_channels,
    )
    if steps:
        facts = replace(facts, thresholds=thresholds, classes=seen.class_count, per_row=sorted(seen.per_row))
    chain.set_facts(facts)


def _fit_in_passing(
    chain: Chain, step: Step, loader: Iterable[Any], weights: Mapping[str, float], seed: int
) -> Batch:
    """Fit as from the loader's `Outputs`, but keep only what the step needs. Returns a sample of rows."""
    kept, sample = Rows(), None
    for outputs, units in chain.source.read(loader):
        with rows_from(len(kept)):
            batch = chain.rows(outputs, True, sniff=sample is None)
            if sample is None:
                classes, sample = batch.class_count, _drift.Sample(batch.class_count, chain.pipeline.loops)
            checks.same_classes(batch.class_count, classes, "the first batch")
            prepared = chain.pipeline.prepare(step, batch)
        needed = prepared.only((*step.needs, "labels"))
        kept.add(needed | ({"sketches": sketches_of(batch)} if units else {}), units)
        sample.add(batch.columns() | ({"units": _hashed(units)} if units else {}))
    columns, device = kept.joined(), prepared.true_labels.device
    if "units" in columns:
        order = Order(columns["labels"], columns.pop("sketches"))
        rows = calibration_sets(order, columns["units"], weights, seed)[step.name]
        columns = {name: x[rows] for name, x in columns.items()}
    chain.pipeline.fit_prepared(step, prepared.with_columns(columns).to(device))
    assert sample is not None
    return batch.with_columns(sample.joined())


def _hashed(units: list[Any]) -> torch.Tensor:
    """Numbers that are the same in every batch."""
    return torch.tensor([zlib.crc32(str(unit).encode()) for unit in units], device="cpu")
