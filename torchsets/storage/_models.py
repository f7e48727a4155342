"""What a predictor records of its model, and getting that model again."""

import dataclasses
import shlex
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from torchsets._core.files import Name
from torchsets._core.modules import device_of, within_wrappers
from torchsets._parts.fingerprints import weights_digest
from torchsets.classifier import SetClassifier
from torchsets.classifier._probe import Probe, probe_of, with_probe
from torchsets.data._checkpoints import Checkpoint
from torchsets.data._makers import Request
from torchsets.data._model import model_names
from torchsets.data._origin import Origin, decode_as, named_origin, origin_of
from torchsets.data._pretrained import built, full_name


def model_record(c: SetClassifier, path: Name) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """What a predictor file keeps of the model: entries for its description, and the tensors of a probe."""
    facts, record, tensors = c._facts, dict[str, Any](), {}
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
    """Load the model that the `record` names. `name` and `checkpoint` say where it is, if it has moved."""
    origin = Origin.from_json(record.get("model", {})).read_from(path)
    if not (typed_or_stored := name or origin.name):
        raise ValueError(f"{path} does not say which model it is for; name that with --model")
    if not name:
        _require_no_code(origin, path)
    name = full_name(typed_or_stored)
    is_same = name == origin.name or (name.startswith("py:") and (origin.name or "").startswith("py:"))
    checkpoint = checkpoint or (origin.checkpoint if is_same else None)
    settings = origin.preprocessing or {}
    request = Request(
        size=origin.size,
        revision=origin.revision if is_same else None,
        crops=origin.is_cropped,
        **{key: settings[key] for key in ("mean", "std") if "pixels" in settings},
    )
    try:
        model = _fetched(name, request, checkpoint, origin.averaged is not None)
        if checkpoint and not origin.name and record["weights"] != weights_digest(model):
            model = _fetched(name, request, checkpoint, True)  # The record cannot say which it had.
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
    if record["arguments"]["outputs"] == "features":  # A folder's labels are matched to the model's classes.
        vars(model).update(classes=record["arguments"]["classes"] or [], synonyms=[])
    return model


def as_recorded(model: nn.Module, record: Mapping[str, Any], path: Name) -> nn.Module:
    """The model as the predictor was calibrated with it.

    `pretrained` takes a checkpoint's averaged weights, and keeps a Hugging Face processor at any size. If the
    record has the plain weights or a crop instead, the model is loaded again with those. It decodes large
    JPEGs as the record has it.
    """
    now, then = named_origin(model), Origin.from_json(record.get("model", {}))
    is_outdated = (now.averaged and not then.averaged) or (then.is_cropped and not now.is_cropped)
    if now.name and then.name and now.size == then.size and is_outdated:
        again = recorded_model(record, path, now.name, now.checkpoint).to(device_of(model))
        vars(again).update({name: getattr(model, name) for name in ("classes", "synonyms")})
        model = again
    decode_as(then, model)
    return model


def _require_no_code(origin: Origin, path: Name) -> None:
    """Refuse a model that runs as code, since only the user may name such a model, and no file."""
    maker, _, own_name = full_name(origin.name or "").partition(":")
    if maker not in ("py", "pt2"):
        return
    name, settings = own_name if maker == "pt2" else f"py:{own_name}", origin.preprocessing or {}
    given = {"checkpoint": origin.checkpoint, "size": origin.size}
    given |= {key: settings.get(key) for key in ("mean", "std")}
    arguments = "".join(f", {key}={x!r}" for key, x in given.items() if x)
    raise ValueError(
        f"{path} is for the model {name}, which runs as code, so it is loaded only if you name it. If you "
        f"trust it, add --model {shlex.quote(name)} or, in Python, pass ts.pretrained({name!r}{arguments}) "
        "to ts.load"
    )


def _fetched(name: str, request: Request, checkpoint: Name | None, averaged: bool) -> nn.Module:
    """Build the model. If its revision cannot be had, take the latest, which `change_in` then checks."""
    if checkpoint is not None:
        request = dataclasses.replace(request, checkpoint=Checkpoint(checkpoint, averaged))
    if request.revision is not None:
        with suppress(OSError):
            return built(name, request)
    return built(name, dataclasses.replace(request, revision=None))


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
    """The model, or a copy of it with the file's probe as its last layer if it lacks that."""
    if "probe" not in record or probe_of(model) is not None:
        return model
    state = {name.removeprefix("probe."): x for name, x in tensors.items() if name.startswith("probe.")}
    probe = Probe(state["weight"].shape[1], len(state["weight"]))
    probe.load_state_dict(state)
    return with_probe(within_wrappers(model)[-1], record["probe"]["layer"], probe, record["probe"]["classes"])
