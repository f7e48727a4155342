"""The steps that answer with a node of a tree, send a row to review, and give the rest a shortlist."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from torchsets._core import checks
from torchsets._parts.part import title
from torchsets.assessment._summary import Status
from torchsets.calibration import Conformal
from torchsets.calibration._split import holds_true_class
from torchsets.classifier._set_steps import RuleStep
from torchsets.classifier._step import Step, threshold_status
from torchsets.data._batch import Batch
from torchsets.results._guarantee import AtOneRank, Guarantee, with_confidence
from torchsets.results._prediction import Prediction
from torchsets.rewards import Reward
from torchsets.selection._certificate import rows_needed
from torchsets.selection._coarse import Coarse
from torchsets.selection._losses import Cost
from torchsets.taxonomy._names import Names


class CoarseStep(RuleStep):
    """The rule's step where it is `Coarse`, which also decides which rows are answered."""

    declines = True
    needs = ("probs", "ruled_out", "unknown")

    def __init__(self, rule: Coarse, has_selector: bool) -> None:
        if has_selector:
            raise ValueError(
                "Coarse decides which rows are answered, and leaving out more would void its certificate; "
                "give it the risk, and leave out the selector"
            )
        super().__init__(rule, False)

    def apply(self, batch: Batch) -> None:
        batch.mask, batch.answered = self.rule._decide(batch.probs)
        if batch.allowed is not None:
            batch.answers, batch.mask = batch.mask, batch.mask & batch.allowed

    def fewest_rows(self, batch: Batch) -> int:
        return rows_needed(self.rule.risk, self.rule.delta, None)

    def fit(self, batch: Batch) -> None:
        if batch.unknown is not None:  # Those are never accepted, so they count for nothing.
            batch = batch[(~batch.unknown).nonzero()[:, 0]]
        self.rule._calibrate(batch.probs, batch.labels_if_allowed())


def review_cost_setting(cost: Any, rule: nn.Module) -> float | None:
    """`SetClassifier(review_cost=…)`, checked."""
    if cost is None:
        return None
    if not isinstance(rule, Reward):
        raise TypeError(
            "review_cost compares a review with the cost of an answer, so the rule must be a reward, such as "
            f"rewards.CostMatrix; got {title(rule)}"
        )
    return math.inf if cost == math.inf else checks.number("review_cost", cost, 0)


class ReviewStep(Step):
    """Leaves a row to a person if its set says nothing, or is expected to cost more than a review does."""

    name = "review"
    declines = alters = True

    def __init__(self, reward: Any, cost: float) -> None:
        super().__init__(None)
        self.reward, self.cost, self.price = reward, Cost(reward), cost

    def apply(self, batch: Batch) -> None:
        batch.answered = batch.is_informative()
        if self.price < math.inf:
            values = self.cost.checked_values(batch.probs, batch.values_for(self.reward), batch.checker)
            expected = self.cost.expected(batch.rule_sets(), batch.probs, values)
            batch.answered = batch.answered & (expected <= self.price)

    def settings(self) -> dict[str, Any]:
        return {"review_cost": self.price}

    def status(self) -> Status:
        if self.price == math.inf:
            return Status(("Review: a set that is empty, or holds every class, is no answer.",))
        return Status(
            (f"Review: for a row whose answer is expected to cost more than {self.price:g}.",),
            notes=(
                "That rests on the probabilities. The cost is measured by evaluate, and is not guaranteed.",
            ),
        )


class ShortlistStep(RuleStep):
    """Gives the rows that are not accepted the sets of a conformal rule, which is calibrated on such rows."""

    name = "shortlist"

    def __init__(self, rule: Any, has_rejections: bool) -> None:
        if type(rule) is not Conformal or (rule.by, rule.average) != (None, "micro"):
            raise TypeError(
                "shortlist must be a plain Conformal, such as Conformal(scores.LAC(), 0.1); got "
                f"{title(rule)}"
            )
        if not has_rejections:
            raise ValueError(
                "a shortlist is for the rows that get no answer, and here all get one; add a selector or a "
                "review_cost, or make the conformal sets the rule"
            )
        super().__init__(rule, False)

    def apply(self, batch: Batch) -> None:
        own, answers = batch.mask, batch.rule_sets()
        super().apply(batch)
        accepted = batch.accepted[:, None]  # ONNX Runtime has no `where` for booleans.
        batch.mask, batch.answers = (own & accepted) | (batch.mask & ~accepted), answers

    def fewest_rows(self, batch: Batch) -> int:
        return 2 * super().fewest_rows(batch)  # Only the rejected ones count.

    def fit(self, batch: Batch) -> None:
        super().fit(batch[(~batch.accepted).nonzero()[:, 0]])

    def settings(self) -> dict[str, Any]:
        return {self.name: self.description}

    def status(self) -> Status:
        return threshold_status(f"Shortlist: {title(self.rule)}.", self.rule)

    def guarantees(self, classes: Names | None) -> list[Guarantee]:
        rule, facts = self.rule, self.rule._calibration()
        scope = f"{facts.scope}{with_confidence(rule.delta)}"
        text = f"Among the rows that get no answer, {holds_true_class(rule.alpha)}, {scope}."
        name = "coverage of the rejected"
        return [_ShortlistCoverage(text, rule.alpha, delta=rule.delta, name=name, rows=facts.rows)]


@dataclass(eq=False, repr=False)
class _ShortlistCoverage(AtOneRank):
    _style, _is_by_acceptance = "coverage", True
    _monitor_words = "the coverage of the shortlists", "misses among the shortlists"

    def failures(self, prediction: Prediction, labels: Tensor) -> tuple[Tensor, Tensor]:
        groups, missed = super().failures(prediction, labels)
        return groups.where(~prediction.accepted, -1), missed
