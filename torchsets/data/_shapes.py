"""From the columns of a table to scores, labels and ids, whichever of the known shapes it has."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from torchsets._core.grouping import first_rows, numbered
from torchsets.data import _lists, _wide
from torchsets.data._lists import Lists
from torchsets.data._roles import (
    CLASS,
    CLASSES,
    CONFIDENCE,
    FEATURES,
    PATH,
    PREDICTION,
    SCORES,
    TRUTH,
    Given,
    Roles,
    is_named,
    say_the_same,
)
from torchsets.data._tables import Column
from torchsets.taxonomy._matching import as_label, folded, listed

_BINARY = {"0", "1", "false", "true"}


@dataclass(frozen=True)
class Scores:
    """The scores of a table, and what is known of their classes.

    Attributes:
        values: [n, N], with NaN for a class that a row does not list. N is 1 for the second of two classes.
        classes: their names, if any are known.
        header: the names of the columns that the classes have, if they have any.
        order: where the classes were known and the header names them, the place of each among its columns.
        are_sure: whether the header or the known classes show that all the columns are classes.
        list_length: for lists, as `Lists.length`.
    """

    values: Tensor
    classes: Sequence[str] | None
    header: Sequence[str] | None = None
    order: list[int] | None = None
    are_sure: bool = True
    list_length: int | None = None


class Table:
    """A table of scores whose columns have their roles.

    Attributes:
        labels, ids, paths, units, features: those columns, if it has them.
        first_lines: [n], where each row begins. A row may take several lines of the table.
    """

    def __init__(self, columns: list[Column], given: Given) -> None:
        self.roles = roles = Roles(columns, given)
        self._given, self._line_rows = given, np.arange(len(columns[0].cells))
        self.labels = roles.named(given.label) if given.label != given.prediction else None
        self.ids, self.units = roles.named(given.id, "ids"), roles.named(given.unit, "units")
        self._answers = roles.named(given.prediction)
        self._listed: Lists | Tensor | None = _lists.of_ranks(roles)
        self._class_columns = self._columns_of_known_classes() if self._listed is None else []
        _lists.open_lists(roles, given)
        roles.drop_indices()
        self.paths = next((roles.take(x, "paths") for x in roles.matching(PATH)), None)
        self.ids = self.ids or roles.identifier()
        vectors = [x for x in roles.free if x.is_nested and FEATURES.fullmatch(x.name)]
        self.features = next((roles.take(x, "features") for x in vectors if x.name != given.scores), None)
        for read in (self._lists_in_cells, self._lists_in_lines):
            if not self._class_columns and self._listed is None:
                self._listed = read()
        self.labels = self._column_of_labels()
        # A predicted class that is given by its number must not pass for a score.
        roles.ignored += roles.take_all([x for x in roles.matching(PREDICTION) if x.is_numeric])
        roles.ignored += roles.take_all([x for x in roles.matching(CLASS) if x.is_numeric])
        self.first_lines = first_rows(self._line_rows)

    def _column_of_labels(self) -> Column | None:
        roles = self.roles
        if self._given.labels is not None or not self._given.labelled:
            roles.ignored += roles.take_all([x for x in roles.matching(TRUTH) if x.is_numeric])
            return None
        if self.labels is not None:
            return roles.take(self.labels, "labels")
        hot = [x for x in roles.free if x.is_nested and TRUTH.fullmatch(x.name) and _lists.holds_scores(x)]
        return roles.truth(roles.matching(TRUTH) or hot[:1] or roles.matching(CLASS))

    def text_of(self, column: Column | None, wanted: str | None = None) -> NDArray[Any] | None:
        """The text [n] on the first line of each row. With a word for what is `wanted`, refuse a blank."""
        if column is None:
            return None
        return (column.text if wanted is None else column.filled_text(wanted))[self.first_lines]

    def label_cells(self) -> Any:
        """Text [n], or a 0 or 1 for each class [n, N]. A row of several lines may have its label on any."""
        if self.labels is None or self.labels.is_nested:
            return self.labels and _lists.as_matrix(self.labels)
        text, rows = self.labels.text, self._line_rows
        found = np.full(rows.max() + 1, "", dtype=object)
        found[rows[text != ""]] = text[text != ""]
        if (differs := (text != "") & (found[rows] != text)).any():
            line = differs.argmax()
            raise ValueError(
                f"the id {self.ids and self.ids.text[line]!r} has the two labels {text[line]!r} and "
                f"{found[rows[line]]!r} in the column {self.labels.name!r}; keep one, or give --label-column"
            )
        return found

    def other_columns(self) -> dict[str, Any]:
        """The text of those that may yet prove to be units or labels."""
        own = (self.ids, self.paths, *self.roles.free)
        return {x.name: self.text_of(x) for x in own if x and x.name and not (x.is_nested or x.has_fractions)}

    def scores(self, labels: Sequence[str]) -> Scores:
        """The scores. The distinct `labels` may show which columns are classes, or name more classes."""
        given = self._given
        if isinstance(self._listed, Lists):
            classes = given.classes or self._listed.classes(labels)
            return Scores(self._listed.matrix(classes), classes, list_length=self._listed.length)
        if self._listed is not None:
            return Scores(self._listed, given.classes, [""] * self._listed.shape[1])
        if columns := self._class_columns:
            place_of = {x: at for at, x in enumerate(self.roles.columns)}
            places = [place_of[x] for x in columns]
            is_numbered = any(x.is_numbered for x in _wide.namings([x.name for x in columns]))
            order = None if is_numbered else np.argsort(np.argsort(places)).tolist()
            return Scores(self._values(columns), given.classes, [x.name for x in columns], order)
        numeric = [x for x in self.roles.free if x.is_numeric]
        header = [x.name for x in numeric]
        if (lone := self.roles.named(given.scores)) or len(numeric) < 2:
            return self._of_second_class([lone] if lone else numeric, labels)
        if not any(header):
            return Scores(self._values(numeric), given.classes, header, are_sure=False)
        naming = _wide.naming_for(header, labels, given)
        if given.classes and not _wide.are_placeholders(given.classes):
            raise _wide.not_the_classes(naming.names, given.classes)
        if naming.is_numbered:
            places = naming.places_of(list(map(str, range(len(naming.names))))) or []
            naming = replace(naming, places=places, names=sorted(naming.names, key=int))
        columns, are_sure = [numeric[at] for at in naming.places], bool(naming.affix) or naming.is_numbered
        return Scores(self._values(columns), naming.names, [x.name for x in columns], are_sure=are_sure)

    def _values(self, columns: list[Column]) -> Tensor:
        values = _wide.stacked([x.numbers for x in self.roles.take_all(columns)])
        if (gaps := values.amax(1).isnan()).any():
            row = int(gaps.byte().argmax())
            raise columns[int(values[row].isnan().byte().argmax())].refusal(row, "a number")
        return values

    def _columns_of_known_classes(self) -> list[Column]:
        if not self._given.classes:
            return []
        known = set(self._given.classes)
        candidates = [x for x in self.roles.free if x.is_numeric or (x.name in known and not x.is_nested)]
        places = _wide.columns_of_classes([x.name for x in candidates], self._given) or []
        return self.roles.take_all([candidates[at] for at in places])

    def _lists_in_cells(self) -> Lists | Tensor | None:
        roles, given = self.roles, self._given
        nested = [x for x in roles.free if x.is_nested and not TRUTH.fullmatch(x.name)]
        nested = list(filter(_lists.holds_scores, nested))
        named = [x for x in nested if is_named(x.name, SCORES, CONFIDENCE)]
        is_wide = sum(x.has_fractions for x in roles.free if not CONFIDENCE.fullmatch(x.name)) > 1
        if given.scores is not None:
            found = [x for x in roles.free if x.is_nested and x.name == given.scores]
        elif named or is_wide:
            found = [x for x in named if not CLASSES.fullmatch(x.name)] or named
        else:
            found = nested or [x for x in roles.free if x.is_nested and _lists.has_names(x)]
        if len(found) > 1 and given.kind is not None:
            found = [x for x in found if given.kind.field[:-1] in x.name.casefold()] or found
        if not found:
            return None
        return _lists.in_cells(roles.take(_only(found, "of lists that could be the scores"), "lists"), roles)

    def _lists_in_lines(self) -> Lists | None:
        """Read a class and its score on each line: a row's top class, or one of several for an id."""
        roles, given = self.roles, self._given
        named = [x for x in roles.free if x.is_numeric and is_named(x.name, CONFIDENCE, SCORES)]
        named = [x for x in named if x.has_fractions or not PREDICTION.fullmatch(x.name)]
        rest = [x for x in roles.free if x.has_fractions and x not in named]
        if given.scores:
            found = [x for x in roles.free if x.name == given.scores]
        else:
            found = named or (rest if len(rest) == 1 else [])
        if not found or (classes := self._answers or self._column_of_answers()) is None:
            return None
        if len(rest) > 1 and not given.scores and _are_classes_of(rest, named, classes):
            return None
        scores = _only(found, f"that could be the score of {classes.name!r}")
        key, index = self.ids or self.paths, roles.index
        # DataFrame.explode repeats the index for the lines of one row.
        if key is None and index and _lists.are_lists(index.text, classes.text, scores.numbers):
            key = index
        roles.take(classes, "classes")
        lists, self._line_rows = _lists.of_lines(classes, roles.take(scores, "scores"), key)
        if lists.length == 1:
            self._require_top_classes(lists, classes, scores)
        return lists

    def _column_of_answers(self) -> Column | None:
        """The column of the model's classes. That may be `label` or `class`, if it cannot be the truth."""
        roles, given, key = self.roles, self._given, self.ids or self.paths
        if answers := roles.matching(PREDICTION):
            return min(answers, key=lambda x: x.is_numeric)
        plain = sorted(roles.matching(CLASS), key=lambda x: (is_named(x.name, TRUTH), x.is_numeric))
        if index := self._index_of_classes():
            # timm's `label`, between the index and the score, is the name of the predicted class.
            after = roles.columns[roles.columns.index(index) + 1 :][:1]
            named = [x for x in plain if x in after or not TRUTH.fullmatch(x.name)]
            return next((x for x in named if not x.is_numeric and say_the_same(index, x)), index)
        if not plain:
            return None
        first, names = plain[0], set(plain[0].text) - {""}
        truths = [x for x in (self.labels, *roles.matching(TRUTH)) if x and x is not first]
        has_other_truth = any(x not in plain or not say_the_same(first, x) for x in truths)
        # An id that recurs, and never with the same class, has a list.
        has_lists = key and not key.is_distinct and numbered(key.text, first.text).max() + 1 == len(key.text)
        has_many_classes = max(len(names), len(given.classes or ())) > 2
        if given.labels is not None or has_other_truth or has_lists or has_many_classes:
            return first
        # What remains is one score for two classes, beside a column that may well be the truth.
        return None if given.labelled or set(map(folded, names)) <= _BINARY else first

    def _index_of_classes(self) -> Column | None:
        """timm writes the predicted class as `index`, after the file. An index of rows stands before it."""
        index, key, columns = self.roles.index, self.ids or self.paths, self.roles.columns
        if not (index and key and index.name == "index" and key in columns[: columns.index(index)]):
            return None
        if self._given.classes:
            return index if key.is_distinct and index.numbers.max() < len(self._given.classes) else None
        is_binary = any(set(map(folded, x.text)) <= _BINARY for x in self.roles.matching(TRUTH))
        are_classes = not index.is_distinct and not (is_binary and index.numbers.max() > 1)
        return index if key.is_distinct and are_classes else None

    def _require_top_classes(self, lists: Lists, classes: Column, scores: Column) -> None:
        """Refuse lines that were each read as a row's top class and its confidence, but may not be."""
        for column in self.roles.free:
            if column.is_nested or column.has_fractions or TRUTH.fullmatch(column.name):
                continue
            has_groups = 10 <= len(set(column.text)) < 2 * lists.count / 3
            if has_groups and _lists.are_lists(column.text, lists.names, lists.scores):
                raise ValueError(
                    f"lines with the same {column.name!r} look like the classes of one row; say --id-column "
                    f"{column.name} if they are, and --ignore-column {column.name} if each line is a row"
                )
        if (outside := (lists.scores < 0) | (lists.scores > 1)).any():
            raise scores.refusal(int(outside.argmax()), "a probability from 0 to 1")
        # The likelier of two classes has at least 0.5. A threshold on one score puts a class below the other.
        is_lowest = lists.names == lists.names[lists.scores.argmin()]
        is_cut = lists.scores[is_lowest].max() < lists.scores[~is_lowest].min(initial=1)
        names = set(map(folded, lists.names))
        is_binary = len(self._given.classes or names) == 2 or (not self._given.classes and names < _BINARY)
        if is_binary and is_cut and lists.scores.min() < 0.5 and not self._answers:
            raise ValueError(
                f"{scores.name!r} is low wherever {classes.name!r} has one of its two classes, so it "
                f"may be the probability of the other class. If it is, say --ignore-column {classes.name}; "
                f"if it is the confidence of each answer, say --prediction-column {classes.name}"
            )

    def _of_second_class(self, columns: list[Column], labels: Sequence[str]) -> Scores:
        """Read one score for two classes. It is the second's, unless its name says whose, as p_dog does."""
        name, classes = columns[0].name if columns else "", self._given.classes
        if classes is None and list(labels) == ["-1", "1"]:
            classes = labels
        words = [x.names[0] for x in _wide.namings([name, name])[1:] if _wide.is_score_word(x.affix)]
        names = classes or [x for x in labels if as_label(x) is None and folded(x) not in ("true", "false")]
        spellings = set(map(folded, (name, *words)))
        own = [x for x in names or ("0", "1") if folded(x) in spellings]
        if not own and spellings & {"false", "neg", "negative"} and _wide.are_placeholders(names):
            own = [(names or ["0"])[0]]
        is_named_so = is_named(name, CONFIDENCE, SCORES, PREDICTION) or self._given.scores
        if not columns or not (own or words or is_named_so) or len(classes or labels) > 2:
            raise ValueError(
                f"it needs a column of numbers for each of two or more classes, and has {len(columns)} among "
                f"{listed(list(filter(None, self.roles)))}. Separate the cells by commas, semicolons or "
                "tabs. For a class and its confidence in each row, name those with --prediction-column and "
                "--scores"
            )
        if classes is None and names:
            if not own or len(names) != 2:
                raise ValueError(
                    f"the column {name!r} does not say which of {listed(names)} it is the score of; list the "
                    "two classes with --classes, that one last. If it is the confidence in the model's own "
                    "answer, name the column of those with --prediction-column"
                )
            classes = [*(x for x in names if x != own[0]), own[0]]
        self.roles.said.append(f"scores from {name!r}")
        values = self._values(columns)
        if own and own[0] == (classes or "01")[0]:
            values = 1 - values if bool(((values >= 0) & (values <= 1)).all()) else -values
        return Scores(values, classes)


def _only(columns: list[Column], what: str) -> Column:
    if len(columns) > 1:
        choices = " or ".join(f"--scores {x.name}" for x in columns[:5])
        raise ValueError(f"it has {len(columns)} columns {what}; say {choices} (scores=)")
    return columns[0]


def _are_classes_of(columns: list[Column], confidences: list[Column], answers: Column) -> bool:
    """Whether the `columns` have the scores of the classes in `answers`. A class may be called "score"."""
    if answers.is_numeric and np.nanmax(answers.numbers) < len(columns):
        top = np.argmax([x.numbers for x in columns], 0)
        if (top == answers.numbers).mean() > 0.9:
            return True
    wanted = set(map(folded, set(answers.text) - {""}))
    namings = _wide.namings([x.name for x in (*columns, *confidences)])
    return any(wanted <= set(map(folded, x.names)) for x in namings)
