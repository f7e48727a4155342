"""Fit and calibrate the parts of a `SetClassifier`, each on its own rows."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch

from torchsets import _checks, _collect, _distributed, _drift, _provenance, _shares, _units
from torchsets._modules import all_or_nothing, evaluating
from torchsets.calibration import AverageSize, Tuned
from torchsets.calibration._split import SplitConformal
from torchsets.outputs import Outputs
from torchsets.selection import _losses

if TYPE_CHECKING:
    from torchsets.classifier import SetClassifier

LEARNED = ("head", "temperature")
"""The parts that only `fit` changes. The others are thresholds."""


@torch.no_grad()
def learn(c: "SetClassifier", data: Outputs | Iterable[Any], parts: list[str]) -> None:
    """Change all of `parts` or, on any failure, none."""
    modules, facts = c._parts(), c._facts
    try:
        with all_or_nothing(modules):
            if not isinstance(data, Outputs) and _streams(c):
                seen = _calibrate_in_passing(c, data)
            else:
                seen = c._labelled(data, required=needs_labels(c, parts))
                seen = _drift.sampled(c.rule, _learn_from(c, seen, parts) if parts else seen)
            if c._has_peers() and not isinstance(data, Outputs):
                # Each has learned from the same rows, but training on a GPU does not repeat to the last bit.
                _distributed.adopt_first(modules)
            _note(c, seen, parts)
    except BaseException:
        c._facts = facts
        raise


def _note(c: "SetClassifier", seen: Outputs, parts: list[str]) -> None:
    """Keep what the calibration is valid for, and how it treats a sample `seen` of its own rows."""
    thresholds = {name: getattr(c, name) for name in parts if name not in LEARNED}
    for name, part in thresholds.items():
        _provenance.stamp(name, part, c._upstream())
    c._facts = {"names": seen.classes, "weights": _provenance.weights_of(c.model)}
    if parts:
        c._facts |= {
            "thresholds": {name: _provenance.threshold_of(part) for name, part in thresholds.items()},
            "classes": seen._values.shape[1],
            "per_row": sorted(seen.per_row),
        }
    c._facts["profile"] = _drift.profile(c._predict(seen)[0]) | {"under": c._thresholds()}


def needs_labels(c: "SetClassifier", parts: list[str]) -> bool:
    return any(_needs_labels(c, part) for part in parts)


def _needs_labels(c: "SetClassifier", part: str) -> bool:
    if part == "selector":
        return not (c.selector and c.selector.true_risk)
    return part != "rule" or not isinstance(c.rule, AverageSize)


def _learn_from(c: "SetClassifier", outputs: Outputs, parts: list[str]) -> Outputs:
    """Each part comes after those that it reads. Returns rows that no learned part saw, if there are any."""
    everything = outputs
    records = {"head": c._record(), "temperature": c._temperature_record}
    for name, record in records.items():
        if name not in parts:
            outputs = _shares.without_used_rows(record, outputs, name)
    split = {part: c.split[part] for part in parts}
    shares, outputs = _shares.set_apart(
        {n: r for n, r in records.items() if n in parts}, outputs, split, c.seed
    )
    shares |= _shares.threshold_shares(outputs, {p: w for p, w in split.items() if p not in LEARNED}, c.seed)

    if rows := shares.get("temperature"):
        logits = c._kind.logits(c._on_device(rows._values))
        c._scaling.fit(logits, c._kind.labels(rows.labels, logits))
    if rows := shares.get("rule"):
        rule: Any = c.rule
        probs = c._probs(rows)
        labels = None if rows.labels is None else c._kind.labels(rows.labels, probs)
        with evaluating(rule):
            rule.calibrate(probs, labels, **rows._values_for(rule, probs))
    if rows := shares.get("head"):
        assert c.head is not None
        evidence = c._evidence(rows._values, *c._sets(rows), rows.features, rows.view_logits)
        losses: Any = c._observed(evidence.mask, evidence.probs, rows)
        # Weights from an earlier fit may have seen rows that now set a threshold.
        c.head.load_state_dict(c._head_start, strict=False)
        labels = None if c._kind.multilabel else rows.labels
        result = c.trainer.fit(c.head, evidence, losses, labels=labels, units=rows.units)
        c._record().note(c.head, result.rows, result.beat_baseline, result.aurc, result.baseline_aurc)
    if rows := shares.get("selector"):
        assert c.selector is not None
        probs, mask, risk = c._sets(rows)
        losses = None if c.selector.true_risk else c._observed(mask, probs, rows)
        if c.selector.delta is not None and not c._kind.multilabel:
            # A rare large loss that these rows happen to lack would void the certificate.
            per_row = rows._values_for(c.loss, probs)
            c.selector._check_losses(_losses.by_class(c.loss, mask, probs, **per_row), "could have")
        c.selector.calibrate(c._uncertainty(rows, probs, mask, risk), losses)
    return shares.get("selector") or outputs or everything


def _streams(c: "SetClassifier") -> bool:
    """Whether the rule is the only part that needs rows, and needs nothing of them but true-class scores."""
    return (
        c._parts_with_rows() == ["rule"]
        and c.head is None
        and getattr(type(c.rule), "calibrate", None) is SplitConformal.calibrate
        and not isinstance(c.rule.score, Tuned)
    )


def _calibrate_in_passing(c: "SetClassifier", loader: Iterable[Any]) -> Outputs:
    """Calibrate as from the loader's `Outputs`, but keep a few numbers a row. Returns a sample of them."""
    rule: Any = c.rule
    kept, values = _collect.Rows(), _collect.Rows()
    sample: Any = None
    units: list[Any] = []
    classes = 0
    with evaluating(rule):
        for batch, batch_units in c._batches(loader):
            with _checks.rows_from(len(kept)):
                batch = c._labelled(batch, required=True, sniff=not kept)
                probs = c._probs(batch)
                classes = classes or probs.shape[1]
                _checks.same_classes(probs.shape[1], classes, "the first batch")
                labels = _checks.labels(batch.labels, probs)
                fields = {"scores": rule._true_scores(probs, labels), "labels": labels}
                values.add(rule._values(probs, batch._values_for(rule, probs)))
            kept.add(fields | ({"prints": _shares.prints(batch)} if batch_units else {}))
            units += batch_units
            sample = sample or _drift.Sample(rule, classes)
            sample.add(batch._columns())
    fields = kept.joined()
    rows: Any = slice(None)
    if units:
        order = _shares.Order(fields["labels"], fields["prints"])
        rows = _shares.threshold_rows(order, _units.checked(units, order.rows), {"rule": 1}, c.seed)["rule"]
    scores, labels = (fields[name][rows].to(probs.device) for name in ("scores", "labels"))
    per_row = {name: column[rows].to(probs.device) for name, column in values.joined().items()}
    rule._settle(scores, labels, classes, per_row)
    return batch._with(sample.joined())
