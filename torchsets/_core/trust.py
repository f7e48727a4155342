"""`trust=[…]`, the one way past a check that the user knows to be mistaken."""

from collections.abc import Iterable
from typing import Any

WORDS = {
    "allowed": "classes that are ruled out after the calibration are never the true one",
    "columns": "each column of numbers that has no other role is a class",
    "copies": "rows that look like copies are independent",
    "labels": "the labels are true, and number the classes as the model does",
    "logits": "outputs that look like probabilities are logits",
    "model": "another model or preprocessing gives the outputs that were calibrated",
    "threshold": "a threshold that was set directly fits the steps before it",
    "units": "rows that look related are independent",
}
"""The word of each check, and what the user vouches for with it."""

Trust = tuple[str, ...]


def trust_setting(value: Any) -> Trust:
    """The words that the user gave, checked and sorted."""
    words = [] if value is None else [value] if isinstance(value, str) else value
    if not isinstance(words, Iterable):
        raise TypeError(f'trust must list the names of checks, as in trust=["labels"]; got {value!r}')
    words = list(words)
    if unknown := [word for word in words if not isinstance(word, str) or word not in WORDS]:
        raise ValueError(f"trust has the unknown word {unknown[0]!r}; the words are {', '.join(WORDS)}")
    return tuple(sorted(set(words)))


def way_past(word: str) -> str:
    """The last sentence of a refusal."""
    return f'If you know this check to be mistaken, say trust=["{word}"] (--trust {word})'
