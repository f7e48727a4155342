"""What a user gets from a predictor, in plain words: so many answers, so many wrong, and what of the rest."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from torchsets._core.grouping import Weighting
from torchsets.assessment._answers import Answers
from torchsets.data._batch import Batch
from torchsets.metrics._measures import covered

_NOT_GUARANTEED = ". No guarantee covers that rate"


@dataclass(frozen=True)
class Part:
    """A `fraction` of the rows, and what becomes of them. The page has a colour for each `kind`."""

    kind: str
    fraction: float
    words: str


class Outcome:
    """The rows by what becomes of them. A rate that none of the `promised` names covers says so.

    Attributes:
        answered: [n].
        wrong: [n], whether a row's answer would be; None without labels.
        error_rate: among the answered rows, or None if that cannot be measured.
        answer_size: the mean size of the answers, or None if each is one class.
        shortlist: the mean size of the other rows' sets, or None if they are no shortlists.
    """

    def __init__(
        self, rows: Batch, weighting: Weighting, answers: Answers, promised: Collection[str]
    ) -> None:
        self._mean, sizes = weighting.mean, rows.mask.sum(1)
        self.answered, self.parts = answers.answered(rows), list[Part]()
        self.answer_rate = self._mean(self.answered)
        missed = None if rows.labels is None else covered(rows.mask, rows.labels) == 0
        self.wrong = rows.losses > 0 if missed is not None and answers.by_top_class else missed
        self.error_rate = self.answer_size = self.shortlist = None

        answer, failure = "are answered automatically", "are wrong"
        if not (answers.exist or answers.multilabel):
            answer = "get a set of one class"
        elif not answers.by_top_class and (sizes[self.answered] != 1).any():
            self.answer_size = self._mean(sizes, self.answered)
            if answers.are_nodes:
                single = self._mean(self.answered & (sizes == 1))
                answer += (
                    f": {of_100(single)} with a class, and {of_100(self.answer_rate - single)} with a group"
                )
            else:
                kind = "labels" if answers.multilabel else "classes"
                answer += f", with {self.answer_size:.1f} {kind} on average"
                failure = "lack a true label" if answers.multilabel else "lack the true class"
        self.parts.append(Part("answered", self.answer_rate, answer))
        if self.wrong is not None and self.answered.any():
            self.error_rate = self._mean(self.wrong, self.answered)
            words = f"of those {failure}, which is {self.error_rate:.1%} of the answers"
            is_certified = "risk of the accepted" in promised and answers.loss.failure is not None
            is_covered = (is_certified and self.answered.equal(rows.accepted)) or (
                "coverage" in promised and answers.multilabel and self.answer_rate == 1
            )
            words += _NOT_GUARANTEED * (not is_covered)
            self.parts.append(Part("wrong", self.error_rate * self.answer_rate, words))

        flagged = torch.zeros_like(self.answered) if rows.unknown is None else rows.unknown
        rest = ~self.answered & ~flagged
        has_own_lists = not {"coverage of each side", "coverage of the rejected"}.isdisjoint(promised)
        # The set that a reward or a tree would have answered with is no shortlist.
        if (sizes[rest] > 1).any() and (has_own_lists or answers.reward is None):
            listed = rest if has_own_lists else rest & (sizes > 0)
            self.shortlist = self._mean(sizes, listed)
            words = f"get a shortlist, of {self.shortlist:.1f} classes on average"
            if missed is not None:
                words += f". It holds the truth {self._mean(~missed, listed):.0%} of the time"
                words += _NOT_GUARANTEED * (not has_own_lists)
            self._add("shortlist", listed, words)
            rest = rest & ~listed
        self._add("rest", rest, "get no answer, and are left to a person")
        self._add("rest", flagged, "are flagged as unlike the held-out ones")

    def as_text(self, noun: str) -> str:
        lines = (f"  {of_100(part.fraction)} {part.words}." for part in self.parts)
        return "\n".join([f"Of 100 {noun} like these:", *lines])

    def _add(self, kind: str, rows: Tensor, words: str) -> None:
        if rows.any():
            self.parts.append(Part(kind, self._mean(rows), words))


def of_100(fraction: float) -> str:
    """Never 0 or 100 for a fraction that is not."""
    count = 100 * fraction
    nearest_end = min(count, 100 - count)
    if nearest_end < 1e-9 or nearest_end >= 10:
        return f"{count:.0f}"
    return f"{count:.1f}" if nearest_end >= 0.05 else "under 0.1" if count < 1 else "over 99.9"
