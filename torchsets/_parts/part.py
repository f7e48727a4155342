"""The base class of the library's modules, and their settings as plain data."""

import functools
import hashlib
import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from torch import Tensor, nn

from torchsets._core.checks import Checker
from torchsets._core.devices import outside_graphs


class Part(nn.Module):
    """A module whose settings are fixed once it is built, so that no threshold outlives them."""

    _namespace: ClassVar[str] = ""
    _multilabel: ClassVar[bool] = False
    """Whether it is made for rows with any number of true labels."""
    _settings: ClassVar[tuple[str, ...]] = ()
    """The constructor's arguments, each kept in an attribute of its name."""
    _users_forward: ClassVar[bool]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._users_forward = not str(getattr(cls.forward, "__module__", "")).startswith("torchsets.")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._settings and hasattr(self, name):
            kind = type(self).__name__
            raise AttributeError(f"{kind}.{name} cannot be changed; build a new {kind}")
        super().__setattr__(name, value)

    @property
    def _loops(self) -> bool:
        """Whether it loops in Python over sets, classes or nodes, and so is slow on few rows at a time."""
        return False

    def _implied_settings(self) -> dict[str, Any]:
        """Values that go without saying in a title, where they are not the constructor's defaults."""
        return {}

    def _checked_values(self, rows: Tensor, given: Mapping[str, Any], checker: Checker) -> Mapping[str, Any]:
        """The values `given` for each of `rows` [B, …], such as a cost, once they are checked."""
        return given

    def _forward_checked(self, x: Tensor, checker: Checker, /, *_: Any, **per_row: Any) -> Tensor:
        """`forward`, for input that is checked already. What else it must check goes through `checker`."""
        return self.forward(x, **per_row)

    def _is_plain(self) -> bool:
        """Whether calling it runs the library's `forward`, and nothing of the user's."""
        hooked = self._forward_hooks or self._forward_pre_hooks or "forward" in self.__dict__
        return not (self._users_forward or hooked)

    def _call_checked(self, x: Tensor, checker: Checker, per_row: Mapping[str, Any], **more: Any) -> Tensor:
        if not self._is_plain():
            return self(x, **per_row)
        if per_row or getattr(self, "per_row", None):
            more |= self._checked_values(x, per_row, checker)
        return self._forward_checked(x, checker, **more)

    def extra_repr(self) -> str:
        return ", ".join(_arguments(self, skip=self._modules))


def call_checked(
    module: nn.Module, x: Tensor, checker: Checker, per_row: Mapping[str, Any], **more: Any
) -> Tensor:
    """`module(x, **per_row)` for an `x` that is checked already. `more` goes to the library's code alone."""
    return (
        module._call_checked(x, checker, per_row, **more)
        if isinstance(module, Part)
        else module(x, **per_row)
    )


def loops(module: object) -> bool:
    return isinstance(module, Part) and module._loops


def traceable(part: Part, fn: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`fn`, kept from compilers and exporters if the part loops."""
    return outside_graphs(fn, f"the search of {type(part).__name__}") if loops(part) else fn


def is_built_in(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torchsets.")


def type_name(module: nn.Module) -> str:
    """As in a config, "rewards.TopK"; or "own Name" for a class from outside the library."""
    kind = type(module)
    return (
        type(module)._namespace if isinstance(module, Part) and is_built_in(module) else "own "
    ) + kind.__name__


def settings_of(module: nn.Module) -> dict[str, Any]:
    return (
        {name: getattr(module, name) for name in type(module)._settings} if isinstance(module, Part) else {}
    )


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
    defaults |= part._implied_settings()
    shown = {name: value for name, value in settings_of(part).items() if name not in skip}
    return [f"{name}={title(value)}" for name, value in shown.items() if value != defaults.get(name)]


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
