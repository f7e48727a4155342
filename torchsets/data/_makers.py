"""Models from timm, torchvision and Hugging Face, each as its maker builds it."""

import copy
import inspect
import json
import re
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from torchsets._core import extras, files
from torchsets.data._checkpoints import Checkpoint


@dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments of `pretrained`, and what else a predictor's record settles.

    Attributes:
        revision: as in an `Origin`. None is what the name stands for today.
        crops: with `size`, replace a Hugging Face processor by `cropping`, as `Origin.is_cropped` records.
    """

    checkpoint: Checkpoint | None = None
    size: int | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    untrained: bool = False
    whole_jpegs: bool = False
    revision: str | None = None
    crops: bool = False

    @property
    def downloads(self) -> bool:
        """Whether the weights are the makers' own."""
        return not self.untrained and self.checkpoint is None


@dataclass
class Made:
    """A network as its maker built it.

    Attributes:
        classes: empty for a backbone, whose outputs are no logits.
        scales: whether the transform is known to scale every photo to the model's size.
    """

    network: nn.Module
    transform: Callable[[Image.Image], Tensor]
    settings: dict[str, Any]
    classes: list[str]
    last_layer: str | None
    revision: str | None = None
    scales: bool = True


def cropping(size: int, mean: Any, std: Any) -> tuple[Callable[[Image.Image], Tensor], dict[str, Any]]:
    """A transform to the central square, and its settings."""
    from torchvision.transforms import v2  # Slow to import.

    resize = v2.Resize(size, v2.InterpolationMode.BICUBIC)
    floats = v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.ToPureTensor()
    steps = [resize, v2.CenterCrop(size), *floats, v2.Normalize(mean or [0], std or [1])]
    return v2.Compose(steps), {"mean": mean, "std": std}


def last_linear(network: nn.Module) -> str | None:
    return next(
        (name for name, x in reversed(list(network.named_modules())) if isinstance(x, nn.Linear)), None
    )


def parameter_names(network: nn.Module) -> list[str]:
    return [name for name, _ in network.named_parameters()]


def placeholders(outputs: int) -> list[str]:
    """Names for the classes of a model with that many outputs. One output is for two classes."""
    return [f"LABEL_{label}" for label in range(2 if outputs == 1 else outputs)]


def match_linear(network: nn.Module, name: str | None, state: dict[str, Tensor]) -> None:
    """Give a linear layer the outputs and bias that it has in `state`, as where fine-tuning replaced it."""
    layer, weight = dict(network.named_modules()).get(name), state.get(f"{name}.weight")
    if name and isinstance(layer, nn.Linear) and weight is not None and weight.ndim == 2:
        has_bias = f"{name}.bias" in state
        if (len(weight), has_bias) != (layer.out_features, layer.bias is not None):
            network.set_submodule(name, nn.Linear(layer.in_features, len(weight), has_bias))


def of_timm(name: str, request: Request) -> Made:
    extras.require("models", "timm")
    import timm
    from timm.data import config, transforms_factory

    name, revision = _pinned(name, request.revision)
    size, checkpoint = request.size, request.checkpoint
    about: Any = (
        timm.create_model(name).pretrained_cfg  # That of a folder or a repository is known once it is built.
        if size and ":" in name
        else getattr(timm.get_pretrained_cfg(name) if ":" not in name else None, "__dict__", {})
    )
    more: Any = {"img_size": size} if size and about.get("fixed_input_size") else {}
    network: Any = timm.create_model(name, pretrained=request.downloads, **more)
    about, settings = network.pretrained_cfg, config.resolve_model_data_config(network)
    classes, layer = _classes(network), about.get("classifier")
    if checkpoint is not None:
        state = checkpoint.weights_for(parameter_names(network))
        checkpoint.require_nothing_else(settings["mean"], settings["std"])
        if (count := _outputs(network, state)) != network.num_classes:
            network = timm.create_model(name, num_classes=count, **more)
            classes = [] if _is_image_tower(network) else placeholders(count)
        match_linear(network, layer if isinstance(layer, str) else None, state)
        checkpoint.load(network, _interpolated(network, state) if more else state)
    transform = transforms_factory.create_transform(**settings)
    if size is not None:
        transform, settings = cropping(size, settings["mean"], settings["std"])
    return Made(network, transform, settings, classes, layer if isinstance(layer, str) else None, revision)


def _pinned(name: str, revision: str | None) -> tuple[str, str | None]:
    """The name for `timm.create_model`, and the commit or tag that it stands for."""
    import timm
    from huggingface_hub import hf_hub_download

    name = f"local-dir:{name}" if Path(name).is_absolute() else name.removeprefix("timm/")
    if name.startswith(("hf-hub:", "hf_hub:")):
        repository, _, named = name.partition(":")[2].partition("@")
        file = hf_hub_download(repository, "config.json", revision=revision or named or None)
        return f"hf-hub:{repository}@{Path(file).parent.name}", Path(file).parent.name
    if ":" in name:
        return name, revision
    if not timm.is_model(name):
        raise ValueError(f"{name!r} is not a timm model; see timm.list_pretrained()")
    name = f"{name.partition('.')[0]}.{revision}" if revision else name
    return name, getattr(timm.get_pretrained_cfg(name), "tag", revision)


def _classes(network: Any) -> list[str]:
    from timm.data import imagenet_info

    about, count = network.pretrained_cfg, network.num_classes
    if count == 0:
        return []
    if len(about.get("label_names") or ()) == count > 1:
        return about["label_names"]
    if subset := imagenet_info.infer_imagenet_subset(network):
        return list(imagenet_info.ImageNetInfo(subset).label_descriptions())
    return [] if _is_image_tower(network) else placeholders(count)


def _is_image_tower(network: Any) -> bool:
    """Whether it is the image tower of a CLIP, for which timm calls the embedding's width `num_classes`."""
    from timm.data.imagenet_info import infer_imagenet_subset
    from timm.models import get_arch_pretrained_cfgs

    known = get_arch_pretrained_cfgs(network.pretrained_cfg.get("architecture", ""))
    widths = {x.num_classes for name, x in known.items() if re.search("clip|_pe_core", name)}
    return network.num_classes in widths and not infer_imagenet_subset(network)


def _outputs(network: Any, state: dict[str, Tensor]) -> int:
    """How many outputs the head in `state` has, or 0 if there is no head."""
    heads = network.pretrained_cfg.get("classifier") or ()
    for head in [heads] if isinstance(heads, str) else heads:
        weights = [x for key, x in state.items() if key.startswith(f"{head}.") and x.ndim > 1]
        if (weight := state.get(f"{head}.weight", weights[-1] if weights else None)) is not None:
            return len(weight)
    return 0 if heads else network.num_classes


def _interpolated(network: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """The `state`, with its position embeddings resized to the network's by timm's own function."""
    own = network.state_dict()
    keys = [key for key, x in state.items() if "pos" in key and key in own and x.shape != own[key].shape]
    adapt = getattr(sys.modules[type(network).__module__], "checkpoint_filter_fn", None)
    if not keys or adapt is None:
        return state
    adapted = adapt(dict(state), network)
    return state | {key: adapted[key] for key in keys if key in adapted}


_AUXILIARY = {"googlenet": ("aux1.fc2", "aux2.fc2"), "inception_v3": ("AuxLogits.fc",)}
"""The last layers of the heads that only training uses."""


def of_torchvision(name: str, request: Request) -> Made:
    from torchvision import models  # Slow to import.

    architecture, _, tag = name.partition(".")
    if architecture not in models.list_models(models):
        raise ValueError(f"{name!r} is not a torchvision classifier; see torchvision.models.list_models()")
    tag = request.revision or tag
    choices = models.get_model_weights(architecture).__members__
    if (weights := choices.get(tag.upper() or "DEFAULT")) is None:
        raise ValueError(f"{architecture} has no weights {tag!r}, only {', '.join(choices)}")
    transform, classes = weights.transforms(), list(weights.meta["categories"])
    settings = {key: getattr(transform, key) for key in ("resize_size", "crop_size", "mean", "std")}
    # torchvision turns this on with its own weights, so those that were tuned from them need it too.
    more: Any = {"transform_input": True, "init_weights": False} if architecture in _AUXILIARY else {}
    if is_vit := architecture.startswith("vit_"):
        more["image_size"], patch = request.size or transform.crop_size[0], int(architecture[-2:])
        if more["image_size"] % patch:
            raise ValueError(f"size must be a multiple of {patch} for {architecture}, got {request.size}")
    own_weights = weights if request.downloads and not is_vit else None
    network = models.get_model(architecture, weights=own_weights, **more)
    if is_vit and request.downloads:
        network.load_state_dict(_resized_positions(network, weights.get_state_dict(check_hash=True)))
    if (checkpoint := request.checkpoint) is not None:
        state = checkpoint.weights_for(parameter_names(network))
        checkpoint.require_nothing_else(transform.mean, transform.std)
        head = [key for key, x in network.named_parameters() if x.ndim > 1][-1].removesuffix(".weight")
        auxiliary = [x for x in _AUXILIARY.get(architecture, ()) if f"{x}.weight" in state]
        weight = state.get(f"{head}.weight")
        if weight is None:  # A backbone. Random weights would pass for a head.
            zeros = network.get_submodule(head).state_dict(prefix=f"{head}.")
            state, classes = {key: torch.zeros_like(x) for key, x in zeros.items()} | state, []
        elif len(weight) != len(classes):
            more["num_classes"], classes = len(weight), placeholders(len(weight))
        if "num_classes" in more or architecture in _AUXILIARY:
            more |= {"aux_logits": bool(auxiliary)} if architecture in _AUXILIARY else {}
            network = models.get_model(architecture, **more)
        for layer in (head, *auxiliary):
            match_linear(network, layer, state)
        checkpoint.load(network, _resized_positions(network, state) if is_vit and request.size else state)
    if request.size is not None:
        transform, settings = cropping(request.size, transform.mean, transform.std)
    return Made(network, transform, settings, classes, last_linear(network), weights.name)


def _resized_positions(network: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """The `state` of a ViT, with its position embeddings resized to the network's."""
    from torchvision.models.vision_transformer import interpolate_embeddings

    if "encoder.pos_embedding" not in state:
        return state
    return interpolate_embeddings(network.image_size, network.patch_size, OrderedDict(state))


_PROCESSOR_SETTINGS = "size", "crop_size", "crop_pct", "resample", "rescale_factor", "image_mean", "image_std"


def of_hugging_face(name: str, request: Request) -> Made:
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
    return Made(
        network, transform, settings, classes, layer, revision, getattr(processor, "do_resize", False)
    )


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
    """The names of the classes, from the config that `save_pretrained` wrote beside the weights."""
    file = path / "config.json" if path.is_dir() else path.with_name("config.json")
    if not (file.is_file() and (path.is_dir() or path.name in ("model.safetensors", "pytorch_model.bin"))):
        return {}
    return {int(label): x for label, x in json.loads(files.read_text(file)).get("id2label", {}).items()}


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence the report and the bar that transformers prints on loading. We name what does not fit."""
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
    """Whether the network, or a part that it passes its arguments to, can resize its positions."""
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
