"""Which model made some outputs, in enough detail to notice another one and to get this one again."""

import hashlib
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from torchsets._core.errors import way_past
from torchsets._core.files import Name, relative_path
from torchsets._core.modules import within_wrappers
from torchsets._parts.fitted import Facts
from torchsets.data._images import as_shown, reduced, within_aspect_limit

_VALUES, _TRIALS = 48, 8
_TOLERANCE = 0.02
"""For the root mean square difference, as a fraction of the values' spread: about one level of 255."""


@dataclass(frozen=True, kw_only=True)
class Origin(Facts):
    """A record of a model. Only one from `pretrained` has more than `weights`, `features` and `test_image`.

    Attributes:
        weights: a digest of the model's weights.
        features: the layers whose input the outputs hold.
        name, checkpoint, size: the arguments of `pretrained`. Paths are absolute, except within a file.
        averaged: the checkpoint's entry whose averaged weights were taken. Without it, the plain ones were.
        revision: the commit on the hub, or the tag of the weights, that the name stood for.
        preprocessing: its settings, as the makers name them.
        test_image: some values of what `model.preprocess` makes of a fixed image, or an empty list if that
            is random.
        reduced_to: the least side at which a large JPEG is decoded. Without it, each is decoded whole.
        any_reduced: whether any photo behind some outputs was large enough for that, if this is known.
    """

    weights: str | None = None
    features: str | list[str] | None = None
    name: str | None = None
    checkpoint: str | None = None
    averaged: str | None = None
    size: int | None = None
    revision: str | None = None
    preprocessing: dict[str, Any] | None = None
    test_image: list[float] | None = None
    reduced_to: int | None = None
    any_reduced: bool | None = None

    @property
    def is_cropped(self) -> bool:
        """Whether images were scaled and cropped to `size`, in place of the makers' preprocessing."""
        return (self.preprocessing or {}).keys() == {"mean", "std"}

    def differs_from(self, other: "Origin | None") -> bool:
        """Whether the weights or the preprocessing differ, as far as both records show."""
        if other is None:
            return False
        if self.test_image is None or other.test_image is None:
            has_other_settings = (self.size, self.preprocessing) != (other.size, other.preprocessing)
            return self.weights != other.weights or bool(self.name and other.name and has_other_settings)
        return self.weights != other.weights or not _are_close(self.test_image, other.test_image)

    def prepares_otherwise(self, other: "Origin") -> bool:
        """Whether both have seen the test image, and made different inputs of it or of large JPEGs."""
        if self.test_image is None or other.test_image is None:
            return False
        return self.decodes_otherwise(other) or not _are_close(self.test_image, other.test_image)

    def decodes_otherwise(self, other: "Origin") -> bool:
        """Whether large JPEGs are decoded at different scales. Small photos are the same either way."""
        scales = {x.reduced_to for x in (self, other) if x.any_reduced is not False}
        return len(scales) > 1

    def require_same_decoding(self, calibrated: "Origin") -> None:
        """Refuse outputs for which large JPEGs are known to have been decoded in the other way."""
        is_known = self.any_reduced or calibrated.any_reduced
        if is_known and self.decodes_otherwise(calibrated):
            here, there, remedy = (
                ("at a reduced scale", "whole", "with whole_jpegs=True (--whole-jpegs)")
                if self.reduced_to
                else ("whole", "at a reduced scale", "with ts.image_folder or torchsets collect")
            )
            raise ValueError(
                f"large JPEGs were decoded {here} for these outputs, but {there} for the calibration. That "
                f"preprocessing moves the probabilities, so collect them again {remedy}, or calibrate anew. "
                f"{way_past('model')}"
            )

    def decoding_as(self, other: "Origin") -> Self:
        return replace(self, reduced_to=other.reduced_to, any_reduced=other.any_reduced)

    def notes(self) -> list[str]:
        """What was chosen for the user when the model was loaded, as lines of a summary."""
        lines, settings = [], self.preprocessing or {}
        if self.averaged:
            file = Path(self.checkpoint or "").name
            lines.append(f"Weights: the averaged ones, under {self.averaged!r} in {file}.")
        if "pixels" in settings:
            (channels, height, width), mean, std = (settings[key] for key in ("pixels", "mean", "std"))
            levels = f"from 0 to {settings['white']}, " + (
                f"less the mean {mean} and divided by the std {std}."
                if mean
                else "not normalised. If the model was trained on normalised images, give mean and std."
            )
            lines.append(
                f"Images: scaled and cropped to the central {width} x {height} pixels, in "
                f"{'RGB' if channels == 3 else 'grey'} {levels}"
            )
        if self.any_reduced:
            lines.append(f"Large JPEGs: decoded at a reduced scale, of at least {self.reduced_to} pixels.")
        return lines

    def stored_in(self, file: Name) -> Self:
        """A copy with paths relative to `file`, which then reveals no folder and can move with the model."""
        folder = Path(file).resolve().parent
        return self._with_paths(lambda path: relative_path(path, folder))

    def read_from(self, file: Name) -> Self:
        """A copy with absolute paths, from the record that `file` holds."""
        folder = Path(file).resolve().parent
        return self._with_paths(lambda path: str((folder / path).resolve()))

    def _with_paths(self, change: Callable[[str], str]) -> Self:
        maker, _, own_name = (self.name or "").partition(":")
        return replace(
            self,
            name=f"{maker}:{change(own_name)}" if _is_path(own_name) else self.name,
            checkpoint=self.checkpoint and change(self.checkpoint),
        )


@dataclass(eq=False, repr=False)
class Preprocess:
    """From a PIL image to the model's input [C, H, W].

    It carries the model's origin, so that replacing the preprocessing also drops that record.

    Attributes:
        least_side: what `origin.reduced_to` is, unless JPEGs are decoded whole. None if they always are.
    """

    transform: Callable[[Image.Image], Tensor]
    origin: Origin
    least_side: int | None = None

    def __call__(self, image: Image.Image) -> Tensor:
        return self.transform(within_aspect_limit(as_shown(reduced(image, self.origin.reduced_to))))

    def __repr__(self) -> str:
        return f"Preprocess({self.origin.preprocessing})"


def named_origin(model: nn.Module | None) -> Origin:
    """What `pretrained` noted, without a look at the weights. It is empty for any other model."""
    preprocess = None if model is None else getattr(within_wrappers(model)[-1], "preprocess", None)
    return preprocess.origin if isinstance(preprocess, Preprocess) else Origin()


def decode_as(origin: Origin, model: nn.Module | None) -> None:
    """Let a model from `pretrained`, and the loaders that were made for it, decode as for that `origin`."""
    preprocess = None if model is None else getattr(within_wrappers(model)[-1], "preprocess", None)
    if isinstance(preprocess, Preprocess) and preprocess.origin.decodes_otherwise(origin):
        preprocess.origin = replace(preprocess.origin, reduced_to=origin.reduced_to and preprocess.least_side)


def origin_of(model: nn.Module, weights: str | None, features: Any) -> Origin:
    preprocess = getattr(within_wrappers(model)[-1], "preprocess", None)
    layers = list(features) if isinstance(features, tuple) else features
    return replace(
        named_origin(model),
        weights=weights,
        features=layers,
        test_image=_on_test_image(preprocess) if callable(preprocess) else None,
    )


def _is_path(name: str) -> bool:
    """No name on a hub begins with a dot."""
    return name.startswith(".") or Path(name).is_absolute()


def _on_test_image(preprocess: Callable[[Image.Image], Any]) -> list[float] | None:
    """Some values that `preprocess` makes of the test image: [] if they are random, None if it fails."""
    trials = []
    try:
        for seed in range(1 if isinstance(preprocess, Preprocess) else _TRIALS):
            with _seeded(seed), torch.no_grad(), torch.device("cpu"):
                trials.append(_some_values(preprocess(_test_image().copy())))
    except Exception:  # A model of the user's may mean anything by `preprocess`.
        return None
    return trials[0] if all(_are_close(trials[0], other) for other in trials) else []


@cache
def _test_image() -> Image.Image:
    """Coloured noise with edges at every scale. Stored files depend on each of its pixels."""
    data = hashlib.shake_128(b"torchsets").digest(300 * 400 * 3)
    noise = np.frombuffer(data, np.uint8).reshape(300, 400, 3)
    layers = [noise.repeat(side, 0)[:300].repeat(side, 1)[:, :400] // 128 * 60 for side in (2, 7, 37)]
    return Image.fromarray(np.sum(layers, 0, dtype=np.uint8) + 37)  # Room for a filter to overshoot.


def _some_values(result: Any) -> list[float]:
    """Some values of a result, from places that the golden ratio spreads over channels, rows and columns."""
    parts = tree_leaves(dict(result) if isinstance(result, Mapping) else result)
    values = np.concatenate([np.ravel(x.cpu().double() if isinstance(x, Tensor) else x) for x in parts])
    places = np.arange(1, _VALUES + 1) * 618_034 % 1_000_003 * len(values) // 1_000_003
    return [float(f"{x:.5g}") for x in np.nan_to_num(values[places], posinf=0, neginf=0)]


def _are_close(one: list[float], other: list[float]) -> bool:
    if not (one and len(one) == len(other)):
        return one == other
    return bool(np.square(np.subtract(one, other)).mean() <= _TOLERANCE**2 * np.var(one))


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed the global generators that transforms draw from, and put them back afterwards."""
    of_python, of_numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed)
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
