"""Find the class that a name means, as users type it."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

from torchsets._core.markup import printable

Synonyms = Sequence[Sequence[str]]
_LISTED = 10


def labels_of(
    names: Iterable[str], classes: Sequence[str], what: str, remedy: str, synonyms: Synonyms | None = None
) -> dict[str, int]:
    """The label of each distinct name. `what` they are, and the `remedy`, go into the refusal.

    Case, `_` and spaces do not count, unless they alone tell two classes apart. A number is a label, unless
    it could be a name. With `synonyms`, which lists more names for each class or is empty, a class such as
    "tiger, Panthera tigris" also goes by each of its parts.
    """
    fitting = _index(classes, synonyms)
    names = list(dict.fromkeys(names))
    numbers = {name: as_label(name) for name in names}
    # Classes named 1…10 and the labels 0…9 must not be read partly one way, and partly the other.
    by_number = not any(numbers[name] is not None and folded(name) in fitting for name in names)
    found, faults = {}, []
    for name in names:
        labels = sorted(fitting.get(folded(name), ()))
        if len(labels) > 1 and all(folded(classes[label]) == folded(name) for label in labels):
            labels = [label for label in labels if classes[label] == name.strip()] or labels
        if not labels and by_number and (number := numbers[name]) is not None and number < len(classes):
            labels = [number]
        if len(labels) == 1:
            found[name] = labels[0]
        else:
            fits = " and ".join(f"{label} ({classes[label]})" for label in labels[:_LISTED])
            faults.append(f"{name!r} fits {f'the classes {fits}' if labels else 'no class'}")
    if faults:
        raise ValueError(f"{what}: {listed(faults, '; ')}. {remedy}")
    return found


def label_order(names: Sequence[str], classes: Sequence[str], synonyms: Synonyms) -> list[int] | None:
    """For other `names` of the same classes: the place among them of each class.

    They are taken to be in label order unless most of those that fit a class say otherwise. None if they are
    not, and do not show what their order is.
    """
    fitting = _index(classes, synonyms)
    fits = [
        set.intersection(*[x for key in _forms(name) if (x := fitting.get(folded(key)))] or [set()])
        for name in names
    ]
    known = {min(labels): place for place, labels in enumerate(fits) if len(labels) == 1}
    if len(known) == len(classes):
        return [known[label] for label in range(len(classes))]
    return (
        None
        if 2 * sum(label != place for label, place in known.items()) > len(known)
        else list(range(len(names)))
    )


def as_label(text: str) -> int | None:
    """The whole number in "3", "3.0" or, as numpy.savetxt writes it, "3.00e+00"."""
    if re.fullmatch(r"\s*[0-9]{1,15}([.,][0-9]+(e\+[0-9]{2})?)?\s*", text) is None:
        return None
    return int(number) if (number := float(text.replace(",", "."))).is_integer() and number < 1e15 else None


def listed(items: Sequence[object], separator: str = ", ") -> str:
    """The first few, and how many more there are. Control characters in them are escaped."""
    more = f"{separator}and {len(items) - _LISTED} more" if len(items) > _LISTED else ""
    return separator.join(printable(str(item)) for item in items[:_LISTED]) + more


def _index(classes: Sequence[str], synonyms: Synonyms | None) -> dict[str, set[int]]:
    fitting = defaultdict(set)
    for label, name in enumerate(classes):
        for key in [name] if synonyms is None else [*_forms(name), *(synonyms[label] if synonyms else ())]:
            fitting[folded(key)].add(label)
    return dict(fitting)


def _forms(name: str) -> list[str]:
    """The name and its parts: those between commas, and any WordNet id, as in "tench.n01440764"."""
    return [
        name,
        *filter(
            str.strip, filter(None, re.split(r",|[ ._-]?\b(n[0-9]{8})\b[ ._-]?", name.replace("_", " ")))
        ),
    ]


def folded(name: str) -> str:
    """The same for all ways to type a name."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())
