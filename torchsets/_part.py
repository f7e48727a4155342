"""What rules, scores, heads and selectors share: fixed settings, and fitted state in `state_dict`."""

import hashlib
import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from torchsets._devices import outside_graphs, remembered
from torchsets.taxonomy import Taxonomy

STATE_FORMAT = 1
OWN_FUNCTION = {"type": "own function"}


class NotCalibratedError(ValueError, RuntimeError):
    """A threshold or a head was needed, and it is missing or out of date."""


class Part(nn.Module):
    """A module whose settings are fixed once it is built, so that no threshold outlives them."""

    _namespace: ClassVar[str] = ""
    _multilabel: ClassVar[bool] = False
    """Whether it is made for rows with any number of true labels."""
    _settings: ClassVar[tuple[str, ...]] = ()
    """The constructor's arguments, each kept in an attribute of its name."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._settings and hasattr(self, name):
            kind = type(self).__name__
            raise AttributeError(f"{kind}.{name} cannot be changed; build a new {kind}")
        super().__setattr__(name, value)

    @property
    def _loops(self) -> bool:
        """Whether it loops in Python over sets, classes or nodes, and so is slow on few rows at a time."""
        return False

    def _traceable(self, fn: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """`fn`, kept from compilers and exporters if this part loops."""
        return outside_graphs(fn, f"the search of {type(self).__name__}") if self._loops else fn

    def extra_repr(self) -> str:
        return ", ".join(_arguments(self, skip=self._modules))


class Fitted(Part):
    """A part that learns from data.

    Tensors are buffers or parameters. `_facts` holds the rest, such as counts of rows, and travels in
    `state_dict` as JSON in a byte tensor, together with the settings that the state is valid for.
    """

    _sized_by_data: ClassVar[bool] = False
    """Whether the module's own tensors take their shape and dtype from a loaded state."""

    def __init__(self) -> None:
        super().__init__()
        self._facts: dict[str, Any] = {}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return super()._apply(keeping_dtype(fn), recurse)

    def _note_threshold(self) -> None:
        """Keep a digest of a new `threshold`, by which a compiler, which reads no tensor, knows it."""
        self._facts["digest"] = digest(self.threshold)

    def get_extra_state(self) -> Tensor:
        record = {"format": STATE_FORMAT, "settings": abridged(describe(self)), "facts": self._facts}
        return torch.frombuffer(bytearray(json.dumps(record).encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        self._facts = read_record(state)["facts"]

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any) -> None:
        if prefix + "_extra_state" in state_dict:
            saved = read_record(state_dict[prefix + "_extra_state"])["settings"]
            if changed := difference(saved, abridged(describe(self)), type(self).__name__):
                raise ValueError(
                    f"this state was fitted with other settings: {changed}. "
                    "Build the module as it was then, or calibrate it anew"
                )
        if self._sized_by_data:
            for name, own in [*self._buffers.items(), *self._parameters.items()]:
                if own is not None and prefix + name in state_dict:
                    room = torch.empty_like(state_dict[prefix + name], device=own.device)
                    is_parameter = isinstance(own, nn.Parameter)
                    setattr(self, name, nn.Parameter(room, own.requires_grad) if is_parameter else room)
        super()._load_from_state_dict(state_dict, prefix, *args)


def keeping_dtype(fn: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Let the conversion behind `.to()` or `.half()` move a tensor, but not round it."""

    def move(x: Tensor) -> Tensor:
        converted = fn(x)
        return converted if converted.dtype == x.dtype else x.to(converted.device)

    return move


def is_built_in(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torchsets.")


def describe(value: Any) -> Any:
    """The settings of a part as plain data: `{"type": "rewards.TopK", "k": 1}`.

    `config.build` turns it back into the part. A function, or a class from outside the library, appears by
    its kind alone and cannot be built again.
    """
    if isinstance(value, Taxonomy):
        if not value._named:
            return {"type": "Taxonomy.from_blocks", "ids": value.blocks.tolist()}
        # After a cut, two blocks can share a name.
        apart = value._ids is not None and len(set(value._ids)) != len({path[0] for path in value.paths})
        blocks = {"blocks": value.blocks.tolist()} if apart else {}
        return {"type": "Taxonomy.from_paths", "paths": describe(value.paths), **blocks}
    if isinstance(value, Part):
        namespace = value._namespace if is_built_in(value) else "own "
        settings = {name: describe(getattr(value, name)) for name in value._settings}
        return {"type": namespace + type(value).__name__, **settings}
    if isinstance(value, nn.Module):
        return {"type": "own " + type(value).__name__}
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    return dict(OWN_FUNCTION) if callable(value) else value


def digest(value: Any) -> str:
    """A short text that tells numbers, or lists or tensors of them, apart. It equals itself even for NaN."""
    if isinstance(value, Tensor):
        return remembered(value, "digest", lambda: digest(value.tolist()))
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:32]


def abridged(description: Any) -> Any:
    """A description that is fit only to be compared: a digest stands for each table and list of names."""
    if isinstance(description, dict):
        return {key: abridged(value) for key, value in description.items()}
    if not isinstance(description, list):
        return description
    if any(isinstance(item, dict) for item in description):
        return list(map(abridged, description))
    return f"<{len(description)} values with the digest {digest(description)}>"


def title(value: Any) -> str:
    """A part on one line: `Conformal(score=LAC(), alpha=0.1)`."""
    if isinstance(value, nn.Module):
        return f"{type(value).__name__}({', '.join(_arguments(value)) if isinstance(value, Part) else ''})"
    if isinstance(value, tuple):
        return f"<{len(value)} values>"
    return "<function>" if callable(value) else repr(value)


def _arguments(part: Part, skip: Any = ()) -> list[str]:
    """The settings that differ from their defaults."""
    defaults = {name: p.default for name, p in inspect.signature(type(part)).parameters.items()}
    settings = {name: getattr(part, name) for name in part._settings if name not in skip}
    return [f"{name}={title(value)}" for name, value in settings.items() if value != defaults.get(name)]


def read_record(state: Tensor) -> dict[str, Any]:
    record = json.loads(state.to("cpu", torch.uint8).numpy().tobytes())
    if record["format"] > STATE_FORMAT:
        raise ValueError(
            f"this state has the newer format {record['format']}, and this version reads up to "
            f"{STATE_FORMAT}; upgrade torchsets"
        )
    return record


def difference(saved: Any, own: Any, where: str) -> str | None:
    """The first saved setting that `own` does not share, in words."""
    if isinstance(saved, dict) and isinstance(own, dict):
        differences = (difference(value, own.get(key), f"{where}.{key}") for key, value in saved.items())
        return next(filter(None, differences), None)
    if where.endswith(".g") and saved == OWN_FUNCTION:
        return None  # A file holds its table in its place.
    return None if saved == own else f"{where} was {saved!s:.80} and is now {own!s:.80}"
