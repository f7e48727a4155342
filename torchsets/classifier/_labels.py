"""Compare the labels with the model's own answers. docs/methods.md gives the reasons and the limits."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from torchsets._core.grouping import Array, components, numbered
from torchsets.classifier._copies import Marks
from torchsets.taxonomy._matching import listed

_LEVEL = 2e-4
"""The significance level of each test that the model does better under another numbering."""
_FEWEST_WINS = 8
"""No sign test here passes with fewer."""
_WEAKEST_RANK = 0.4
"""A confident model is expected to put at most this fraction of the other classes above the true one."""


def other_numbering(marks: Marks, count: int, names: Sequence[str] | None) -> str | None:
    """Describe a renumbering of the `count` classes under which the model is clearly better, if any."""
    labels, top = marks.labels, marks.top
    if (labels != top).sum() < _FEWEST_WINS:
        return None
    own = np.arange(count)
    moves = own.copy()
    # Half of the rows of each label propose, and the others test. The halves do not depend on the order.
    order = np.lexsort((np.sin(1e3 * marks.signature[:, 1]), labels))
    for proposing, testing in ((order[::2], order[1::2]), (order[1::2], order[::2])):
        proposed = _best_numbering(labels[proposing], top[proposing], count)
        hits = int((labels == top)[proposing].sum())
        moved = _confirmed(proposed, marks[testing], hits)
        moves[moved] = proposed[moved]
    for one, other in _swaps(labels, top, count):
        moves[[one, other]] = other, one
    least = 0.5 * _are_a_subset(labels, count)  # A few classes may be taken for their neighbours by chance.
    found = [
        (cause, meant)
        for cause, meant in _usual_numberings(count, names)
        if (meant[labels] == top).mean() > least and _fits_better(labels, top, meant[labels], _LEVEL / 4)
    ]
    if len(moved := np.flatnonzero(moves != own)):
        cause = "The labels probably number the classes in another order, as ImageFolder's may"
        if len(moved) == 2 and moves[moves[moved[0]]] == moved[0]:
            cause = (
                f"The labels of {_name(moved[0], names)} and {_name(moved[1], names)} are probably swapped"
            )
        found.append((cause, np.where(moves != own, _best_numbering(labels, top, count), own)))
    explained = [(x[labels] == top).sum() for _, x in found]
    # A usual mistake is the likelier cause, unless a numbering that was fitted to the rows does far better.
    likely = (x for x, right in zip(found, explained, strict=True) if right >= 0.8 * max(explained))
    return next((_in_words(marks, meant, names, cause) for cause, meant in likely), None)


def at_chance(marks: Marks, count: int) -> str | None:
    """A message if a confident model ranks the true class no better than a guess would, and else None.

    Each label has the same weight, since a model that favours some classes ranks the others low.
    """
    own, rows = numbered(marks.labels), len(marks)
    weights = 1 / np.bincount(own)[own] / (own.max() + 1)
    rank = min(marks.rank @ weights, marks.rank.mean())
    error = max(float(marks.rank.std()), 12**-0.5) * np.linalg.norm(weights)
    is_chance = error <= 0.05 and _WEAKEST_RANK + 3.5 * error <= rank <= 0.55 + 3 * error
    is_confident = marks.confidence.mean() >= 1 / count + 0.4
    if not (is_confident and is_chance) or own.max() == 0 or _are_a_subset(marks.labels, count):
        return None
    return (
        f"the model is confident, but its top-1 accuracy is at chance: {(marks.labels == marks.top).sum()} "
        f"of {rows} rows, with {count} classes. The labels probably belong to other rows, or number the "
        "classes in another order. Give the model's own labels, as torchsets.image_folder does; for classes "
        "that it does not know, train a probe (--probe)"
    )


def own_answers(marks: Marks, names: Sequence[str] | None, columns: Mapping[str, Array]) -> str | None:
    """A message if the labels are the model's own answers. It names other `columns` that may be the truth.

    Near the boundary between two classes, true labels side with the runner-up about half the time. Take
    the k rows of least margin, and a model so sharp that the odds at the k-th are e^7. The labels are
    refused if even that model would have erred on some, with odds of e^7.5. A flawless model has no rows
    so near, however underconfident it is: its smallest margins are about alike, or lie in clumps.
    """
    # Saturated rows all have one margin, which says nothing of the scale.
    margins = np.sort(marks.margin[(marks.margin > 0) & (marks.margin < marks.margin.max())])
    differing, least = ((marks.labels != marks.top) & (marks.margin > 0)).sum(), np.unique(margins)[:12]
    if differing > len(marks) // 1000 or len(margins) < 60 or len(least) < 12 or least[2] > 0.6 * least[11]:
        return None
    doublings = 64 * 2 ** np.arange((len(margins) // 20).bit_length() - 1)
    for close in np.minimum(doublings, int(0.7 * len(margins))):
        scaled = margins[:close] / margins[close - 1]
        surprise = np.logaddexp(0, -7 * scaled).sum() - 5 * differing
        if np.diff(scaled, prepend=0).max() <= 0.15 and surprise >= max(7.5, 0.09 * close * (close >= 128)):
            known = {*(names or ()), *map(str, np.unique(marks.top))}
            others = [name for name, x in columns.items() if np.isin(x, list(known)).mean() > 0.9]
            remedy = f"The column {listed(others)} may hold them (--label-column)" if others else "Give those"
            return (
                "the labels are the model's own answers: they name its top class in "
                f"{len(marks) - differing} of {len(marks)} rows, even where it all but ties with the "
                f"runner-up. A guarantee needs true labels. {remedy}"
            )
    return None


def _are_a_subset(labels: Array, count: int) -> bool:
    """Whether the labels are a small subset of the model's classes, and not a numbering from 0."""
    distinct = len(np.unique(labels))
    return bool(4 * distinct <= min(count, len(labels)) and labels.max() >= 2 * distinct)


def _fits_better(
    labels: Array, top: Array, meant: Array, level: float, other_hits: int | None = None
) -> bool:
    """Whether the model is clearly right more often if the `labels` [n] stand for the classes `meant` [n].

    A sign test compares the rows won with those lost, and with those that a model would win by merely
    favouring some classes. Most labels must gain, and not one alone, since a model may well know one class
    by a neighbour's name. `other_hits` are the hits among as many further rows. They make the estimate of the
    losses more precise.
    """
    from scipy.special import bdtr  # Slow to import.

    is_hit, is_explained, own = labels == top, meant == top, numbered(labels)
    wins, losses = int((is_explained & ~is_hit).sum()), int((is_hit & ~is_explained).sum())
    rows, explained = np.bincount(own)[own], np.bincount(own, is_explained)[own]
    elsewhere = np.bincount(top, minlength=meant.max() + 1)[meant] - explained
    elsewhere = elsewhere / np.maximum(1, len(own) - rows)
    by_bias = float(elsewhere[meant != labels].sum())
    gains = np.bincount(own, is_explained.astype(int) - is_hit)
    is_broad = (gains > 0).sum() > 2 * (gains < 0).sum() and gains.clip(min=0).sum() - gains.max() >= 3
    if not is_broad or wins <= 2 * max(losses, by_bias):
        return False
    halves = 1 if other_hits is None else 2
    against = max(losses + (other_hits or 0), round(halves * by_bias))
    return bool(bdtr(against, wins + against, halves / (halves + 1)) < level)


def _usual_numberings(count: int, names: Sequence[str] | None) -> Iterator[tuple[str, Array]]:
    """The common mistakes in numbering, each in words and with the class [N] that a label would mean."""
    own = np.arange(count)
    if count > 2:
        yield "The labels are probably too high by one", (own - 1) % count
        yield "The labels are probably too low by one", (own + 1) % count
    if count > 10:
        yield "The labels probably follow the order of text, as in 0, 1, 10, 11, 2", own.astype(str).argsort()
    if names and count > 2:
        yield "The labels probably number the names in alphabetical order", np.argsort(names, kind="stable")


def _best_numbering(labels: Array, top: Array, count: int) -> Array:
    """The class [N] for each label that gives the most hits. A label that gains nothing keeps its own."""
    from scipy.sparse import coo_array, csgraph  # Slow to import.

    cells, rows = np.unique(labels * count + top, return_counts=True)
    (given, row), (meant, column) = (np.unique(x, return_inverse=True) for x in divmod(cells, count))
    # Each label also has a column of its own, which stands for no class, so that a full matching exists.
    own = np.arange(len(given))
    gains = np.concatenate([1 + rows + 0.5 * (given[row] == meant[column]), np.ones(len(own))])
    where = np.array([np.concatenate([row, own]), np.concatenate([column, len(meant) + own])], np.int32)
    table = coo_array((gains, tuple(where))).tocsr()
    matched = csgraph.min_weight_full_bipartite_matching(table, maximize=True)[1]
    moves = np.arange(count)
    moves[given] = np.concatenate([meant, given])[matched]
    return moves


def _confirmed(proposed: Array, marks: Marks, other_hits: int) -> Array:
    """The labels whose move in `proposed` [N] these rows confirm, as a whole or one cycle at a time.

    On unfamiliar photos, a weak model takes each class for some other that has no rows, but still ranks the
    true one high. Such a numbering counts only if it explains most rows, and the labels are no subset.
    """
    labels, top = marks.labels, marks.top
    is_moved, is_explained = proposed != np.arange(len(proposed)), proposed[labels] == top
    is_better = is_explained.sum() > 3 * (labels == top).sum()
    is_subset = _are_a_subset(labels, len(proposed))
    is_plausible = not is_subset and (is_explained.mean() > 0.5 or marks.rank.mean() > _WEAKEST_RANK)
    if is_better and is_plausible and _fits_better(labels, top, proposed[labels], _LEVEL / 2, other_hits):
        return np.flatnonzero(is_moved)
    cycles = components(len(proposed), np.stack([np.arange(len(proposed)), proposed]))
    is_explained &= is_moved[labels]
    tested = np.flatnonzero(np.bincount(cycles[labels], is_explained) >= -math.log2(_LEVEL))
    passed = []
    for cycle in tested:
        rows = cycles[labels] == cycle
        leads_to_other_classes = not np.isin(proposed[labels[rows]], labels).all()
        if leads_to_other_classes and (is_subset or is_explained[rows].mean() <= 0.5):
            continue
        if _fits_better(
            labels[rows], top[rows], proposed[labels[rows]], _LEVEL / 2 / len(set(cycles[is_moved]))
        ):
            passed.append(cycle)
    return np.flatnonzero(is_moved & np.isin(cycles, passed))


def _swaps(labels: Array, top: Array, count: int) -> Iterator[tuple[int, int]]:
    """The pairs of labels that are swapped. There are few enough pairs to test each on all the rows."""
    level = _LEVEL / math.comb(count, 2)
    is_hit = labels == top
    confusions = np.minimum(labels, top) * count + np.maximum(labels, top)
    pairs, wins = np.unique(confusions[~is_hit], return_counts=True)
    hits = np.bincount(labels[is_hit], minlength=count)
    can_pass = (wins >= -math.log2(level)) & (wins > 2 * (hits[pairs // count] + hits[pairs % count]))
    for pair in pairs[can_pass]:
        one, other = divmod(int(pair), count)
        rows = (labels == one) | (labels == other)
        if _fits_better(labels[rows], top[rows], one + other - labels[rows], level):
            yield one, other


def _in_words(marks: Marks, moves: Array, names: Sequence[str] | None, cause: str) -> str:
    moved = np.flatnonzero(moves != np.arange(len(moves)))
    is_explained, rows = moves[marks.labels] == marks.top, np.isin(marks.labels, moved)
    support = np.bincount(marks.labels, is_explained & (marks.labels != marks.top), len(moves))
    shown = [label for label in moved[(-support[moved]).argsort(kind="stable")] if support[label]]
    examples = listed([f"{_name(label, names)} as {_name(moves[label], names)}" for label in shown], "; ")
    return (
        f"the labels do not fit the model's classes. Of {rows.sum()} rows, it is right in "
        f"{(marks.labels == marks.top)[rows].sum()} as they are labelled, and in {is_explained[rows].sum()} "
        f"if one reads {examples}. {cause}, and the answers would then have the wrong names. Give the "
        "model's own labels, as torchsets.image_folder does; for classes that it does not know, train a "
        "probe (--probe)"
    )


def _name(label: int, names: Sequence[str] | None) -> str:
    return f"{names[label]!r} ({label})" if names else f"class {label}"
