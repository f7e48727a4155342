"""Answers in the user's terms: their names, their cost or reward, and their level in a tree."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torchsets._core import intervals
from torchsets._core.arithmetic import at_labels, top_class
from torchsets._core.checks import AT_ONCE
from torchsets._core.chunks import by_class_rows
from torchsets._core.grouping import Weighting
from torchsets.data._batch import Batch
from torchsets.results._prediction import Prediction
from torchsets.rewards import CostMatrix, Node, Reward, TopK
from torchsets.selection import Coarse
from torchsets.selection._losses import AnswerError, Cost, Loss
from torchsets.taxonomy._names import taxonomies_in
from torchsets.taxonomy._taxonomy import Taxonomy

_CONFUSIONS = 10


@dataclass(frozen=True)
class Answers:
    """How to read the predictions of a classifier with this `rule`, `taxonomy`, `review_cost` and `loss`.

    Attributes:
        declines: whether it may leave an ordinary row without an answer.
        by_top_class: whether a selector vouches for one class, whatever else the set holds.
    """

    rule: nn.Module
    taxonomy: Taxonomy | None
    review_cost: float | None
    loss: Loss
    declines: bool
    by_top_class: bool
    multilabel: bool

    @property
    def reward(self) -> Reward | None:
        """The one whose best sets are the answers, if there is one."""
        rule = self.rule.reward if isinstance(self.rule, Coarse) else self.rule
        return rule if isinstance(rule, Reward) else None

    @property
    def tree(self) -> Taxonomy | None:
        return next(iter(taxonomies_in(self.rule).values()), self.taxonomy)

    @property
    def exist(self) -> bool:
        """Whether it answers at all. Conformal sets without a selector are only shortlists."""
        return not self.multilabel and (self.declines or self.reward is not None)

    @property
    def are_nodes(self) -> bool:
        """Whether each answer is a class or one group of the tree."""
        return isinstance(self.reward, Node)

    @property
    def price(self) -> float | None:
        """What a review costs, if that is known."""
        return None if self.review_cost == math.inf else self.review_cost

    def names(self, prediction: Prediction) -> list[str | int | None]:
        if not self.exist:
            raise ValueError(
                "this classifier gives sets, and vouches for no one answer; use prediction.sets(), or fit "
                "with a risk or a reward"
            )
        mask, probs, tree = prediction.mask.cpu(), prediction.probs.cpu(), self.tree
        if self.by_top_class:
            is_first_of_set = isinstance(self.loss, AnswerError)
            mask = top_class(probs.masked_fill(~mask & mask.any(1, keepdim=True) & is_first_of_set, -1))
        sizes = mask.sum(1)
        names: Any = prediction.classes or range(mask.shape[1])
        names = names if tree is None or tree._given_names is None else tree._distinct_names
        found: list[str | int | None] = [names[label] for label in mask.byte().argmax(1).tolist()]
        rows = (sizes > 1).nonzero()[:, 0]
        if tree is None:
            parts = [[str(names[x]) for x in own] for own in prediction[rows].sets()]
        elif self.are_nodes:  # Classes that are not allowed may be missing from the node.
            parts = [[tree._node_names[node]] for node in tree._tree.above(mask[rows]).tolist()]
        else:
            parts = tree.nodes(mask[rows], probs[rows])
        for row, own in zip(rows.tolist(), parts, strict=True):
            found[row] = " or ".join(own)
        answered = prediction.accepted.cpu() & (sizes > 0) & (sizes < mask.shape[1])
        return [x if flag else None for x, flag in zip(found, answered.tolist(), strict=True)]

    def answered(self, rows: Batch) -> Tensor:
        """[n]. Where nothing else says which rows get an answer, those whose set has one class do."""
        if self.multilabel or self.by_top_class:
            return rows.accepted
        return rows.accepted & (rows.is_informative() if self.exist else rows.mask.sum(1) == 1)

    def costs(self, rows: Batch, sets: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The observed and the expected cost [n] of each row's `sets`, by default the rule's own."""
        assert self.reward is not None
        cost, values = Cost(self.reward), self._values(rows)

        def both(mask: Tensor, probs: Tensor, labels: Tensor, **values: Tensor) -> Tensor:
            observed = cost.observed(mask, probs, labels, values)
            return torch.stack([observed, cost.expected(mask, probs, values).to(observed)], 1)

        found = by_class_rows(
            both, _own_sets(rows) if sets is None else sets, rows.probs, rows.true_labels, **values
        )
        return found[:, 0], found[:, 1]

    def earned(self, rows: Batch) -> Tensor | None:
        """Each row's cost [n] if the figures are `in_costs`, and else its reward. None if that is unknown."""
        assert self.reward is not None
        if not self.in_costs:
            return self.reward.reward(_own_sets(rows), rows.true_labels, **self._values(rows)).where(
                rows.accepted, 0
            )
        if self.price is None and not rows.accepted.all():
            return None
        return self.costs(rows)[0].where(rows.accepted, self.price or 0)

    @property
    def in_costs(self) -> bool:
        return isinstance(self.reward, CostMatrix) or self.price is not None

    def figures(self, rows: Batch, weighting: Weighting) -> dict[str, Any]:
        """The fields of `Evaluation` that are about answers, from labelled rows after all steps."""
        reward, found = self.reward, dict[str, Any]()
        if reward is None or (type(reward) is TopK and not self.in_costs):
            return found
        word = "cost" if self.in_costs else "reward"
        if (each := self.earned(rows)) is not None and each.isfinite().all():
            low = min(0.0, float(each.min()))  # The interval of a mean is cut off at 0.
            interval = intervals.of_mean(each - low, weighting.weights)
            found[f"mean_{word}"] = weighting.mean(each)
            found[f"mean_{word}_interval"] = interval and [end + low for end in interval]
        if rows.model_top is not None:  # A log does not have it.
            top = nn.functional.one_hot(rows.model_top, rows.class_count).bool()
            plain = (
                self.costs(rows, top)[0]
                if self.in_costs
                else reward.reward(top, rows.true_labels, **self._values(rows))
            )
            found[f"top_class_{word}"] = weighting.mean(plain) if plain.isfinite().all() else None
            found["top_class_error"] = weighting.mean(rows.model_top != rows.true_labels)
        found["review_cost"] = self.price
        if isinstance(reward, CostMatrix):
            found["costliest_confusions"] = self._confusions(rows, weighting)
        elif (tree := self.tree) is not None and not self.by_top_class:
            found["levels"] = self._levels(tree, rows, weighting)
        return found

    def _values(self, rows: Batch) -> Any:
        assert self.reward is not None
        return self.reward._checked_values(rows.probs, rows.values_for(self.reward), AT_ONCE)

    def _confusions(self, rows: Batch, weighting: Weighting) -> list[dict[str, Any]]:
        labels, answers = rows.true_labels.cpu(), rows.mask.byte().argmax(1).cpu()
        own = rows.accepted.cpu() & (answers != labels)
        shares = (self.costs(rows)[0].cpu() * weighting.weights / weighting.weights.sum())[own]
        pairs, pair_of_row, counts = (labels * rows.class_count + answers)[own].unique(
            return_inverse=True, return_counts=True
        )
        totals, names = pair_of_row.bincount(shares), rows.names or range(rows.class_count)
        return [
            {
                "true": names[int(pairs[pair]) // rows.class_count],
                "answer": names[int(pairs[pair]) % rows.class_count],
                "rows": int(counts[pair]),
                "cost": float(totals[pair]),
            }
            for pair in totals.argsort(descending=True, stable=True)[:_CONFUSIONS].tolist()
            if totals[pair] > 0
        ]

    def _levels(self, taxonomy: Taxonomy, rows: Batch, weighting: Weighting) -> list[dict[str, Any]]:
        tree, mask, answered = taxonomy._tree, rows.mask.cpu(), self.answered(rows).cpu()
        nodes, sizes = by_class_rows(tree.above, mask), mask.sum(1)
        depths = torch.tensor([depth for _, depth in tree.origins], device="cpu")[nodes]
        is_node = (tree.sizes[nodes] == sizes) | self.are_nodes
        kinds = {"class": sizes == 1}
        for depth in depths[answered & is_node & (sizes > 1)].unique().flip(0).tolist():
            name = "group" if taxonomy.depth == 2 else f"group at depth {depth}"
            kinds[name] = is_node & (sizes > 1) & (depths == depth)
        kinds["other set"] = ~is_node & (sizes > 1)
        wrong = ~at_labels(mask, rows.true_labels.cpu())
        return [
            {
                "level": name,
                "rows": int(own.sum()),
                "share": weighting.mean(own),
                "wrong": int((own & wrong).sum()),
                "risk": weighting.mean(wrong, own),
                "mean_size": weighting.mean(sizes, own),
            }
            for name, kind in kinds.items()
            if (own := kind & answered).any()
        ]


def _own_sets(rows: Batch) -> Tensor:
    """The sets that the reward judges. A true class that `allowed` has cleared from one is no hit."""
    if rows.ruled_out is None:
        return rows.rule_sets()
    return torch.where((rows.ruled_out & rows.accepted)[:, None], rows.mask, rows.rule_sets())


def in_words(figures: Any) -> list[str]:
    """Sentences on the cost or reward in an `Evaluation`."""
    found = []
    for word, verb in ("cost", "costs"), ("reward", "earns"):
        mean, interval, top = (
            figures[x] for x in (f"mean_{word}", f"mean_{word}_interval", f"top_class_{word}")
        )
        if mean is not None:
            ends = " (95% interval: {:.3f} to {:.3f})".format(*interval) if interval else ""
            unanswered = ", and one without an answer counts as 0" * (
                word == "reward" and figures.accept_rate < 1
            )
            found.append(f"A row {verb} {mean:.3f} on average{ends}{unanswered}.")
        elif top is not None and word == "cost":
            found.append(
                "The rows without an answer have no price; for the cost of a row, fit with a review cost."
            )
        if top is not None:
            error = f"is wrong {figures.top_class_error:.0%} of the time"
            found.append(f"Always taking the model's top class {error}, and {verb} {top:.3f}.")
    return found + [f"Reviewing every row costs {figures.review_cost or 0:g}."] * (
        figures.review_cost is not None
    )
