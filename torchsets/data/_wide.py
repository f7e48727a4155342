"""Tables with a column for each class: which columns those are, and what the classes are called."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchsets._core import checks
from torchsets._core.errors import way_past
from torchsets.data._roles import CONFIDENCE, Given, names_like
from torchsets.taxonomy._matching import as_label, folded, listed

_SCORE_WORD = names_like(
    r"((y|pred|predicted|prediction|class) )?(p|pr|probs?|proba|probability|scores?|logits?|log prob|"
    r"pred|conf|confidence|sim|similarity|cos|cosine|softmax|output)(_|\.|\s?[-:(\[]\s?|\s|)"
)
_PREFIX_END = re.compile(
    r"(?<=[-_:(\[])(?=\S)|(?<=[^\W\d]\.)(?=\S)|(?<=[^.] )(?=\w)|(?<=[^\W\d_])(?=[0-9]+$)"
)
_SUFFIX = re.compile(r"(.+?)([-_. ]([^-_. ]+))")
_RARE = 5
"""If some class has so few labels, another may well have none."""


@dataclass(frozen=True)
class Naming:
    """One way to read a header: the columns at `places` are the classes `names`, once `affix` is dropped."""

    places: list[int]
    names: list[str]
    affix: str = ""

    @property
    def is_numbered(self) -> bool:
        return sorted(self.names) == sorted(map(str, range(len(self.names))))

    def places_of(self, classes: Sequence[str]) -> list[int] | None:
        """The column of each class: by its name, or else by its label. None unless each has its own."""
        own = set(classes)
        if [name for name in self.names if name in own] == list(classes):  # Even if two have one name.
            return [at for at, name in zip(self.places, self.names, strict=True) if name in own]
        ways: list[Any] = [(classes, str), (classes, folded)]
        if str(len(classes)) not in self.names:  # Else the numbers start at 1, or there are more classes.
            ways.append((list(map(str, range(len(classes)))), str))
        for wanted, spelling in ways:
            found = defaultdict(list)
            for at, name in zip(self.places, self.names, strict=True):
                found[spelling(name)].append(at)
            places = [found[spelling(name)] for name in wanted]
            if all(len(x) == 1 for x in places) and len({x[0] for x in places}) == len(classes):
                return [x[0] for x in places]
        return None


def namings(header: Sequence[str]) -> list[Naming]:
    """The header as it is, and then without each prefix or suffix that some columns share."""
    groups: dict[str, dict[int, str]] = defaultdict(dict)
    for at, name in enumerate(header):
        if CONFIDENCE.fullmatch(name):
            continue
        for cut in (x.start() for x in _PREFIX_END.finditer(name)):
            groups[name[:cut]][at] = name[cut : -1 if name[cut - 1] + name[-1] in ("()", "[]") else None]
        if (parts := _SUFFIX.fullmatch(name)) and len(parts[3]) > 1 and is_score_word(parts[3]):
            groups[parts[2]][at] = parts[1]
    shared = [Naming([*x], [*x.values()], affix) for affix, x in groups.items() if len(x) > 1]
    return [Naming(list(range(len(header))), list(header)), *shared]


def columns_of_classes(header: Sequence[str], given: Given) -> list[int] | None:
    """The column of each of the classes that are known, or None if the header does not name them all."""
    classes = given.classes or ()
    fitting = [(x, places) for x in _chosen(namings(header), given) if (places := x.places_of(classes))]
    if not fitting:
        return None
    if not fitting[0][0].affix:
        return fitting[0][1]
    naming = _one_of([x for x, _ in fitting], given)
    if len(naming.places) > len(classes):
        raise not_the_classes(naming.names, classes)
    return naming.places_of(classes)


def not_the_classes(names: Sequence[str], classes: Sequence[str]) -> ValueError:
    own, known = set(names), set(classes)
    return ValueError(
        f"it has the columns {listed([x for x in names if x not in known] or names)}, but the classes are "
        f"{listed([x for x in classes if x not in own] or classes)}; spell both alike, and keep columns of "
        "one name in their places"
    )


def naming_for(header: Sequence[str], labels: Sequence[str], given: Given) -> Naming:
    """How to read a header whose classes are not known beforehand. `labels` are the distinct ones."""
    wanted = {folded(x) if x in header or as_label(x) is None else str(as_label(x)) for x in labels}

    def has_the_labels(naming: Naming) -> bool:
        return bool(wanted) and wanted <= set(map(folded, naming.names))

    whole, *shared = namings(header)
    shared, are_numbers = _chosen(shared, given), all(map(str.isdecimal, wanted))
    usual = [x for x in shared if given.scores or _is_for_scores(x, header)]
    if given.scores and not usual:
        raise ValueError(
            f"it has no column {given.scores!r} for --scores, nor any that begin so, only {listed(header)}"
        )
    # Labels that are names can show any prefix to be that of the scores. Numbers would fit too many.
    named = list(filter(has_the_labels, usual if are_numbers else shared))
    if not given.scores and (has_the_labels(whole) or not (named or usual)):
        return _without_confidence(whole, wanted)
    found = _one_of(named or usual, given)
    if wanted and not named and not found.is_numbered and all(map(str.isdecimal, found.names)):
        # The columns are prob_1 to prob_4, say, and the labels count them from 0.
        return replace(found, names=[header[at] for at in found.places])
    return found


def is_score_word(affix: str) -> bool:
    return _SCORE_WORD.fullmatch(affix.lstrip("-_. ")) is not None


def are_placeholders(classes: Sequence[str]) -> bool:
    """Whether the names only number the classes, as 0, 1 and LABEL_0, LABEL_1 do."""
    return [name.removeprefix("LABEL_") for name in classes] == list(map(str, range(len(classes))))


def _without_confidence(whole: Naming, wanted: set[str]) -> Naming:
    places = [at for at, x in enumerate(whole.names) if folded(x) in wanted or not CONFIDENCE.fullmatch(x)]
    return Naming(places, [whole.names[at] for at in places]) if len(places) > 1 else whole


def _is_for_scores(naming: Naming, header: Sequence[str]) -> bool:
    """Whether the affix says that these are the scores, or all columns share it."""
    if is_score_word(naming.affix):
        return True
    is_shared = len(naming.places) == sum(not CONFIDENCE.fullmatch(x) for x in header)
    is_from_1 = naming.names == [str(at + 1) for at in range(len(naming.names))]  # As R has V1, V2.
    return is_shared and (naming.is_numbered or is_from_1 or naming.affix[-1] in "_.:(")


def _chosen(candidates: list[Naming], given: Given) -> list[Naming]:
    """The candidates with the affix that `--scores` names, or all if it is not given."""
    word = (given.scores or "").strip("-_.:( *").casefold()
    return [x for x in candidates if not word or word == x.affix.strip("-_.:( ").casefold()]


def _one_of(candidates: list[Naming], given: Given) -> Naming:
    """The naming with the most columns, preferably a numbered one. Two sets of columns are refused."""
    by_columns: dict[tuple[int, ...], Naming] = {}
    for naming in sorted(candidates, key=lambda x: not x.is_numbered):
        by_columns.setdefault(tuple(naming.places), naming)
    found = [x for x in by_columns.values() if not any(set(x.places) < set(other) for other in by_columns)]
    if len(found) > 1 and given.kind is not None:
        word = "logit" if given.kind.field == "logits" else "prob"
        found = [x for x in found if word in x.affix.casefold()] or found
    if len(found) > 1:
        raise ValueError(
            f"it has {len(found)} sets of columns that could be the scores; choose with "
            f"{' or '.join(f'--scores {x.affix.strip()}' for x in found[:5])} (scores=)"
        )
    return found[0]


def require_only_classes(values: Tensor, header: Sequence[str], counts: NDArray[Any] | None) -> None:
    """Refuse columns of `values` [n, N] that nothing shows to be classes. `counts` [N] are their labels'."""
    x = values[:: 1 + len(values) // 1000].double()
    odd = _spoil_the_sum(x) | _spoil_the_sum(x.exp())
    sum_to_1 = mostly(checks.passes_for_distribution, x) or mostly(checks.is_distribution, x.exp())
    if sum_to_1 and not odd.any():
        return
    # A few columns of whole numbers among fractions are counts, ids or labels.
    is_whole = (x == x.round()).all(0)
    varying = is_whole & x.isfinite().all(0) & (x != x[0]).any(0)
    if len(x) > 2 and 2 * varying.sum() <= len(header) and not is_whole.all():
        odd |= varying
    cause = "hold numbers that are unlike the scores"
    if not odd.any() and counts is not None:
        odd = _without_labels(x, torch.from_numpy(counts))
        cause = "are named by no label, and may be no classes"
    if odd.any():
        names = [header[at] or str(at + 1) for at in odd.nonzero()[:, 0].tolist()]
        raise ValueError(
            f"the columns {listed(names)} {cause}; say what each is with --ignore-column, --label-column or "
            f"--id-column, or name the classes with --classes. {way_past('columns')}"
        )


def _spoil_the_sum(x: Tensor) -> Tensor:
    """Mark [N] the column, or those beyond 0 and 1, without which each row of `x` would sum to 1."""
    gaps = x.sum(1) - 1
    without = (gaps[:, None] - x).abs().mean(0)
    odd = (without < 0.002) & (without < gaps.abs().mean() / 10) & (x.shape[1] > 2)
    beyond = ((x < 0) | (x > 1)).double().mean(0) > 0.1
    is_rest_whole = (~beyond).sum() > 1 and len(x) > 2 and bool(checks.is_distribution(x[:, ~beyond]).all())
    return odd if odd.sum() == 1 else beyond & is_rest_whole


def _without_labels(x: Tensor, counts: Tensor) -> Tensor:
    """Mark [N] the columns that no label names, unless they resemble other classes that are rare."""
    named = counts > 0
    if counts[named].min() > _RARE or counts.sum() < 2:
        return ~named & (counts.sum() > _RARE)
    x = x.nan_to_num(neginf=float(x[x.isfinite()].min()))
    means, spreads = x.mean(0), x.std(0)
    usual, room = spreads[named].median(), 2 * spreads[named].median()
    is_apart = (means < means[named].min() - room) | (means > means[named].max() + room)
    is_apart |= (spreads < spreads[named].min() / 4) | (spreads > 4 * usual)
    # A class that often wins would have had a label.
    is_often_first = torch.bincount(x.argmax(1), minlength=len(counts)) > 2 * _RARE + len(x) / len(counts)
    return ~named & ((is_apart & (len(x) >= 20)) | is_often_first)


def refuse_ranks(values: Tensor, header: Sequence[str], counts: NDArray[Any] | None) -> None:
    """Refuse numbered columns that hold each row's largest score, its second largest, and so on."""
    if len(values) < 20 or not all((x[:, :-1] >= x[:, 1:]).all() for x in (values[:20], values)):
        return
    # With two classes, a rare one may just never win. The first then has about as many labels as it claims.
    first_is_common = counts is None or counts[0] / counts.sum() >= min(0.8, values[:, 0].mean() - 0.15)
    if values.shape[1] > 2 or not first_is_common:
        raise ValueError(
            f"the scores fall from {header[0] or 'the first column'} to {header[-1] or 'the last'} in every "
            "row, so these columns are ranks, not classes; add columns such as class_0 and class_1 that say "
            f"whose each rank is, or save the scores of all classes. {way_past('columns')}"
        )


def mostly(check: Any, values: Tensor) -> bool:
    """Whether most rows pass. One damaged row is then refused, and does not change how the rest are read."""
    x = values[:: 1 + len(values) // 1000]
    return bool(2 * check(checks.floats("the scores", x)).sum() > len(x))


def stacked(columns: Sequence[NDArray[Any]]) -> Tensor:
    """[n, N] from N columns [n], in at least float32."""
    dtype = np.result_type(np.float32, *{x.dtype for x in columns})
    values = torch.from_numpy(np.empty((len(columns[0]), len(columns)), dtype))
    for start in range(0, len(columns), 32):  # A few at a time, as that fits the cache.
        values[:, start : start + 32] = torch.from_numpy(np.stack(columns[start : start + 32], dtype=dtype)).T
    return values
