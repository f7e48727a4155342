"""Class names, and the check that everyone means the same class by the same label."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchsets._core import checks
from torchsets.taxonomy._taxonomy import Taxonomy

Names = tuple[str, ...]


def as_names(classes: Any) -> Names | None:
    if classes is None:
        return None
    if isinstance(classes, str | Mapping | set | frozenset) or not isinstance(classes, Iterable):
        raise TypeError(f"classes must be a list of names in label order, got a {type(classes).__name__}")
    return tuple(map(str, classes.tolist() if hasattr(classes, "tolist") else classes))


def taxonomies_in(*parts: object) -> dict[str, Taxonomy]:
    """The taxonomies among `parts` or in their settings, each under a description of where it was found."""
    own = [part for part in parts if isinstance(part, Taxonomy)]
    return dict(zip(["`taxonomy`"], own, strict=False)) | {
        f"the taxonomy of {type(module).__name__}": taxonomy
        for part in parts
        if isinstance(part, nn.Module)
        for module in part.modules()
        for setting in ("taxonomy", "by")
        if isinstance(taxonomy := getattr(module, setting, None), Taxonomy)
    }


def of_taxonomies(*parts: object) -> dict[str, Names | None]:
    """The class names of each taxonomy that `taxonomies_in` finds."""
    return {source: taxonomy._given_names for source, taxonomy in taxonomies_in(*parts).items()}


def first_fitting(count: int, *candidates: Sequence[str] | None) -> Names | None:
    """The first list that has `count` names. A model's id2label may be left over from a replaced layer.

    The names LABEL_0, LABEL_1, … that Hugging Face makes up count only if there are no others.
    """
    found = None
    for names in candidates:
        if names and len(names) == count:
            if (names[0], names[-1]) != ("LABEL_0", f"LABEL_{count - 1}"):
                return tuple(names)
            found = tuple(names)
    return found


def check_order(sources: Mapping[str, Names | None]) -> None:
    """Refuse two lists that give a name different labels, where one list holds all the names of the other."""
    known = sorted(((source, names) for source, names in sources.items() if names), key=lambda x: len(x[1]))
    for (one, few), (other, many) in itertools.combinations(known, 2):
        if few != many[: len(few)] and Counter(few) <= Counter(many):
            label = next(label for label, name in enumerate(few) if name != many[label])
            raise ValueError(
                f"the classes are in different orders: label {label} is {few[label]!r} in {one} but "
                f"{many[label]!r} in {other}. Use the model's order throughout: taxonomy.reorder(names) "
                "reorders a taxonomy; a data set needs its labels mapped and its `classes` set to match"
            )


By = str | Taxonomy | tuple[int, ...] | None


def parse_by(by: Any, *words: str) -> By:
    """Check the setting `by`, which is one of `words`, a taxonomy, an id for each class, or None."""
    if isinstance(by, str) and by not in words:
        raise ValueError(
            f"by must be {', '.join(map(repr, words))}, a Taxonomy or an id for each class; got {by!r}"
        )
    if isinstance(by, Taxonomy):
        _ = by.blocks  # Refuses a tree that has none.
    return by if isinstance(by, str | Taxonomy | None) else tuple(checks.integers("by", by).tolist())


def of_classes(by: By, classes: int) -> Tensor:
    """The group of each class, [N], numbered from 0, where `by` fixes it."""
    if by == "class":
        return torch.arange(classes, device="cpu")
    ids = by.blocks if isinstance(by, Taxonomy) else torch.tensor(by, device="cpu")
    checks.same_classes(classes, len(ids), "`by`")
    return ids.unique(return_inverse=True)[1]
