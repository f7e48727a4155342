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
    """Map each distinct name to its label, or refuse with a message that holds `what` and `remedy`.

    Case, `_` and spaces do not count, unless they alone tell two classes apart. A number is a label, unless
    it could be a name. `synonyms` lists more names for each class. If it is given, even empty, a class such
    as "tiger, Panthera tigris" also matches each of its parts.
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
    """For each class, its index in `names`, which are other names of the same classes.

    The names are taken to be in label order, unless most of those that match a class are in another place. In
    that case every class must be matched, or the result is None.
    """
    fitting = _index(classes, synonyms)
    fits = [
        set.intersection(*[x for key in _forms(name) if (x := fitting.get(folded(key)))] or [set()])
        for name in names
    ]
    known = {min(labels): place for place, labels in enumerate(fits) if len(labels) == 1}
    if len(known) == len(classes):
        return [known[label] for label in range(len(classes))]
    misplaced = sum(label != place for label, place in known.items())
    return None if 2 * misplaced > len(known) else list(range(len(names)))


def as_label(text: str) -> int | None:
    """The whole number in "3", "3.0" or, as numpy.savetxt writes it, "3.00e+00"."""
    if re.fullmatch(r"\s*[0-9]{1,15}([.,][0-9]+(e\+[0-9]{2})?)?\s*", text) is None:
        return None
    return int(number) if (number := float(text.replace(",", "."))).is_integer() and number < 1e15 else None


def listed(items: Sequence[object], separator: str = ", ") -> str:
    """Join the first ten items, with control characters escaped, and say how many more there are."""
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
    parts = re.split(r",|[ ._-]?\b(n[0-9]{8})\b[ ._-]?", name.replace("_", " "))
    return [name, *(part for part in parts if part and part.strip())]


def folded(name: str) -> str:
    """The name in a form that ignores case, underscores, spacing and how accents are encoded."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())
