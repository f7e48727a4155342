"""Models of the user's own: a Python function, an exported program or an ONNX file."""

import hashlib
import importlib
import math
import sys
import zipfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.utils._pytree import tree_unflatten

from torchsets._core import checks, extras
from torchsets._core.modules import device_of, evaluating, within_wrappers
from torchsets.data._makers import Made, Request, parameter_names, placeholders
from torchsets.data._model import model_names, moved, run_once
from torchsets.data._origin import Preprocess

ONNX_MODEL = "torchsets::Model"
"""The operator that stands for an ONNX model in an export, until the model's own graph takes its place."""
_ONNX_TYPES = {
    "float": torch.float32,
    "float16": torch.float16,
    "double": torch.float64,
    "uint8": torch.uint8,
}


class Exported(nn.Module):
    """From images [B, C, H, W] as floats to the outputs of an exported model, whatever layout it takes.

    The model is hidden in `run`, so a digest of its `files` stands for its weights.

    Args:
        shape: of the model's input, with None for a length that is free.
        rows: the least and the most that the model takes at once.

    Attributes:
        image: (C, H, W), with None for a length that is free.
        head: where a probe goes.
        onnx_file: where the model is, if it is an ONNX model.
        width: how many outputs it gives for an image.
    """

    onnx_file: Path | None = None
    width: int

    def __init__(
        self,
        run: Callable[[Tensor], Any],
        files: Sequence[Path],
        shape: Sequence[int | None],
        dtype: torch.dtype | None,
        rows: tuple[int, float],
    ) -> None:
        super().__init__()
        firsts = [at for at in (1, 3) if len(shape) == 4 and shape[at] in (1, 3)]
        if not (firsts or (len(shape) == 4 and shape[1] is None)) or dtype is None:
            raise ValueError(
                f"{files[0]} takes an input of the shape {list(shape)}, but images are [B, C, H, W] or "
                "[B, H, W, C], with 1 or 3 channels of floats or uint8; for another model, save its outputs "
                "and fit on those"
            )
        self._run, self._rows, self._channels_last, self.input_dtype = run, rows, firsts == [3], dtype
        self.image = (shape[3], *shape[1:3]) if self._channels_last else tuple(shape[1:])
        self.head = nn.Identity()
        self.register_buffer(
            "digest", torch.tensor([x for file in files for x in _digest(file)], device="cpu")
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x.permute(0, 2, 3, 1) if self._channels_last else x
        x = (x.mul(255).round().clamp(0, 255) if self.input_dtype == torch.uint8 else x).to(self.input_dtype)
        if torch.compiler.is_exporting():
            if self.onnx_file is None:
                return self.head(_logits(self._run(x)).reshape(x.shape[0], -1).float())
            shape = [x.shape[0], self.width]
            return self.head(
                torch.onnx.ops.symbolic(ONNX_MODEL, [x], dtype=torch.float32, shape=shape, version=1)
            )
        least, most = self._rows
        parts = []
        for part in x.split(int(min(most, len(x)))):
            filling = part[-1:].expand(max(least - len(part), 0), -1, -1, -1)
            values = _logits(self._run(torch.cat([part, filling]).contiguous()))
            parts.append(values.reshape(len(part) + len(filling), -1)[: len(part)])
        values = torch.cat(parts).to(x.device)
        return self.head(values.float() if values.is_floating_point() else values)


def from_pt2(path: Path) -> Exported:
    """Load a program from `torch.export.save`. Reading the file can run code."""
    from torch.export.passes import move_to_device_pass

    with path.open("rb") as file:
        try:
            zipfile.ZipFile(file).close()  # Or torch would log a traceback.
            file.seek(0)
            program = torch.export.load(file)
        except Exception as error:
            raise ValueError(
                f"{path} is damaged, or torch.export.save did not write it ({error!s:.200}); export it again"
            ) from error
    _refuse_batch_statistics(program, path)
    _require_one_input(names := program.graph_signature.user_inputs, path)
    example = next(node.meta["val"] for node in program.graph.nodes if node.name == names[0])
    shape = [length if isinstance(length, int) else None for length in example.shape]
    rows: tuple[int, float] = (shape[0], shape[0]) if shape[0] else (1, math.inf)
    if shape[0] is None and (bounds := program.range_constraints.get(example.shape[0].node.expr)):
        rows = max(int(bounds.lower), 1), float(bounds.upper)

    @cache
    def on(device: torch.device) -> nn.Module:
        return move_to_device_pass(program, device).module()

    def run(x: Tensor) -> Any:
        args, kwargs = tree_unflatten([x], program.call_spec.in_spec)
        return on(x.device)(*args, **kwargs)

    return Exported(run, [path], shape, example.dtype, rows)


def from_onnx(path: Path) -> Exported:
    """Load an ONNX model, which will run on the CPU."""
    extras.require("onnx", "onnx", "onnxruntime")
    import onnx
    import onnxruntime

    path.stat()
    try:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise ValueError(
            f"{path} is damaged, lacks its file of weights, or is no ONNX model ({error!s:.200}); "
            "export it again"
        ) from error
    _require_one_input([x.name for x in session.get_inputs()], path)
    [image], outputs = session.get_inputs(), [x.name for x in session.get_outputs()]
    shape = [length if isinstance(length, int) and length > 0 else None for length in image.shape]
    tensors = onnx.load(path, load_external_data=False).graph.initializer
    beside = {
        path.parent / x.value for tensor in tensors for x in tensor.external_data if x.key == "location"
    }

    def run(x: Tensor) -> Any:
        try:
            values = session.run(None, {image.name: x.cpu().numpy()})
        except Exception as error:  # Its errors have no other class in common.
            raise ValueError(
                f"{path} fails on an input of the shape {list(x.shape)} ({error!s:.300})"
            ) from error
        return dict(zip(outputs, values, strict=True))

    rows = (shape[0], shape[0]) if shape and shape[0] else (1, math.inf)
    network = Exported(run, [path, *sorted(beside)], shape, _ONNX_TYPES.get(image.type[7:-1]), rows)
    network.onnx_file = path
    return network


def _logits(result: Any) -> Tensor:
    """The only output, or the one of that name."""
    if isinstance(result, Mapping | list | tuple):
        named = result if isinstance(result, Mapping) else dict(enumerate(result))
        if len(named) != 1 and "logits" not in named:
            raise ValueError(
                f"the exported model has the outputs {list(named)}, and nothing says which are the logits; "
                "export it with those alone, or name them logits"
            )
        result = named.get("logits", next(iter(named.values())))
    values = checks.tensor("the exported model's result", result)
    if sum(length > 1 for length in values.shape[1:]) > 1:
        raise ValueError(
            f"the exported model gives {list(values.shape)}, but a classifier's logits are [B, N]"
        )
    return values


def _require_one_input(names: Sequence[Any], path: Path) -> None:
    if len(names) != 1:
        raise ValueError(
            f"{path} takes the inputs {list(names)}; export it with the images as its only input"
        )


def _refuse_batch_statistics(program: Any, path: Path) -> None:
    for node in program.graph.nodes:
        names = [x.name for x in getattr(getattr(node.target, "_schema", None), "arguments", ())]
        given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
        if given.get("training") and given.get("running_mean") is not None:
            raise ValueError(
                f"{path} was exported in training mode, so a row's outputs depend on the rest of its batch; "
                "call model.eval(), and export it again"
            )


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _of_file(read: Callable[[Path], Exported], name: str, request: Request) -> Made:
    if not request.downloads:
        raise ValueError(f"{name} holds its own weights; leave out checkpoint and untrained")
    network = read(Path(name))
    channels, height, width = network.image
    if request.size is not None and {height, width} - {None, request.size}:
        raise ValueError(f"{name} takes {width} x {height} pixels and no other size; leave out size (--size)")
    shape = channels or 3, height or request.size, width or request.size
    transform, settings = _plain(name, shape, request, 255 if network.input_dtype == torch.uint8 else 1)
    network.width = _trial(name, network, transform)[0]
    return Made(network, transform, settings, placeholders(network.width), "head")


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
    return Made(
        network, transform, settings, classes, getattr(network, "last_layer", layer), scales=bool(settings)
    )


MAKERS: dict[str, Callable[[str, Request], Made]] = {
    "pt2": partial(_of_file, from_pt2),
    "onnx": partial(_of_file, from_onnx),
    "py": _of_function,
}


def _call(name: str) -> nn.Module:
    """Call the function that `name` gives. Its module may lie in the current folder, as for `python -m`."""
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
