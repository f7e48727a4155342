"""Split conformal prediction with the exact finite-sample rank, overall or within groups."""

import math
import warnings
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torchsets import _checks
from torchsets._arithmetic import widest
from torchsets._devices import beside
from torchsets._ranking import count_up_to
from torchsets._watch import bad_row
from torchsets.calibration import _groups, _ranks
from torchsets.calibration._rule import at_least
from torchsets.calibration._split import SplitConformal
from torchsets.taxonomy import Taxonomy


class Conformal(SplitConformal):
    """Sets {i : score_i ≥ threshold} that hold the true class with probability at least 1 − `alpha`.

    From n calibration rows, the threshold is the j-th smallest true-class score, j = floor(α·(n+1)).
    The probability is over the calibration rows and the new row together, which must be exchangeable and
    unseen by the model. It is 1 − j/(n+1) exactly where scores have no ties.

    Args:
        score: one of `torchsets.scores`, or `Tuned`.
        delta: makes coverage at least 1 − α for all but a share δ of calibrations, and not only on average.
        by: gives the guarantee within each group: "class"; "cluster", for classes with similar scores; the
            blocks of a taxonomy; a group id for each class; or "group", for an integer `group=` with each
            row.
        non_empty: add the best-scoring class to an empty set.
        min_rows: groups with fewer rows share one threshold and one guarantee. For clusters it counts a
            class's tuning rows, and the default is what α needs.
        clusters: the most clusters to form. The default is one for every 20/α rows, and from 2 to 10.
        tuning: the share of the rows that chooses a `Tuned` score and the clusters, and sets no threshold.
        seed: fixes that share, and the row of each unit.

    Attributes:
        threshold: a scalar, or [N] with `by`. With by="group" it has an entry for each id in `group_ids`,
            and a last one for any other id.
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
    )
    threshold: Tensor
    float32_threshold: Tensor
    sorted_scores: Tensor  # [V, rows], group after group, and rising within each.
    counts: Tensor  # [G], the rows of each group.
    groups: Tensor  # The group behind each entry of `threshold`, in its shape.
    group_ids: Tensor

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
    ) -> None:
        super().__init__(score, alpha, non_empty, tuning, seed)
        self.delta = None if delta is None else _checks.number("delta", delta, 0, 1, "()")
        self.by = _groups.checked(by)
        self.min_rows = None if min_rows is None else _checks.integer("min_rows", min_rows, 1)
        self.clusters = None if clusters is None else _checks.integer("clusters", clusters, 1)
        if min_rows is not None and by is None:
            raise ValueError("min_rows pools small groups, so it needs by=, such as by='class'")
        if clusters is not None and self.by != "cluster":
            raise ValueError("clusters is the number of clusters, so it needs by='cluster'")
        if min_rows is not None and delta is not None and self.by != "cluster":
            raise ValueError(
                "delta cannot be promised for the pool that min_rows forms, which depends on the same rows; "
                "use by='cluster', or fix the groups beforehand with an id for each class"
            )
        if self.by == "group":
            self.per_row = ("group",)
        self.register_buffer("threshold", torch.tensor(math.nan))
        for name in ("float32_threshold", "sorted_scores", "counts", "groups", "group_ids"):
            self.register_buffer(name, torch.empty(0))

    def _learns(self) -> bool:
        return super()._learns() or self.by == "cluster"

    def _checked_value(self, value: Any, like: Tensor) -> Tensor:
        return _checks.integers("group", value, like.shape[0]).to(like.device)

    def _store(self, scores: Tensor, labels: Tensor, tuning: Tensor, **per_row: Tensor) -> None:
        if self.by is None:
            groups, group_of_row = labels.new_zeros(()), torch.zeros_like(labels[~tuning])
        elif self.by == "group":
            self.group_ids, group_of_row = per_row["group"][~tuning].unique(return_inverse=True)
            groups = torch.arange(len(self.group_ids) + 1, device=labels.device)
        else:
            groups = self._groups_of_classes(scores[0, tuning], labels[tuning]).to(labels.device)
            group_of_row = groups[labels[~tuning]]
        scores, count = scores[:, ~tuning], int(groups.max()) + 1
        if self.min_rows is not None and self.by != "cluster":
            rows, group_of_row, renumbered = _groups.pooled(group_of_row, count, self.min_rows)
            scores, groups, count = scores[:, rows], renumbered[groups], count + 1
        ranked, order = scores.sort(dim=1)
        self.sorted_scores = ranked.gather(1, group_of_row[order].argsort(dim=1, stable=True))
        self.groups, self.counts = groups, group_of_row.bincount(minlength=count)

    def _groups_of_classes(self, scores: Tensor, labels: Tensor) -> Tensor:
        if self.by != "cluster":
            return _groups.of_classes(self.by, self._facts["classes"])
        clusters = self.clusters or min(10, max(2, int(self._facts["rows"] * self.alpha / 20)))
        min_rows = self.min_rows or _ranks.rows_needed(self.alpha)
        return _groups.clustered(scores, labels, self._facts["classes"], self.alpha, clusters, min_rows)

    def _set_thresholds(self) -> None:
        sizes, size_of_group = self.counts.unique(return_inverse=True)
        ranks = sizes.new_tensor([_ranks.rank(size, self.alpha, self.delta) for size in sizes.tolist()])[
            size_of_group
        ]
        places = torch.where(ranks > 0, self.counts.cumsum(0) - self.counts + ranks, 0)
        thresholds = F.pad(self.sorted_scores, (1, 0), value=-math.inf)[:, places][:, self.groups]
        self.threshold, self.float32_threshold = thresholds[0].clone(), thresholds[-1].clone()
        self._note_threshold()
        self._facts["too_few"] = self._too_few((ranks == 0)[self.groups])
        if self._facts["too_few"]:
            warnings.warn(self._facts["too_few"], stacklevel=5)

    def _too_few(self, short: Tensor) -> str | None:
        """A warning about the entries of `threshold` that are `short` of rows."""
        if self.by is None:
            return _ranks.too_few(self._facts["rows"], self.alpha, self.delta) if short else None
        names = (self.group_ids[short[:-1]] if self.by == "group" else short.nonzero()[:, 0]).tolist()
        if not names:
            return None
        listed = ", ".join(map(str, names[:20])) + (f" and {len(names) - 20} more" if len(names) > 20 else "")
        found = f"the groups {listed} have fewer, so their sets hold all classes"
        if self.by != "group":
            found = f"the classes {listed} have fewer, so they are in every set"
        return (
            f"{_ranks.needs(self.alpha, self.delta)} in each group, and {found}. Give more rows, pool small "
            'groups with min_rows, or use by="cluster"'
        )

    def _sets(self, probs: Tensor, version: int, **per_row: Tensor) -> Tensor:
        if self.by is not None or self.non_empty or per_row:
            return super()._sets(probs, version, **per_row)
        return at_least(self.chosen_score, probs, self.float32_threshold if version else self.threshold)

    def _keeps(self, scores: Tensor, version: int, **per_row: Tensor) -> Tensor:
        return scores >= self._for_rows(
            self.float32_threshold if version else self.threshold, scores, per_row
        )

    def _p_values(self, scores: Tensor, version: int, **per_row: Tensor) -> Tensor:
        kept, counts = self.sorted_scores[version].to(scores), self.counts.to(scores.device)
        ranked, groups = kept.sort().values, self._for_rows(self.groups, scores, per_row)

        def keys(groups: Tensor, scores: Tensor) -> Tensor:
            """Integers that order by group and then by score, so that one search serves every group."""
            return groups * (len(kept) + 1) + count_up_to(ranked, scores)

        reached = torch.searchsorted(
            keys(torch.repeat_interleave(counts), kept), keys(groups, scores), right=True
        )
        return widest(1 + reached - (counts.cumsum(0) - counts)[groups]) / (counts[groups] + 1)

    def _for_rows(self, entries: Tensor, like: Tensor, per_row: dict[str, Tensor]) -> Tensor:
        """`entries`, in the shape of `threshold`, made to broadcast against `like` [B, N]."""
        entries = beside(entries, like)
        if self.by != "group":
            return entries
        ids, group = beside(self.group_ids, like), per_row["group"]
        place = (count_up_to(ids, group) - 1).clamp(min=0)
        known = ids[place] == group
        if (row := bad_row(lambda: ~known & beside(self.threshold, like)[-1].isneginf())) is not None:
            warnings.warn(
                f"the group {int(group[row])} had no calibration rows, so its sets hold all classes; "
                "calibrate with rows of it, or pool small groups with min_rows",
                stacklevel=2,
            )
        return entries[torch.where(known, place, len(ids))][:, None]

    def _promise(self) -> list[str]:
        scope = ""
        if self.by is not None:
            group = (
                self.by if isinstance(self.by, str) else "block" if isinstance(self.by, Taxonomy) else "group"
            )
            scope = f", within each {group}"
        confidence = "" if self.delta is None else f"with {100 * (1 - self.delta):.10g}% confidence, "
        lines = [f"Guarantee{scope}: {confidence}for a new row like those, {self._holds()}."]
        if self.min_rows is not None and self.by != "cluster":
            lines.append(
                f"Those with fewer than {self.min_rows} rows have that guarantee together, and not each."
            )
        if self._facts["too_few"]:
            lines.append(f"There were too few rows: {self._facts['too_few']}.")
        return lines + self._tuning_in_words()
