"""From the columns of a table to scores, labels and ids, whichever of the known shapes it has."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchsets._core.grouping import first_rows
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
    say_the_same,
)
from torchsets.data._tables import Column
from torchsets.taxonomy._matching import as_label, folded, listed


@dataclass(frozen=True)
class Scores:
    """`values` [n, N], with NaN for a class that a row does not list. N is 1 for the second of two classes.

    Attributes:
        classes: their names, if any are known.
        header: the names of the columns that the classes have, if they have any.
        order: where the classes were known and the header names them, the place of each among its columns.
        are_sure: whether more than their being numbers shows that all the columns are classes.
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
        embeddings = (
            x for x in roles.free if x.is_nested and FEATURES.fullmatch(x.name) and x.name != given.scores
        )
        self.features = next((roles.take(x, "features") for x in embeddings), None)
        if not self._class_columns and self._listed is None:
            self._listed = self._lists_in_cells()
        if not self._class_columns and self._listed is None:
            self._listed = self._lists_in_lines()
        if given.labels is not None or not given.labelled:
            roles.ignored += [roles.take(x) for x in roles.matching(TRUTH) if x.is_numeric]
            self.labels = None
        elif self.labels is None:
            hot = [
                x for x in roles.free if x.is_nested and TRUTH.fullmatch(x.name) and _lists.holds_scores(x)
            ]
            self.labels = roles.truth(roles.matching(TRUTH) or hot[:1] or roles.matching(CLASS))
        else:
            roles.take(self.labels, "labels")
        for column in (*roles.matching(PREDICTION), *roles.matching(CLASS)):
            roles.ignored += [roles.take(column)] if column.is_numeric else []

        self.first_lines = first_rows(self._line_rows)

    def text_of(self, column: Column | None, wanted: str | None = None) -> NDArray[Any] | None:
        """[n], from the first line of each row. If it holds something `wanted`, no cell may be blank."""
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
        """`labels` are the distinct ones. They may show which columns are classes, or name more classes."""
        given = self._given
        if isinstance(self._listed, Lists):
            classes = given.classes or self._listed.classes(labels)
            return Scores(self._listed.matrix(classes), classes, list_length=self._listed.length)
        if self._listed is not None:
            return Scores(self._listed, given.classes)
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
        nested = [
            x for x in roles.free if x.is_nested and _lists.holds_scores(x) and not TRUTH.fullmatch(x.name)
        ]
        named = [x for x in nested if SCORES.fullmatch(x.name) or CONFIDENCE.fullmatch(x.name)]
        if given.scores is not None:
            found = [x for x in roles.free if x.is_nested and x.name == given.scores]
        elif named or sum(x.has_fractions for x in roles.free if not CONFIDENCE.fullmatch(x.name)) > 1:
            found = [x for x in named if not CLASSES.fullmatch(x.name)] or named
        else:
            found = nested or [x for x in roles.free if x.is_nested and _lists.has_names(x)]
        if len(found) > 1 and given.kind is not None:
            found = [x for x in found if given.kind.field[:4] in x.name.casefold()] or found
        if len(found) > 1:
            choices = " or ".join(f"--scores {x.name}" for x in found[:5])
            raise ValueError(
                f"it has {len(found)} columns of lists that could be the scores; say {choices} (scores=)"
            )
        return _lists.in_cells(roles.take(found[0], "lists"), roles) if found else None

    def _lists_in_lines(self) -> Lists | None:
        """Where each line has a class and its score: a row's top class, or one of several for an id."""
        roles, given = self.roles, self._given
        named = [
            x
            for x in roles.free
            if x.is_numeric and (CONFIDENCE.fullmatch(x.name) or SCORES.fullmatch(x.name))
        ]
        named = [x for x in named if x.has_fractions or not PREDICTION.fullmatch(x.name)]
        rest = [x for x in roles.free if x.has_fractions and x not in named]
        found = (
            [x for x in roles.free if x.name == given.scores]
            if given.scores
            else named or rest[:1] * (len(rest) == 1)
        )
        if not found or (classes := self._answers or self._column_of_answers()) is None:
            return None
        if len(rest) > 1 and not given.scores and _are_classes_of(rest, classes):
            return None
        if len(found) > 1:
            choices = " or ".join(f"--scores {x.name}" for x in found[:5])
            raise ValueError(
                f"it has {len(found)} columns that could be the score of {classes.name!r}; say {choices}"
            )
        roles.take(classes, "classes")
        lists, self._line_rows = _lists.of_lines(
            classes, roles.take(found[0], "scores"), self.ids or self.paths
        )
        if lists.length == 1:
            self._require_top_classes(lists, classes, found[0])
        return lists

    def _column_of_answers(self) -> Column | None:
        """A column named `label` or `class` holds the model's classes if it cannot be the truth."""
        roles = self.roles
        if answers := roles.matching(PREDICTION):
            return min(answers, key=lambda x: x.is_numeric)
        plain = sorted(roles.matching(CLASS), key=lambda x: (bool(TRUTH.fullmatch(x.name)), x.is_numeric))
        if not plain:
            return None
        truths = [x for x in (self.labels, *roles.matching(TRUTH)) if x and x is not plain[0]]
        has_truth = self._given.labels is not None or any(
            not say_the_same(plain[0], x) or x not in plain for x in truths
        )
        is_binary = set(map(folded, plain[0].text)) <= {"0", "1", "true", "false", ""}
        key = self.ids or self.paths
        is_listed = key and len(set(zip(key.text, plain[0].text, strict=True))) == len(key.text) > len(
            set(key.text)
        )
        if has_truth or is_listed or len(set(plain[0].text) - {""}) > 2 or len(self._given.classes or ()) > 2:
            return plain[0]
        return None if is_binary or self._given.labelled else plain[0]

    def _require_top_classes(self, lists: Lists, classes: Column, scores: Column) -> None:
        plain = [
            x for x in self.roles.free if not (x.is_nested or x.has_fractions or TRUTH.fullmatch(x.name))
        ]
        for column in (x for x in plain if 10 <= len(set(x.text)) < 2 * lists.count / 3):
            if _lists.are_lists(column.text, lists.names, lists.scores):
                raise ValueError(
                    f"lines with the same {column.name!r} look like the classes of one row; say --id-column "
                    f"{column.name} if they are, and --ignore-column {column.name} if each line is a row"
                )
        if (outside := (lists.scores < 0) | (lists.scores > 1)).any():
            raise scores.refusal(int(outside.argmax()), "a probability from 0 to 1")
        is_first, is_low = lists.names == lists.names[0], lists.scores < 0.5
        is_binary = len(self._given.classes or set(lists.names)) == len(set(lists.names)) == 2
        if is_binary and not self._answers and ((is_first == is_low).all() or (is_first != is_low).all()):
            raise ValueError(
                f"{scores.name!r} is below 0.5 wherever {classes.name!r} has one of its two classes, so it "
                f"may be the probability of the other class. If it is, say --ignore-column {classes.name}; "
                f"if it is the confidence of each answer, say --prediction-column {classes.name}"
            )

    def _of_second_class(self, columns: list[Column], labels: Sequence[str]) -> Scores:
        """One score stands for two classes. Its name may say whose it is, as p_dog does."""
        name, classes = columns[0].name if columns else "", self._given.classes
        words = [x.names[0] for x in _wide.namings([name, name])[1:] if _wide.is_score_word(x.affix)]
        names = classes or [x for x in labels if as_label(x) is None and folded(x) not in ("true", "false")]
        own = [x for x in names or ("0", "1") if folded(x) in map(folded, (name, *words))]
        is_score = own or self._given.scores or words or CONFIDENCE.fullmatch(name) or SCORES.fullmatch(name)
        if not columns or not is_score or len(classes or labels) > 2:
            raise ValueError(
                f"it needs a column of numbers for each of two or more classes, and has {len(columns)} among "
                f"{listed([x.name for x in self.roles.columns])}. Separate the cells by commas, semicolons "
                "or tabs. For a class and its confidence in each row, name those with --prediction-column "
                "and --scores"
            )
        if classes is None and names:
            if not own or len(names) != 2:
                raise ValueError(
                    f"the column {name!r} does not say which of {listed(names)} it is the score of; list the "
                    "two classes with --classes, that one last"
                )
            classes = [*(x for x in names if x != own[0]), own[0]]
        self.roles.said.append(f"scores from {name!r}")
        values = self._values(columns)
        if own and own[0] == (classes or "01")[0]:
            values = 1 - values if bool(((values >= 0) & (values <= 1)).all()) else -values
        return Scores(values, classes)


def _are_classes_of(columns: list[Column], answers: Column) -> bool:
    """Whether these columns of numbers are the scores of the classes that `answers` names."""
    if answers.is_numeric and np.nanmax(answers.numbers) < len(columns):
        top = torch.stack([torch.from_numpy(x.numbers.astype(float)) for x in columns]).argmax(0)
        if (top.numpy() == answers.numbers).mean() > 0.9:
            return True
    wanted = set(map(folded, set(answers.text) - {""}))
    return any(wanted <= set(map(folded, x.names)) for x in _wide.namings([x.name for x in columns]))
