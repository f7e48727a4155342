"""`torchsets fit --priors-from`: a classifier for the mix of classes in some unlabelled rows."""

from argparse import Namespace

from torchsets import rewards
from torchsets._parts.part import settings_of
from torchsets.calibration import Conformal, WeightedConformal, estimate_priors
from torchsets.classifier._classifier import SetClassifier
from torchsets.cli import _inputs
from torchsets.outputs._kinds import Kind
from torchsets.outputs._outputs import Outputs

_KEPT = ("features", "classes", "taxonomy", "seed", "progress")
_FLOOR = 0.01
"""No class is taken to become more than 100 times rarer, since the estimate can be 0 by chance."""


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
    if _inputs.are_images(options.priors_from):
        if c.model is None:
            raise ValueError(
                "--priors-from names images, but no model has run; give their outputs, from collect"
            )
        new = c.collect(_inputs.images_for(options, [options.priors_from], c.model, None))
    else:
        new = _inputs.read_outputs(
            options, options.priors_from, Kind.named(c.outputs), heldout.classes, False
        )
    same = {name: getattr(c, name) for name in ("outputs", "views", "allowed", "classes")}
    scaled = SetClassifier(None, rewards.TopK(1), temperature="fit", **same).fit(heldout)
    old = scaled(heldout).probs.cpu().double().mean(0).clamp(min=1e-12)
    ratios = (estimate_priors(scaled(new).probs, old) / old).clamp(min=_FLOOR)
    if isinstance(rule, Conformal):
        rule = WeightedConformal(rule.score, rule.alpha, class_weights=ratios, non_empty=rule.non_empty)
    _inputs.say(
        f"The mix of classes is an estimate from {len(new)} unlabelled rows, so any coverage below is an "
        "estimate too, and no guarantee."
    )
    changed = {
        "rule": rule,
        "temperature": scaled.summary.temperature,
        "priors": ratios * old,
        "model_priors": old,
    }
    settings = settings_of(c) | {name: getattr(c, name) for name in _KEPT} | changed
    return SetClassifier(c.model, **settings)
