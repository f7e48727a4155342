"""A table of what each mistake costs, as a whole matrix or as a list of exceptions."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchsets._core import checks
from torchsets.data._tables import as_number, is_frame, is_table, read_table
from torchsets.taxonomy._matching import as_label, folded, label_order, labels_of, listed
from torchsets.taxonomy._names import Names, as_names
from torchsets.taxonomy._taxonomy import Taxonomy, require_taxonomy

_WORDS = {
    "true": r"true|truth|actual|real|correct|gold|gt|reference|observed|target",
    "answer": r"answer|pred|guess|deci[ds]|action|output|assign|estimat|classified|cho[is]|respons",
    "cost": r"cost|loss|penalt|price",
}
_ROLE = re.compile("|".join(rf"\b(?P<{role}>{words})" for role, words in _WORDS.items()))
_ANSWERS_DOWN = re.compile(rf"(\brows?\W+|↓ ?)({_WORDS['answer']})|\b({_WORDS['answer']})[\w ]*↓\W*$")
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}(,[0-9]{3}|\.[0-9]{2}0)")
_FORMS = (
    "A table of costs has the true classes in its first column and the answers in its header, or it lists "
    "exceptions under the header true,answer,cost"
)

_Grid = NDArray[Any]
"""The cells of a table as text, with the header as the first row."""
_Node = tuple[float, tuple[int, ...]]
"""What a name stands for: its depth in the tree, which is infinite for a class, and its labels."""


def read_costs(source: Any, classes: Sequence[str], taxonomy: Taxonomy | None = None) -> Tensor:
    r"""Read what each answer costs, as [N, N] in float64: a row is a true class, and a column an answer.

    The table has one of two forms. The **matrix** has the true classes in its first column, and a column for
    each answer. Rows and columns are matched by name, so they may come in any order.

    ```text
    true,cat,dog,wolf
    cat,0,1,2
    dog,1,0,2
    wolf,20,10,0
    ```

    The **short form** lists only the exceptions to a cost of 0 for a right answer and 1 for a wrong one. A
    name may be a class, a group of the `taxonomy`, or `*` for any class. A line with a group or `*` sets
    only wrong answers. Where lines overlap, the more specific one wins; if neither is, they must agree.

    ```text
    true,answer,cost
    wolf,*,20
    wolf,dog,10
    pets,wolf,2
    ```

    Args:
        source: a CSV, parquet or JSON file, or a DataFrame. Each cost is a finite number of at least 0.
        classes: the names of the classes in label order. The table may also give their labels, from 0.
        taxonomy: the tree whose groups the short form names. Where a name fits several nodes, give more of
            its path, as in `bird/crane`, or end that of a group in `/*`.

    Examples:
        >>> import pathlib
        >>> _ = pathlib.Path("costs.csv").write_text("true,answer,cost\nwolf,dog,10")
        >>> ts.read_costs("costs.csv", ["dog", "wolf"]).tolist()
        [[0.0, 1.0], [10.0, 0.0]]
    """
    names = as_names(classes) or ()
    if len(names) < 2:
        raise ValueError(f"classes must list two names or more in label order, got {classes!r}")
    finder = _Finder(names, taxonomy)
    try:
        grid = _grid(source, finder)
        if (lines := _exceptions(grid, finder)) is not None:
            return torch.from_numpy(_of_exceptions(lines, finder))
        above = getattr(source.columns, "name", None) if is_frame(source) else None
        return torch.from_numpy(_of_matrix(grid, finder, str(above or "")))
    except ValueError as error:
        raise ValueError(f"{'the table of costs' if is_frame(source) else source}: {error}") from error


class _Finder:
    """Finds the classes that names stand for."""

    def __init__(self, classes: Names, taxonomy: Taxonomy | None) -> None:
        self.classes, self._folded = classes, set(map(folded, classes))
        paths: list[tuple[str, ...]] = [(name,) for name in classes]
        if taxonomy is not None:
            checks.same_classes(len(classes), len(require_taxonomy(taxonomy)), "the taxonomy")
            if not taxonomy._named:
                paths = [(f"block {x[0]}", name) for x, name in zip(taxonomy.paths, classes, strict=True)]
            elif order := label_order(taxonomy.names, classes, ()):
                paths = [taxonomy._branches[at] for at in order]
            else:
                raise ValueError("the taxonomy has other names than the classes; spell both alike")
        self._synonyms = [_endings(path) for path in paths]
        members = defaultdict(list)
        for label, path in enumerate(paths):
            for depth in range(1, len(path)):
                members[path[:depth]].append(label)
        self._groups: dict[str, list[_Node]] = {"*": [(0, tuple(range(len(classes))))]}
        for path, labels in members.items():
            for name in _endings(path) + _endings((*path, "*"))[:-1]:
                self._groups.setdefault(folded(name), []).append((len(path), tuple(labels)))
        self._leaves = self._folded | {folded(path[-1]) for path in paths}

    def knows(self, name: str) -> bool:
        return folded(name) in self._leaves or folded(name) in self._groups or as_label(name) is not None

    def labels(self, names: Sequence[str], what: str, remedy: str) -> dict[str, int]:
        """A whole name comes first, so that "crane" is not taken for a part of "crane, the bird"."""
        whole = {x: None for x in names if folded(x) in self._folded or as_label(x) is not None}
        remedy = f"The classes are {listed(self.classes)}. {remedy}"
        found = labels_of((x for x in names if x not in whole), self.classes, what, remedy, self._synonyms)
        return found | labels_of(whole, self.classes, what, remedy)

    def nodes(self, names: Sequence[str]) -> dict[str, _Node]:
        groups = {name: self._groups[folded(name)] for name in names if folded(name) in self._groups}
        leaves = [name for name in names if name not in groups or folded(name) in self._leaves]
        remedy = "Name one of them, a group of the tree (--classes), or * for any"
        found: dict[str, _Node] = {
            name: (math.inf, (label,)) for name, label in self.labels(leaves, "in its lines", remedy).items()
        }
        for name, fitting in groups.items():
            fitting = fitting + ([found[name]] if name in found else [])
            if len({labels for _, labels in fitting}) > 1:
                raise ValueError(
                    f"{name!r} fits {len(fitting)} groups or classes of the tree; give more of its path, as "
                    f"in 'group/{name}', or write '{name}/*' for a group and the label for a class"
                )
            found[name] = max(fitting)
        return found


def _endings(path: tuple[str, ...]) -> list[str]:
    return ["/".join(path[at:]) for at in range(len(path))]


def _role(title: str) -> str | None:
    """What the first telling word of a title names: "true", "answer" or "cost"."""
    found = _ROLE.search(folded(re.sub("(?<=[a-z])(?=[A-Z])", " ", title)))
    return found.lastgroup if found else None


def _is_number(cell: str) -> bool:
    return not math.isnan(as_number(cell))


def _grid(source: Any, finder: _Finder) -> _Grid:
    """All cells, without the row numbers that pandas puts in front."""
    if not is_table(source):
        raise ValueError("it is not a CSV, parquet or JSON file, or a DataFrame; save it as .csv")
    try:
        columns = read_table(source, lambda _: True)  # So every cell stays text.
    except ValueError as error:
        raise ValueError(f"{error}. {_FORMS}") from error
    grid = np.array([[column.name, *column.text] for column in columns], dtype=object).T
    grid = grid[(grid != "").any(1)]
    while (
        grid.shape[1] > 3
        and grid[0, 0] in ("", "index", "Unnamed: 0")
        and all(as_label(cell) is not None for cell in grid[1:, 0])
        and (_role(grid[0, 1]) or not finder.knows(grid[0, 1]))
        and not all(map(finder.knows, grid[0, 1:]))
    ):
        grid = grid[:, 1:]
    return grid


def _exceptions(grid: _Grid, finder: _Finder) -> _Grid | None:
    """The lines of the short form as true class, answer and cost, or None if the table is a matrix."""
    header = grid[0].tolist()
    roles, known = list(map(_role, header)), sum(map(finder.knows, header))
    has_costs = "cost" in (roles if "answer" in roles else roles[1:])  # A matrix's corner may say "cost".
    if not has_costs or 2 * known >= len(header):
        if len(header) != 3 or any(map(_is_number, grid[1:, 1])):
            return None
        if known or _is_number(header[2]):
            return grid  # It has no header.
    others = [at for at, role in enumerate(roles) if role is None] if len(header) == 3 else []
    if any(roles.count(role) > 1 or not (others or role in roles) for role in _WORDS):
        raise ValueError(f"its header {listed(header)} does not tell which column is which. {_FORMS}")
    return grid[1:, [roles.index(role) if role in roles else others.pop(0) for role in _WORDS]]


def _numbers(cells: _Grid, truths: _Grid, answers: _Grid) -> NDArray[Any]:
    """The costs in `cells`. The `truths` and `answers` broadcast to its shape, and name a faulty cell."""
    values = {cell: as_number(cell) for cell in dict.fromkeys(cells.flat)}
    decimal_marks = {x for cell in values if not _THOUSANDS.fullmatch(cell) for x in ",." if x in cell}
    for cell, value in values.items():
        if not 0 <= value < math.inf:
            fault = "write a finite number of at least 0, without a unit"
        elif _THOUSANDS.fullmatch(cell) and cell[-4] not in decimal_marks:
            fault = f"that could mean {value:g} or {value * 1000:.0f}, so write it as one of these"
        else:
            continue
        truth, answer = (np.broadcast_to(x, cells.shape)[cells == cell][0] for x in (truths, answers))
        raise ValueError(
            f"the cost of answering {answer!r} when the truth is {truth!r} is "
            f"{repr(cell[:80]) if cell else 'blank'}; {fault}"
        )
    return np.array([values[cell] for cell in cells.flat], dtype=np.float64).reshape(cells.shape)


def _of_matrix(grid: _Grid, finder: _Finder, above: str) -> NDArray[Any]:
    """`above` is the title of all the columns, which a DataFrame may have."""
    corner = re.sub(r"(?i)\b(costs?|loss(es)?|penalt(y|ies)|prices?)\b", "", grid[0, 0].replace("_", " "))
    if _role(corner) == "answer" or _ANSWERS_DOWN.search(folded(corner)) or _role(above) == "true":
        title = "\\".join(filter(None, (grid[0, 0], above)))
        raise ValueError(
            f"its corner says '{title}', so its rows may be the answers, which would swap the costs. Give it "
            "a row for each true class, and write 'true' in the corner"
        )
    truths, answers = grid[1:, 0], grid[0, 1:]
    columns, rows = _each_class(answers, "column", finder), _each_class(truths, "row", finder)
    if rows != columns and all(map(_is_number, truths)) != all(map(_is_number, answers)):
        raise ValueError(
            "it has names on one side and numbers in another order on the other, so a number could be a "
            "label or a place in the table; name the classes on both sides"
        )
    costs = np.empty((len(rows), len(rows)))
    costs[np.ix_(rows, columns)] = _numbers(grid[1:, 1:], truths[:, None], answers)
    return costs


def _each_class(names: _Grid, side: str, finder: _Finder) -> list[int]:
    """The label of each row or column, which must name every class once."""
    found = finder.labels(names.tolist(), f"among its {side}s", _FORMS)
    labels = [found[name] for name in names]
    counts = Counter(labels)
    faults = [
        f"{counts[label] or 'no'} {side}{'s' * bool(counts[label])} for {name!r}"
        for label, name in enumerate(finder.classes)
        if counts[label] != 1
    ]
    if faults:
        raise ValueError(f"it has {listed(faults)}; each class needs one. {_FORMS}")
    return labels


def _of_exceptions(lines: _Grid, finder: _Finder) -> NDArray[Any]:
    for line in lines[(lines[:, :2] == "").any(1)]:
        raise ValueError(f"the line {','.join(line)!r} lacks a name; write * for any class")
    values = _numbers(lines[:, 2], lines[:, 0], lines[:, 1])
    nodes = finder.nodes(list(dict.fromkeys(lines[:, :2].flat)))
    places: dict[tuple[_Node, _Node], int] = {}
    for at, (truth, answer, _) in enumerate(lines):
        if places.setdefault((nodes[truth], nodes[answer]), at) != at:
            raise ValueError(
                f"it has two lines for answering {answer!r} when the truth is {truth!r}; keep one"
            )
    costs = 1 - np.eye(len(finder.classes))
    setter, deepest = np.full(costs.shape, -1), np.full(costs.shape, -1.0)
    # The deepest true nodes come first. An earlier line is then more specific unless its answer is shallower.
    for ((_, rows), (depth, columns)), at in sorted(places.items(), key=lambda x: (-x[0][0][0], -x[0][1][0])):
        i, j = np.repeat(rows, len(columns)), np.tile(columns, len(rows))
        is_pair = nodes[lines[at, 0]][0] == depth == math.inf
        is_open = (deepest[i, j] < depth) & ((i != j) | is_pair)
        i, j = i[is_open], j[is_open]
        for k in np.flatnonzero((setter[i, j] >= 0) & (costs[i, j] != values[at])):
            other = lines[setter[i[k], j[k]]]
            raise ValueError(
                f"the lines {','.join(other)!r} and {','.join(lines[at])!r} differ on answering "
                f"{finder.classes[j[k]]!r} when the truth is {finder.classes[i[k]]!r}, and neither is more "
                f"specific; add a line that starts with '{other[0]},{lines[at, 1]}'"
            )
        costs[i, j], setter[i, j], deepest[i, j] = values[at], at, depth
    return costs
