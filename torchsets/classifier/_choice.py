"""What `auto` compared, and the rows that it used up in doing so."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torchsets._parts.fitted import Facts, Fitted
from torchsets._parts.record import TrainingRecord
from torchsets.classifier._step import Status, Step
from torchsets.data._batch import Batch


@dataclass(frozen=True, kw_only=True)
class ChoiceFacts(Facts):
    """`lines` are for the summary."""

    rows: int
    lines: list[str]


class Choice(Fitted[ChoiceFacts]):
    _facts_type = ChoiceFacts

    def __init__(self) -> None:
        super().__init__()
        self.record = TrainingRecord()


def holds_choice(state: Mapping[str, Any], prefix: str = "") -> bool:
    """Whether that is the state of a classifier from `auto`."""
    return f"{prefix}_choice._extra_state" in state


class ChoiceStep(Step):
    """Keeps the rows that compared the candidates from every threshold."""

    name, active = "choice", False

    def __init__(self, choice: Choice | None) -> None:
        super().__init__(None)
        self.choice, self.record = choice, None if choice is None else choice.record

    def apply(self, batch: Batch) -> None:
        pass

    def status(self, stale: str | None) -> Status:
        facts = None if self.choice is None else self.choice._facts
        return Status() if facts is None else Status(tuple(facts.lines), rows=facts.rows)
