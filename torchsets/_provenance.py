"""Know when a threshold no longer fits the classifier that is about to use it.

Parts are ordinary modules: the user can calibrate one directly, or put it into two classifiers.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from torchsets._part import Fitted, difference

_INPUTS = ("outputs", "temperature", "priors", "model_priors", "views")
_UPSTREAM = {
    "rule": _INPUTS,
    "selector": (*_INPUTS, "rule", "head", "loss"),
}
"""The classifier's settings on which each part's threshold depends."""


def threshold_of(part: nn.Module | None) -> str:
    """The threshold as text, which is exact, goes into JSON, and equals itself even for NaN.

    A rule without a single threshold keeps a digest of its calibration instead.
    """
    threshold = getattr(part, "threshold", getattr(part, "_facts", {}).get("digest"))
    return str(threshold.tolist() if isinstance(threshold, Tensor) else threshold)


def stamp(name: str, part: nn.Module | None, settings: Mapping[str, Any]) -> None:
    """Note on a part that a classifier with these `settings` has just calibrated it."""
    if isinstance(part, Fitted):
        part._facts["calibrated_under"] = {key: settings[key] for key in _UPSTREAM[name]}


def is_foreign(name: str, part: nn.Module | None, settings: Mapping[str, Any], own: str | None) -> bool:
    """Whether another classifier set the part's threshold, under other `settings` or over our `own`."""
    if not isinstance(part, Fitted) or "calibrated_under" not in part._facts:
        return False
    if own is not None and own != threshold_of(part):
        return True
    return difference(part._facts["calibrated_under"], dict(settings), name) is not None


def is_outdated(selector: Fitted | None, rule: nn.Module, head_digest: str | None) -> bool:
    """Whether the rule's threshold or the head's weights changed after the selector was calibrated.

    A calibration counts as valid for the state in which this function first finds it.
    """
    if selector is None or not selector._facts:
        return False
    basis = [threshold_of(rule), head_digest]
    return selector._facts.setdefault("basis", basis) != basis
