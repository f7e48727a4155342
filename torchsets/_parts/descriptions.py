"""Settings as plain data, and comparing them."""

import functools
import hashlib
import json
from typing import Any

from torch import Tensor, nn

from torchsets._parts.part import settings_of, type_name

OWN_FUNCTION = {"type": "own function"}


@functools.singledispatch
def describe(value: Any) -> Any:
    """The settings of a part as plain data: `{"type": "rewards.TopK", "k": 1}`.

    `config.build` turns it back into the part. A function, or a class from outside the library, appears by
    its kind alone and cannot be built again.

    Examples:
        >>> ts.config.describe(ts.rewards.TopK(2))
        {'type': 'rewards.TopK', 'k': 2}
    """
    if isinstance(value, nn.Module):
        return {"type": type_name(value)} | {name: describe(x) for name, x in settings_of(value).items()}
    if isinstance(value, list | tuple):
        return [item if isinstance(item, float | str) else describe(item) for item in value]
    return dict(OWN_FUNCTION) if callable(value) else value


def digest(value: Any) -> str:
    """A short text that tells numbers, or lists or tensors of them, apart. It equals itself even for NaN."""
    plain = value.tolist() if isinstance(value, Tensor) else value
    return hashlib.sha256(json.dumps(plain, default=str).encode()).hexdigest()[:32]


def abridged(description: Any) -> Any:
    """A description that is fit only to be compared: a digest stands for each table and list of names."""
    if isinstance(description, dict):
        return {key: abridged(value) for key, value in description.items()}
    if not isinstance(description, list):
        return description
    if any(isinstance(item, dict) for item in description):
        return list(map(abridged, description))
    return f"<{len(description)} values with the digest {digest(description)}>"


def difference(saved: Any, own: Any, where: str) -> str | None:
    """The first saved setting that `own` does not share, in words."""
    if isinstance(saved, dict) and isinstance(own, dict):
        differences = (difference(value, own.get(key), f"{where}.{key}") for key, value in saved.items())
        return next(filter(None, differences), None)
    if where.endswith(".g") and saved == OWN_FUNCTION:
        return None  # A file holds its table in its place.
    return None if saved == own else f"{where} was {saved!s:.80} and is now {own!s:.80}"
