"""What the user says of an input, and the role that each column gets from that and from its name."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torchsets._core.errors import Trust
from torchsets.data._kinds import Kind
from torchsets.data._tables import Column
from torchsets.taxonomy._matching import listed


def names_like(pattern: str) -> re.Pattern[str]:
    """A pattern for whole names, in any case. A space in it stands for any one separator, or none."""
    return re.compile(rf"\W?(?:{pattern.replace(' ', '[-_. ]?')})", re.IGNORECASE)


_CLASS = "(label|class|category|species)( (name|id|idx|index))?"
_SCORE = "(score|prob|proba|probability|conf|confidence|logit)"
TRUTH = names_like(
    "labels?( (name|ids?|idx|index))?|y( (true|test|val))?|true( y)?|truth|targets?|gt|ground truth|actual|"
    "gold|observed|(?-i:obs)|"
    f"(true|truth|actual|gold|gt|target|ground truth|correct|real) {_CLASS}|{_CLASS} true"
)
PREDICTION = names_like(
    f"(pred|predict|predicted|prediction|top|top 1)( {_CLASS})?|preds|predictions|y (pred|hat)|argmax|"
    f"{_CLASS} pred"
)
CLASS = names_like(_CLASS)
"""The true class or a predicted one: the other columns must tell which."""
_BEST = "(top( (k|[0-9]+))?|pred|predicted)"
CLASSES = names_like(
    f"({_BEST} )?(class(es)?|labels?|category|categories)( (names?|ids?|idx|index|indices))?|"
    f"({_BEST} )?(names|index|idx|indices)|{_BEST}|predictions"
)
"""A list of them in each row."""
RANKING = names_like(f"{_BEST}.*")
"""Such a list that holds the best classes, in the order of their scores."""
CONFIDENCE = names_like(f"((max|top|top 1|pred|predicted|prediction|y) )?{_SCORE}|{_SCORE} max|y pred")
SCORES = names_like(
    f"({_BEST} )?({_SCORE}s|probabilities)|similarities|outputs?|predictions|preds|top (k|[0-9]+)|results"
)
FEATURES = names_like("features?|embeddings?|emb")
PATH = names_like("((file|image|img) )?path")
ID = names_like(
    r"(.*[\W_])?(id|uuid|uid)|.*(?-i:[a-z]I[Dd])|(file|image|img|photo|sample)( (name|id))?|id code|row|name"
)
INDEX = names_like(r"|#|(row )?(index|idx)|unnamed: [0-9]+|__index_level_[0-9]+__")


@dataclass(frozen=True, kw_only=True)
class Given:
    """What the user, a class file or a predictor says of an input.

    Attributes:
        label, id, unit, prediction, scores, ignore: the names of columns or arrays, as in `Outputs.load`.
        labels: a file or DataFrame with the labels, or the labels themselves.
        labelled: whether to read any labels. With `some_labelled`, a row may lack its own.
        label_order: what labels that are numbers count, the "columns" or the "classes".
        classes: their names in label order.
        kind: what the scores are known to be.
    """

    label: str | None = None
    id: str | None = None
    unit: str | None = None
    prediction: str | None = None
    scores: str | None = None
    ignore: Sequence[str] = ()
    labels: Any = None
    labelled: bool = True
    some_labelled: bool = False
    label_order: str | None = None
    classes: Sequence[str] | None = None
    kind: Kind | None = None
    trust: Trust = ()

    def has_role(self, name: str) -> bool:
        """Whether a column of this name may hold labels, ids or lists, and so is read as text."""
        named = [x.casefold() for x in (self.label, self.id, self.unit, self.prediction) if x]
        return name.casefold() in named or is_named(name, TRUTH, PREDICTION, CLASS, CLASSES, SCORES, PATH, ID)


def is_named(name: str, *patterns: re.Pattern[str]) -> bool:
    return any(pattern.fullmatch(name) for pattern in patterns)


class Roles:
    """Hands out the columns of a table, each once, and remembers what each was taken for.

    Attributes:
        free: those that have no role yet.
        said: the roles so far, in words.
        index: the column that numbers the rows, once `drop_indices` has found one.
    """

    def __init__(self, columns: list[Column], given: Given) -> None:
        self.columns, self.free, self.said = columns, list(columns), list[str]()
        self.ignored = [self.take(x) for name in given.ignore for x in self._called(name)]
        self.index: Column | None = None

    def __contains__(self, name: str) -> bool:
        return bool(self._called(name))

    def __iter__(self) -> Iterator[str]:
        return (x.name for x in self.columns)

    def take_all(self, columns: list[Column]) -> list[Column]:
        taken = set(columns)
        self.free = [x for x in self.free if x not in taken]
        return columns

    def take(self, column: Column, role: str | None = None) -> Column:
        self.free = [x for x in self.free if x is not column]
        if role is not None:
            self.said.append(
                f"{role} from {column.name!r}" if column.name else f"{role} from an unnamed column"
            )
        return column

    def named(self, name: str | None, role: str | None = None) -> Column | None:
        """The column that an option names, if the table has it. One column may have two such roles."""
        if name is None or not (found := self._called(name)):
            return None
        if len(found) > 1:
            raise ValueError(f"it has {len(found)} columns named {name!r}; rename all but one")
        return self.take(found[0], role)

    def matching(self, pattern: re.Pattern[str]) -> list[Column]:
        """The free columns of such a name that hold names or whole numbers. A class may be called "y" too."""
        named = [x for x in self.free if pattern.fullmatch(x.name)]
        return [x for x in named if not x.is_nested and not x.has_fractions]

    def truth(self, candidates: list[Column]) -> Column | None:
        """The column of labels among the `candidates`. Several may agree, by name and by number."""
        if not candidates:
            return None
        first, *others = sorted(candidates, key=lambda x: x.name.casefold() != "label")
        for other in others:
            if other.sample and not say_the_same(first, other):
                if other.name == first.name:
                    raise ValueError(f"it has 2 columns named {first.name!r}; rename all but one")
                raise ValueError(
                    f"both {first.name!r} and {other.name!r} could hold the true class, and they differ; say "
                    f"--label-column {first.name} or --label-column {other.name} (label_column=)"
                )
            self.take(other)
        return self.take(first, "labels")

    def identifier(self) -> Column | None:
        """The column of ids. One with such a name comes first, and then any text that differs in each row."""
        named = [x for x in self.matching(ID) if not is_named(x.name, TRUTH, CLASS, PREDICTION)]
        named.sort(key=lambda x: (x.name.casefold() != "id", x.name.casefold() == "row"))
        texts = [x for x in self.free if not (x.is_numeric or x.is_nested)]
        texts = [x for x in texts if not is_named(x.name, TRUTH, PREDICTION, CLASS, SCORES, PATH)]
        found = [x for x in named if x.name.casefold() == "id" or x.is_distinct] or named
        found = found or [x for x in texts if x.is_distinct]
        return self.take(found[0], "ids") if found else None

    def drop_indices(self) -> None:
        """Take the columns that only number the rows, as pandas writes them."""
        has_header = any(x.name for x in self.columns)
        for column in self.matching(INDEX):
            if column.is_numeric and (has_header or (column is self.columns[0] and _counts_rows(column))):
                self.index = self.take(column)

    def description(self) -> str:
        left = [x.name or "an unnamed column" for x in (*self.ignored, *self.free)]
        return "; ".join([*self.said, *([f"left out: {listed(left)}"] if left else [])])

    def _called(self, name: str) -> list[Column]:
        """Without a header, the columns go by their places, from 1."""
        if name.isdecimal() and not any(x.name for x in self.columns):
            return self.columns[int(name) - 1 : int(name)]
        exact = [x for x in self.columns if x.name == name]
        return exact or [x for x in self.columns if x.name.casefold() == name.casefold()]


def say_the_same(one: Column, other: Column) -> bool:
    """Whether each value of one column always goes with the same value of the other."""
    return len(set(zip(one.text, other.text, strict=True))) == len(set(one.text)) == len(set(other.text))


def _counts_rows(column: Column) -> bool:
    steps = column.numbers[1:] - column.numbers[:-1]
    return bool(len(steps) > 1 and (steps >= 1).all())
