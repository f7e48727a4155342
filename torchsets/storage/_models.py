"""What a predictor records of its model, and getting that model again."""

import dataclasses
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from torchsets._core.files import Name
from torchsets._core.modules import within_wrappers
from torchsets._parts.fingerprints import weights_digest
from torchsets._parts.fitted import facts_of
from torchsets.classifier import SetClassifier
from torchsets.classifier._probe import Probe, probe_of, with_probe
from torchsets.data._model import model_names
from torchsets.data._origin import Origin, origin_of
from torchsets.data._pretrained import at_revision


def model_record(c: SetClassifier, path: Name) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Entries for the description, and the tensors of a probe."""
    facts, record, tensors = facts_of(c), dict[str, Any](), {}
    origin = (facts and facts.origin) if c.model is None else origin_of(c.model, None, c.features)
    if origin and (origin.name or origin.test_image is not None):
        record["model"] = dataclasses.replace(origin, weights=None).stored_in(path).to_json()
    if c.model is not None and (probe := probe_of(c.model)) is not None:
        layer = next(name for name, x in within_wrappers(c.model)[-1].named_modules() if x is probe)
        record["probe"] = {"layer": layer, "classes": model_names(c.model)}
        tensors = {f"probe.{name}": x.cpu().clone().contiguous() for name, x in probe.state_dict().items()}
    return record, tensors


def recorded_model(
    record: Mapping[str, Any], path: Name, name: str | None, checkpoint: Name | None
) -> nn.Module:
    """`name` and `checkpoint` replace those in the record, as where the weights have moved."""
    origin = Origin.from_json(record.get("model", {})).read_from(path)
    if not (name := name or origin.name):
        raise ValueError(f"{path} does not say which model it is for; name that with --model")
    revision, own_checkpoint = (origin.revision, origin.checkpoint) if name == origin.name else (None, None)
    try:
        model = _fetched(name, revision, checkpoint or own_checkpoint, origin.size)
    except OSError as error:
        raise ValueError(
            f"{path} needs the model {name}, which cannot be had ({error}); pass the model to ts.load, or "
            "give --model or --checkpoint"
        ) from error
    now = origin_of(model, None, None).preprocessing
    if origin.test_image is None and origin.preprocessing not in (None, now):  # Older files have only these.
        raise ValueError(
            f"{path} was calibrated with the preprocessing {origin.preprocessing}, but the model's is {now}; "
            "calibrate again"
        )
    return model


def _fetched(name: str, revision: str | None, checkpoint: Name | None, size: int | None) -> nn.Module:
    """Where a mirror or an offline cache lacks the revision, today's may still pass `change_in`."""
    if revision is not None:
        with suppress(OSError):
            return at_revision(name, revision, checkpoint, size)
    return at_revision(name, None, checkpoint, size)


def change_in(model: nn.Module, weights: str | None, origin: Origin | None) -> str | None:
    """How the model differs from the one with that digest and origin, as the start of a sentence."""
    if weights and weights != weights_digest(model):
        return "the model's weights differ from those"
    if origin and origin.prepares_otherwise(origin_of(model, None, None)):
        return "the model's preprocessing makes another input of a test image than the one"
    return None


def with_recorded_probe(
    model: nn.Module, record: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> nn.Module:
    """The model itself, unless it lacks the file's probe: then a copy with it."""
    if "probe" not in record or probe_of(model) is not None:
        return model
    state = {name.removeprefix("probe."): x for name, x in tensors.items() if name.startswith("probe.")}
    probe = Probe(state["weight"].shape[1], len(state["weight"]))
    probe.load_state_dict(state)
    return with_probe(within_wrappers(model)[-1], record["probe"]["layer"], probe, record["probe"]["classes"])
