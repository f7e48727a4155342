"""A model of the user's own architecture: an exported file, or a function that returns it."""

import importlib
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from torchsets._core import checks
from torchsets._core.modules import device_of, evaluating, within_wrappers
from torchsets.data._exported import Exported, from_onnx, from_pt2
from torchsets.data._made import Made, Request, parameter_names, placeholders
from torchsets.data._model import model_names, moved, run_once
from torchsets.data._origin import Preprocess


def _of_file(read: Callable[[Path], Exported], name: str, request: Request) -> Made:
    if not request.downloads:
        raise ValueError(f"{name} holds its own weights; leave out checkpoint and untrained")
    network = read(Path(name))
    channels, height, width = network.image
    if request.size is not None and {height, width} - {None, request.size}:
        raise ValueError(f"{name} takes {width} x {height} pixels and no other size; leave out size (--size)")
    shape = channels or 3, height or request.size, width or request.size
    transform, settings = _plain(name, shape, request, 255 if network.input_dtype == torch.uint8 else 1)
    return Made(network, transform, settings, placeholders(_trial(name, network, transform)[0]), "head")


def _of_function(name: str, request: Request) -> Made:
    network, name = _call(name), f"py:{name}"
    if (checkpoint := request.checkpoint) is not None:
        checkpoint.load(network, checkpoint.weights_for(parameter_names(network)))
    settings: dict[str, Any] = {}
    if (transform := getattr(network, "preprocess", None)) is None:
        transform, settings = _plain(name, (3, request.size, request.size), request, 1)
    elif any(x is not None for x in (request.size, request.mean, request.std)):
        raise ValueError(f"{name} has its own .preprocess; leave out size, mean and std, or change that")
    elif isinstance(transform, Preprocess):
        transform = transform.transform
    if checkpoint is not None and settings:
        checkpoint.require_nothing_else(settings["mean"] or 0, settings["std"] or 1)
    elif checkpoint is not None:
        checkpoint.require_nothing_else(None, None)
    count, layer = _trial(name, network, transform)
    own = getattr(network, "classes", None)
    if isinstance(own, list | tuple | np.ndarray):
        classes = list(map(str, own))
        if classes and len(classes) not in (count, len(placeholders(count))):
            raise ValueError(
                f"{name} has {len(classes)} names in .classes, but {count} outputs; make them agree"
            )
    elif len(classes := list(model_names(network) or ())) != len(placeholders(count)):
        classes = placeholders(count)
    return Made(network, transform, settings, classes, getattr(network, "last_layer", layer))


MAKERS: dict[str, Callable[[str, Request], Made]] = {
    "pt2": partial(_of_file, from_pt2),
    "onnx": partial(_of_file, from_onnx),
    "py": _of_function,
}


def _call(name: str) -> nn.Module:
    """The module may lie in the current folder, as for `python -m`."""
    module, _, function = name.rpartition(":")
    if not all(part.isidentifier() for part in (*module.split("."), function)):
        raise ValueError(f"py:{name} must be like py:my_net:build, for the function build in my_net.py")
    if not {"", str(Path.cwd())} & set(sys.path):
        sys.path.insert(0, str(Path.cwd()))  # It stays, since worker processes may import the module again.
    importlib.invalidate_caches()
    try:
        network = getattr(importlib.import_module(module), function)()
    except Exception as error:
        raise ValueError(
            f"py:{name} failed with {type(error).__name__}: {error}. It must name a module in this folder "
            "or on PYTHONPATH, without .py, and in it a function that needs no arguments"
        ) from error
    return within_wrappers(checks.module(f"the result of py:{name}", network, "a network"))[-1]


def _plain(
    name: str, shape: Sequence[int | None], request: Request, white: int
) -> tuple[Callable[[Image.Image], Tensor], dict[str, Any]]:
    """The transform of a model that brings none, and its settings. `white` is the level that it gets."""
    channels, height, width = shape
    if not (channels and height and width):
        raise ValueError(f"{name} does not say what size of image it takes; give size= (--size)")
    mean, std = request.mean, request.std
    if mean is not None or std is not None:
        if white != 1:
            raise ValueError(f"{name} takes whole numbers from 0 to 255; leave out mean and std")
        mean, std = _channels("mean", mean, 0, channels), _channels("std", std, 1, channels)
        if min(std) <= 0:
            raise ValueError(f"std must be above 0, got {std}")
    settings = {"pixels": [channels, height, width], "white": white, "mean": mean, "std": std}
    return partial(_pixels, channels, (width, height), mean or [0], std or [1]), settings


def _channels(name: str, value: Any, default: float, channels: int) -> list[float]:
    values = checks.finite(name, checks.table(name, default if value is None else value).flatten())
    if len(values) not in (1, channels):
        raise ValueError(f"{name} must have one number, or one for each of {channels} channels; got {value}")
    return values.expand(channels).tolist()


def _pixels(channels: int, size: tuple[int, int], mean: Any, std: Any, image: Image.Image) -> Tensor:
    image = ImageOps.fit(image.convert("RGB" if channels == 3 else "L"), size, Image.Resampling.BICUBIC)
    x = (np.atleast_3d(np.asarray(image)) / 255 - mean) / std
    return torch.from_numpy(np.ascontiguousarray(x.transpose(2, 0, 1), np.float32))


def _trial(name: str, network: nn.Module, transform: Any) -> tuple[int, str | None]:
    """How many outputs the model gives for an image, and the linear layer that runs last, if it runs once."""
    ran: list[str] = []
    with ExitStack() as hooks, torch.no_grad(), evaluating(network):
        for key, layer in network.named_modules():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_hook(lambda *_, key=key: ran.append(key)))
        try:
            image = transform(Image.linear_gradient("L").convert("RGB"))
            x = moved(torch.utils.data.default_collate([image, image]), device_of(network))
            one, other = (run_once(network, x, "logits", None)["logits"] for _ in range(2))
        except Exception as error:
            raise ValueError(
                f"{name} fails on a test image ({error!s:.300}); check its size and its preprocessing"
            ) from error
    if one.ndim not in (1, 2) or len(one) != 2 or not one.is_floating_point():
        raise ValueError(
            f"{name} gives {one.dtype} of the shape {list(one.shape)} for 2 images, but logits are floats of "
            "the shape [2, N]; let it return those"
        )
    if not torch.allclose(one, other, 1e-3, 1e-4, equal_nan=True):
        raise ValueError(
            f"{name} gives other outputs each time, as with dropout in training mode; call model.eval() "
            "before exporting it"
        )
    return one[0].numel(), ran[-1] if ran and ran.count(ran[-1]) == 2 else None
