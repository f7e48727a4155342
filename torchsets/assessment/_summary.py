"""What was fitted and promised, in figures and in plain words."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from torch import Tensor

from torchsets._core import markup
from torchsets._core.errors import WORDS, Trust
from torchsets.data._origin import Origin
from torchsets.results._guarantee import Guarantee


@dataclass(frozen=True)
class Status:
    """One step's part of the summary.

    Attributes:
        lines: what it is, and what it has learned.
        notes: sentences that follow its guarantees.
        headline: a line that goes before those of all steps.
        rows: how many it was fitted on.
        guarantees, stale: the classifier adds the step's guarantees, and why they are void if they are.
    """

    lines: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    headline: str | None = None
    rows: int | None = None
    loss: str | None = None
    head_kept: bool | None = None
    temperature: float | None = None
    guarantees: Sequence[Guarantee] = ()
    stale: str | None = None

    def promised(self) -> list[Guarantee]:
        return [] if self.stale else [x for x in self.guarantees if x._is_promised]

    def text(self) -> list[str]:
        if self.stale:
            return [self.lines[0], f"  Out of date, so nothing is promised: {self.stale}."]
        promises = (f"{'Guarantee' if x.delta is None else 'Certified'}: {x.text}" for x in self.promised())
        return [*self.lines, *(f"  {line}" for line in (*promises, *self.notes))]


@dataclass(frozen=True, repr=False)
class Summary:
    """The state of a `SetClassifier`. Printing it gives `text`.

    Attributes:
        rows: how many rows each part, such as "stage", "rule" or "selector", was fitted on, if it was.
        loss: in words.
        coverage: the guaranteed coverage, or None if there is no guarantee.
        risk: the certified bound on the accepted rows' expected loss, or None if there is none. With one
            for each group, it is the largest.
        head_kept: whether a trained head beat the plug-in risk, or None if none was trained.
        temperature: the one in use, or None until it is fitted.
        mean_class_coverage: what average="macro" guarantees, in place of `coverage`.
        copies: how many rows were left out of the last calibration, as copies of others.
        trust: the checks that the user has overruled.

    Examples:
        >>> rows = ts.Outputs(logits=[[2.0, 0.0], [0.0, 1.0], [0.5, 0.0]], labels=[0, 1, 1])
        >>> summary = ts.SetClassifier(None, ts.Conformal(ts.scores.LAC(), 0.25)).calibrate(rows).summary
        >>> summary.rows, summary.coverage
        ({'rule': 3}, 0.75)
    """

    rows: dict[str, int]
    loss: str
    coverage: float | None
    risk: float | None
    head_kept: bool | None
    temperature: float | None
    text: str
    mean_class_coverage: float | None = None
    copies: int = 0
    trust: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        """A line of the table for each part, with the lines that are indented under it."""
        parts = [part.partition(": ") for part in re.split(r"\n(?! )", self.text)]
        notes = [heading + colon + rest for heading, colon, rest in parts if not colon or len(heading) > 20]
        table = [{"part": name, "state": rest} for name, colon, rest in parts if colon and len(name) <= 20]
        return markup.as_html(*notes, table)


@dataclass(frozen=True, repr=False)
class Figures(Mapping[str, Any]):
    """A dataclass that is a mapping of its fields, but for `summary` and private ones."""

    def __iter__(self) -> Iterator[str]:
        return (field.name for field in fields(self) if field.name != "summary" and field.name[0] != "_")

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __getitem__(self, name: str) -> Any:
        return {key: getattr(self, key) for key in self}[name]

    def _table(self) -> markup.Table:
        """Of the figures that are numbers."""
        numbers = {name: x for name, x in self.items() if isinstance(x, int | float)}
        return [{"figure": name, "value": markup.figure(x)} for name, x in numbers.items()]


def summarize(
    statuses: Mapping[str, Status],
    copies: int,
    trust: Trust,
    held: Mapping[str, list[Tensor]],
    origin: Origin | None = None,
) -> Summary:
    """From the status of each step, and the rows that it has `held` on to, by its name."""
    figures: dict[str, Any] = {
        name: next((x for status in statuses.values() if (x := getattr(status, name)) is not None), None)
        for name in ("loss", "head_kept", "temperature")
    }
    limits = {x.name: x.limit for status in statuses.values() for x in status.promised()}
    figures["risk"] = limits.get("risk of the accepted")
    for name in ("coverage", "mean class coverage"):
        figures[name.replace(" ", "_")] = 1 - limits[name] if name in limits else None
    lines = [status.headline for status in statuses.values() if status.headline]
    lines += [line for status in statuses.values() for line in status.text()]
    lines += origin.notes() if origin else []
    if copies:
        lines.append(f"Copies: {copies} of the rows repeated another. Each row counts once.")
    if any(held.values()):
        each = [
            f"the {name} keeps {len(x)} rows of {x.shape[1]} numbers" for name in held for x in held[name]
        ]
        size = sum(x.nbytes for tensors in held.values() for x in tensors) / 1e6
        lines.append(
            "Data: this classifier, and any file of it, holds data from the held-out rows: "
            f"{'; '.join(each)} ({size:.2g} MB). They come from those rows' features or logits, so share it "
            "as you would those."
        )
    lines += [f"Trusted: {word}. You vouch that {WORDS[word]}; that is not checked." for word in trust]
    rows = {name: status.rows for name, status in statuses.items() if status.rows and not status.stale}
    return Summary(rows=rows, text=markup.lines(lines), copies=copies, trust=trust, **figures)
