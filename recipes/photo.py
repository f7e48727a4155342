"""Label photos with a pretrained ImageNet model, and back off up the class tree where it is unsure.

python recipes/photo.py holiday/*.jpg
"""

import argparse
import sys
from pathlib import Path

from PIL import Image, ImageOps
from torch import nn

import extras
import torchsets as ts
import wordnet
from command import pick_device
from processes import is_first

with extras.needed():
    import timm
    from timm.data import config, imagenet_info, transforms_factory


def read_tree(model: nn.Module, classes: Path | None, folder: Path) -> ts.Taxonomy:
    subset = imagenet_info.infer_imagenet_subset(model)
    if classes is None:
        if subset is None:
            raise ValueError("the model's classes are not ImageNet's; name their class file with --classes")
        return wordnet.imagenet_tree(imagenet_info.ImageNetInfo(subset), folder)
    tree = ts.Taxonomy.from_file(classes)
    if subset is not None:
        # Leaves that end in ImageNet's ids, or have its names, show whether the file is in label order.
        info = imagenet_info.ImageNetInfo(subset)
        for own, known in [
            ([name[-9:] for name in tree.names], info.label_names()),
            (tree.names, wordnet.first_names(info)),
        ]:
            if own != known and sorted(own) == sorted(known):
                raise ValueError(f"{classes} is not in the model's label order, which begins {known[:3]}")
    return tree


def main(arguments: argparse.Namespace) -> None:
    if not 0 <= arguments.boldness <= 1:
        raise ValueError(f"--boldness must lie in [0, 1], got {arguments.boldness}")
    name = arguments.model.removeprefix("timm/")
    if ":" not in name and not timm.is_model(name):
        raise ValueError(f"--model {name!r} is not a timm model; see timm.list_pretrained()")
    model = timm.create_model(name, pretrained=True).to(pick_device(arguments.device))
    transform = transforms_factory.create_transform(**config.resolve_model_data_config(model))
    tree = read_tree(model, arguments.classes, arguments.wordnet)
    # A right answer that spans m classes is worth m^-boldness.
    classifier = ts.SetClassifier(model, ts.rewards.Node(tree, lambda m: m**-arguments.boldness))

    for path in arguments.photos:
        with Image.open(path) as photo:
            prediction = classifier(transform(ImageOps.exif_transpose(photo).convert("RGB"))[None])
        probs, members = prediction.probs[0], prediction.sets()[0]
        line = f"{path}: {prediction.nodes(tree)[0][0]}, {probs[members].sum():.0%}"
        if len(members) > 1:
            top = members[0]
            line += f" ({len(members)} classes; the likeliest is {tree.names[top]}, {probs[top]:.0%})"
        print(line)


def parser() -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    options.add_argument("photos", nargs="+", type=Path)
    options.add_argument("--model", default="timm/resnet50.a1_in1k", help="a timm model (%(default)s)")
    options.add_argument(
        "--boldness", type=float, default=0.15, help="from 0, vague, to 1, one class (%(default)s)"
    )
    options.add_argument(
        "--wordnet", type=Path, default="/usr/share/wordnet", help="holds data.noun (%(default)s)"
    )
    options.add_argument("--classes", type=Path, help="a class file in label order, in place of WordNet")
    options.add_argument("--device", default="auto")
    return options


if __name__ == "__main__" and is_first():
    try:
        main(parser().parse_args())
    except (ValueError, OSError) as error:
        sys.exit(f"photo.py: {error}")
