"""`Labeler`: which rows of a pool a person should label, round by round."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsets._core import checks
from torchsets._core.grouping import Array, places
from torchsets.data import Outputs
from torchsets.labelling._answers import as_answers, distinct_names
from torchsets.labelling._forecast import Forecast, Plan
from torchsets.labelling._learner import SHORTLIST, Learner
from torchsets.labelling._promises import BLANK, Certificate, Round, picked_on_average
from torchsets.selection._certificate import rows_needed

_BETS = {
    True: ((0.7, 0.5, 1), (0.4, 0.7, 1), (0.1, 1, 1)),
    False: ((0.9, 0.35, 0.3), (0.75, 0.5, 0.5), (0.55, 0.6, 0.8), (0.35, 0.8, 1), (0.1, 1, 1)),
}
"""With and without two rounds of teaching, for each bet: how likely its last row must be to be certified, the
most that it takes of the labels left, and the best fraction of the forecasts, for which it plans. Early bets
may hope, since a stake that proves too low can be raised."""
_FEWEST_IN_A_ROUND = 5
_TEACHING, _TEACHING_ON_AVERAGE, _PILOT = 0.45, 0.65, 0.12
"""Shares of the budget."""


@dataclass(frozen=True)
class Labelling:
    """The labels of a pool so far. Printing it gives the counts, the promise and any advice.

    Attributes:
        labels: [n], with −1 for a row that has none.
        by_person, by_model: [n], who gave each label.
        shortlist: [n, 3], the likeliest classes of each row, for which nothing is promised. It has −1 while
            the model knows no class, and two columns for two classes.
        promise: what holds for the model's labels, in words.
        advice: what another promise or budget would give, if that is much more; or "".

    Examples:
        >>> pool = ts.Outputs(logits=torch.randn(500, 3))
        >>> int(ts.Labeler(pool, risk=0.05, budget=100).result().by_model.sum())
        0
    """

    labels: Tensor
    by_person: Tensor
    by_model: Tensor
    shortlist: Tensor
    promise: str
    advice: str

    def __str__(self) -> str:
        rows, person, model = len(self.labels), int(self.by_person.sum()), int(self.by_model.sum())
        counts = (
            f"Of {rows} rows, a person labelled {person} and the model {model} ({model / rows:.0%}); "
            f"{rows - person - model} have no label."
        )
        return "\n".join(filter(None, [counts, self.promise, self.advice]))


class Labeler:
    """Asks a person for a few labels, in up to six rounds, and lets the model label as many more as it may.

    The promise is about the rows of this pool that the model labels, with the person's labels as the truth.
    It holds whenever you stop. To go on with more labels, raise the attribute `budget`.

    Args:
        pool: `Outputs` with logits or probabilities, or with features and `classes`. Any labels that it has
            are taken as a person's.
        risk: the fraction of the model's labels that may be wrong.
        budget: the most labels to ask for. Those that you tell unasked do not count.
        delta: the chance that more are wrong. None promises the risk only on average, which labels more.
        seed: fixes which rows are drawn.

    Examples:
        >>> logits = 20 * torch.randn(3000, 5)
        >>> truth = logits.softmax(1).multinomial(1)[:, 0]
        >>> labeler = ts.Labeler(ts.Outputs(logits=logits), risk=0.1, budget=200)
        >>> while len(rows := labeler.ask()):
        ...     labeler.tell(rows, truth[rows])
        >>> int(labeler.result().by_model.sum()) > 1000
        True
    """

    def __init__(
        self, pool: Outputs, *, risk: float, budget: int, delta: float | None = 0.05, seed: int = 0
    ) -> None:
        if not isinstance(pool, Outputs):
            raise TypeError(f"pool must be Outputs, such as ts.Outputs(logits=…); got {type(pool).__name__}")
        if pool.multilabel:
            raise ValueError("the pool is multi-label, and a Labeler gives each row one class")
        self._is_taught = pool.kind == "features"
        names = pool.classes or ([] if self._is_taught else list(map(str, range(pool._values.shape[1]))))
        if len(names) < 2:
            raise ValueError("the pool needs two or more classes to choose from; give classes= (--classes)")
        self._names = distinct_names(names)
        checks.some_rows("the pool", len(pool))
        self.pool, self.risk, self.budget, self.delta, self.seed = pool, risk, budget, delta, seed
        self._learner, self._labels = Learner(pool, len(names)), np.full(len(pool), BLANK)
        self._rounds: list[Round] = []
        self._check_settings()
        if (labels := pool._some_labels if pool.labels is None else pool.labels) is not None:
            self.tell(range(len(pool)), labels)

    def ask(self) -> Tensor:
        """The rows to label next, or none when it is done. A row is asked for until it has an answer."""
        self._check_settings()
        while not len(self._waiting()) and (new := self._next_round()) is not None:
            self._rounds.append(new)
        return torch.from_numpy(self._waiting())

    def tell(self, rows: Any, labels: Any) -> None:
        """Take a person's `labels` for any `rows`, as numbers or names. A later one corrects an earlier.

        −1, None and "" are blanks, and change nothing. "?" says that no class fits, which counts as an error
        of the model.
        """
        rows = checks.integers("rows", rows).cpu().numpy()
        if len(outside := rows[(rows < 0) | (rows >= len(self.pool))]):
            raise ValueError(f"rows must lie in 0..{len(self.pool) - 1}, as ask gives them; got {outside[0]}")
        labels = self._numbers(labels, rows)
        rows, labels, told = rows[labels != BLANK], labels[labels != BLANK], self._labels.copy()
        told[rows] = labels
        if len(twice := rows[told[rows] != labels]):
            raise ValueError(f"row {twice[0]} is given two different labels; keep one")
        self._note(told)

    def result(self) -> Labelling:
        """The labels so far, with the promise that holds for them."""
        self._check_settings()
        labels, by_model = self._labels.clip(min=BLANK), np.zeros(len(self.pool), bool)
        if self.delta is not None:
            rows = (certificate := self._certificate()).rows
            labels[rows], by_model[rows] = certificate.guesses[rows], True
        for sample in self._of("sample") if self.delta is None else ():
            rows = sample.rows[picked := picked_on_average(sample, self._labels)]
            labels[rows], by_model[rows] = sample.guesses[picked], True
        person, model = torch.from_numpy(self._labels >= 0), torch.from_numpy(by_model)
        shortlist, count = torch.from_numpy(self._guesses[0].copy()), int(by_model.sum())
        words = self._promise(count), self._advice(count)
        return Labelling(torch.from_numpy(labels), person, model, shortlist, *words)

    def _note(self, labels: Array) -> None:
        self._labels = labels
        vars(self).pop("_guesses", None)

    def _called(self, row: int) -> str:
        return f"row {row}" + ("" if self.pool.ids is None else f" ({self.pool.ids[row]})")

    def _numbers(self, labels: Any, rows: Array) -> Array:
        cells = labels.tolist() if hasattr(labels, "tolist") else labels
        if np.shape(cells) != rows.shape:
            raise ValueError(f"labels must have one entry for each of the {len(rows)} rows")
        return as_answers(cells, self._names, lambda at: self._called(rows[at]))

    def _check_settings(self) -> None:
        self.risk = checks.number("risk", self.risk, 0, 1, "()")
        self.budget = checks.integer("budget", self.budget, 1)
        self.seed = checks.integer("seed", self.seed, 0)
        self.delta = None if self.delta is None else checks.number("delta", self.delta, 0, 1, "()")
        name, audits = ("risk", self._of("sample")) if self.delta is None else ("delta", self._of("bet"))
        if audits and (was := getattr(audits[0], name)) != getattr(self, name):
            raise ValueError(
                f"the audit was drawn for {name}={was:g}, and a {name} that is chosen after seeing it would "
                f"void the promise; keep {name}={was:g}, or start anew with the labels that you have"
            )

    def _of(self, *kinds: str) -> list[Round]:
        return [x for x in self._rounds if x.kind in kinds]

    def _asked(self, *kinds: str) -> Array:
        """Whether [n] a round of these kinds has asked for each row."""
        asked = np.zeros(len(self.pool), bool)
        for x in self._of(*kinds):
            asked[x.rows[x.asked]] = True
        return asked

    def _waiting(self) -> Array:
        """The rows that this promise still needs an answer for."""
        asked = self._asked("typical", "unsure", "pilot", "bet" if self.delta else "sample")
        return np.flatnonzero(asked & (self._labels == BLANK))

    def _left(self) -> int:
        asked = self._asked("typical", "unsure", "pilot", "bet", "sample")
        return self.budget - int((asked & (self._labels != BLANK)).sum())

    def _certificate(self) -> Certificate:
        return Certificate(self._of("bet"), self._labels, self.risk, self.delta or 1)

    @cached_property
    def _guesses(self) -> tuple[Array, Array]:
        """Each row's best classes, and its log-odds. Only `tell` changes them."""
        if self._is_taught and not (self._labels >= 0).any():
            return np.full((len(self.pool), min(SHORTLIST, len(self._names))), -1), np.zeros(len(self.pool))
        # Audited rows are the surest, and would teach a model with classes of its own nothing but noise.
        lessons = self._labels if self._is_taught else np.where(self._asked("bet"), BLANK, self._labels)
        return self._learner.guesses(lessons, self._certificate().guesses, np.random.default_rng(self.seed))

    def _generator(self, purpose: int) -> np.random.Generator:
        """A labeller that starts from the labels of an earlier one must not draw as that did."""
        return np.random.default_rng([self.seed, purpose, int((self._labels != BLANK).sum())])

    def _ranking(self) -> tuple[Array, Array]:
        """The rows without an answer, the surest first, and their places from 0 to 1.

        A row also stands for those around it that an audit took, so that places do not move as rows leave.
        """
        rows = self._generator(1).permutation(np.flatnonzero(self._labels == BLANK))
        rows, weights = rows[np.argsort(-self._guesses[1][rows], kind="stable")], np.ones(len(self.pool))
        for x in self._of("pilot", "bet"):
            weights[x.rows] /= (1 - x.chances).clip(min=0.1)
        return rows, weights[rows].cumsum() / weights[rows].sum()

    def _forecast(self, ranked: Array, best: float = 1) -> Forecast:
        seen, wrong = [np.zeros(0)], [np.zeros(0, bool)]
        for x in self._of("pilot", "bet", "sample"):
            answered = x.asked & (self._labels[x.rows] != BLANK)
            seen.append(x.places[answered])
            wrong.append((self._labels[x.rows] != x.guesses)[answered])
        return Forecast(ranked, np.concatenate(seen), np.concatenate(wrong), best)

    def _plan(self, labels: int, best: float = 1) -> Plan:
        """The best bet with so many `labels`. One that still waits for answers is planned again."""
        whole = [x for x in self._of("bet") if (self._labels[x.rows[x.asked]] != BLANK).all()]
        certificate = Certificate(whole, self._labels, self.risk, self.delta or 1)
        rows, ranked = self._ranking()
        return self._forecast(ranked, best).best_bet(certificate.stakes[rows], certificate, self.risk, labels)

    def _next_round(self) -> Round | None:
        """Each budget gets the same steps, less what earlier labels have done for them."""
        left, rows = self._left(), int((self._labels == BLANK).sum())
        if left <= 0 or not rows or (self.delta is None and self._of("sample")):
            return None
        sizes = self._sizes(len(self.pool) - rows, left)
        done = [x.kind for x in self._of(*sizes, "bet") if x.budget == self.budget]
        steps = [] if self.delta and "bet" in done else list(sizes.items())
        for kind, size in steps[max((at + 1 for at, x in enumerate(steps) if x[0] in done), default=0) :]:
            # The one sample is not wasted on so few rows that it could label nothing.
            fewest = max(1, 1 / self.risk - 1) if kind == "sample" else 1
            if (count := min(round(size), left, rows)) >= fewest:
                return self._drawn(kind, count)
        return self._bet(done.count("bet"), left) if self.delta else None

    def _sizes(self, labelled: int, left: int) -> dict[str, float]:
        """How many rows the steps before any bet should ask for, in their order."""
        is_certified, total = self.delta is not None, labelled + left
        # A larger audit would take more rows from the model than its precision gives.
        useful = math.sqrt(len(self.pool) / self.risk) * (2 if is_certified else 1)
        teaching = self._is_taught * (_TEACHING if is_certified else _TEACHING_ON_AVERAGE)
        fewest = (4 if is_certified else 2) / self.risk  # An audit takes about so many at the least.
        audit = min(useful, max(self.budget * (1 - teaching), min(0.8 * self.budget, fewest)))
        lesson = min(total - audit, len(self.pool) / 3)
        pilot = min(_PILOT * min(self.budget, useful), audit - fewest) * is_certified
        sizes = {"typical": min(max(lesson / 2, 1) - labelled, 1000), "unsure": lesson - labelled}
        if not self._is_taught:  # A model with classes of its own gains only from many labels.
            sizes, pilot = {}, max(pilot, min(0.7 * (total - max(audit, 150 / self.risk)), lesson) - labelled)
        sizes["pilot"] = pilot - self._asked("pilot", "bet").sum()
        return sizes if is_certified else sizes | {"sample": min(useful, (len(self.pool) - labelled) / 2)}

    def _drawn(self, kind: str, size: int) -> Round:
        (rows, ranked), rng = self._ranking(), self._generator(2 + len(self._rounds))
        if kind == "typical":
            asked = np.isin(rows, self._learner.typical(rows, size, rng))
        elif kind == "unsure":  # Copies have the same odds, and one of them teaches enough.
            odds = self._guesses[1][rows]
            asked = np.isin(rows, rows[np.lexsort([odds, places(odds)])[:size]])
        else:
            asked = rng.permutation(len(rows)) < size
        return self._round(kind, rows, ranked, np.full(len(rows), size / len(rows)), asked)

    def _bet(self, number: int, left: int) -> Round | None:
        """Go down the ranking until the plan or the labels end. Neither depends on a draw further down."""
        if not (bets := _BETS[self._is_taught][number:]):
            return None
        plan, (rows, ranked) = self._plan(left, bets[0][2]), self._ranking()
        if plan.expected < 1.01 * (have := len(self._certificate().rows)) + 1:
            return None
        asked = self._generator(2 + len(self._rounds)).random(len(rows)) < plan.chances
        for likely, share, _ in bets:
            end = int((plan.reach >= likely * plan.reach[min(have, len(rows) - 1)]).sum())
            end = min(end, int(np.searchsorted(asked.cumsum(), math.ceil(share * left))) + 1)
            if asked[:end].sum() >= _FEWEST_IN_A_ROUND:
                break
        return self._round("bet", rows[:end], ranked[:end], plan.chances[:end], asked[:end], plan.stake)

    def _round(
        self, kind: str, rows: Array, ranked: Array, chances: Array, asked: Array, stake: float = 0.0
    ) -> Round:
        guesses = self._guesses[0][rows, 0].clip(min=0)
        return Round(kind, self.budget, self.risk, self.delta, rows, guesses, ranked, chances, asked, stake)

    def _promise(self, count: int) -> str:
        risk = f"at most {100 * self.risk:g}% of the model's {count} labels are wrong"
        if not count:
            return "The model labels nothing until an audit allows it."
        if self.delta is not None:
            return f"With probability {100 * (1 - self.delta):g}%, {risk}."
        text = f"On average over audits, {risk}. A single pool exceeds that up to about half of the time."
        (sample,) = self._of("sample")
        if (self._labels[sample.rows[~sample.asked]] != BLANK).any():
            text += " It no longer holds if the rows that you labelled unasked were picked by this result."
        return text

    def _advice(self, count: int) -> str:
        """Estimates, which come as soon as a pilot has shown how good the model is."""
        left, (rows, ranked), samples = max(0, self._left()), self._ranking(), self._of("sample")
        size = round(min(max(left, 5 / self.risk), math.sqrt(len(self.pool) / self.risk), len(rows) / 2))
        enough = self.budget + max(0, size - left)
        if self.delta is None:
            if samples and samples[0].budget < self.budget:
                return "This promise allows one audit, so a larger budget adds nothing; start anew to use it."
            if samples and not count and len(rows) and not len(self._waiting()):
                return "The audit found too many errors; start anew with more labels or a higher risk."
            is_short = not samples and left + 1 < 1 / self.risk <= size
            return f"Too few labels are left for an audit; raise the budget to {enough}." * is_short
        if not any((self._labels[x.rows[x.asked]] != BLANK).any() for x in self._of("pilot", "bet")):
            least = rows_needed(self.risk, self.delta, None)
            return (
                f"Even without an error, this certificate takes an audit of about {least} labels among "
                f"{3 * least} rows, and {left} labels and {len(rows)} rows are left. --on-average "
                f"(delta=None) takes only {1 / self.risk:.0f} labels."
            ) * (len(rows) > 0 and (left < 1.2 * least or len(rows) < 3 * least))
        if not len(rows):
            return ""
        average = self._forecast(ranked).on_average(self.risk, size)
        if (expected := max(count, self._plan(left).expected)) >= max(len(rows) / 10, average / 2):
            return ""
        larger = max(3 * self.budget, round(15 / self.risk))
        return (
            f"The certificate is likely to reach only about {expected:.0f} rows. By estimate, --on-average "
            f"(delta=None) would label {average:.0f} with a budget of {enough}, and a budget of {larger} "
            f"would certify {self._plan(left + larger - self.budget).expected:.0f}."
        )
