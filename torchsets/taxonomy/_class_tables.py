"""Give each column of a table of classes its role: the label, a rank of the tree, or the name."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise, zip_longest

from torchsets.taxonomy._matching import as_label, listed

Row = list[str]
_Column = tuple[str, ...]

_HIGH_TAXA = ["domain", "kingdom", "phylum", "subphylum"]
_GROUPS = "coarse supergroup supercategory superclass parent block group subgroup category subcategory"
_TAXA = "class subclass order suborder superfamily family subfamily tribe genus subgenus species subspecies"
_LEVELS = [f"{word}{number}" for word in ("level", "rank") for number in range(10)]
_RANKS = [*_HIGH_TAXA, *_GROUPS.split(), *_LEVELS, *_TAXA.split(), "fine", "child", "leaf"]
_LABEL = re.compile(r"((class|label|category) ?)?(id|idx|index|number)|label|class|category|target|no|#")
_OTHER = re.compile(r".* (id|idx|index)|uuid|wnid|mid|synset|code|unnamed: 0|description|notes?|count")
_NAME = re.compile(r"(.* |label|class)?names?|labels?|classes")
_CHOOSE = "name the columns that make the tree, from the top, with ranks= (--ranks)"


def are_grouped(paths: Sequence[Row]) -> bool:
    """Whether at least half of the paths share their first name with another, as those of a tree do."""
    sizes = Counter(path[0] for path in set(map(tuple, paths)))
    return 2 * sum(size for size in sizes.values() if size > 1) >= sizes.total() > 0


def header_place(rows: list[Row], ranks: Sequence[str] | None, fewest: int = 1) -> int | None:
    """Of the row that names the columns. The `fewest` of its names are known, or two below a title."""
    if ranks and not ranks[0].isdigit():
        return next((at for at, row in enumerate(rows[:10]) if _plain(ranks[0]) in map(_plain, row)), None)
    known = [
        set() if any(re.fullmatch(r"n?\d+", x) for x in row) else set(filter(_is_known, row))
        for row in rows[:10]
    ]
    at = max(range(len(known)), key=lambda at: len(known[at]), default=None)
    if at is None or len(known[at]) < (2 if at else fewest):
        return None
    return at if len(known[at]) > 1 or known.count(known[at]) == 1 else None


def paths_in(
    rows: list[Row], ranks: Sequence[str] | None, is_asked: bool, header: Row | None = None
) -> list[Row]:
    """In label order. Empty cells are passed over, so a row that ends early is a parent and a class.

    Args:
        is_asked: whether an option or the format says that the rows have columns.
        header: the columns' names, if they are not among the rows.
    """
    if header is None:
        if max(map(len, rows)) > 1:  # In a single column, an empty row may stand for a class.
            rows = [row for row in rows if not all(re.fullmatch(r"(:?-{3,}:?)?", cell) for cell in row)]
        place = header_place(rows, ranks)
        header, rows = ([], rows) if place is None else (rows[place], rows[place + 1 :])
        named = max((at + 1 for at, name in enumerate(header) if name), default=0)
        if header and (odd := next((row for row in rows if any(row[named:]) or row == header), None)):
            raise ValueError(
                f"the row {odd} repeats the header {header}, or has more cells; delete it, or put a name "
                "that holds the separator in double quotes"
            )
    columns = [x[1:] for x in zip_longest(header, *rows, fillvalue="")]
    if not rows or not columns:
        return rows
    names = header or [str(at + 1) for at in range(len(columns))]
    if ranks:
        places = {str(at + 1): at for at in range(len(names))} | {_plain(x): at for at, x in enumerate(names)}
        if missing := [rank for rank in ranks if _plain(rank) not in places]:
            raise ValueError(f"it has no column {missing[0]!r}, only {listed(names)}")
        chosen = [places[_plain(rank)] for rank in ranks]
    else:
        chosen = _by_name(columns, header) if header else _by_place(columns, is_asked)
    others = [
        (header[at] if header else "", x) for at, x in enumerate(columns[: len(names)]) if at not in chosen
    ]
    order = _label_order(others, is_strict=not ranks) or range(len(rows))
    return [[columns[at][row] for at in chosen if columns[at][row]] for row in order]


def _plain(name: str) -> str:
    return " ".join(re.sub(r"(?<=[a-z])(?=[A-Z])|[_-]", " ", name).lower().split())


def _rank(name: str) -> str | None:
    word = re.sub(r"(?<=.)(label|class)?(name)?$", "", whole := _plain(name).replace(" ", ""))
    return next((x for x in (whole.removesuffix("name"), word) if x in _RANKS), None)


def _is_known(name: str) -> bool:
    return bool(_rank(name)) or any(x.fullmatch(_plain(name)) for x in (_LABEL, _OTHER, _NAME))


def _has_words(column: _Column) -> bool:
    return any(re.search(r"[^\d\s.,+-]", cell) for cell in column)


def order_in(column: Sequence[str]) -> list[int] | None:
    """The rows in the order of this column, if it numbers them from 0 or 1."""
    rows = {as_label(cell): row for row, cell in enumerate(column)}
    labels = range(first := int(0 not in rows), first + len(column))
    return [rows[label] for label in labels] if rows.keys() == set(labels) else None


def _label_order(columns: list[tuple[str, _Column]], is_strict: bool) -> list[int] | None:
    """From the columns that number the rows. One without a name, as pandas writes it, comes last."""
    orders = {name: order for name, x in columns if (order := order_in(x))}
    named = {name: order for name, order in orders.items() if _LABEL.fullmatch(_plain(name))}
    moving = [name for name, order in orders.items() if name and order != sorted(order)]
    if len(set(map(tuple, named.values()))) > 1 or (moving and not named):
        raise ValueError(
            f"the rows are numbered in another order by {listed(list(named) or moving)}; call the column of "
            "the labels id, and delete any other that numbers the rows"
        )
    for name, column in columns if is_strict and not named else ():
        numbers = [x for cell in column if (x := as_label(cell)) is not None]
        is_label = _LABEL.fullmatch(_plain(name)) and 2 * len(numbers) > len(column)
        if is_label and (len(numbers) < len(column) or numbers != sorted(set(numbers))):
            raise ValueError(
                f"the column {name!r} does not number the rows, or rise with them, so their labels are in "
                f"doubt. Mend it; or, to keep the order of the file, {_CHOOSE}"
            )
    return next(iter(named.values()), orders.get(""))


def _by_place(columns: list[_Column], is_asked: bool) -> list[int]:
    """Without a header: every column, from the top of the tree, but for the labels or WordNet's ids."""
    chosen = [at for at, column in enumerate(columns) if any(column)]
    for is_key in (order_in, lambda column: all(re.fullmatch(r"n\d+", cell) for cell in column)):
        if len(chosen) > 1 and (keys := [at for at in chosen if is_key(columns[at])]):
            chosen.remove(keys[0])
    if len(chosen) > 1:
        rows, top = (
            [list(row) for row in zip(*(columns[at] for at in chosen), strict=True)],
            columns[chosen[0]],
        )
        may_be_header = not is_asked and top.count(top[0]) == 1 and not order_in(columns[0])
        if may_be_header or not (are_grouped(rows) and all(_has_words(columns[at]) for at in chosen)):
            raise ValueError(
                f"no known header says what the cells of rows such as {[x[0] for x in columns]} are; "
                f"{_CHOOSE}, by their names or their numbers from 1. If each line is one name, set "
                'separator="" (--separator "")'
            )
    return chosen


def _by_name(columns: list[_Column], header: Row) -> list[int]:
    """With a header: the ranks from the top, and then one column of names."""
    names, places = list(map(_plain, header)), range(len(header))
    words = [at for at in places if _has_words(columns[at])]
    # Such a column could be one of groups.
    groups = [at for at in places if 1 < len(set(cells := list(filter(None, columns[at])))) < len(cells)]
    ranks = {rank: at for at in [*groups, *words] if (rank := _rank(header[at]))}
    unknown = [at for at in words if not _is_known(header[at])]
    if ranks.keys() >= {"family", "genus"}:
        ranks, unknown = {x: at for x, at in ranks.items() if x not in _GROUPS.split()}, []
    chosen = [ranks[rank] for rank in _RANKS if rank in ranks]
    leaves = [at for at in places if _NAME.fullmatch(names[at]) and at not in chosen]
    leaves = (
        [at for at in leaves if names[at] == "name"]
        or [at for at in leaves if at in words]
        or [at for at in leaves if names[at] != "label" and not order_in(columns[at])]
    )
    if len(chosen) > 1 and "species" in ranks and len(set(columns[chosen[-1]])) == len(columns[0]):
        leaves = []
    if not chosen and not leaves:
        leaves, unknown = unknown or ([0] if len(header) == 1 and not order_in(columns[0]) else []), []
    chosen += leaves[:1]
    doubts = leaves[1:] + [at for at in unknown if at in groups or (not leaves and chosen[-1] in groups)]
    doubts += [at for at in words if ranks.get(_rank(header[at]) or "", at) != at]
    for coarse, fine in pairwise(chosen):
        pairs = [pair for pair in zip(columns[coarse], columns[fine], strict=True) if all(pair)]
        if len({x for x, _ in pairs}) > len({x for _, x in pairs}):
            doubts.append(fine)
    if doubts or not chosen:
        what = f"what the column {header[doubts[0]]!r} is" if doubts else "where the names are"
        raise ValueError(f"the header {listed(header)} does not say {what}; {_CHOOSE}")
    if leaves and len(chosen) > 1 and "" in (column := columns[chosen[-1]]):
        raise ValueError(
            f"row {column.index('') + 1} has no {header[chosen[-1]]!r}. Fill it in; or, if its group is the "
            f"class, {_CHOOSE}"
        )
    return chosen
