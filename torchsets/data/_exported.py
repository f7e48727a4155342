"""A model that `torch.export` or an ONNX exporter wrote, as a module for batches of any size."""

import hashlib
import math
import zipfile
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_unflatten

from torchsets._core import checks, extras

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
    """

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
        least, most = self._rows
        parts = []
        for part in x.split(int(min(most, len(x)))):
            filling = part[-1:].expand(max(least - len(part), 0), -1, -1, -1)
            values = _logits(self._run(torch.cat([part, filling]).contiguous()))
            parts.append(values.reshape(len(part) + len(filling), -1)[: len(part)])
        values = torch.cat(parts).to(x.device)
        return self.head(values.float() if values.is_floating_point() else values)


def from_pt2(path: Path) -> Exported:
    """Reading the file can run code."""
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
    """It runs on the CPU."""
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
    return Exported(run, [path, *sorted(beside)], shape, _ONNX_TYPES.get(image.type[7:-1]), rows)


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
