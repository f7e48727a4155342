"""What a predictor records of its model, and getting that model again."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from torchsets._core.files import Name
from torchsets._core.modules import within_wrappers
from torchsets._parts.fitted import facts_of
from torchsets.classifier import SetClassifier
from torchsets.classifier._probe import Probe, probe_of, with_probe
from torchsets.outputs._model import model_names
from torchsets.outputs._origin import Origin, origin_of
from torchsets.outputs._pretrained import pretrained


def model_record(c: SetClassifier) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Entries for the description, and the tensors of a probe."""
    facts, record, tensors = facts_of(c), dict[str, Any](), {}
    origin = (facts and facts.origin) if c.model is None else origin_of(c.model, None, c.features)
    if origin and origin.name:
        record["model"] = dataclasses.replace(origin, weights=None).to_json()
    if c.model is not None and (probe := probe_of(c.model)) is not None:
        layer = next(name for name, x in within_wrappers(c.model)[-1].named_modules() if x is probe)
        record["probe"] = {"layer": layer, "classes": model_names(c.model)}
        tensors = {f"probe.{name}": x.cpu().clone().contiguous() for name, x in probe.state_dict().items()}
    return record, tensors


def recorded_model(
    record: Mapping[str, Any], path: object, name: str | None, checkpoint: Name | None
) -> nn.Module:
    """`name` and `checkpoint` replace those in the record, as where the weights have moved."""
    origin = Origin.from_json(record.get("model", {}))
    if not (name or origin.name):
        raise ValueError(f"{path} does not say which model it is for; name that with --model")
    checkpoint = checkpoint or (origin.checkpoint if name in (None, origin.name) else None)
    try:
        model = pretrained(name or origin.name or "", checkpoint=checkpoint, size=origin.size)
    except OSError as error:
        raise ValueError(
            f"{path} needs the model {name or origin.name}, which cannot be had ({error}); pass the model to "
            "ts.load, or give --model or --checkpoint"
        ) from error
    if origin.preprocessing not in (None, now := origin_of(model, None, None).preprocessing):
        raise ValueError(
            f"{path} was calibrated with the preprocessing {origin.preprocessing}, but the model's is {now}; "
            "calibrate again"
        )
    return model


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
