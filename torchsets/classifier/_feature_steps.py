"""The steps that learn the classes from features, where `outputs` is "features".

Until one of them has run, a batch has the features, and zeros in place of its logits.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from torchsets._core import checks
from torchsets._core.arithmetic import to_float64
from torchsets._core.devices import cast_to, unfitted
from torchsets._core.modules import training
from torchsets._parts.fitted import Facts, Fitted
from torchsets._parts.record import TrainingRecord
from torchsets.assessment._evaluation import model_figures
from torchsets.assessment._summary import Status
from torchsets.calibration import _full
from torchsets.calibration._full import FullConformal, KernelRidge, same_width
from torchsets.classifier._probe import PENALTIES, tuned_regression
from torchsets.classifier._set_steps import RuleStep
from torchsets.classifier._step import Step, layers_digest
from torchsets.data._batch import Batch
from torchsets.data._source import Source

_SHARPNESSES = tuple(1.2**power for power in range(20))


def suits_full_sets(rows: int, classes: int) -> bool:
    """Whether to prefer `FullConformal` to a probe. Its sets are smaller wherever it is cheap enough."""
    return rows <= _full.MOST_ROWS and rows * classes <= _full.MOST_ENTRIES


@dataclass(frozen=True, kw_only=True)
class LearnerFacts(Facts):
    """`sharpness` turns the ridge's predictions into logits. It is None for a logistic regression."""

    rows: int
    sharpness: float | None = None


class Learner(Fitted[LearnerFacts]):
    """Features → logits: by kernel ridge regression on up to 3000 rows, and else by logistic regression."""

    _facts_type, _sized_by_data = LearnerFacts, True
    center: Tensor
    weight: Tensor
    bias: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.record, self.ridge = TrainingRecord(), KernelRidge()
        for name in ("center", "weight", "bias"):
            self.register_buffer(name, unfitted())

    def fit(self, features: Tensor, labels: Tensor, classes: int, progress: bool) -> None:
        """The rows must be in random order."""
        self.center, self.ridge, sharpness = features.float().mean(0), KernelRidge(), None
        self.weight, self.bias = unfitted(), unfitted()
        if len(features) <= _full.MOST_ROWS:
            self.ridge.fit(features.float() - self.center, labels, classes)
            left_out = self.ridge.left_out()
            true = labels.to(left_out.device)
            sharpness = min(_SHARPNESSES, key=lambda x: float(F.cross_entropy(x * left_out, true)))
        else:
            with training(features.device, 0):
                x = features.float() - self.center
                self.weight, self.bias = tuned_regression(x, labels.clone(), classes, PENALTIES, progress)
        self._facts = LearnerFacts(rows=len(features), sharpness=sharpness)

    def forward(self, features: Tensor) -> Tensor:
        assert self._facts is not None
        same_width(features, self.center.shape[0])
        x = features.float()
        x = x - cast_to(self.center, x)
        if self._facts.sharpness is not None:
            return self._facts.sharpness * self.ridge(x)
        x = to_float64(x)  # So that the order of the sums does not show.
        return (x @ cast_to(self.weight, x).T + cast_to(self.bias, x)).float()


class LearnerStep(Step):
    """Learns the classes on a split of its own: 70% beside a rule, and half beside a `certificate`."""

    name, alters, needs = "probe", True, ("features",)

    def __init__(self, learner: Learner, source: Source, certificate: bool) -> None:
        super().__init__(learner)
        self.learner, self.record, self.source = learner, learner.record, source
        self.split_weight = 1.0 if certificate else 7 / 3

    def apply(self, batch: Batch) -> None:
        if batch.lacks_logits:
            _set_logits(batch, self.learner(batch.features))

    def takes_rows(self) -> bool:
        return True

    def fit(self, batch: Batch) -> None:
        assert batch.features is not None
        self.learner.fit(batch.features, batch.true_labels, batch.class_count, self.source.progress)

    def not_ready(self) -> str | None:
        refusal = "the classes are not learned yet; call fit, which learns them and then calibrates"
        return None if self.learner._facts else refusal

    def state(self) -> dict[str, str | None]:
        return {"features": layers_digest(self.source)} | super().state()

    def status(self) -> Status:
        if (facts := self.learner._facts) is None:
            return Status(("Probe: not trained yet.",))
        kind = "a logistic" if facts.sharpness is None else "a kernel ridge"
        line = f"Probe: {kind} regression on the features, trained on {facts.rows} rows of its own."
        return Status((line,), rows=facts.rows)


class FullStep(RuleStep):
    """The rule's step where it is `FullConformal`, which gives the probabilities as well as the sets."""

    needs = ("features",)

    def __init__(self, rule: FullConformal, source: Source, others: dict[str, Any]) -> None:
        """`others` are the classifier's settings that would have to be fitted on the same rows."""
        if source.kind.field != "features":
            raise ValueError('FullConformal makes its sets from features; give outputs="features"')
        if given := [name for name, x in others.items() if x is not None]:
            raise ValueError(
                f"FullConformal makes its sets straight from the features, so it takes no {given[0]}; leave "
                "that out, or use Conformal, for which a probe learns the classes first"
            )
        super().__init__(rule, False)
        self.source = source

    def prepare(self, batch: Batch) -> None:
        if batch.allowed is not None:
            raise ValueError("FullConformal takes no allowed=; list just the classes that can occur")

    def apply(self, batch: Batch) -> None:
        self.prepare(batch)
        logits, batch.mask = self.rule._predict(batch.features, batch.sets_profile)
        _set_logits(batch, logits)
        batch.probs = logits.softmax(1)

    def fit(self, batch: Batch) -> None:
        self.rule.calibrate(batch.features, batch.true_labels, batch.class_count)

    def state(self) -> dict[str, str | None]:
        return {"features": layers_digest(self.source)} | super().state()


def _set_logits(batch: Batch, logits: Tensor) -> None:
    """Where rows are evaluated, these logits stand for the model's own."""
    checks.same_classes(batch.class_count, logits.shape[1], "the probe")
    batch.values, batch.lacks_logits = logits, False
    if batch.model_figures is not None:
        batch.model_top, batch.model_figures = logits.argmax(1), model_figures(batch)
