"""Models from timm."""

import re
import sys
from pathlib import Path
from typing import Any

from torch import Tensor

from torchsets._core import extras
from torchsets.data._made import Made, Request, cropping, match_linear, parameter_names, placeholders


def make(name: str, request: Request) -> Made:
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
    """For that of a CLIP, timm gives the width of the embedding as the number of classes."""
    from timm.data.imagenet_info import infer_imagenet_subset
    from timm.models import get_arch_pretrained_cfgs

    known = get_arch_pretrained_cfgs(network.pretrained_cfg.get("architecture", ""))
    widths = {x.num_classes for name, x in known.items() if re.search("clip|_pe_core", name)}
    return network.num_classes in widths and not infer_imagenet_subset(network)


def _outputs(network: Any, state: dict[str, Tensor]) -> int:
    """How many the head in `state` has; 0 without one."""
    heads = network.pretrained_cfg.get("classifier") or ()
    for head in [heads] if isinstance(heads, str) else heads:
        weights = [x for key, x in state.items() if key.startswith(f"{head}.") and x.ndim > 1]
        if (weight := state.get(f"{head}.weight", weights[-1] if weights else None)) is not None:
            return len(weight)
    return 0 if heads else network.num_classes


def _interpolated(network: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """With the position embeddings that the model's family makes of them for the network's size."""
    own = network.state_dict()
    keys = [key for key, x in state.items() if "pos" in key and key in own and x.shape != own[key].shape]
    adapt = getattr(sys.modules[type(network).__module__], "checkpoint_filter_fn", None)
    if not keys or adapt is None:
        return state
    adapted = adapt(dict(state), network)
    return state | {key: adapted[key] for key in keys if key in adapted}
