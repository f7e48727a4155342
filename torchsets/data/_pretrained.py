"""Image classifiers from timm, torchvision and Hugging Face, with their makers' preprocessing and names."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from torchsets._core import checks, extras, files
from torchsets.data._origin import Origin, Preprocess

_PROCESSOR_SETTINGS = "size", "crop_size", "crop_pct", "resample", "rescale_factor", "image_mean", "image_std"


@dataclass
class _Made:
    """What a maker gives. `classes` is None if they are unknown, and empty for a bare backbone."""

    network: nn.Module
    transform: Callable[[Image.Image], Tensor]
    settings: dict[str, Any]
    mean: Any
    std: Any
    classes: list[str] | None
    last_layer: str | None
    revision: str | None


def pretrained(
    name: str, *, checkpoint: files.Name | None = None, size: int | None = None, untrained: bool = False
) -> nn.Module:
    """The makers' own module in eval mode. Weights are downloaded once, and no remote code is run.

    It has three more attributes: `preprocess`, from a PIL image to an input [C, H, W]; `classes`, the names
    in label order; and `last_layer`, the name of its final linear layer, or None.

    Args:
        name: as in "timm:resnet18.a1_in1k", "torchvision:resnet18", "torchvision:resnet50.IMAGENET1K_V1" or
            "hf:microsoft/resnet-50". After "timm:" or "hf:", a folder that the library saved also works.
        checkpoint: a .safetensors, .pt or .pth file with the `state_dict` to use. If it has another number of
            classes than the makers' weights, set `classes` yourself.
        size: scale and crop images to size × size pixels, in place of the makers' size.
        untrained: leave the weights random.

    Examples:
        >>> model = ts.pretrained("torchvision:resnet18", untrained=True)
        >>> model.classes[:2], model.last_layer
        (['tench', 'goldfish'], 'fc')
    """
    return at_revision(name, None, checkpoint, size, untrained)


def at_revision(
    name: str, revision: str | None, checkpoint: files.Name | None, size: int | None, untrained: bool = False
) -> nn.Module:
    """As `pretrained`, for the `revision` in an `Origin`. None is what the name stands for today."""
    maker, _, own_name = name.partition(":") if isinstance(name, str) else ("", "", "")
    if maker not in _MAKERS or not own_name:
        raise ValueError(
            "a model's name must be like timm:resnet18.a1_in1k, torchvision:resnet18 or "
            f"hf:microsoft/resnet-50, got {name!r}; for a file of weights, name its architecture and give "
            "checkpoint= (--checkpoint)"
        )
    size = None if size is None else checks.integer("size", size, 1)
    state = None if checkpoint is None else _read_checkpoint(checkpoint)
    if (
        maker != "torchvision"
        and (folder := Path(own_name.removeprefix("local-dir:"), "config.json")).is_file()
    ):
        own_name = str(folder.parent.resolve())
    trained = not checks.flag("untrained", untrained) and state is None
    # Building a network draws its first weights. The preprocessing must stay on the CPU, for the workers.
    with torch.random.fork_rng([]), torch.device("cpu"):
        made = _MAKERS[maker](own_name, revision, trained, size)
        if state is not None:
            _load_checkpoint(made, state, checkpoint)
    if size is not None:
        made.transform, made.settings = (
            _at_size(size, made.mean, made.std),
            {"mean": made.mean, "std": made.std},
        )
    origin = Origin(
        name=None if untrained and state is None else f"{maker}:{own_name}",
        checkpoint=None if checkpoint is None else str(Path(checkpoint).resolve()),
        size=size,
        revision=made.revision,
        preprocessing=json.loads(json.dumps(made.settings, default=str)),
    )
    network: Any = made.network.eval().to(torch.get_default_device())
    network.preprocess, network.last_layer = Preprocess(made.transform, origin), made.last_layer
    network.classes = _placeholders(made) if made.classes is None else made.classes
    network.synonyms = _imagenet_synonyms(network.classes)
    return network


def _timm(name: str, revision: str | None, trained: bool, size: int | None) -> _Made:
    extras.require("models", "timm")
    import timm
    from huggingface_hub import hf_hub_download
    from timm.data import config, imagenet_info, transforms_factory

    name = f"local-dir:{name}" if Path(name).is_absolute() else name.removeprefix("timm/")
    if ":" not in name and not timm.is_model(name):
        raise ValueError(f"{name!r} is not a timm model; see timm.list_pretrained()")
    if name.startswith(("hf-hub:", "hf_hub:")):
        repository, _, named = name.partition(":")[2].partition("@")
        revision = Path(
            hf_hub_download(repository, "config.json", revision=revision or named or None)
        ).parent.name
        name = f"hf-hub:{repository}@{revision}"
    elif ":" not in name and revision:
        name = f"{name.partition('.')[0]}.{revision}"
    listed = None if ":" in name else timm.get_pretrained_cfg(name)
    revision = listed.tag if listed else revision
    more: Any = {"img_size": size} if size and listed and listed.fixed_input_size else {}
    network: Any = timm.create_model(name, pretrained=trained, **more)
    about, settings = network.pretrained_cfg, config.resolve_model_data_config(network)
    classes = [] if network.num_classes == 0 else about.get("label_names")
    if classes is None and (subset := imagenet_info.infer_imagenet_subset(network)):
        classes = imagenet_info.ImageNetInfo(subset).label_descriptions()
    layer = about.get("classifier") if isinstance(about.get("classifier"), str) else None
    transform = transforms_factory.create_transform(**settings)
    return _Made(network, transform, settings, settings["mean"], settings["std"], classes, layer, revision)


def _torchvision(name: str, revision: str | None, trained: bool, size: int | None) -> _Made:
    from torchvision import models  # Slow to import.

    architecture, _, tag = name.partition(".")
    if architecture not in models.list_models(models):
        raise ValueError(f"{name!r} is not a torchvision classifier; see torchvision.models.list_models()")
    tag = revision or tag
    choices = models.get_model_weights(architecture).__members__
    if (weights := choices.get(tag.upper() or "DEFAULT")) is None:
        raise ValueError(f"{architecture} has no weights {tag!r}, only {', '.join(choices)}")
    # torchvision turns this on with its own weights, so those that were tuned from them need it too.
    more = (
        {"transform_input": True, "init_weights": False}
        if architecture in ("googlenet", "inception_v3")
        else {}
    )
    network = models.get_model(architecture, weights=weights if trained else None, **more)
    transform = weights.transforms()
    settings = {key: getattr(transform, key) for key in ("resize_size", "crop_size", "mean", "std")}
    classes, layer = list(weights.meta["categories"]), _last_linear(network)
    return _Made(network, transform, settings, transform.mean, transform.std, classes, layer, weights.name)


def _hugging_face(name: str, revision: str | None, trained: bool, size: int | None) -> _Made:
    extras.require("models", "transformers")
    import transformers
    from transformers.utils.hub import cached_file

    file = Path(cached_file(name, "config.json", revision=revision) or "")
    revision = None if Path(name).is_dir() else file.parent.name  # The cache names a folder by its commit.
    source: Any = {"revision": revision, "trust_remote_code": False}
    about = _without_code(transformers.PretrainedConfig.get_config_dict(name, revision=revision)[0], name)
    config = type(transformers.AutoConfig.from_pretrained(name, **source)).from_dict(about)
    processor = transformers.AutoImageProcessor.from_pretrained(name, **source)
    kind: Any = transformers.AutoModelForImageClassification
    # None leaves it to transformers to take PyTorch's own attention where the model can, and else "eager".
    options = {"config": config, "attn_implementation": config._attn_implementation, "dtype": torch.float32}
    missing: list[str] = []
    if trained:
        network, found = kind.from_pretrained(
            name, use_kernels=False, output_loading_info=True, **options, **source
        )
        missing = sorted(key for key in found["missing_keys"] if not key.endswith("num_batches_tracked"))
    else:
        network = kind.from_config(**options, trust_remote_code=False)
    layer, names = _last_linear(network), network.config.id2label
    if odd := [key for key in missing if not key.startswith(f"{layer}.")]:
        raise ValueError(f"{name} lacks the weights {odd[0]} of an image classifier; choose another model")
    for key in missing:  # A backbone. Random weights would pass for a classifier.
        network.get_parameter(key).detach().zero_()
    classes = [] if missing else [names[label] for label in sorted(names)]
    settings = {
        key: x for key, x in json.loads(processor.to_json_string()).items() if key in _PROCESSOR_SETTINGS
    }
    mean, std = settings.get("image_mean"), settings.get("image_std")
    return _Made(network, partial(_pixel_values, processor), settings, mean, std, classes, layer, revision)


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


_MAKERS = {"timm": _timm, "torchvision": _torchvision, "hf": _hugging_face}


def _pixel_values(processor: Any, image: Image.Image) -> Tensor:
    return processor(image, return_tensors="pt")["pixel_values"][0]


def _at_size(size: int, mean: Any, std: Any) -> Callable[[Image.Image], Tensor]:
    from torchvision.transforms import v2  # Slow to import.

    resize = v2.Resize(size, v2.InterpolationMode.BICUBIC)
    floats = v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.ToPureTensor()
    return v2.Compose([resize, v2.CenterCrop(size), *floats, v2.Normalize(mean or [0], std or [1])])


def _last_linear(network: nn.Module) -> str | None:
    return next(
        (name for name, x in reversed(list(network.named_modules())) if isinstance(x, nn.Linear)), None
    )


def _placeholders(made: _Made) -> list[str]:
    count = getattr(made.network.get_submodule(made.last_layer or ""), "out_features", 0)
    return [f"LABEL_{label}" for label in range(count)]


def _imagenet_synonyms(classes: list[str]) -> list[tuple[str, ...]]:
    """WordNet's id and names for each class, if the classes are ImageNet's. timm has those lists."""
    if find_spec("timm") is None:
        return []
    from timm.data import imagenet_info

    if (subset := imagenet_info.infer_imagenet_subset({"num_classes": len(classes)})) is None:
        return []
    info = imagenet_info.ImageNetInfo(subset)
    synonyms = [
        (i, *names.split(", "))
        for i, names in zip(info.label_names(), info.label_descriptions(), strict=True)
    ]
    agreeing = sum(name.split(",")[0] in known for name, known in zip(classes, synonyms, strict=True))
    return synonyms if agreeing > 0.9 * len(classes) else []


def _read_checkpoint(path: files.Name) -> dict[str, Tensor]:
    """The weights, also from within a dict with the optimiser's state, and without a wrapper's prefix."""
    state = files.read_tensors(path)
    state = dict(
        next((state[key] for key in ("state_dict", "model_state_dict", "model") if key in state), state)
    )
    for prefix in ("_orig_mod.", "module.", "model.", "_orig_mod."):
        if all(key.startswith(prefix) for key in state):
            state = {key.removeprefix(prefix): x for key, x in state.items()}
    return state


def _load_checkpoint(made: _Made, state: Mapping[str, Tensor], path: object) -> None:
    if (
        made.last_layer
        and (weight := state.get(f"{made.last_layer}.weight")) is not None
        and weight.ndim == 2
    ):
        if len(weight) != getattr(made.network.get_submodule(made.last_layer), "out_features", None):
            made.classes = None
        has_bias = f"{made.last_layer}.bias" in state
        made.network.set_submodule(made.last_layer, nn.Linear(weight.shape[1], len(weight), has_bias))
    try:
        made.network.load_state_dict(state)
    except RuntimeError as error:
        found = " ".join(str(error).split())
        raise ValueError(f"{path} does not fit that model ({found:.300}); name its architecture") from error
