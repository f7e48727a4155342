"""The mix of classes among rows that have no labels."""

from typing import Any

import torch
from torch import Tensor

from torchsets._core import checks
from torchsets._core.arithmetic import to_float64

_STEPS, _TOLERANCE = 2000, 1e-7


@torch.no_grad()
def estimate_priors(probs: Any, model_priors: Any) -> Tensor:
    """The frequencies π [N] of the classes among unlabelled rows, from their probabilities [n, N].

    It repeats: weigh each row by π/`model_priors`, renormalise, and set π to the mean row. That is an
    estimate, and no guarantee. It needs calibrated probabilities, and classes that look as they did.

    Args:
        model_priors: [N], the frequencies that the probabilities assume: those of the model's training
            data, or the mean probabilities of held-out rows. Counts will do.

    Examples:
        >>> ts.estimate_priors([[1.0, 0.0], [1.0, 0.0], [0.0, 1.0], [0.5, 0.5]], [1, 1]).round(decimals=3)
        tensor([0.6670, 0.3330], dtype=torch.float64)
    """
    probs = to_float64(checks.probs(probs))
    checks.some_rows("probs", len(probs))
    old = checks.per_class("model_priors", model_priors)
    checks.same_classes(probs.shape[1], len(old), "model_priors")
    if not old.all():
        raise ValueError("model_priors must be above 0 for every class")
    priors = old = (old / old.sum()).to(probs)
    for _ in range(_STEPS):
        ratios, before = priors / old, priors
        priors = ratios * ((probs @ ratios).reciprocal() @ probs) / len(probs)
        if (priors - before).abs().max() < _TOLERANCE:
            break
    return priors
