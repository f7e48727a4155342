"""An image classifier by its name, with its preprocessing and the names of its classes."""

import json
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import torch
from PIL import Image
from torch import nn

from torchsets._core import checks, files
from torchsets._core.modules import set_eval
from torchsets.data import _makers, _own_models
from torchsets.data._checkpoints import Checkpoint
from torchsets.data._cores import allow_pieces
from torchsets.data._makers import Made, Request
from torchsets.data._model import mark_as_backbone
from torchsets.data._origin import Origin, Preprocess

_LIBRARIES = {"timm": _makers.of_timm, "torchvision": _makers.of_torchvision, "hf": _makers.of_hugging_face}
_MAKERS = _LIBRARIES | _own_models.MAKERS
_MARGIN = 1.5
"""A JPEG keeps this many times the model's side, so that the makers' filter still does the last scaling."""


def pretrained(
    name: files.Name,
    *,
    checkpoint: files.Name | None = None,
    size: int | None = None,
    untrained: bool = False,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    whole_jpegs: bool = False,
) -> nn.Module:
    """An image classifier in eval mode. Weights are downloaded once, and no remote code is run.

    It has three more attributes: `preprocess`, from a PIL image to an input [C, H, W]; `classes`, the names
    in label order; and `last_layer`, the name of its final linear layer, or None.

    Args:
        name: as in "timm:resnet18.a1_in1k", "torchvision:resnet18", "torchvision:resnet50.IMAGENET1K_V1" or
            "hf:microsoft/resnet-50", which give the makers' own module. After "timm:" or "hf:", a folder that
            the library saved also works. A model of your own is a .pt2 or .onnx file, or
            "py:module:function" for a function that returns it. A .pt2 file and a function run as code.
        checkpoint: a file with the weights to use, from safetensors or `torch.save`, also as a trainer wrote
            it. Averaged weights are taken before plain ones. If it has another number of classes than the
            makers' weights, set `classes` yourself.
        size: give the model size × size pixels, in place of the makers' size.
        untrained: leave the makers' weights random.
        mean, std: for a model of your own without a `preprocess`, a number for each channel with which to
            normalise its pixels. Without them, it gets pixels from 0 to 1.
        whole_jpegs: decode every JPEG at its full size. By default a large one is decoded at a reduced
            scale, which is much quicker. A classifier sets its model to the way of its calibration.

    Examples:
        >>> model = ts.pretrained("torchvision:resnet18", untrained=True)
        >>> model.classes[:2], model.last_layer
        (['tench', 'goldfish'], 'fc')
    """
    name = full_name(name)
    request = Request(
        checkpoint=None if checkpoint is None else Checkpoint(checkpoint, takes_averaged=True),
        size=None if size is None else checks.integer("size", size, 1),
        untrained=checks.flag("untrained", untrained),
        mean=mean,
        std=std,
        whole_jpegs=checks.flag("whole_jpegs", whole_jpegs),
    )
    return built(name, request)


def full_name(name: files.Name) -> str:
    """The name as an `Origin` has it: the maker, a colon, and the maker's own name or an absolute path."""
    text = str(name) if isinstance(name, str | Path) else ""
    maker, _, own_name = text.partition(":")
    if maker not in _MAKERS and (suffix := Path(text).suffix.lower()) in (".pt2", ".onnx"):
        maker, own_name = suffix[1:], text
    if maker not in _MAKERS or not own_name:
        raise ValueError(
            "a model's name must be like timm:resnet18.a1_in1k, torchvision:resnet18, "
            f"hf:microsoft/resnet-50, FILE.pt2, FILE.onnx or py:module:function, got {name!r}; for a file of "
            "weights, name its architecture and give checkpoint= (--checkpoint)"
        )
    if maker in ("pt2", "onnx"):
        own_name = str(Path(own_name).resolve())
    elif (
        maker in ("timm", "hf")
        and (file := Path(own_name.removeprefix("local-dir:"), "config.json")).is_file()
    ):
        own_name = str(file.parent.resolve())
    return f"{maker}:{own_name}"


def built(name: str, request: Request) -> nn.Module:
    """Build the model with this `full_name`, and give it the attributes that `pretrained` lists."""
    maker, _, own_name = name.partition(":")
    if maker in _LIBRARIES and (request.mean is not None or request.std is not None):
        raise ValueError(
            f"{name} has its makers' normalisation; leave out mean and std, or use py:module:function"
        )
    # Building a network draws its first weights. The preprocessing must stay on the CPU, for the workers.
    with torch.random.fork_rng([]), torch.device("cpu"):
        made = _MAKERS[maker](own_name, request)
        least = _least_side(made)
    checkpoint = request.checkpoint
    origin = Origin(
        name=None if request.untrained and checkpoint is None else name,
        checkpoint=None if checkpoint is None else str(checkpoint.path.resolve()),
        averaged=None if checkpoint is None else checkpoint.averaged,
        size=request.size,
        revision=made.revision,
        preprocessing=json.loads(json.dumps(made.settings, default=str)),
        reduced_to=None if request.whole_jpegs else least,
    )
    network = made.network.to(torch.get_default_device())
    set_eval(network)
    # Not by setattr, which refuses where a model of the user's has a module as its `preprocess`.
    vars(network).update(
        preprocess=Preprocess(made.transform, origin, least),
        last_layer=made.last_layer,
        classes=made.classes,
        synonyms=_imagenet_synonyms(made.classes),
    )
    if maker in _LIBRARIES:
        allow_pieces(network)
    if not made.classes:
        mark_as_backbone(network)
    return network


def _least_side(made: Made) -> int | None:
    """How small a JPEG may be decoded. None for a transform that may not scale it, or takes no RGB image."""
    with suppress(ValueError, RuntimeError):
        if made.scales:
            return int(_MARGIN * max(made.transform(Image.new("RGB", (64, 64))).shape[-2:]))
    return None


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
