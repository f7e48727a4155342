"""Label photos with a pretrained ImageNet model, and back off up the class tree where it is unsure.

python recipes/photo.py holiday/*.jpg

It takes folders too. The rule is `Node`, and a right answer of m classes is worth m^-boldness. The printed
percentages are the model's own, and are not calibrated. The tree is that of WordNet 3.0, from `apt install
wordnet-base` or the folder dict of Princeton University's download.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import torchsets as ts
from torchsets import recipes

with recipes.extras():
    from timm.data import imagenet_info


def first_names(info: imagenet_info.ImageNetInfo) -> list[str]:
    return [info.label_name_to_description(synset).split(",")[0] for synset in info.label_names()]


def imagenet_tree(info: imagenet_info.ImageNetInfo, folder: Path) -> ts.Taxonomy:
    """Each class under its first hypernym, and so on up. `folder` holds WordNet's file data.noun."""
    path = folder / "data.noun"
    if not path.is_file():
        raise ValueError(
            f"{path} does not exist. Install WordNet 3.0, as with `apt install wordnet-base`, and name the "
            "folder of data.noun with --wordnet; or name a class file with --classes"
        )
    # A line is: offset, category, part of speech, word count, words…, pointers… | gloss. "@" points up.
    lines = (line.partition("|")[0].split() for line in path.read_text(encoding="utf-8").splitlines())
    entries = {fields[0]: fields for fields in lines if fields}

    def names(offset: str) -> list[str]:
        fields = entries[offset]
        above = next((fields[at + 1] for at, field in enumerate(fields) if field in ("@", "@i")), None)
        return [*(names(above) if above else []), fields[4].replace("_", " ")]

    paths = []
    for synset, name in zip(info.label_names(), first_names(info), strict=True):
        if synset[1:] not in entries or names(synset[1:])[-1] != name:
            raise ValueError(f"{path} lacks {name!r} at {synset}; ImageNet's ids are those of WordNet 3.0")
        paths.append(tuple(names(synset[1:])))
    return ts.Taxonomy.from_paths(paths)


def read_tree(model: Any, classes: Path | None, folder: Path) -> ts.Taxonomy:
    subset = imagenet_info.infer_imagenet_subset({"num_classes": len(model.classes)})
    if classes is None:
        if subset is None:
            raise ValueError("the model's classes are not ImageNet's; name their class file with --classes")
        return imagenet_tree(imagenet_info.ImageNetInfo(subset), folder)
    tree = ts.Taxonomy.from_file(classes)
    if subset is not None:
        # Leaves that end in ImageNet's ids, or have its names, show whether the file is in label order.
        info = imagenet_info.ImageNetInfo(subset)
        for own, known in [
            ([name[-9:] for name in tree.names], info.label_names()),
            (tree.names, first_names(info)),
        ]:
            if own != known and sorted(own) == sorted(known):
                raise ValueError(f"{classes} is not in the model's label order, which begins {known[:3]}")
    return tree


def main(arguments: argparse.Namespace) -> None:
    if not 0 <= arguments.boldness <= 1:
        raise ValueError(f"--boldness must lie in [0, 1], got {arguments.boldness}")
    name = arguments.model
    name = name if name.startswith(("timm:", "torchvision:", "hf:")) else f"timm:{name}"
    model = ts.pretrained(name).to(recipes.device(arguments.device))
    tree = read_tree(model, arguments.classes, arguments.wordnet)
    # A right answer that spans m classes is worth m^-boldness.
    classifier = ts.SetClassifier(
        model, ts.rewards.Node(tree, lambda m: m**-arguments.boldness), taxonomy=tree
    )
    if arguments.output:
        ts.save(classifier, arguments.output)

    for batch in ts.image_folder(arguments.photos, model, labels=None, batch_size=1):
        prediction, [path] = classifier(batch[0]), batch.paths
        probs, members = prediction.probs[0], prediction.sets()[0]
        line = f"{path}: {prediction.nodes(tree)[0][0]}, {probs[members].sum():.0%}"
        if len(members) > 1:
            top = members[0]
            line += f" ({len(members)} classes; the likeliest is {tree.names[top]}, {probs[top]:.0%})"
        print(line)


def parser() -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    options.add_argument("photos", nargs="+", type=Path)
    options.add_argument(
        "--model", default="timm:resnet50.a1_in1k", help="as for ts.pretrained (%(default)s)"
    )
    options.add_argument("-o", "--output", help="save the predictor, for `torchsets predict --nodes`")
    options.add_argument(
        "--boldness", type=float, default=0.15, help="from 0, vague, to 1, one class (%(default)s)"
    )
    options.add_argument(
        "--wordnet", type=Path, default="/usr/share/wordnet", help="holds data.noun (%(default)s)"
    )
    options.add_argument("--classes", type=Path, help="a class file in label order, in place of WordNet")
    options.add_argument("--device", default="auto")
    return options


if __name__ == "__main__" and recipes.is_first():
    try:
        main(parser().parse_args())
    except (ValueError, OSError) as error:
        sys.exit(f"photo.py: {error}")
