"""The contract of a step, which is one link of a classifier."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from torch import nn

from torchsets._parts.fingerprints import Watch, threshold_digest
from torchsets._parts.fitted import Calibrated
from torchsets._parts.part import abridged, describe, digest
from torchsets._parts.record import TrainingRecord
from torchsets.assessment._summary import Status
from torchsets.data._batch import Batch
from torchsets.data._model import layer_names
from torchsets.data._source import Source
from torchsets.results._guarantee import Guarantee
from torchsets.taxonomy._names import Names, of_classes


class Step(ABC):
    """One link of a classifier. It adapts a module, which stays a submodule of the classifier.

    A subclass defines `name` and `apply`. If it learns, it also defines `takes_rows`, `needs` and `fit`.

    Attributes:
        module: what is watched for changes.
        active: False if `apply` would do nothing.
        alters: whether it changes what a later threshold sees. Such a threshold must be set by the
            classifier.
        has_target: whether it aims at a coverage, a risk or the like, which a change of the rows would void.
        declines: whether it may leave an ordinary row without an answer.
        can_wait: whether `apply` adds only the uncertainty and the acceptance, and refuses nothing. At the
            end of the list, such a step runs when one of those is first read.
        threshold: the part whose `_facts` note what its threshold was set on, if it has one.
        record: where a step that is trained keeps which rows it saw. Without one, `calibrate` fits the step
            too.
    """

    name: str
    split_weight: float = 0
    """Its default in `SetClassifier(split=…)`; 0 if it never takes rows."""
    trust_word: ClassVar[str | None] = None
    """The word by which a user may vouch that a change of its state is harmless."""

    needs: tuple[str, ...] = ()
    """The columns that `fit` reads, besides the labels, the units and the values per row."""
    needs_labels = True
    streams = False
    """Whether those columns are so small that a loader's outputs need not be kept."""
    active = True
    alters = has_target = can_wait = declines = False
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

    def fewest_rows(self, batch: Batch) -> int:
        """With fewer of such rows, its threshold answers nothing. 0 if any number will do."""
        return 0

    def prepare(self, batch: Batch) -> None:  # noqa: B027
        """Runs in place of `apply` on the rows that `fit` will get, to add the columns that it `needs`."""

    def fit(self, batch: Batch) -> None:
        raise NotImplementedError

    def not_ready(self) -> str | None:
        """The refusal for as long as something is still to be trained."""
        return None

    def settings(self) -> dict[str, Any]:
        """As JSON. A later threshold is out of date once one of them has changed."""
        return {}

    def state(self) -> dict[str, str | None]:
        """Digests of what it has learned, by the word for each. None stands for one that is unknown."""
        if self.watch is None:
            return {}
        found = {"weights": self.watch.weights(), "attributes": self.watch.settings()}
        return {"threshold": threshold_digest(self.module), **found}

    def guarantees(self, classes: Names | None) -> list[Guarantee]:
        """What its threshold promises or aims at. It is asked only once that is set."""
        return []

    def threshold_count(self) -> int:
        """How many distinct thresholds it applies, or 0 if they move while it runs."""
        return 1

    def status(self) -> Status:
        """Its part of the summary."""
        return Status()

    def stale_reason(self) -> str | None:
        """Why its threshold promises nothing although it may predict, if there is such a reason."""
        return None


def described(setting: Any) -> Any:
    """A setting as a fingerprint holds it."""
    return abridged(describe(setting))


def groups_of(part: Any, batch: Batch) -> int:
    """How many groups of classes must each have enough rows for a threshold of their own."""
    by = getattr(part, "by", None)
    if by in (None, "cluster", "group") or part.min_rows is not None:
        return 1
    return len(of_classes(by, batch.class_count)[batch.allowed_labels or slice(None)].unique())


def layers_digest(source: Source) -> str | None:
    """Of the names of the layers that give the features, if any do."""
    if source.model is None or source.features is None:
        return None
    # A wrapper such as DataParallel changes the layers' names, and not the layers.
    return digest([name.removeprefix("module.") for name in layer_names(source.features.layers)])


def threshold_status(heading: str, part: Calibrated[Any], *caveats: str) -> Status:
    """Of a step with a threshold. The `caveats` follow its guarantees."""
    if (facts := part._facts) is None:
        return Status((heading, "  Not calibrated yet."))
    rows = [f"  Calibrated on {facts.rows} rows{', one of each unit' * facts.by_unit}."] * bool(facts.rows)
    return Status((heading, *rows), notes=(*part._notes(), *caveats), rows=facts.rows or None)
