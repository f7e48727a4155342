"""The settings of a classifier as strict JSON with tensors beside it, and back."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchsets._parts.descriptions import OWN_FUNCTION, describe
from torchsets._parts.part import Part, is_built_in, settings_of
from torchsets.classifier import SetClassifier
from torchsets.rewards._sizes import WithG, table_of_g

_OPTIONAL = ("allowed", "taxonomy", "stages", "unknown")


def arguments(c: SetClassifier, classes: int) -> dict[str, Any]:
    """The constructor's arguments but the model, with each function g replaced by its table if it can be."""
    found = {
        name: describe(getattr(c, name))
        for name in (*settings_of(c), "features", "split", "seed", "check_values", "taxonomy")
        if name not in ("rule", "loss") and (name not in _OPTIONAL or getattr(c, name) is not None)
    }
    found |= {"trust": list(c.trust)} if c.trust else {}
    found["rule"] = _tabulated(c.rule, classes, searched=True)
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
    table = table_of_g(part, classes, searched)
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
