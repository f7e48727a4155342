"""The tree above a timm model's ImageNet classes, from WordNet 3.0."""

from pathlib import Path

import extras
import torchsets as ts

with extras.needed():
    from timm.data.imagenet_info import ImageNetInfo


def first_names(info: ImageNetInfo) -> list[str]:
    return [info.label_name_to_description(synset).split(",")[0] for synset in info.label_names()]


def imagenet_tree(info: ImageNetInfo, folder: Path) -> ts.Taxonomy:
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
    # In the larger ImageNets, a class can also be a group of classes. It then gets a leaf within that group.
    groups = {path[:length] for path in paths for length in range(len(path))}
    return ts.Taxonomy.from_paths((*path, f"other {path[-1]}") if path in groups else path for path in paths)
