"""Refuse outputs that are not like those a `SetClassifier` was built and calibrated for."""

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torchsets import _checks, _names
from torchsets._kinds import Kind
from torchsets.outputs import Outputs

if TYPE_CHECKING:
    from torchsets.classifier import SetClassifier


def checked(c: "SetClassifier", outputs: Outputs, per_row: Mapping[str, Any], sniff: bool = True) -> Outputs:
    """Refuse outputs that this classifier would not have made, and drop what it does not read."""
    values = outputs._values
    # Without labels, nothing need have said that outputs are multi-label.
    multilabel = outputs.multilabel or (c._kind.multilabel and outputs.labels is None)
    c._kind.check_outputs(Kind(outputs.kind, multilabel))
    if outputs._view_count != len(c.views or ()):
        raise ValueError(
            f"the outputs have {outputs._view_count} views, but the classifier has "
            f"{len(c.views or ())}; collect them with the views that will be used for prediction"
        )
    if outputs.views is not None and outputs.views != c._view_names:
        raise ValueError(
            f"the outputs have the views {outputs.views}, but the classifier has {c._view_names}; "
            "collect them with the views that will be used for prediction"
        )
    if c.head is not None and c.features is not None and outputs.features is None:
        raise ValueError(
            f"the head reads features={c.features!r}, but the outputs have none; collect them with "
            "this classifier, or give Outputs(features=…)"
        )
    if c.classes is not None:
        _checks.same_classes(values.shape[1], len(c.classes), "the list of class names")
    if outputs.classes is not None:
        _names.check_order(c._name_sources | {"the outputs": outputs.classes})
    if sniff:
        c._kind.warn_if_probabilities(values)
    outputs = copy.copy(outputs)
    given = {**outputs.per_row, **per_row}
    outputs.per_row = {name: given[name] for name in c._declared() if given.get(name) is not None}
    if c.head is None or (c.model is not None and c.features is None):
        outputs.features = None
    return outputs


def require_as_calibrated(c: "SetClassifier", outputs: Outputs) -> None:
    if "classes" not in c._facts:
        return
    _checks.same_classes(outputs._values.shape[1], c._facts["classes"], "the calibration")
    if outputs.classes is not None:
        names = _names.as_names(c._facts["names"])
        _names.check_order({"the calibration": names, "the outputs": outputs.classes})
    if sorted(outputs.per_row) != c._facts["per_row"]:
        raise ValueError(
            f"the calibration had the values per row {c._facts['per_row']}, but these rows have "
            f"{sorted(outputs.per_row)}; give the same ones, or calibrate again"
        )
