"""Models from Hugging Face's transformers."""

import copy
import inspect
import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from torchsets._core import extras, files
from torchsets.data._checkpoints import Checkpoint
from torchsets.data._made import (
    Made,
    Request,
    cropping,
    last_linear,
    match_linear,
    parameter_names,
    placeholders,
)

_PROCESSOR_SETTINGS = "size", "crop_size", "crop_pct", "resample", "rescale_factor", "image_mean", "image_std"


def make(name: str, request: Request) -> Made:
    extras.require("models", "transformers")
    import transformers
    from transformers.utils.hub import cached_file

    file = Path(cached_file(name, "config.json", revision=request.revision) or "")
    revision = None if Path(name).is_dir() else file.parent.name  # The cache names a folder by its commit.
    source: Any = {"revision": revision, "trust_remote_code": False}
    about = _without_code(transformers.PretrainedConfig.get_config_dict(name, revision=revision)[0], name)
    config = type(transformers.AutoConfig.from_pretrained(name, **source)).from_dict(about)
    processor = transformers.AutoImageProcessor.from_pretrained(name, **source)
    if request.size is not None and not request.crops:
        processor = _at_size(processor, request.size, name)
    settings = {
        key: x for key, x in json.loads(processor.to_json_string()).items() if key in _PROCESSOR_SETTINGS
    }
    mean, std = settings.get("image_mean"), settings.get("image_std")
    kind: Any = transformers.AutoModelForImageClassification
    # None leaves it to transformers to take PyTorch's own attention where the model can, and else "eager".
    options = {"config": config, "attn_implementation": config._attn_implementation, "dtype": torch.float32}
    missing: list[str] = []
    if request.downloads:
        network, found = kind.from_pretrained(
            name, use_kernels=False, output_loading_info=True, **options, **source
        )
        missing = found["missing_keys"]
    else:
        network = kind.from_config(**options, trust_remote_code=False)
    if request.checkpoint is not None:
        network, missing = _with_checkpoint(network, request.checkpoint, request.size, options)
        request.checkpoint.require_nothing_else(mean, std)
    layer, missing = last_linear(network), sorted(x for x in missing if not x.endswith("num_batches_tracked"))
    if odd := [key for key in missing if not key.startswith(f"{layer}.")]:
        raise ValueError(f"{name} lacks the weights {odd[0]} of an image classifier; choose another model")
    for key in missing:  # A backbone. Random weights would pass for a classifier.
        network.get_parameter(key).detach().zero_()
    classes = [] if missing else [x for _, x in sorted(network.config.id2label.items())]
    if len(classes) == 1:
        classes = placeholders(1) if classes == ["LABEL_0"] else [f"not {classes[0]}", *classes]
    transform: Any = partial(_pixel_values, processor)
    if request.size is not None and request.crops:
        transform, settings = cropping(request.size, mean, std)
    elif request.size is not None and _can_interpolate(network):
        network.register_forward_pre_hook(_interpolating, with_kwargs=True)
    return Made(network, transform, settings, classes, layer, revision)


def _with_checkpoint(
    untrained: Any, checkpoint: Checkpoint, size: int | None, options: dict[str, Any]
) -> tuple[Any, list[str]]:
    """The network, and the keys of its last layer if the checkpoint is of a backbone."""
    names, layer = parameter_names(untrained), last_linear(untrained)
    bare = [name.removeprefix(f"{untrained.base_model_prefix}.") for name in names]
    state, config = checkpoint.weights_for({*names, *bare}), copy.deepcopy(untrained.config)
    if (weight := state.get(f"{layer}.weight")) is not None:
        config.num_labels = len(weight)
        if len(saved := _saved_names(checkpoint.path)) == len(weight):
            config.id2label, config.label2id = saved, {name: label for label, name in saved.items()}

    def loaded() -> tuple[Any, dict[str, Any]]:
        # Only from_pretrained knows the names that save_pretrained gives to the weights.
        more = {"state_dict": dict(state), "ignore_mismatched_sizes": True, "output_loading_info": True}
        with _quiet():
            return type(untrained).from_pretrained(None, **options | more | {"config": config})

    network, found = loaded()
    if found["mismatched_keys"] and size and isinstance(getattr(config, "image_size", None), int):
        config.image_size = size  # It may have been trained at that size.
        network, found = loaded()
    missing = set(found["missing_keys"])
    head = {key for key in missing if key.startswith(f"{layer}.")}
    # The pooler of a bare ViT is of no use to a classifier.
    unexpected = [key for key in found["unexpected_keys"] if weight is not None or "pooler." not in key]
    shapes = [x if isinstance(x, tuple) else (x, (), ()) for x in found["mismatched_keys"]]
    checkpoint.require_fit(missing - head, unexpected, shapes)
    if weight is not None and head:  # It has no bias.
        match_linear(network, layer, state)
        network.get_submodule(layer).load_state_dict({"weight": weight})
    return network, [] if weight is not None else list(head)


def _saved_names(path: Path) -> dict[int, str]:
    """Those of the classes, in the config that `save_pretrained` wrote beside the weights."""
    file = path / "config.json" if path.is_dir() else path.with_name("config.json")
    if not (file.is_file() and (path.is_dir() or path.name in ("model.safetensors", "pytorch_model.bin"))):
        return {}
    return {int(label): x for label, x in json.loads(files.read_text(file)).get("id2label", {}).items()}


@contextmanager
def _quiet() -> Iterator[None]:
    """Without the report and the bar with which transformers loads. A refusal says what did not fit."""
    from transformers.utils import logging

    level, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if has_bars:
            logging.enable_progress_bar()


def _at_size(processor: Any, size: int, name: str) -> Any:
    """The processor with all of its lengths scaled, so that it gives size × size pixels."""
    square = Image.new("RGB", (64, 64))
    height, width = _pixel_values(processor, square).shape[-2:]

    def scaled(x: Any, key: str) -> Any:
        if isinstance(x, dict):
            return {key: scaled(length, key) for key, length in x.items()}
        return x and round(x * size / (width if key == "width" else height))

    settings = json.loads(processor.to_json_string())
    lengths = {key: scaled(x, key) for key, x in settings.items() if key in ("size", "crop_size")}
    resized = type(processor).from_dict(settings | lengths) if lengths else processor
    if _pixel_values(resized, square).shape[-2:] != (size, size):
        raise ValueError(f"the image processor of {name} cannot give {size} x {size} pixels; leave out size")
    return resized


def _can_interpolate(network: Any) -> bool:
    """Some classifiers only pass the argument on to a part that names it."""
    parts = [x for x in (network, *network.children()) if hasattr(x, "config")]
    return any("interpolate_pos_encoding" in inspect.signature(x.forward).parameters for x in parts)


def _interpolating(_: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    return args, {"interpolate_pos_encoding": True, **kwargs}


def _without_code(setting: Any, name: str) -> Any:
    """A config in which nothing, at any depth, chooses a package or a kernel for transformers to run.

    Where flash attention is not installed, asking for it fetches a kernel from the hub.
    """
    if isinstance(setting, list):
        return [_without_code(x, name) for x in setting]
    if not isinstance(setting, dict):
        return setting
    for key, x in setting.items():
        if (key == "quantization_config" and x is not None) or ("implementation" in key and "/" in str(x)):
            raise ValueError(
                f"the config of {name} sets {key}, which could run code; load that model yourself"
            )
    return {
        key: _without_code(x, name)
        for key, x in setting.items()
        if x in ("eager", "sdpa") or not ("attn_implementation" in key or "experts_implementation" in key)
    }


def _pixel_values(processor: Any, image: Image.Image) -> Tensor:
    return processor(image, return_tensors="pt")["pixel_values"][0]
