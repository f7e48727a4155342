"""What can be watched without labels: whether the predictions still look like those at calibration."""

from collections.abc import Iterator

import numpy as np

from torchsets._core.grouping import Array
from torchsets.assessment._drift import Profile
from torchsets.assessment._wealth import Family, Rows, beta_bound, histogram, of_all_rows, slack
from torchsets.calibration import OnlineConformal
from torchsets.calibration._ranks import rank
from torchsets.classifier._classifier import SetClassifier, chain_of


def families(c: SetClassifier) -> Iterator[Family | str]:
    """A string names something that cannot be watched, and why."""
    chain = chain_of(c)
    if c.unknown is not None and (facts := c.unknown._facts):
        place = rank(facts.rows, c.unknown.alpha)

        def flagged(rows: Rows, blocks: Array) -> Array:
            assert rows.prediction.unknown is not None
            return of_all_rows(
                blocks, histogram(blocks, rows.prediction.unknown.numpy(force=True), 2)[:, 1:], False
            )

        bound = lambda chance: beta_bound(place, facts.rows + 1 - place, chance)  # noqa: E731
        yield Family("unknown rows", ["rows flagged as unknown"], np.array([c.unknown.alpha]), bound, flagged)
    profile = chain.facts and chain.facts.profile
    if not profile or profile.under != chain.thresholds():
        yield "anything else without labels, since the calibration rows are not known for these thresholds"
        return
    if profile.reference is None:
        yield "the uncertainty or the predicted classes, for lack of a record; calibrate on new rows"
        thresholds = [step.threshold and step.threshold._facts for step in chain.pipeline.steps]
        if not any(thresholds) or any(one and one.by_unit for one in thresholds):
            yield "the set sizes or the acceptance, for the same reason"
            return
    reference = Profile.from_json(profile.reference) if profile.reference else profile
    if reference.predicted is not None:
        yield _predicted_classes(reference, chain.names(reference.classes))
        yield _doubts(reference)
    if len(reference.sizes) > 1 and not isinstance(c.rule, OnlineConformal):
        threshold = getattr(c.rule, "threshold", None)
        yield _sizes(reference, len(threshold.unique()) if hasattr(threshold, "unique") else 1)  # type: ignore[union-attr]
    if c.selector is not None:
        yield _acceptance(reference, max(1, len(c.selector.groups)) + (c.unknown is not None))


def _predicted_classes(old: Profile, names: tuple[str, ...] | None) -> Family:
    found = np.zeros(old.classes)
    for label, count in old.predicted or ():
        found[label] = count
    hits = np.concatenate([found, old.rows - found])

    def counts(rows: Rows, blocks: Array) -> Array:
        return of_all_rows(blocks, histogram(blocks, rows.predicted, old.classes), True)

    words = [f"rows predicted as {name}" for name in names or (f"class {k}" for k in range(old.classes))]
    return Family(
        "the predicted classes",
        words,
        hits / old.rows,
        lambda x: beta_bound(hits + 1, old.rows - hits, x),
        counts,
        True,
    )


def _doubts(old: Profile) -> Family:
    """The chance of lying above the k-th smallest of n values is at most Beta(n + 1 − k, k), ties or not."""
    ranks, values = np.array(old.doubts).T
    ranks = np.concatenate([old.rows + 1 - ranks, ranks])

    def counts(rows: Rows, blocks: Array) -> Array:
        doubt = rows.doubt(old.of_selector)[:, None]
        # In the calibration's precision, so that a tie with one of its values stays a tie.
        doubt, edges = doubt.astype(np.float32), values.astype(np.float32)
        starts = np.flatnonzero(np.diff(blocks, prepend=-1))
        return of_all_rows(
            blocks, np.add.reduceat(np.hstack([doubt > edges, doubt < edges]), starts, dtype=int), False
        )

    what = "an uncertainty" if old.of_selector else "an uncertainty of the top class"
    words = [f"rows with {what} {side} {value:.3g}" for side in ("above", "below") for value in values]
    usual = ranks / (old.rows + 1)
    return Family(
        "the uncertainty", words, usual, lambda x: beta_bound(ranks, old.rows + 1 - ranks, x), counts
    )


def _sizes(old: Profile, thresholds: int) -> Family:
    sizes, found = np.array(old.sizes).T
    below = found.cumsum() / old.rows
    places = np.unique(np.searchsorted(below, [0.1, 0.5, 0.9]).clip(max=len(sizes) - 2))
    edges, usual = sizes[places], np.concatenate([1 - below[places], below[places]])

    def counts(rows: Rows, blocks: Array) -> Array:
        size = rows.prediction.mask.numpy(force=True).view(np.uint8).sum(1, dtype=np.uint32)
        bins = histogram(blocks, np.searchsorted(edges, size), len(edges) + 1)
        return of_all_rows(blocks, bins[:, :0:-1].cumsum(1)[:, ::-1], True)

    words = [f"sets of a size above {edge}" for edge in edges]
    return Family(
        "the set sizes",
        words,
        usual,
        lambda x: usual + slack(old.rows, x, thresholds),
        counts,
        True,
        is_proven=thresholds == 1,
    )


def _acceptance(old: Profile, thresholds: int) -> Family:
    usual = np.array([old.accepted, old.rows - old.accepted]) / old.rows

    def counts(rows: Rows, blocks: Array) -> Array:
        return of_all_rows(blocks, histogram(blocks, rows.accepted, 2)[:, 1:], True)

    return Family(
        "the acceptance",
        ["accepted rows"],
        usual,
        lambda x: usual + slack(old.rows, x, thresholds),
        counts,
        True,
        is_proven=thresholds == 1,
    )
