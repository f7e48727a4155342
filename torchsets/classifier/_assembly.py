"""The one place that knows the links of a classifier's chain, and their order."""

from typing import Any

from torch import nn

from torchsets._parts.part import title
from torchsets.calibration import OnlineConformal
from torchsets.calibration._conformal import is_by_acceptance
from torchsets.classifier._allowed import ALLOWED, AllowedStep
from torchsets.classifier._chain import Chain, ChainFacts
from torchsets.classifier._choice import ChoiceStep
from torchsets.classifier._selection_steps import (
    HeadStep,
    LossStep,
    SelectorStep,
    check_after_moving_sets,
    check_selecting_first,
    loss_for,
)
from torchsets.classifier._set_steps import (
    ModelStep,
    ProbabilityStep,
    ProbeStep,
    RuleStep,
    ScalingStep,
    TopClassStep,
)
from torchsets.classifier._stage_steps import StageStep
from torchsets.classifier._step import Step
from torchsets.classifier._unknown_step import UnknownStep
from torchsets.data._kinds import Kind
from torchsets.data._model import Features, model_names, synonyms_of
from torchsets.data._source import Source
from torchsets.selection._head import record_of
from torchsets.taxonomy._names import as_names, check_order, of_taxonomies


def assemble(c: Any, parts: dict[str, Any], starts: dict[nn.Module, Any], facts: ChainFacts | None) -> Chain:
    """For the `SetClassifier` c. `parts` are its submodules, and each fit begins with the `starts`."""
    kind, rule = Kind.named(c.outputs), c.rule
    declared = {name for part in (rule, c.loss) for name in getattr(part, "per_row", ())}
    if selects_first := is_by_acceptance(rule):
        check_selecting_first(c.selector, c.loss)
        declared.clear()
    if isinstance(rule, OnlineConformal):
        check_after_moving_sets(c.selector, c.head, c.loss)
    names = {"`classes`": as_names(c.classes)} | of_taxonomies(rule, c.loss, c.taxonomy, c.selector)
    source = Source(
        model=c.model,
        kind=kind,
        features=None if c.features is None else Features(c.features),
        views=c.views,
        view_names=None if c.views is None else tuple(map(title, c.views)),
        per_row=tuple(sorted({*declared, ALLOWED})),
        names=names | {"the model's id2label": model_names(c.model)},
        unpack=c.unpack,
        progress=c.progress,
        distributed=c.distributed,
        trust=c.trust,
    )
    check_order(source.names)
    record = record_of(c.head) or parts["_own_record"]
    sets = RuleStep(rule, has_selector=c.selector is not None, is_restricted=c.allowed is not None)
    steps: list[Step] = [
        ModelStep(source),
        ProbeStep(c.model),
        ChoiceStep(parts.get("_choice")),
        *(
            StageStep(stage, place, starts.get(stage, {}), source)
            for place, stage in enumerate(c.stages or ())
        ),
        AllowedStep(c.allowed, synonyms_of(c.model), reads_rows=ALLOWED not in declared),
        ScalingStep(parts["_scaling"], parts["_temperature_record"]),
        ProbabilityStep(None),
        *([] if c.unknown is None else [UnknownStep(c.unknown, source)]),
        TopClassStep(None) if selects_first else sets,
        loss := LossStep(loss_for(c.loss, rule, kind.multilabel), c.loss, rule),
        HeadStep(c.head, record, starts.get(c.head, {}), c.trainer, source, selects_first),
        SelectorStep(c.selector, loss, rule),
        *[sets] * selects_first,
    ]
    return Chain(source, steps, facts)
