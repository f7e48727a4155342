"""The most specific answer in a class tree that can be certified. docs/methods.md gives the argument."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchsets._core import checks
from torchsets._core.arithmetic import to_float64
from torchsets._core.chunks import in_cache
from torchsets._core.devices import cast_to, on_device_of
from torchsets._core.draws import shuffled
from torchsets._core.errors import NothingAcceptedWarning, warn
from torchsets._parts.fitted import Calibrated, ThresholdFacts
from torchsets._parts.part import digest
from torchsets.results._guarantee import Guarantee, percent, with_confidence
from torchsets.results._prediction import Prediction
from torchsets.rewards import Node
from torchsets.selection import _certificate

PRICES = (*np.geomspace(1e9, 1e3, 60, endpoint=False).tolist(), *np.geomspace(1e3, 0.1, 230).tolist(), 0.0)
"""The prices μ of an error that are tested, from the most cautious down."""
_ENTRIES = 2**21


@dataclass(frozen=True, kw_only=True)
class CoarseFacts(ThresholdFacts):
    """Of the `tested` rows, so many got any of the `answers`, and so many `class_answers`."""

    classes: int
    price: float | None
    tested: int
    answers: int
    class_answers: int


class Coarse(Calibrated[CoarseFacts]):
    """Answer with a class, else with a group of classes, else not at all, at a certified error rate.

    At a price μ for an error, a node u of the tree is worth g(u)·P_u − μ·(1 − P_u) + min(μ·risk, 1), where
    P_u is its probability. The best node below the root is the answer if it is worth more than 0. Calibration
    finds the lowest μ at which both all answers, and those that name one class, pass a test of `risk`.

    In a `SetClassifier`, a row without an answer is not accepted. Called by itself, the rule gives such a row
    the set of all classes.

    Args:
        reward: a `rewards.Node`, with the tree and the worth g of an answer of each size. g must not rise.
        risk: the fraction of the answers that may be wrong.
        delta: the chance that either certificate may fail.
        seed: fixes the few rows that say where the tests start.

    Examples:
        >>> tree = ts.Taxonomy.from_paths(["bird/owl", "bird/crow", "fish/cod", "fish/eel"])
        >>> probs = (4 * torch.randn(3000, 4)).softmax(1)
        >>> rule = ts.Coarse(ts.rewards.Node(tree), risk=0.05).calibrate(probs, probs.multinomial(1))
        >>> tree.nodes(rule([[1.0, 0, 0, 0], [0, 0, 0.5, 0.5], [0.5, 0, 0.5, 0]]))
        [['owl'], ['fish'], ['anything']]
    """

    _settings = ("reward", "risk", "delta", "seed")
    _facts_type = CoarseFacts
    threshold: Tensor  # The price μ, or +inf where nothing is answered.

    def __init__(self, reward: Node, risk: float, *, delta: float = 0.05, seed: int = 0) -> None:
        super().__init__()
        if not isinstance(reward, Node):
            raise TypeError(f"reward must be a rewards.Node, such as rewards.Node(tree); got {reward!r:.80}")
        self.reward = reward
        self.risk = checks.number("risk", risk, 0, 1, "()")
        self.delta = checks.number("delta", delta, 0, 1, "()")
        self.seed = checks.integer("seed", seed, 0)
        # The nodes below the root, the smallest first, since ties go to the more specific answer.
        self._nodes = reward._tree.sizes[:-1].argsort(stable=True)
        self._starts, self._sizes, self._g = (
            x[self._nodes] for x in (reward._tree.starts, reward._tree.sizes, reward._discounts)
        )
        if (self._g.diff() > 0).any() or self._g[0] <= 0:
            raise ValueError("g must be above 0 for one class, and must not rise with the size of a group")
        self.register_buffer("threshold", torch.tensor(math.nan, dtype=torch.float64, device="cpu"))

    def calibrate(self, probs: Any, labels: Any) -> Self:
        """Set the price from probabilities [n, N] and true classes [n], replacing any earlier one."""
        probs = checks.probs(probs).detach()
        checks.some_rows("probs", len(probs))
        return self._calibrate(probs, checks.labels(labels, probs))

    def _calibrate(self, probs: Tensor, labels: Tensor) -> Self:
        """A label of −1 is one that no answer can hold."""
        from scipy.stats import binom  # Slow to import.

        order = shuffled(len(probs), self.seed).to(probs.device)
        pilot, tested = order.tensor_split([_certificate.pilot_rows(len(order))])
        # The part of δ for a fourth start is lost unless most rows get a class, and then it is not needed.
        fractions = _certificate.start_fractions(len(order), self.risk, self.delta, None)[:3, None]
        found = self._totals(probs[pilot], labels[pilot])[2] >= len(pilot) * fractions
        found[:, -1] = True
        totals = self._totals(probs[tested], labels[tested])
        p_values = np.maximum(*(binom.cdf(totals[k + 1], totals[k], self.risk) for k in (0, 2)))
        places = torch.arange(len(PRICES), device="cpu")
        passed = _certificate.last_passed(places, p_values, found.argmax(1).tolist(), self.delta)
        if passed is None:
            needed = _certificate.rows_needed(self.risk, self.delta, None)
            warn(
                f"no answers in the tree can be certified for risk={self.risk} and delta={self.delta} on "
                f"{len(probs)} rows, so nothing will be accepted. Even without an error, it takes {needed} "
                "rows that are answered by one class; give more rows, or raise the risk",
                NothingAcceptedWarning,
            )
        price = None if passed is None else PRICES[int(passed[0])]
        answers, class_answers = (0, 0) if passed is None else totals[[0, 2], int(passed[0])]
        self.threshold = self.threshold.new_tensor(math.inf if price is None else price)
        self._facts = CoarseFacts(
            rows=len(probs),
            digest=digest(self.threshold),
            classes=probs.shape[1],
            price=price,
            tested=len(tested),
            answers=int(answers),
            class_answers=int(class_answers),
        )
        return self

    def forward(self, probs: Any) -> Tensor:
        """The answers, a boolean [B, N], of probabilities [B, N]. A row without one has all classes."""

        def sets(rows: Tensor) -> Tensor:
            mask, answered = self._decide(rows)
            return mask | ~answered[:, None]

        return in_cache(sets, checks.probs(probs).detach())

    def _decide(self, probs: Tensor) -> tuple[Tensor, Tensor]:
        """The best node of each row as a set [B, N], and whether it is worth answering, [B]."""
        price, outside = self._calibration().price, self._outside(probs)
        worth, choice = self._worth(cast_to(self._g, outside), outside.T, price or 0.0).max(1)
        starts, sizes = (on_device_of(x, choice)[choice] for x in (self._starts, self._sizes))
        return self.reward._tree.members(starts, sizes), worth > (math.inf if price is None else 0)

    def _outside(self, probs: Tensor) -> Tensor:
        """1 − P_u for the nodes below the root, as [U − 1, B]."""
        masses = self.reward._tree.masses(to_float64(probs))
        return 1 - masses[on_device_of(self._nodes, probs)] / masses[-1]

    def _worth(self, g: Tensor, outside: Tensor, price: Any) -> Tensor:
        # Without the limit of 1, no price would ask for more than a probability of 1 − risk, which is too
        # little from a model that is too sure.
        allowance = (
            (price * self.risk).clamp(max=1) if isinstance(price, Tensor) else min(price * self.risk, 1)
        )
        return (g + allowance) - (g + price) * outside

    def _outcomes(self, probs: Tensor, labels: Tensor, prices: Any = PRICES) -> Tensor:
        """Five figures [n, 5, G] for each row and each of G prices.

        They are whether it is answered, and wrongly; whether by one class, and wrongly; and what it earns.
        """
        outside = self._outside(probs)
        _, counts = self._sizes.unique_consecutive(return_counts=True)
        firsts = (counts.cumsum(0) - counts).tolist()
        # Among the nodes of one size, the most probable is the best at every price.
        best = [x.min(0) for x in outside.split(counts.tolist())]
        least = torch.stack([x.values for x in best], 1)
        nodes = torch.stack([x.indices + first for x, first in zip(best, firsts, strict=True)], 1)
        g, starts, sizes = (x.to(probs.device) for x in (self._g, self._starts, self._sizes))
        worth, choice = self._worth(
            g[firsts].to(least), least[:, None], least.new_tensor(prices)[:, None]
        ).max(2)
        node, answered = nodes.gather(1, choice), worth > 0
        place = self.reward._tree._places.to(labels.device)[labels].masked_fill(labels < 0, -1)[:, None]
        wrong = answered & ((place < starts[node]) | (place >= starts[node] + sizes[node]))
        is_class = sizes[node] == 1
        flags = answered, wrong, answered & is_class, wrong & is_class
        return torch.stack([*(x.float() for x in flags), g[node].float() * (answered & ~wrong)], 1)

    def _totals(self, probs: Tensor, labels: Tensor, prices: Any = PRICES) -> Any:
        """The sums [5, G] of the `_outcomes`, as an array."""
        size = max(1, _ENTRIES // max(len(prices) * (5 + len(self._sizes.unique())), len(self._sizes)))
        parts = (
            self._outcomes(*own, prices) for own in zip(probs.split(size), labels.split(size), strict=True)
        )
        return np.sum([x.sum(0).cpu().double().numpy() for x in parts], 0)

    def guarantees(self) -> list[Guarantee]:
        """The risk of all answers, and that of the answers that name one class. Both hold at once."""
        facts = self._calibration()
        if facts.price is None:
            return []
        scope = f"{facts.scope}{with_confidence(self.delta)}"
        kinds = [
            ("risk of the accepted", "all answers", facts.answers, False),
            ("risk of the class answers", "the answers that name one class", facts.class_answers, True),
        ]
        return [
            _AnswerRisk(
                f"At most {percent(self.risk)} of {which} are wrong, {scope}.",
                self.risk,
                delta=self.delta,
                name=name,
                rows=rows,
                one_class=one_class,
            )
            for name, which, rows, one_class in kinds
        ]

    def _notes(self) -> list[str]:
        if (facts := self._calibration()).price is None:
            return ["No price of an error met the risk, so nothing is accepted."]
        groups = (facts.answers - facts.class_answers) / facts.tested
        return [
            f"Of the rows, {facts.class_answers / facts.tested:.1%} got a class and {groups:.1%} a group, at "
            f"a price of {facts.price:.3g} for an error. The group answers alone, or a single class, can be "
            "worse."
        ]


@dataclass(eq=False, repr=False, kw_only=True)
class _AnswerRisk(Guarantee):
    """The accepted rows count, or with `one_class` only those whose answer is a single class."""

    one_class: bool

    _is_by_acceptance = True

    def __post_init__(self) -> None:
        self._monitor_words = (
            ("the certified risk of the class answers", "wrong class answers")
            if self.one_class
            else ("the certified risk", "wrong answers")
        )

    def failures(self, prediction: Prediction, labels: Tensor) -> tuple[Tensor, Tensor]:
        groups, missed = super().failures(prediction, labels)
        counts = (
            prediction.accepted & (prediction.mask.sum(1) == 1) if self.one_class else prediction.accepted
        )
        return groups.where(counts, -1), missed
