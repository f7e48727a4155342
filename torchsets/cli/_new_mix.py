"""`torchsets fit --priors-from`: a classifier for the mix of classes in some unlabelled rows."""

from argparse import Namespace
from typing import Any

import numpy as np
import torch

from torchsets import rewards
from torchsets._core.grouping import joined
from torchsets._core.units import one_of_each_unit
from torchsets._parts.part import settings_of
from torchsets.calibration import Conformal, WeightedConformal, estimate_priors
from torchsets.classifier._classifier import SetClassifier, chain_of
from torchsets.cli import _inputs
from torchsets.data._kinds import Kind
from torchsets.data._outputs import Outputs

_KEPT = ("features", "classes", "taxonomy", "seed", "progress", "trust")


def for_new_mix(options: Namespace, c: SetClassifier, heldout: Outputs) -> SetClassifier:
    """`c` with the estimate as its priors, and with a conformal rule weighted by it."""
    rule = c.rule
    is_plain = isinstance(rule, Conformal) and (rule.by, rule.delta, rule.average) == (None, None, "micro")
    if (
        options.auto
        or c.selector
        or c.stages
        or c.priors
        or not (is_plain or isinstance(rule, rewards.Reward))
    ):
        raise ValueError(
            "--priors-from is for plain conformal sets or a reward, without --auto, --risk or stages"
        )
    if _inputs.are_images(options, options.priors_from):
        if c.model is None:
            raise ValueError(
                "--priors-from names images, but no model has run; give their outputs, from collect"
            )
        new = c.collect(_inputs.images_for(options, [options.priors_from], c.model, None))
    else:
        new = _inputs.read_outputs(
            options, options.priors_from, Kind.named(c.outputs), heldout.classes, False, c.trust
        )
    same = {name: getattr(c, name) for name in ("outputs", "views", "allowed", "classes", "trust")}
    scaled = SetClassifier(None, rewards.TopK(1), temperature="fit", **same).fit(heldout)
    before, after = (_independent_probs(scaled, rows) for rows in (heldout, new))
    possible = before.any(0) | after.any(0)  # Without those that allowed= rules out.
    if possible.sum() < 2:
        raise ValueError("only one class can occur, so there is no mix to estimate; leave out --priors-from")
    old, ratios = before.new_full(possible.shape, 1e-12), before.new_ones(possible.shape)
    old[possible] = estimate_priors(before[:, possible])
    ratios[possible] = estimate_priors(after[:, possible], old[possible]) / old[possible]
    if isinstance(rule, Conformal):
        kept = {name: getattr(rule, name) for name in ("score", "alpha", "non_empty", "tuning", "seed")}
        rule = WeightedConformal(**kept, class_weights=ratios, estimated_from=len(after))
    _inputs.say("The mix of classes is an estimate, and no guarantee.")
    changed: dict[str, Any] = {
        "rule": rule,
        "temperature": scaled.summary.temperature,
        "priors": ratios * old,
        "model_priors": old,
    }
    settings = settings_of(c) | {name: getattr(c, name) for name in _KEPT} | changed
    return SetClassifier(c.model, **settings)


def _independent_probs(scaled: SetClassifier, rows: Outputs) -> torch.Tensor:
    """[n, N], of one row of each unit. Copies of a row would pass for evidence that its class is common."""
    probs: torch.Tensor = scaled(rows).probs.cpu().double()
    keys = [chain_of(scaled).copies_in(rows), None if rows.units is None else rows.units.numpy(force=True)]
    units = joined(len(rows), *(x for x in keys if x is not None))
    return probs[np.sort(one_of_each_unit(torch.from_numpy(units), scaled.seed).numpy())]
