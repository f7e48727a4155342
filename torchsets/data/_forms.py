"""What scores without a name are: probabilities, logits, similarities, or only the largest few.

A threshold holds only for scores of the *form* that it was set on. Whole rows of probabilities or logits have
the form None.
"""

import math

import torch
from torch import Tensor

from torchsets._core import checks
from torchsets._core.errors import way_past
from torchsets.data._kinds import Kind
from torchsets.data._roles import Given
from torchsets.data._wide import mostly

SIMILARITIES, TOP_CLASS, LISTS = "similarities", "top 1", "lists"
"""Besides these, "top 2", "top 3" and so on are lists of one length."""
_FEWEST = 16
"""Fewer logits may all lie between 0 and 1 by chance."""


def title(field: str, form: str | None) -> str:
    titles = {None: "logits" if field == "logits" else "probabilities", SIMILARITIES: SIMILARITIES}
    titles |= {TOP_CLASS: "the top class and its confidence", LISTS: "lists of the best scores"}
    return titles.get(form, f"the {form} scores")


def of_array(values: Tensor, kind: Kind | None) -> tuple[str, str | None]:
    """The field of `Outputs` for an array without a name, and its form."""
    if kind is not None and (kind.multilabel or kind.field == "probs"):
        return kind.field, None
    if values.ndim and values.numel() == len(values):  # One output, for two classes.
        return "probs" if kind is None and bool(((values >= 0) & (values <= 1)).all()) else "logits", None
    if values.ndim != 2 or not values.numel():
        return "logits", None
    if _are_similarities(values):
        return "logits", SIMILARITIES
    return "probs" if mostly(checks.passes_for_distribution, values) else "logits", None


def of_table(
    values: Tensor, length: int | None, given: Given, multilabel: bool
) -> tuple[str, Tensor, str | None]:
    """The field, the whole rows and the form of `Scores.values`. `length` is that of their lists."""
    known = given.kind.field if given.kind else None
    listed = values if length is None else values.nan_to_num(0, math.inf, -math.inf)
    are_small = mostly(checks.in_unit_range, listed)
    is_trusted = "logits" in given.trust
    if multilabel or values.shape[1] == 1:
        field = "probs" if are_small else "logits"
        if known and (multilabel or not are_small or is_trusted):
            field = known
        return field, values.nan_to_num(0 if field == "probs" else -math.inf, math.inf, -math.inf), None
    is_whole = length in (None, values.shape[1])
    # Lists of probabilities may sum to less than 1, since they leave classes out.
    may_be_probs = length is not None and are_small and bool((listed.sum(1) <= 1.02).all())
    if (
        may_be_probs
        and not (known == "logits" and is_trusted)
        and not (is_whole and _are_similarities(values))
    ):
        if is_whole and bool(checks.is_distribution(listed).all()):
            return "probs", values, None
        return "probs", *filled(values, length or 0, "probs")
    field = _field(listed, known, given) if are_small else known or "logits"
    if not are_small:
        _refuse_percentages(listed)
    if not is_whole:
        return field, *filled(values, length or 0, field)
    are_similarities = _are_similarities(values) or (are_small and values.numel() >= _FEWEST)
    return field, values, SIMILARITIES if field == "logits" and are_similarities else None


def filled(values: Tensor, length: int, field: str) -> tuple[Tensor, str]:
    """Whole rows and their form, from `values` [n, N] with NaN for what lists of this `length` lack.

    Those classes get the probability 0, and the others share 1 in proportion. A lone top class keeps its
    confidence, and the others share the rest equally. It is raised above 1/N if need be, to stay on top.
    """
    is_absent, count = values.isnan(), values.shape[1]
    form = LISTS if length == 0 else f"top {length}"
    if field == "logits":
        return values.masked_fill(is_absent, -math.inf), form
    listed = values.masked_fill(is_absent, 0)
    if length == 1:
        top = listed.sum(1, keepdim=True).clamp(min=1.001 / count)
        return torch.where(is_absent, (1 - top) / (count - 1), top), form
    sums = listed.sum(1, keepdim=True)
    return torch.where(sums > 0, listed / sums, 1 / count), form


def _field(values: Tensor, known: str | None, given: Given) -> str:
    """Whether scores that lie between 0 and 1 are "probs" or "logits"."""
    if known == "probs":
        return known
    if known == "logits" and (values.numel() < _FEWEST or "logits" in given.trust):
        return known
    if _are_similarities(values):
        return "logits"
    if mostly(checks.passes_for_distribution, values):
        return "probs"
    if "logits" in given.trust:
        return "logits"
    raise ValueError(
        "its scores lie between 0 and 1, but the rows do not sum to 1: the first gives "
        f"{values[0].sum():.3g}. If a class's column is missing, add it. If each is the probability of a "
        "label of its own, fit with --set "
        'outputs=multilabel_probs (outputs="multilabel_probs") and multi-hot labels. If they are '
        'similarities or logits for one true class, say --trust logits (trust=["logits"])'
    )


def _are_similarities(values: Tensor) -> bool:
    """Cosines of an image and some texts lie in a narrow band, where probabilities reach towards 0 and 1."""
    x = values[:: 1 + len(values) // 1000].float()
    if x.numel() < _FEWEST or not x.abs().max() <= 0.6:
        return False
    sum_to_1 = checks.passes_for_distribution(x).float().mean() >= 0.9
    return bool(x.min() < 0 or (x.median() >= 0.05 and not sum_to_1))


def _refuse_percentages(values: Tensor) -> None:
    x = values[:: 1 + len(values) // 1000]
    sums = x.sum(1)
    if len(x) > 1 and (x >= 0).all() and sums[0] > 2 and ((sums - sums[0]).abs() <= 0.01 * sums[0]).all():
        raise ValueError(f"each row sums to {sums[0]:.3g}, as percentages or counts do; divide them by that")


def require_same_form(
    found: str | None, calibrated: str | None, values: Tensor, reads_top_class: bool
) -> None:
    """Refuse `values` of another form than a classifier's thresholds were set on."""
    if found == calibrated or (reads_top_class and {found, calibrated} == {None, TOP_CLASS}):
        return
    if calibrated == LISTS and found != SIMILARITIES:
        return  # A few such lists may have one length by chance.
    if calibrated == SIMILARITIES and found is None and not (values.abs() > 2).any():
        return
    if calibrated is None and found == SIMILARITIES and (values < 0).any():
        return  # Logits may be small by chance.
    have, had = (
        title("", x) if x else "the logits or probabilities of all classes" for x in (found, calibrated)
    )
    raise ValueError(
        f"these rows have {have}, but the classifier was calibrated on {had}, so its guarantees would be "
        f"false; give it scores of that form, or calibrate anew. {way_past('model')}"
    )
