"""The contract of one link in the classifier's chain."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import nn

from torchsets._core.grouping import Weighting
from torchsets._parts.fingerprints import Watch, threshold_digest
from torchsets._parts.fitted import Calibrated
from torchsets._parts.part import abridged, describe, digest
from torchsets._parts.record import TrainingRecord
from torchsets.assessment._verdict import Claim
from torchsets.data._batch import Batch
from torchsets.data._model import layer_names
from torchsets.data._source import Source


@dataclass(frozen=True)
class Fingerprint:
    """All that decides what some steps make of a row, as JSON.

    Attributes:
        settings: by name. One that is absent counts as None.
        state: digests of what was learned, under keys such as "head.weights". One that is absent is unknown.
    """

    settings: dict[str, Any]
    state: dict[str, str]


@dataclass(frozen=True)
class Status:
    """A step's part of the summary: its `lines`, how many `rows` it was fitted on, and its figures.

    A `headline` goes before the lines of all steps.
    """

    lines: tuple[str, ...] = ()
    headline: str | None = None
    rows: int | None = None
    loss: str | None = None
    coverage: float | None = None
    mean_class_coverage: float | None = None
    risk: float | None = None
    head_kept: bool | None = None
    temperature: float | None = None


class Step(ABC):
    """One link: an adapter around a module, which stays a submodule of the classifier and not of the step.

    A subclass defines `name` and `apply`. If it learns, it also defines `takes_rows`, `needs` and `fit`.

    Attributes:
        module: what is watched for changes.
        active: False if `apply` would do nothing.
        alters: whether a threshold after it can only be set on what this step gives, and so by the
            classifier.
        promises: whether it has a target for coverage, risk or flags, which the verdict tests.
        threshold: the module, if it has a threshold whose facts can hold a fingerprint.
        record: where a step that is trained keeps which rows it saw. Without one, `calibrate` fits the step
            too.
    """

    name: str
    split_weight: ClassVar[float] = 0
    """Its default in `SetClassifier(split=…)`; 0 if it never takes rows."""
    trust_word: ClassVar[str | None] = None
    """The word by which a user may vouch that a change of its state is harmless."""

    needs: tuple[str, ...] = ()
    """The columns that `fit` reads, besides the labels, the units and the values per row."""
    needs_labels = True
    streams = False
    """Whether those are so small that a loader's outputs need not be kept."""
    active = True
    alters = False
    promises = False
    threshold: Calibrated[Any] | None = None
    record: TrainingRecord | None = None

    def __init__(self, module: nn.Module | None) -> None:
        self.module = module
        self.watch = None if module is None else Watch(module)

    @abstractmethod
    def apply(self, batch: Batch) -> None:
        """Set this step's columns of the batch. A row's result must not depend on the other rows."""

    def takes_rows(self) -> bool:
        """Whether it must be fitted on a split of its own."""
        return False

    def prepare(self, batch: Batch) -> None:  # noqa: B027
        """Runs in place of `apply` on the rows that `fit` will get, to add the columns that it `needs`."""

    def fit(self, batch: Batch) -> None:
        raise NotImplementedError

    def not_ready(self) -> str | None:
        """The refusal for as long as something is still to be trained."""
        return None

    def settings(self) -> dict[str, Any]:
        return {}

    def state(self) -> dict[str, str | None]:
        """Digests by the word for what each is of. None stands for one that is unknown."""
        if self.watch is None:
            return {}
        found = {"weights": self.watch.weights(), "attributes": self.watch.settings()}
        return {"threshold": threshold_digest(self.module), **found}

    def fingerprint(self) -> Fingerprint:
        return Fingerprint(self.settings(), {f"{self.name}.{key}": x for key, x in self.state().items() if x})

    def status(self, stale: str | None) -> Status:
        """`stale` says why its threshold is out of date, if it is."""
        return Status()

    def claims(self, batch: Batch, weighting: Weighting) -> list[Claim]:
        """Its promises, and how labelled rows fared under them after all steps."""
        return []


def described(setting: Any) -> Any:
    """A setting as a fingerprint holds it."""
    return abridged(describe(setting))


def layers_digest(source: Source) -> str | None:
    """Of the names of the layers that give the features, if any do."""
    if source.model is None or source.features is None:
        return None
    # A wrapper such as DataParallel changes the layers' names, and not the layers.
    return digest([name.removeprefix("module.") for name in layer_names(source.features.layers)])


def threshold_status(heading: str, part: Calibrated[Any], stale: str | None, caveat: str | None) -> Status:
    """The `caveat` follows the part's promise, if that stands."""
    if stale:
        return Status((heading, f"  Out of date, so nothing is promised: {stale}."))
    if (facts := part._facts) is None:
        return Status((heading, "  Not calibrated yet."))
    promise = part._promise()
    first, *others = *promise.lines, *filter(None, [caveat])
    if facts.rows:
        first = f"Calibrated on {facts.rows} rows{', one of each unit' * facts.by_unit}. {first}"
    lines = (heading, *(f"  {line}" for line in [first, *others]))
    return Status(
        lines,
        rows=facts.rows or None,
        coverage=promise.coverage,
        mean_class_coverage=promise.mean_class_coverage,
        risk=promise.risk,
    )
