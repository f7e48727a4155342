"""Write and read the predictor file. The docstring of this package has its layout."""

import dataclasses
import hashlib
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from torchsets import config
from torchsets._core import checks, files
from torchsets._core.errors import NotCalibratedError, trust_setting, way_past
from torchsets._core.modules import all_or_nothing, device_of
from torchsets._parts.fingerprints import threshold_digest, weights_digest
from torchsets._parts.fitted import Calibrated, read_record
from torchsets._parts.part import OWN_FUNCTION, Part, abridged, describe, difference, is_built_in
from torchsets.classifier._classifier import ClassifierFacts, SetClassifier
from torchsets.classifier._model_steps import Choice
from torchsets.data._origin import Origin
from torchsets.rewards._base import WithG
from torchsets.stages import Stage
from torchsets.storage import _models, migrate

_OF_THE_RUN = ("unpack", "progress", "distributed")
"""The arguments of `SetClassifier` that a file does not hold."""


def _described_arguments(c: SetClassifier, classes: int) -> dict[str, Any]:
    """The constructor's arguments but the model, with each function g replaced by its table if it can be."""
    apart = (*_OF_THE_RUN, "rule", "loss", "trainer")
    found = {name: describe(x) for name, x in c._arguments().items() if name not in apart}
    found["rule"] = _tabulated(c.rule, classes, searched=True)
    found["shortlist"] = _tabulated(c.shortlist, classes, searched=False)
    found["loss"] = None if c.loss is c.rule else _tabulated(c.loss, classes, searched=False)
    chosen = {field.name: getattr(c.trainer, field.name) for field in dataclasses.fields(c.trainer)}
    trainer = {
        name: describe(value) for name, value in chosen.items() if name not in ("objective", "progress")
    }
    return found | {"trainer": {"type": "SeleTrainer", **trainer}}


def _tabulated(part: Any, classes: int, searched: bool) -> Any:
    description = describe(part)
    if not isinstance(part, Part):
        return description
    if description.get("reward"):
        description["reward"] = _tabulated(part.reward, classes, searched=False)
    if "score" in description:
        description["score"] = _tabulated(part.score, classes, searched=False)
    if not isinstance(part, WithG) or description.get("g") != OWN_FUNCTION:
        return description
    table = part._table_of_g(classes, searched)
    return description if table is None else description | {"g": table.tolist()}


def own_parts(description: Any) -> Iterator[str]:
    """The names of the user's classes in a description, and "function" for each function."""
    if isinstance(description, dict):
        if description.get("type", "").startswith("own "):
            yield description["type"].removeprefix("own ")
        description = list(description.values())
    for item in description if isinstance(description, list) else ():
        yield from own_parts(item)


def attributes(parts: nn.Module) -> dict[str, dict[str, Any]]:
    """The class and the plain attributes of each module that is not this library's, which no state holds."""
    return {
        path: {"class": type(module).__name__}
        | {
            name: repr(value)
            for name, value in vars(module).items()
            if isinstance(value, int | float | str | None) and not name.startswith("_") and name != "training"
        }
        for path, module in parts.named_modules()
        if not is_built_in(module)
    }


def without_tables(value: Any, tensors: dict[str, Tensor], name: str) -> Any:
    """`value` with a reference for each table of numbers, and each infinity, which go into `tensors`."""
    if isinstance(value, dict):
        return {key: without_tables(item, tensors, f"{name}.{key}") for key, item in value.items()}
    first = value
    while isinstance(first, list) and first:
        first = first[0]
    if type(first) in (int, float) and (isinstance(value, list) or math.isinf(value)):
        tensors[name] = torch.from_numpy(np.array(value))
        return {"tensor": name}
    if isinstance(first, dict):
        return [without_tables(item, tensors, f"{name}.{index}") for index, item in enumerate(value)]
    return value


def with_tables(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, list):
        return [with_tables(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    if "tensor" in value:
        return tensors[value["tensor"]].tolist()
    return {key: with_tables(item, tensors) for key, item in value.items()}


_NAME, _VERSION = "torchsets predictor", 1
_OPTIONS = {*_OF_THE_RUN, "features", "trainer", "check_values", "trust"}


def save(classifier: SetClassifier, path: str | os.PathLike[str]) -> None:
    """Write a classifier that is ready to predict. If that fails, an earlier file at `path` stays whole.

    A function g is stored as its table. Of a model from `pretrained`, the name is stored, and any `probe`.
    Other models and functions, and the code of your own classes, are not, and `load` asks for them. A
    checkpoint or a model's folder is named by its path relative to this file.

    It refuses to replace a file that is no predictor, and to save a classifier whose model's weights or
    preprocessing have changed since the calibration.

    Examples:
        >>> ts.save(ts.SetClassifier(None, ts.rewards.TopK(1)), "top.safetensors")
    """
    c = classifier
    if not isinstance(c, SetClassifier):
        raise TypeError(f"classifier must be a SetClassifier, got {type(c).__name__}; wrap it in one")
    pipeline = c._current_pipeline()
    pipeline.require_ready()
    for part in (step.module for step in pipeline.steps):
        if isinstance(part, Calibrated) and not part._facts:
            raise NotCalibratedError(
                f"{type(part).__name__} has no threshold yet; call calibrate before saving"
            )
    facts = c._facts
    weights, origin = (facts.weights, facts.origin) if facts else (None, None)
    if (
        c.model is not None
        and "model" not in c.trust
        and (change := _models.change_in(c.model, weights, origin))
    ):
        raise NotCalibratedError(
            f"{change} that the classifier was calibrated with, so its guarantees do not hold; call "
            "calibrate again before saving"
        )
    classes = _classes(c)
    arguments = _described_arguments(c, classes)
    arguments["classes"] = describe(c.classes or c._names(classes))

    of_model, tensors = _models.model_record(c, path)
    tensors |= _state(c, path)
    record = {
        "arguments": without_tables(arguments, tensors, "table"),
        "weights": weights or weights_digest(c.model),
        "threshold": threshold_digest(c.rule),
        "attributes": attributes(c._parts()),
        "summary": c.summary.text,
    }
    text = json.dumps(record | of_model, allow_nan=False)
    metadata = {"format": _NAME, "format_version": str(_VERSION), "description": text}
    content = safetensors.torch.save(tensors, metadata | {"sha256": _checksum(text, tensors)})
    files.write_whole(path, lambda file: file.write(content))


def load(
    path: str | os.PathLike[str],
    model: nn.Module | None = None,
    *,
    rule: nn.Module | None = None,
    head: nn.Module | None = None,
    loss: nn.Module | None = None,
    views: Sequence[Any] | None = None,
    stages: Sequence[Stage] | None = None,
    shortlist: nn.Module | None = None,
    stored_outputs: bool = False,
    check_weights: bool = True,
    **options: Any,
) -> SetClassifier:
    """The classifier that `save` wrote, on the device of `model`. No code from the file is run.

    Args:
        model: required if the classifier had one, with the same weights and preprocessing. One from
            `pretrained` is fetched by its name if you give none, unless it is code: a .pt2 file or a
            "py:" function.
        rule, head, loss, views, stages, shortlist: required where they hold a function or class of your own.
            Build them as they were; what they learned comes from the file.
        stored_outputs: do without the model and its views, and predict from the outputs that they gave.
        check_weights: False accepts a model with other weights or preprocessing. The guarantees then need
            `calibrate` again.
        options: `features`, `unpack`, `trainer`, `progress`, `check_values`, `distributed` or `trust`, as
            for `SetClassifier`. `trust` adds to that in the file.

    Examples:
        >>> ts.save(ts.SetClassifier(None, ts.rewards.TopK(1)), "top.safetensors")
        >>> ts.load("top.safetensors")([[0.0, 2.0]]).sets()
        [[1]]
    """
    if unknown := options.keys() - _OPTIONS:
        raise TypeError(f"load cannot change {sorted(unknown)}; build a new SetClassifier, and calibrate it")
    record, tensors = _read(path)
    arguments = with_tables(record["arguments"], tensors)
    if model is None and not stored_outputs and record["weights"] and "name" in record["model"]:
        model = _models.recorded_model(record, path, None, None)
    options["trust"] = trust_setting([*arguments["trust"], *trust_setting(options.get("trust"))])
    check_weights = check_weights and "model" not in options["trust"]
    if model is not None:
        model = checks.module("model", model, "a network")
        model = _models.as_recorded(model, record, path) if check_weights else model
        model = _models.with_recorded_probe(model, record, tensors)
    _check_model(path, model, record, stored_outputs, check_weights)
    if model is not None and arguments["outputs"] == "features" and arguments["features"] is None:
        options.setdefault("features", record.get("model", {}).get("features"))  # It was fitted on a file.
    if stored_outputs and views is None and arguments["views"]:
        views = [_stand_in(view) for view in arguments["views"]]
    if arguments["features"] not in (None, describe(options.get("features", arguments["features"]))):
        raise ValueError(f"{path} was fitted with features={arguments['features']!r}; leave features out")

    given: dict[str, Any] = {"rule": rule, "head": head, "loss": loss, "views": views, "stages": stages}
    given["shortlist"] = shortlist
    for name, value in given.items():
        if value is None and (own := sorted(set(own_parts(arguments.get(name))))):
            raise ValueError(
                f"{path} was calibrated with your own {' and '.join(own)} in its {name}, which a file cannot "
                f"hold; pass the same to ts.load as {name}=…"
            )
    given = {name: value for name, value in given.items() if value is not None} | options
    kept = {name: value for name, value in arguments.items() if name not in given}
    built = {
        name: config.build(value, name, progress=options.get("progress", True))
        for name, value in kept.items()
    }
    c = SetClassifier(model, **built, **given)
    with all_or_nothing(rule, head, loss, shortlist, *c.stages or ()):
        _restore(c, record, tensors, path)
        if changed := _other_table(c, {name: arguments[name] for name in ("rule", "loss") if name in given}):
            raise ValueError(f"{path} was calibrated with another g: {changed}; leave that argument out")
    if (device := device_of(model)) is not None:
        c._parts().to(device)
    c._adopt_thresholds()
    migrate.loaded_predictor(c, had_same_model=bool(check_weights and record["weights"]))
    return c


def load_with_its_model(
    path: str, name: str | None, checkpoint: str | None, progress: bool, trust: Sequence[str]
) -> SetClassifier:
    """Also for a predictor that was fitted on the stored outputs of a model from `pretrained`."""
    record, _ = _read(path)
    model = _models.recorded_model(record, path, name, checkpoint)
    features = any(map(record["arguments"].get, ("head", "stages", "unknown"))) and record.get(
        "model", {}
    ).get("features")
    more: Any = {"features": features} if features else {}
    c = load(path, model, progress=progress, trust=trust, **more)
    c._require_same_model(c._origin(), c._calibrated_origin())
    return c


def _generators(c: SetClassifier) -> dict[str, torch.Generator]:
    found = {f"random.{name}": getattr(part, "_generator", None) for name, part in c._parts().named_modules()}
    return {name: value for name, value in found.items() if isinstance(value, torch.Generator)}


def _state(c: SetClassifier, path: files.Name) -> dict[str, Tensor]:
    own = read_record(c.get_extra_state())
    if (facts := c._facts) and facts.origin:
        own["facts"]["origin"] = facts.origin.stored_in(path).to_json()
    extra = torch.frombuffer(bytearray(json.dumps(own).encode()), dtype=torch.uint8)
    state = c._parts().state_dict() | {"_extra_state": extra}
    if odd := [name for name, value in state.items() if not isinstance(value, Tensor)]:
        raise TypeError(f"the state {odd[0]} is no tensor, so a file cannot hold it; keep it in a buffer")
    tensors = {
        f"state.{name}": x.cpu().clone(memory_format=torch.contiguous_format) for name, x in state.items()
    }
    return tensors | {name: generator.get_state() for name, generator in _generators(c).items()}


def _restore(
    c: SetClassifier, record: Mapping[str, Any], tensors: dict[str, Tensor], path: files.Name
) -> None:
    state = {name.removeprefix("state."): x for name, x in tensors.items() if name.startswith("state.")}
    own = state.pop("_extra_state")
    if "_choice._extra_state" in state:
        c._choice = Choice()
    changed = difference(read_record(own)["settings"], abridged(describe(c)), "classifier")
    if c.stages and not record["arguments"]["stages"]:
        changed = "it has no stages"
    if not changed:
        try:
            c._parts().load_state_dict(state)
        except RuntimeError as error:
            changed = " ".join(str(error).split())
    found = attributes(c._parts())
    for name, saved in record["attributes"].items():
        now = found.get(name, {"class": None})
        changed = changed or difference({key: saved[key] for key in saved if key in now}, now, name)
    if not changed and record["threshold"] not in (None, threshold_digest(c.rule)):
        changed = "the rule's threshold is not in its state_dict, so the file does not hold it"
    if changed:
        raise ValueError(f"{path} was calibrated with other parts: {changed}; pass them as they were")
    c.set_extra_state(own)
    # A classifier that was never calibrated has no facts, and still expects the model that it was saved with.
    facts = c._facts or ClassifierFacts(names=None, weights=None, fixed_axes=False)
    of_outputs = facts.origin.weights if facts.origin and c.model is not None else None
    origin = facts.origin and facts.origin.read_from(path)
    c._facts = replace(facts, weights=record["weights"] or of_outputs, origin=origin)
    for name, generator in _generators(c).items():
        generator.set_state(tensors[name])


def _other_table(c: SetClassifier, saved: dict[str, Any]) -> str | None:
    """How the functions g that the user passed differ from the tables in their `saved` descriptions."""
    if not saved:
        return None
    return difference(abridged(saved), abridged(_described_arguments(c, _classes(c))), "classifier")


def _classes(c: SetClassifier) -> int:
    """0 if it is not known."""
    facts = c._facts
    return facts.profile.classes if facts and facts.profile else len(c.classes or ())


def _check_model(
    path: object, model: nn.Module | None, record: Mapping[str, Any], stored_outputs: bool, check: bool
) -> None:
    if model is None:
        if record["weights"] is not None and not checks.flag("stored_outputs", stored_outputs):
            raise ValueError(
                f"{path} was calibrated with a model, which a file does not hold; pass it as "
                "ts.load(path, model), or give stored_outputs=True to predict from that model's outputs"
            )
    elif stored_outputs:
        raise ValueError("stored_outputs=True does without the model; leave out one of them")
    elif check and (change := _models.change_in(model, record["weights"], Origin.from_json(record["model"]))):
        raise ValueError(
            f"{change} that {path} was calibrated with, so its guarantees do not hold; use that model, fit "
            f"again, or give ts.load check_weights=False and calibrate again. {way_past('model')}"
        )


def _stand_in(view: dict[str, Any]) -> Any:
    """Something with the description of a view that will never run."""
    if view == OWN_FUNCTION:
        return lambda x: x
    own = next(own_parts(view), None)
    return config.build(view) if own is None else type(own, (nn.Module,), {})()


def _read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    with Path(path).open("rb") as file:
        start = file.read(9)
    header = int.from_bytes(start[:8], "little")
    foreign = ValueError(f"{path} is not a torchsets predictor; write one with ts.save or `torchsets fit`")
    if len(start) == 9 and start[8:] != b"{":
        raise foreign
    if header > files.MAX_HEADER_BYTES:
        raise ValueError(
            f"{path} has a header of {header} bytes, above the limit of {files.MAX_HEADER_BYTES}; it is "
            "damaged"
        )
    try:
        # An old safetensors would put the tensors on the default device.
        with torch.device("cpu"), safetensors.safe_open(path, "pt") as opened:
            metadata = opened.metadata() or {}
            if metadata.get("format") != _NAME:
                raise foreign
            version = metadata.get("format_version", "")
            if version.isdecimal() and int(version) > _VERSION:
                raise ValueError(
                    f"{path} has the newer format {version}, and this version reads up to {_VERSION}; "
                    "upgrade torchsets"
                )
            tensors = {name: opened.get_tensor(name).clone() for name in opened.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated or damaged ({error}); copy or save it again") from error
    text = metadata.get("description", "")
    if metadata.get("sha256") != _checksum(text, tensors):
        raise ValueError(f"{path} is damaged or was edited: its checksum is wrong; copy or save it again")
    return migrate.predictor_record(json.loads(text)), tensors


def _checksum(text: str, tensors: Mapping[str, Tensor]) -> str:
    checksum = hashlib.sha256(text.encode())
    for name, x in sorted(tensors.items()):
        checksum.update(f"{name}{list(x.shape)}".encode())
        checksum.update(x.reshape(-1).view(torch.uint8).numpy().tobytes() if x.numel() else b"")
    return checksum.hexdigest()
