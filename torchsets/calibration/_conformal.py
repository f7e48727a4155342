"""Split conformal prediction with the exact rank: overall, within groups, or given covariates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torchsets._core import checks
from torchsets._core.arithmetic import row_sum, to_float64
from torchsets._core.checks import AT_ONCE, NEVER, Checker
from torchsets._core.devices import cast_to, on_device_of, unfitted
from torchsets._core.errors import TooFewRowsWarning, warn
from torchsets._core.grouping import Array
from torchsets._core.intervals import beta_bound
from torchsets._core.ranking import count_up_to
from torchsets._parts.part import digest
from torchsets.calibration import _ranks
from torchsets.calibration._split import (
    Coverage,
    SplitConformal,
    SplitFacts,
    holds_true_class,
    too_many_ruled_out,
    weighted_law,
)
from torchsets.results._guarantee import Guarantee, with_confidence
from torchsets.results._prediction import Prediction
from torchsets.scores import APS, LAC, Ancestor, Composite, Prevalence
from torchsets.scores._score import at_least, scores_of
from torchsets.taxonomy import Taxonomy
from torchsets.taxonomy._matching import listed
from torchsets.taxonomy._names import of_classes, parse_by


def pooled(group_of_row: Tensor, groups: int, min_rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """Give the groups with fewer than `min_rows` rows one threshold, as the new group number `groups`.

    Returns the rows that set a threshold, the group for which each does, and each old group's new number.

    The pool also takes the rows of groups with exactly `min_rows` rows. Counting a new row, a group that is
    too small has at most `min_rows` rows, so the pool is then defined alike by all n+1 rows, and they are
    exchangeable within it. Without those rows, a hard group near the limit is under-represented.
    """
    counts = group_of_row.bincount(minlength=groups)
    own, shared = ((keep[group_of_row]).nonzero()[:, 0] for keep in (counts >= min_rows, counts <= min_rows))
    renumbered = torch.where(counts >= min_rows, torch.arange(groups, device=counts.device), groups)
    return (
        torch.cat([own, shared]),
        torch.cat([group_of_row[own], torch.full_like(shared, groups)]),
        renumbered,
    )


def clustered(
    scores: Tensor, labels: Tensor, classes: int, alpha: float, clusters: int, min_rows: int
) -> Tensor:
    """The cluster of each class, [N], by k-means on quantiles of its true-class `scores` [n].

    Scores count by their ranks, which are finite and have no scale. Classes with fewer than `min_rows` rows
    form one more cluster.
    """
    from scipy.cluster.vq import kmeans, vq  # Slow to import, and seldom needed.

    scores, labels = scores.cpu().contiguous(), labels.cpu()
    ranked, order = scores.sort()
    ranks = torch.searchsorted(ranked, ranked)[labels[order].argsort(stable=True)].double() / len(scores)
    counts = labels.bincount(minlength=classes)
    known = counts >= min_rows
    result = torch.full((classes,), -1, device="cpu")
    if known.any():
        levels = torch.tensor([alpha, 0.1, 0.2, 0.3, 0.4, 0.5], dtype=torch.float64, device="cpu")
        points = ranks[(counts.cumsum(0) - counts)[known, None] + (levels * counts[known, None]).long()]
        # Bands from the hardest classes to the easiest are the start, so the result needs no seed.
        bands = points[points.mean(1).argsort(stable=True)].tensor_split(min(clusters, len(points)))
        centers = kmeans(points.numpy(), torch.stack([band.mean(0) for band in bands]).numpy())[0]
        result[known] = torch.from_numpy(vq(points.numpy(), centers)[0]).long()
    return result.unique(return_inverse=True)[1]


_FROM_0 = LAC, APS, Composite, Ancestor, Prevalence
"""The scores that are never negative."""
_OF_ROWS = "group", "accepted"
"""The values of `by` that go by a value per row, of that name."""


@dataclass(frozen=True, kw_only=True)
class ConformalFacts(SplitFacts):
    """`too_few` is the warning about groups that have too few rows, if any has."""

    too_few: str | None


class Conformal(SplitConformal[ConformalFacts]):
    """Sets {i : score_i ≥ threshold} that hold the true class with probability at least 1 − `alpha`.

    From n calibration rows, the threshold is the j-th smallest true-class score, j = floor(α·(n+1)).
    The probability is over the calibration rows and the new row together, which must be exchangeable and
    unseen by the model. It is 1 − j/(n+1) exactly where scores have no ties.

    Args:
        score: one of `torchsets.scores`, or `Tuned`.
        alpha: the fraction of the sets that may miss the true class.
        delta: makes coverage at least 1 − α for all but a fraction δ of calibrations, and not only on
            average.
        by: gives the guarantee within each group: "class"; "cluster", for classes with similar scores; the
            blocks of a taxonomy; a group id for each class; "group", for an integer `group=` with each row;
            or "accepted", for each side of a classifier's selector, or of a boolean `accepted=`.
        non_empty: add the best-scoring class to an empty set.
        min_rows: groups with fewer rows get one threshold and one guarantee. For clusters it counts a
            class's tuning rows, and the default is what α needs.
        clusters: the most clusters to form. The default is one for every 20/α rows, and from 2 to 10.
        tuning: the fraction of the rows that chooses a `Tuned` score and the clusters, and sets no threshold.
        seed: fixes those rows, and the row of each unit.
        average: "macro" promises 1 − α for the mean of the classes' coverages, and not over rows.
        class_weights: [N], how much each class counts in that mean. By default all count the same.

    Attributes:
        threshold: a scalar, or [N] with `by`. With by="group" it has an entry for each id in `group_ids`,
            and a last one for any other id. With by="accepted" it is for the rejected and the accepted.

    Examples:
        >>> probs, labels = [[0.9, 0.1], [0.8, 0.2], [0.3, 0.7], [0.6, 0.4]], [0, 0, 1, 1]
        >>> rule = ts.Conformal(ts.scores.LAC(), alpha=0.2).calibrate(probs, labels)
        >>> rule([[0.55, 0.45], [0.9, 0.1]]).tolist()
        [[True, True], [True, False]]
    """

    _settings: ClassVar[tuple[str, ...]] = (
        "score",
        "alpha",
        "delta",
        "by",
        "non_empty",
        "min_rows",
        "clusters",
        "tuning",
        "seed",
        "average",
        "class_weights",
    )
    _facts_type = ConformalFacts
    threshold: Tensor
    float32_threshold: Tensor
    sorted_scores: Tensor  # [V, rows], group after group, and rising within each.
    counts: Tensor  # [G], the rows of each group.
    groups: Tensor  # The group behind each entry of `threshold`, in its shape.
    group_ids: Tensor
    sorted_labels: Tensor  # With average="macro": those of `sorted_scores`.

    def __init__(
        self,
        score: nn.Module,
        alpha: float,
        *,
        delta: float | None = None,
        by: Any = None,
        non_empty: bool = False,
        min_rows: int | None = None,
        clusters: int | None = None,
        tuning: float = 0.3,
        seed: int = 0,
        average: str = "micro",
        class_weights: Any = None,
    ) -> None:
        super().__init__(score, alpha, non_empty, tuning, seed)
        self.delta = None if delta is None else checks.number("delta", delta, 0, 1, "()")
        self.by = parse_by(by, "class", "cluster", "group", "accepted")
        self.min_rows = None if min_rows is None else checks.integer("min_rows", min_rows, 1)
        self.clusters = None if clusters is None else checks.integer("clusters", clusters, 1)
        if min_rows is not None and by is None:
            raise ValueError("min_rows pools small groups, so it needs by=, such as by='class'")
        if clusters is not None and self.by != "cluster":
            raise ValueError("clusters is the number of clusters, so it needs by='cluster'")
        if min_rows is not None and delta is not None and self.by != "cluster":
            raise ValueError(
                "delta cannot be promised for the pool that min_rows forms, which depends on the same rows; "
                "use by='cluster', or fix the groups beforehand with an id for each class"
            )
        self.average, self.class_weights = average, _ranks.weights_setting(average, class_weights, by, delta)
        if average == "macro":
            self.register_buffer("sorted_labels", unfitted())
        if self.by in _OF_ROWS:
            self.per_row = (str(self.by),)
        self.register_buffer("threshold", torch.tensor(math.nan, device="cpu"))
        for name in ("float32_threshold", "sorted_scores", "counts", "groups", "group_ids"):
            self.register_buffer(name, unfitted())

    def _learns(self) -> bool:
        return super()._learns() or self.by == "cluster"

    def _checked_value(self, value: Any, rows: Tensor, checker: Checker) -> Tensor:
        if self.by == "accepted":
            accepted = checks.column("accepted", value, rows.shape[0])[:, None]
            return checks.mask(accepted, name="accepted", checker=checker)[:, 0].to(rows.device)
        return checks.integers("group", value, rows.shape[0]).to(rows.device)

    def _store(
        self, facts: SplitFacts, scores: Tensor, labels: Tensor, tuning: Tensor, **per_row: Tensor
    ) -> ConformalFacts:
        if self.by is None:
            groups, group_of_row = labels.new_zeros(()), torch.zeros_like(labels[~tuning])
        elif self.by == "accepted":
            groups, group_of_row = torch.arange(2, device=labels.device), per_row["accepted"][~tuning].long()
        elif self.by == "group":
            self.group_ids, group_of_row = per_row["group"][~tuning].unique(return_inverse=True)
            groups = torch.arange(len(self.group_ids) + 1, device=labels.device)
        else:
            groups = self._groups_of_classes(facts, scores[0, tuning], labels[tuning]).to(labels.device)
            group_of_row = groups[labels[~tuning]]
        scores, count = scores[:, ~tuning], int(groups.max()) + 1
        if self.min_rows is not None and self.by != "cluster":
            rows, group_of_row, renumbered = pooled(group_of_row, count, self.min_rows)
            scores, groups, count = scores[:, rows], renumbered[groups], count + 1
        ranked, order = scores.sort(dim=1)
        by_group = ranked if count == 1 else ranked.gather(1, group_of_row[order].argsort(dim=1, stable=True))
        self.sorted_scores = by_group.contiguous()
        if self.average == "macro":
            self.sorted_labels = labels[~tuning][order]
        self.groups, self.counts = groups, group_of_row.bincount(minlength=count)
        return ConformalFacts(**vars(facts), too_few=None)

    def _groups_of_classes(self, facts: SplitFacts, scores: Tensor, labels: Tensor) -> Tensor:
        if self.by != "cluster":
            return of_classes(self.by, facts.classes)
        clusters = self.clusters or min(10, max(2, int(facts.rows * self.alpha / 20)))
        min_rows = self.min_rows or _ranks.rows_needed(self.alpha)
        return clustered(scores, labels, facts.classes, self.alpha, clusters, min_rows)

    def _set_thresholds(self, facts: ConformalFacts) -> None:
        ranks = self._ranks(facts)
        places = torch.where(ranks > 0, self.counts.cumsum(0) - self.counts + ranks, 0)
        of_groups = F.pad(self.sorted_scores, (1, 0), value=-math.inf).gather(1, places)
        group_of_row, scores = torch.repeat_interleave(self.counts), self.sorted_scores[0]
        if facts.ruled_out and (scores.isneginf() & of_groups[0, group_of_row].isneginf()).any():
            raise too_many_ruled_out(facts.ruled_out)
        thresholds, short = of_groups[:, self.groups], (ranks[0] == 0)[self.groups]
        self.threshold, self.float32_threshold = thresholds[0].clone(), thresholds[-1].clone()
        if facts.allowed is not None and self.by not in (None, *_OF_ROWS):
            short &= torch.isin(
                torch.arange(len(short), device="cpu"), torch.tensor(facts.allowed, device="cpu")
            ).to(short.device)
        too_few = self._too_few(short, facts)
        self._facts = replace(facts, digest=digest(self.threshold), too_few=too_few)
        if too_few and not (self.by == "accepted" and not self.counts[self.groups][short].any()):
            warn(too_few, TooFewRowsWarning)
        if (of_groups[0] == 0).any() and type(self) is Conformal and isinstance(self.chosen_score, _FROM_0):
            zeros = group_of_row[scores <= 0].bincount(minlength=len(self.counts))
            _warn_of_zeros(zeros[of_groups[0] == 0], self.counts[of_groups[0] == 0], self.by is not None)

    def _ranks(self, facts: SplitFacts) -> Tensor:
        """[V, G]: the place of each threshold among its group's scores, from 1; or 0 for −∞."""
        if self.average == "macro":
            omega = self._importances(facts)
            return self.counts.new_tensor(
                [[_ranks.macro_rank(y, omega, self.alpha)] for y in self.sorted_labels]
            )
        sizes, size_of_group = self.counts.unique(return_inverse=True)
        ranks = sizes.new_tensor([_ranks.rank(size, self.alpha, self.delta) for size in sizes.tolist()])
        return ranks[size_of_group].expand(len(self.sorted_scores), -1)

    def _importances(self, facts: SplitFacts) -> list[Fraction]:
        return _ranks.importances(self.class_weights, facts.classes, facts.allowed)

    def _quantile(self, scores: Tensor, labels: Tensor, classes: int) -> Tensor:
        if self.average == "macro":
            return _ranks.macro_quantile(
                scores, labels, _ranks.importances(self.class_weights, classes, None), self.alpha
            )
        return super()._quantile(scores, labels, classes)

    def _too_few(self, short: Tensor, facts: SplitFacts) -> str | None:
        """A warning about the entries of `threshold` that are `short` of rows."""
        if not short.any():
            return None
        if self.average == "macro":
            return _ranks.macro_too_few(self.sorted_labels[0], self._importances(facts), self.alpha)
        if self.by is None:
            return _ranks.too_few(facts.rows, self.alpha, self.delta)
        if self.by == "accepted":
            sides = " and the ".join(
                side for side, x in zip(("rejected", "accepted"), short, strict=True) if x
            )
            found = f"the {sides} rows were fewer, so their sets hold all classes"
            return f"{_ranks.needs(self.alpha, self.delta)} on each side, and {found}"
        names = (self.group_ids[short[:-1]] if self.by == "group" else short.nonzero()[:, 0]).tolist()
        if not names:
            return None
        shown = ", ".join(map(str, names[:20])) + (f" and {len(names) - 20} more" if len(names) > 20 else "")
        found = f"the groups {shown} have fewer, so their sets hold all classes"
        if self.by != "group":
            found = f"the classes {shown} have fewer, so they are in every set"
        return (
            f"{_ranks.needs(self.alpha, self.delta)} in each group, and {found}. Give more rows, pool small "
            'groups with min_rows, or use by="cluster"; or promise the mean over the classes, with '
            'average="macro"'
        )

    def _sets(self, probs: Tensor, version: int, checker: Checker, **per_row: Tensor) -> Tensor:
        threshold: Any = self._buffers["float32_threshold" if version else "threshold"]
        if self.by in _OF_ROWS:
            threshold = self._of_groups(threshold, per_row[str(self.by)], checker)
        return at_least(self.chosen_score, probs, threshold, checker)

    def _p_values(self, scores: Tensor, version: int, **per_row: Tensor) -> Tensor:
        kept, counts = self.sorted_scores[version].to(scores), self.counts.to(scores.device)
        if self.average == "macro":
            return _ranks.macro_p_values(
                scores, kept, self.sorted_labels[version], self._importances(self._calibration())
            )
        ranked, groups = kept.sort().values, self.groups.to(scores.device)
        if self.by in _OF_ROWS:
            groups = self._of_groups(groups, per_row[str(self.by)], AT_ONCE)

        def keys(groups: Tensor, scores: Tensor) -> Tensor:
            """Integers that order by group and then by score, so that one search serves every group."""
            return groups * (len(kept) + 1) + count_up_to(ranked, scores)

        reached = torch.searchsorted(
            keys(torch.repeat_interleave(counts), kept), keys(groups, scores), right=True
        )
        return to_float64(1 + reached - (counts.cumsum(0) - counts)[groups]) / (counts[groups] + 1)

    def _of_groups(self, entries: Tensor, group: Tensor, checker: Checker) -> Tensor:
        """The one of `entries`, in the shape of `threshold`, for each row's `group` [B], as [B, 1]."""
        if self.by == "accepted":
            return on_device_of(entries, group)[group.long()][:, None]
        entries, ids = on_device_of(entries, group), on_device_of(self.group_ids, group)
        place = (count_up_to(ids, group) - 1).clamp(min=0)
        known = ids[place] == group
        if (
            row := checker.bad_row(lambda: ~known & on_device_of(self.threshold, group)[-1].isneginf())
        ) is not None:
            warn(
                f"the group {int(group[row])} had no calibration rows, so its sets hold all classes; "
                "calibrate with rows of it, or pool small groups with min_rows"
            )
        return entries[torch.where(known, place, len(ids))][:, None]

    def guarantees(self, classes: Sequence[str] | None = None) -> list[Guarantee]:
        """What the calibration promises: the coverage of all rows and, with `by`, that of each group.

        Args:
            classes: their names, by which to call the groups.
        """
        facts, holds = self._calibration(), holds_true_class(self.alpha)
        scope = f"{facts.scope}{with_confidence(self.delta)}"
        shared: Any = {"limit": self.alpha, "rule": self, "rows": int(self.counts.sum())}
        if self.average == "macro":
            mean = "mean class" if facts.allowed is None else "mean allowed class"
            text = f"In the {mean}{', by weight' * bool(self.class_weights)}, {holds}, {scope}."
            return [_MeanClassCoverage.of(self, text, shared)]
        sizes = self.counts.tolist()
        ranks = {size: _ranks.rank(size, self.alpha, self.delta) for size in set(sizes)}
        shared["beta"] = np.array([[ranks[size], size + 1 - ranks[size]] for size in sizes], float).T
        if self.by is None:
            return [_GroupCoverage(f"{holds.capitalize()}, {scope}.", delta=self.delta, **shared)]
        if self._has_pool():  # Its rows are no plain sample of its classes.
            shared["beta"][:, -1] /= 2
        overall = _GroupCoverage(f"{holds.capitalize()}, {facts.scope}.", **shared)
        overall._is_promised = all(ranks[size] <= _ranks.rank(size, self.alpha) for size in ranks)
        part = self._word_for_group()
        where = f"Within each {part}" + f" that had at least {self.min_rows} rows" * self._has_pool()
        if part == "side" and not self._has_pool():
            where = "Among the accepted rows, and among the rejected"
        name, groups = f"coverage of each {part.replace('block', 'group')}", self._group_names(classes)
        each = _GroupCoverage(
            f"{where}, {holds}, {scope}.", delta=self.delta, name=name, groups=groups, **shared
        )
        each._is_by_acceptance, each._monitor_words = (
            part == "side",
            ("the coverage of each group", "misses among"),
        )
        return [overall, each]

    def _notes(self) -> list[str]:
        notes = ["Those with fewer rows have that guarantee together, and not each."] * self._has_pool()
        if self.by is not None and self.delta is not None:
            notes.append(
                f"That confidence is for each {self._word_for_group()} by itself, and not for all at once."
            )
        if self.average == "macro":
            notes.append("That is a mean over the classes, and not over rows.")
        if too_few := self._calibration().too_few:
            notes.append(f"There were too few rows: {too_few}.")
        return notes + super()._notes()

    def _has_pool(self) -> bool:
        """Whether the last group is the one that `min_rows` forms."""
        return self.min_rows is not None and self.by != "cluster"

    def _word_for_group(self) -> str:
        if isinstance(self.by, str):
            return "side" if self.by == "accepted" else self.by
        return "block" if isinstance(self.by, Taxonomy) else "group"

    def _group_names(self, classes: Sequence[str] | None) -> list[str]:
        if self.by == "accepted":
            names = ["rejected rows", "accepted rows"]
        elif self.by == "group":
            names = [*(f"group {number}" for number in self.group_ids.tolist()), "other groups"]
        else:
            names = list(classes or (f"class {label}" for label in range(len(self.groups))))
        members: list[list[str]] = [[] for _ in range(len(self.counts))]
        for name, group in zip(names, self.groups.tolist(), strict=True):
            members[group].append(name)
        return [listed(own) for own in members]


class _GroupCoverage(Coverage):
    """Each row's group is that of the threshold which it met."""

    rule: Conformal
    per_row = ("group",)

    def failures(self, prediction: Prediction, labels: Tensor, group: Any = None) -> tuple[Tensor, Tensor]:
        rule, (groups, missed) = self.rule, super().failures(prediction, labels)
        if rule.by == "group" and group is None:
            raise ValueError("the rule has a promise for each group; give each row's, as group=")
        if rule.by in _OF_ROWS:
            group = (
                checks.integers("group", group, len(missed)) if rule.by == "group" else prediction.accepted
            )
            return rule._of_groups(rule.groups, group.to(missed.device), NEVER)[:, 0], missed
        return groups if rule.by is None else on_device_of(rule.groups, labels)[labels], missed

    def _upper_bounds(self, chance: float) -> Array | None:
        if not self._has_proven_bounds():
            return super()._upper_bounds(chance)
        ranks, rest = self.beta
        is_pool = (np.arange(len(ranks)) == len(ranks) - 1) & self.rule._has_pool()
        return beta_bound(ranks, np.where(is_pool | (ranks == 0), 0, rest), chance)

    def _has_proven_bounds(self) -> bool:
        """The Beta law is exact for each threshold, but not for a mix of several."""
        return self.rule.by is None or bool(self.groups)


class _MeanClassCoverage(Coverage):
    rule: Conformal
    _monitor_caveat = "the mean class coverage itself; the miss rate over rows stands in for it"

    @classmethod
    def of(cls, rule: Conformal, text: str, fields: Any) -> Guarantee:
        weights, labels = (
            np.array(rule._importances(rule._calibration()), float),
            rule.sorted_labels[0].numpy(force=True),
        )
        beta = weighted_law(weights[labels] / np.bincount(labels)[labels], rule.alpha)
        guarantee = cls(text, name="mean class coverage", beta=beta, **fields)
        guarantee._class_weights = weights
        return guarantee

    def _usual_rates(self) -> Array:
        return np.array([float((self.rule.sorted_scores[0] < self.rule.threshold).cpu().double().mean())])


def is_by_acceptance(rule: nn.Module) -> bool:
    """Whether the rule comes after a selector."""
    return isinstance(rule, Conformal) and rule.by == "accepted"


def _warn_of_zeros(zeros: Tensor, rows: Tensor, grouped: bool) -> None:
    """For the groups whose threshold is 0: how many of their true classes scored 0, and of how many rows."""
    least = math.ceil(1e4 * float((to_float64(zeros + 1) / (rows + 1)).max())) / 1e4
    where, result = (
        (f" in {len(rows)} groups", "they exclude nothing")
        if grouped
        else ("", "every set holds all classes")
    )
    remedy = (
        f"The smallest alpha that these rows can serve is {least:g}" if least < 1 else "No alpha mends that"
    )
    warn(
        f"the threshold is 0{where}, so {result}: {int(zeros.sum())} of {int(rows.sum())} true classes "
        f"scored 0, as when probabilities are rounded or only the top few are kept. {remedy}; or give "
        "unrounded outputs"
    )


_MAX_COVARIATES = 256


class CovariateConformal(Conformal):
    """Sets {i : score_i − x·coefficients ≥ threshold}, for `covariates=` x, [B] or [B, D], with each row.

    The fraction `tuning` of the rows fits the coefficients, as the α-quantile of the true-class score by
    pinball loss. The other rows set the threshold as `Conformal` does. So its guarantee, over all rows, holds
    however bad the fit is, and a good fit evens out the coverage across x.

    Args:
        score, alpha: as for `Conformal`.
        tuning: the fraction of the rows that fits the coefficients.
        log: use the logarithm of the score, so that x scales the cost and never makes it negative. That
            suits scores that are probabilities, such as `LAC`.
        delta, non_empty, seed: as for `Conformal`.

    Examples:
        >>> probs, labels, age = torch.randn(100, 3).softmax(1), torch.randint(3, (100,)), torch.rand(100)
        >>> rule = ts.CovariateConformal(ts.scores.LAC(), 0.1).calibrate(probs, labels, covariates=age)
        >>> rule(probs[:5], covariates=age[:5]).shape
        torch.Size([5, 3])
    """

    _settings = ("score", "alpha", "log", "delta", "non_empty", "tuning", "seed")
    per_row = ("covariates",)
    coefficients: Tensor

    def __init__(
        self,
        score: nn.Module,
        alpha: float,
        *,
        log: bool = False,
        delta: float | None = None,
        non_empty: bool = False,
        tuning: float = 0.3,
        seed: int = 0,
    ) -> None:
        super().__init__(score, alpha, delta=delta, non_empty=non_empty, tuning=tuning, seed=seed)
        self.log = checks.flag("log", log)
        self.register_buffer("coefficients", unfitted())

    def _learns(self) -> bool:
        return True

    def _checked_value(self, value: Any, rows: Tensor, checker: Checker) -> Tensor:
        x = checks.per_row("covariates", value, rows)[..., None].flatten(1)
        if not 1 <= x.shape[1] <= _MAX_COVARIATES:
            raise ValueError(
                f"covariates must have 1 to {_MAX_COVARIATES} columns, got {x.shape[1]}; project them"
            )
        # In one dtype whatever was given, so that equal covariates give equal bits.
        return to_float64(checks.finite("covariates", x.float(), checker))

    def _store(
        self, facts: SplitFacts, scores: Tensor, labels: Tensor, tuning: Tensor, **per_row: Tensor
    ) -> ConformalFacts:
        x = per_row["covariates"]
        self.coefficients = _quantile_slopes(x[tuning], self._linked(scores[0, tuning]), self.alpha)
        return super()._store(facts, self._residuals(scores.T, x).T, labels, tuning)

    def _sets(self, probs: Tensor, version: int, checker: Checker, **per_row: Tensor) -> Tensor:
        residuals = self._residuals(
            scores_of(self.chosen_score, probs, checker), per_row["covariates"], checker
        )
        return residuals >= on_device_of(self.float32_threshold if version else self.threshold, probs)

    def _p_values(self, scores: Tensor, version: int, **per_row: Tensor) -> Tensor:
        return super()._p_values(self._residuals(scores, per_row["covariates"]), version)

    def _linked(self, scores: Tensor, checker: Checker = AT_ONCE) -> Tensor:
        if self.log and checker.bad_row(lambda: (scores < 0) & scores.isfinite()) is not None:
            raise ValueError(
                f"log=True needs scores that are never negative, got {scores.min():g}; use log=False"
            )
        return to_float64(scores).clamp(min=0).log() if self.log else to_float64(scores)

    def _residuals(self, scores: Tensor, x: Tensor, checker: Checker = AT_ONCE) -> Tensor:
        if x.shape[1] != len(self.coefficients):
            raise ValueError(
                f"got {x.shape[1]} covariates a row, but the calibration had {len(self.coefficients)}; give "
                "the same"
            )
        return self._linked(scores, checker) - row_sum(x * cast_to(self.coefficients, x))[:, None]


def _quantile_slopes(x: Tensor, y: Tensor, level: float) -> Tensor:
    """The slopes [D] of the line, with an intercept, of least pinball loss for `x` [n, D] and `y` [n].

    It is solved exactly, through the dual: maximise y·a over a in [level − 1, level]ⁿ with [1 x]ᵀa = 0.
    """
    from scipy.optimize import linprog  # Slow to import, and seldom needed.

    finite = y[y.isfinite()]
    if not len(finite) or finite.min() == finite.max():
        return x.new_zeros(x.shape[1])
    # Only the side of the line on which a point lies matters, so the extremes can stand in for infinities.
    span = finite.max() - finite.min()
    target = (y.clamp(finite.min(), finite.max()) / span).cpu().numpy()
    spread, center = torch.std_mean(x, 0, correction=0)
    spread = torch.where(spread > 0, spread, torch.inf)
    design = np.column_stack([np.ones(len(x)), ((x - center) / spread).cpu().numpy()])
    result = linprog(
        -target, A_eq=design.T, b_eq=np.zeros(design.shape[1]), bounds=(level - 1, level), method="highs-ipm"
    )
    if not result.success:
        raise ValueError(f"the quantile regression failed: {result.message}; give fewer covariates")
    return -x.new_tensor(result.eqlin.marginals[1:]) * span / spread
