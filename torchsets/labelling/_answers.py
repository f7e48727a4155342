"""A person's answers as numbers. Each is read alone, so that it means the same in any round or file."""

import difflib
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from torchsets._core.grouping import Array
from torchsets.data._tables import as_text
from torchsets.labelling._promises import BLANK, NO_CLASS
from torchsets.taxonomy._matching import as_label, labels_of, listed

UNKNOWN = "?"


def distinct_names(classes: Sequence[str]) -> list[str]:
    """Classes of the same name, such as ImageNet's two cranes, get their numbers too."""
    uses = Counter(classes)
    return [name if uses[name] == 1 else f"{name} ({label})" for label, name in enumerate(classes)]


def as_answers(cells: Sequence[Any], names: list[str], called: Callable[[int], str]) -> Array:
    """A number counts the classes, and text is a name or else such a number. `called` names a cell's row."""
    of_text = {"": BLANK, "-1": BLANK, UNKNOWN: NO_CLASS} | {name: label for label, name in enumerate(names)}
    of_number = {"": BLANK, "-1": BLANK} | {str(label): label for label in range(len(names))}
    numbered: dict[int | None, str] = {number: x for x in names if (number := as_label(x)) is not None}
    answers = np.empty(len(cells), np.int64)
    for at, cell in enumerate(cells):
        is_text = cell is None or isinstance(cell, str)
        text, known = as_text(cell if is_text else float(cell)), of_text if is_text else of_number
        # Where names are numbers, as 1 to 10 are, a number in text never counts the classes.
        if is_text and text not in known and (not numbered or as_label(text) in (None, *numbered)):
            with suppress(ValueError):
                (known[text],) = labels_of([numbered.get(as_label(text), text)], names, "", "", ()).values()
        if text not in known:
            near = difflib.get_close_matches(text, names) or names
            raise ValueError(
                f"{called(at)} has the label {text!r}, which is not one of the {len(names)} classes, such as "
                f"{listed(near)}; correct it, or write {UNKNOWN} if none fits"
            )
        answers[at] = known[text]
    return answers
