"""Parts that learn from data, and the typed facts that they keep beside their tensors."""

import json
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, fields
from typing import Any, ClassVar, Generic, Self, TypeVar

import torch
from torch import Tensor, nn

from torchsets._core.devices import has_float64
from torchsets._core.errors import NotCalibratedError
from torchsets._parts.part import Part, abridged, describe, difference
from torchsets.storage import migrate

STATE_FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class Facts:
    """What a part learned that is no tensor. As JSON, a field that has its default is left out."""

    def to_json(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        return cls(
            **{f.name: record.get(f.name) for f in fields(cls) if f.name in record or f.default is MISSING}
        )


@dataclass(frozen=True, kw_only=True)
class ThresholdFacts(Facts):
    """How a threshold was set.

    Attributes:
        rows: the size of its calibration set.
        by_unit: whether that held one row of each unit.
        digest: of the threshold.
        calibrated_under: the settings upstream of it, if a classifier set it.
        state: digests of what the steps up to it had learned, such as "head.weights".
    """

    rows: int = 0
    by_unit: bool = False
    digest: str | None = None
    calibrated_under: dict[str, Any] | None = None
    state: dict[str, str] | None = None

    @property
    def scope(self) -> str:
        """The rows that a guarantee is for."""
        rows = "a random row of a new unit" if self.by_unit else "new rows"
        return f"for {rows} like the calibration's"


F = TypeVar("F", bound=Facts)
T = TypeVar("T", bound=ThresholdFacts)


class Fitted(Part, Generic[F]):
    """A part that learns from data.

    Tensors are buffers or parameters. `_facts` holds the rest, and is None until the part is fitted. It
    travels in `state_dict` as JSON in a byte tensor, together with the settings that the state is valid for.
    """

    _facts: F | None = None
    _facts_type: ClassVar[type[Any]] = Facts
    _sized_by_data: ClassVar[bool] = False
    """Whether the module's own tensors take their shape and dtype from a loaded state."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return super()._apply(keeping_dtype(fn), recurse)

    def get_extra_state(self) -> Tensor:
        facts = {} if self._facts is None else self._facts.to_json()
        record = {"format": STATE_FORMAT, "settings": abridged(describe(self)), "facts": facts}
        return torch.frombuffer(bytearray(json.dumps(record).encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        facts = read_record(state)["facts"]
        self._facts = self._facts_type.from_json(facts) if facts else None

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


class Calibrated(Fitted[T]):
    """A part with a threshold from held-out rows."""

    _sized_by_data = True

    def _notes(self) -> list[str]:
        """Sentences for the summary, besides those of its guarantees."""
        return []

    def _calibration(self) -> T:
        if self._facts is None:
            raise NotCalibratedError(
                f"{type(self).__name__} has no threshold yet; call calibrate on held-out rows first"
            )
        return self._facts


def remembered(part: nn.Module) -> Tensor | None:
    """The rows [n, D] that a part keeps to compare new ones with. They are its buffer `points`."""
    points = dict(part.named_buffers(recurse=False)).get("points")
    return points if points is not None and points.ndim == 2 and points.numel() else None


def keeping_dtype(fn: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Let the conversion behind `.to()` or `.half()` move a tensor, but not round it.

    So float64 stays on the CPU where the device has none, and `on_device_of` makes a copy for each use.
    """

    def move(x: Tensor) -> Tensor:
        if x.dtype == torch.float64 and not has_float64(fn(x.new_empty(0, dtype=torch.float32)).device):
            return x.cpu()
        converted = fn(x)
        return converted if converted.dtype == x.dtype else x.to(converted.device)

    return move


def read_record(state: Tensor) -> dict[str, Any]:
    record = json.loads(state.to("cpu", torch.uint8).numpy().tobytes())
    if record["format"] > STATE_FORMAT:
        raise ValueError(
            f"this state has the newer format {record['format']}, and this version reads up to "
            f"{STATE_FORMAT}; upgrade torchsets"
        )
    return migrate.state_record(record)
