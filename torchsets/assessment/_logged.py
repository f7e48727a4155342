"""Take the answers in a log for those of a classifier, if it was that classifier which gave them."""

from typing import Any

import torch

from torchsets._core import checks
from torchsets._core.checks import AT_ONCE
from torchsets._parts.part import describe, digest
from torchsets.data._batch import Batch
from torchsets.data._kinds import Kind
from torchsets.data._logs import ANSWERED, PREDICTOR
from torchsets.data._outputs import Outputs
from torchsets.results._prediction import Prediction


def predictor_digest(classifier: Any) -> str:
    """It is the same after `save` and `load`, with or without the model."""
    facts, origin = classifier._facts, classifier._calibrated_origin()
    profile = facts and facts.profile and facts.profile.to_json()
    parts = [classifier.rule, classifier.selector, classifier.review_cost, classifier.allowed]
    learned = [classifier._threshold_digests(), profile, origin and origin.weights]
    return f"torchsets-{digest([_settings(describe(parts)), *learned])[:16]}"


def _settings(description: Any) -> Any:
    """Without any function g, whose table takes its place in a file."""
    if isinstance(description, dict):
        return {name: _settings(x) for name, x in description.items() if name != "g" and x is not None}
    return list(map(_settings, description)) if isinstance(description, list) else description


def logged_prediction(classifier: Any, log: Outputs) -> Prediction:
    """What was answered, as it was logged. Nothing is predicted again."""
    if (found := log.origin and log.origin.weights) != (own := predictor_digest(classifier)):
        raise ValueError(
            f"the log's column {PREDICTOR!r} says {found}, but this predictor is {own}, so its promises are "
            "not about those answers; give the predictor that the service's file was exported from"
        )
    probs = checks.floats("probs", log._values)
    names, fields = classifier._names(probs.shape[1]), dict[str, Any]()
    for name in (x for x in ANSWERED if x in log.per_row):
        x = log.per_row[name]
        if name == "uncertainty":
            fields[name] = checks.uncertainty(x.to(probs), len(probs), AT_ONCE)
        elif x.shape in (probs.shape, probs.shape[:1]) and bool(((x == 0) | (x == 1)).all()):
            fields[name] = x.bool()
        else:
            raise ValueError(
                f"the log's column {name!r} must have true or false for each row, or for each of its "
                f"{probs.shape[1]} classes; log the file's output as it is"
            )
    if classifier.unknown is not None and "unknown" not in fields:
        raise ValueError("the log lacks the column 'unknown'; log each of the file's outputs under its name")
    checks.mask(fields["mask"], probs, "the log's column 'mask'", AT_ONCE)
    return Prediction(probs=probs, classes=names, **fields)


@torch.no_grad()
def logged_rows(classifier: Any, log: Outputs, labelled: bool) -> Batch:
    """The rows as they are after all steps, with the losses of what was answered."""
    prediction = logged_prediction(classifier, log)
    if labelled and log.labels is None:
        raise ValueError("the log has no labels; add a column label, or give Outputs.load(labels=…)")
    kind = Kind("probs", classifier._source.kind.multilabel)
    labels = None if log.labels is None else kind.labels(log.labels, prediction.probs)
    batch = Batch(
        prediction.probs, kind, labels=labels, units=log.units, names=prediction.classes, form=log.form
    )
    classifier._allowed_step.apply(batch)
    batch.probs, batch.mask, batch.unknown = prediction.probs, prediction.mask, prediction.unknown
    if classifier._answers().reward is not None:
        # It judges its own sets, which the log lacks where a shortlist or `allowed` has changed them.
        for step in (x for x in classifier._pipeline.steps if x.name in ("rule", "review")):
            step.apply(batch)
        batch.mask = torch.where(prediction.accepted[:, None], prediction.mask, batch.mask)
    batch.answers = batch.rule_sets()
    classifier._loss_step.apply(batch)
    vars(batch).update({name: getattr(prediction, name) for name in ANSWERED})
    return batch
