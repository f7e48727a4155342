"""Refusals and warnings, and `trust`, the one way past a check."""

import contextlib
import inspect
import os
import warnings
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torchsets._core.markup import printable

_PACKAGES = Path(__file__).parents[1], Path(str(getattr(find_spec("torch"), "origin", ""))).parent
_NOT_THE_USERS = (*(f"{folder}{os.sep}" for folder in _PACKAGES), contextlib.__file__)


class NotCalibratedError(ValueError, RuntimeError):
    """A threshold or a head was needed, and it is missing or out of date.

    Examples:
        >>> ts.Conformal(ts.scores.LAC(), alpha=0.1)([[0.9, 0.1]])
        Traceback (most recent call last):
        torchsets._core.errors.NotCalibratedError: Conformal has no threshold yet; ...
    """


class TooFewRowsWarning(UserWarning):
    """The calibration set is too small for α."""


class NothingAcceptedWarning(TooFewRowsWarning):
    """No threshold of a selector met its target."""


class RowError(ValueError):
    """A refusal of one row. `{row}` in the `template` stands for its number."""

    def __init__(self, row: int, template: str) -> None:
        super().__init__(template.replace("{row}", str(row)))
        self.row, self.template = row, template

    def __reduce__(self) -> tuple[Any, ...]:
        return RowError, (self.row, self.template)


@contextlib.contextmanager
def rows_from(start: int) -> Iterator[None]:
    """Let a `RowError` within the block count rows from `start`, where the block sees a slice of the data."""
    try:
        yield
    except RowError as error:
        raise RowError(start + error.row, error.template).with_traceback(error.__traceback__) from None


def warn(message: str, category: type[UserWarning] = UserWarning) -> None:
    """Warn at the line of the user's code that called into the library."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame, level = frame.f_back, level + 1
    warnings.warn(printable(message), category, stacklevel=level)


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
