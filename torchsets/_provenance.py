"""Know when a threshold no longer fits the classifier that is about to use it.

Parts are ordinary modules: the user can calibrate one directly, or put it into two classifiers.
"""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from torchsets._devices import tracing
from torchsets._part import Fitted, difference, digest

_INPUTS = ("outputs", "temperature", "priors", "model_priors", "views")
_UPSTREAM = {
    "rule": _INPUTS,
    "selector": (*_INPUTS, "rule", "head", "loss"),
}
"""The classifier's settings on which each part's threshold depends."""


def threshold_of(part: nn.Module | None) -> str | None:
    """A digest of the threshold, or of the calibration of a rule that has no single one."""
    if tracing() or not hasattr(part, "threshold"):
        return getattr(part, "_facts", {}).get("digest")
    return digest(getattr(part, "threshold", None))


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
    if tracing():
        # The threshold of the user's own rule cannot be read now.
        known = selector._facts.get("basis", basis)
        return known[1] != head_digest or (basis[0] is not None and known[0] != basis[0])
    return selector._facts.setdefault("basis", basis) != basis


def weights_of(model: nn.Module | None) -> str | None:
    """A digest of the values in the model's state, whatever their names, device and floating-point type."""
    if model is None:
        return None
    values = (x.detach() for x in tree_leaves(model.state_dict()) if isinstance(x, Tensor))
    return digest(sorted(map(_digest_of_values, values)))


def _digest_of_values(x: Tensor) -> str:
    # Sharded, offloaded and sparse tensors count by their shape alone.
    if type(x) is not Tensor or x.is_meta or x.layout != torch.strided:
        return str(list(x.shape))
    return hashlib.sha256(
        (x.dequantize() if x.is_quantized else x).cpu().float().numpy().tobytes()
    ).hexdigest()
