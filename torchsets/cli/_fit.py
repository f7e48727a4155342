"""`torchsets fit`."""

import copy
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from torchsets import config, rewards, views
from torchsets._core import checks
from torchsets._core.errors import NothingAcceptedWarning, trust_setting
from torchsets._core.grouping import joined, one_of_each_unit
from torchsets.calibration import Conformal, WeightedConformal, estimate_priors
from torchsets.classifier._auto import OPTIONS, Goal, auto, plain_classifier
from torchsets.classifier._classifier import SetClassifier
from torchsets.classifier._selection_steps import leads_with_top_class
from torchsets.cli import _inputs
from torchsets.data._costs import read_costs
from torchsets.data._forms import SIMILARITIES
from torchsets.data._kinds import Kind
from torchsets.data._model import model_names, synonyms_of
from torchsets.data._outputs import Outputs, features_of
from torchsets.selection import Unknown
from torchsets.storage._predictor import save
from torchsets.taxonomy import Taxonomy
from torchsets.taxonomy._matching import as_label


def for_new_mix(options: Namespace, c: SetClassifier, heldout: Outputs) -> SetClassifier:
    """`c` for the mix of classes in `--priors-from`, which sets its priors and weights a conformal rule."""
    rule = c.rule
    is_plain = isinstance(rule, Conformal) and (rule.by, rule.delta, rule.average) == (None, None, "micro")
    has_other_steps = options.auto or c.selector or c.stages or c.priors
    if has_other_steps or not (is_plain or isinstance(rule, rewards.Reward)):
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
    settings: dict[str, Any] = c._arguments() | {"split": None} | changed
    return SetClassifier(c.model, **settings)


def _independent_probs(scaled: SetClassifier, rows: Outputs) -> torch.Tensor:
    """The probabilities of one row of each unit. Copies would pass for evidence that a class is common."""
    probs: torch.Tensor = scaled(rows).probs.cpu().double()
    keys = [scaled._copies_in(rows), None if rows.units is None else rows.units.numpy(force=True)]
    units = joined(len(rows), *(x for x in keys if x is not None))
    return probs[np.sort(one_of_each_unit(torch.from_numpy(units), scaled.seed).numpy())]


_RECIPE_KEYS = ("run", "source", "heldout", "test", "device")
_FEATURES = Kind.named("features")
_FOR_IMAGES = ("model", "checkpoint", "size", "mean", "std", "whole_jpegs", "map", "skip_bad")


def fit(options: Namespace) -> None:
    sources = [options.labels, options.classes, options.config, options.allowed, options.checkpoint]
    sources += [options.map, options.priors_from, options.costs]
    options.auto = options.auto or options.coarse or options.costs or options.review_cost is not None
    _inputs.check_target(options.output, "predictor", options.heldout, *options.more, *sources)
    table = {} if options.config is None else config.read(options.config)
    if options.config is not None and not table:
        raise ValueError(f"{options.config} holds no settings; leave out --config for the default rule")
    own = _one_predictor(table, options.name)
    given = config.overridden(copy.deepcopy(own), options.overrides)
    kind = None if given.get("outputs") is None else Kind.named(given["outputs"])
    if options.probe and kind not in (None, kind := _FEATURES):
        raise ValueError("--probe learns the classes from features; leave out the setting outputs")
    # `auto` learns the classes, unless the user asks for parts that it does not choose.
    is_open = given.keys() <= set(OPTIONS) and options.priors_from is None
    is_open &= options.delta is None or (options.risk is not None and options.delta != "none")
    options.auto = options.auto or (is_open and kind == _FEATURES)
    taxonomy = _inputs.read_taxonomy(options)
    if taxonomy is None and isinstance(given.get("taxonomy"), str):
        taxonomy = Taxonomy.from_file(given["taxonomy"])
    if _inputs.are_images(options, options.heldout, *options.more):
        classifier, outputs = _from_images(options, own, taxonomy, kind or Kind.named("logits"))
    else:
        _inputs.refuse_options(options, _FOR_IMAGES, "is for a folder of images")
        names = taxonomy.names if taxonomy else None
        trust = (*trust_setting(given.get("trust")), *options.trust)
        outputs = _inputs.read_outputs(options, options.heldout, kind, names, True, trust)
        kind = kind or Kind(outputs.kind, outputs.multilabel)
        if kind == _FEATURES:
            options.auto, outputs = options.auto or is_open, _own_classes(outputs, names)
        if taxonomy is not None and outputs.classes not in (None, tuple(taxonomy.names)):
            taxonomy = _in_order(taxonomy, outputs, outputs.classes or ())
        classifier = _build(options, own, kind, None, taxonomy, outputs)
    roles = outputs._reading.roles
    needs_labels = (
        options.auto
        or options.priors_from
        or any(step.needs_labels for step in classifier._pipeline.learners(train=True))
    )
    if outputs.labels is None and needs_labels:
        raise ValueError(
            f"{options.heldout} has no labels; add an array named labels or a column named label, or give "
            f"--label-column NAME or --labels FILE{roles and f'. It was read as {roles}'}"
        )
    if options.priors_from is not None:
        classifier = for_new_mix(options, classifier, outputs)
    with warnings.catch_warnings():
        # A predictor that accepts nothing is of no use, unless it still gives sets with a guarantee.
        if options.alpha is None and not hasattr(classifier.rule, "calibrate"):
            warnings.simplefilter("error", NothingAcceptedWarning)
        try:
            if options.auto:
                goal = _goal(options, classifier.taxonomy, classifier.classes or outputs.classes, outputs)
                classifier = auto(classifier.model, outputs, **vars(goal), **classifier._arguments(*OPTIONS))
            else:
                classifier.fit(outputs)
        except NothingAcceptedWarning as warning:
            raise ValueError(f"{warning}. No predictor was written") from None
    save(classifier, options.output)
    print(classifier.summary)
    if roles:
        _inputs.say(f"Read {options.heldout}: {roles}.")
    rows = f"{len(outputs)} rows of {classifier.outputs} for {outputs._class_count} classes"
    _inputs.say(f"Wrote {options.output}, from {rows}")


def _from_images(
    options: Namespace, own: dict[str, Any], taxonomy: Taxonomy | None, kind: Kind
) -> tuple[SetClassifier, Outputs]:
    """The classifier and the model's outputs. The classifier comes first, so that a mistake costs no wait."""
    model: Any = _inputs.model_for(options)
    if options.probe:
        _inputs.refuse_options(options, ["map"], "is for the model's own classes, not for --probe")
    elif taxonomy is not None:
        taxonomy = _inputs.name_by(taxonomy, model)
    paths = [options.heldout, *options.more]
    loader = _inputs.images_for(options, paths, model, "folders" if options.probe else "model")
    images: Any = loader.dataset
    if images.targets is None:
        raise ValueError(
            f"{options.heldout} has no labels; put its images in a folder for each class, or give "
            "--labels FILE, or name their column with --label-column"
        )
    are_numbers = taxonomy and all(
        as_label(x) is not None and x not in taxonomy.names for x in images.classes
    )
    if options.probe and taxonomy and are_numbers:
        model.classes, model.synonyms = list(taxonomy.names), []  # The labels count the class file's names.
        loader = _inputs.images_for(options, paths, model)
    elif options.probe:
        model.classes, model.synonyms = images.classes, []
        taxonomy = taxonomy and config.in_order(taxonomy, images.classes)
    classifier = _build(options, own, kind, model, taxonomy, None)
    found = len(set(images.targets))
    if found < len(images.classes) and classifier.allowed is None and not options.probe:
        _inputs.say(
            f"The photos show {found} of the model's {len(images.classes)} classes, and sets may hold any. "
            "If only some can occur, list them in a file, one on each line, and give --allowed FILE."
        )
    return classifier, classifier.collect(loader)


def _own_classes(outputs: Outputs, listed: Sequence[str] | None) -> Outputs:
    """Unless they are `listed`, the classes of a collected file are those with a label, as in its folder."""
    if listed or outputs.origin is None or outputs.classes is None or outputs.labels is None:
        return features_of(outputs, listed)
    names = [outputs.classes[label] for label in outputs.labels.unique().tolist()]
    return features_of(outputs, list(dict.fromkeys(names)))


def _in_order(taxonomy: Taxonomy, outputs: Outputs, classes: Sequence[str]) -> Taxonomy:
    """The taxonomy in label order. Its names replace those of a named model, and must equal any others."""
    if outputs.origin is None or outputs.origin.name is None:
        return config.in_order(taxonomy, classes)
    taxonomy = _inputs.in_label_order(taxonomy, classes)
    outputs.classes = tuple(taxonomy.names)
    return taxonomy


def _build(
    options: Namespace,
    own: dict[str, Any],
    kind: Kind,
    model: Any,
    taxonomy: Taxonomy | None,
    outputs: Outputs | None,
) -> SetClassifier:
    """Build the classifier from the config's `own` settings, the defaults and the options."""
    parts = {} if options.auto else _default_parts(options, kind, own)
    settings = config.overridden(parts | copy.deepcopy(own), options.overrides)
    flags = {} if options.auto else {"rule.alpha": options.alpha, "selector.risk": options.risk}
    if flags:
        flags["selector.delta" if "selector" in settings else "rule.delta"] = options.delta
    settings = config.overridden(settings, [f"{key}={x}" for key, x in flags.items() if x is not None])
    if options.trust:
        settings["trust"] = [*trust_setting(settings.get("trust")), *options.trust]
    if options.unknown is not None and not options.auto:
        settings["unknown"] = {"type": "Unknown", "alpha": options.unknown}
    names = model_names(model) if outputs is None else outputs.classes
    if (blocks := settings.pop("taxonomy", None)) is not None and taxonomy is None:
        taxonomy = config.taxonomy(blocks, names)
    defaults: dict[str, Any] = {"model": model, "outputs": kind.name, "progress": sys.stderr.isatty()}
    defaults["views"] = _inputs.views_for(options) or views.titled(outputs.views if outputs else None)
    if outputs is not None and outputs.form == SIMILARITIES and not options.auto:
        settings.setdefault("temperature", "fit" if outputs.labels is not None else 1.0)
    if taxonomy is not None:
        if outputs is not None:
            checks.same_classes(outputs._class_count, len(taxonomy), options.classes or "the taxonomy")
        defaults["taxonomy"], names = taxonomy, tuple(taxonomy.names)
    if options.allowed is not None:
        settings["allowed"] = _inputs.allowed_in(options.allowed, names, taxonomy, synonyms_of(model))
    if options.auto:
        if unknown := sorted(settings.keys() - set(OPTIONS)):
            raise ValueError(f"--auto takes no setting {unknown[0]}; leave out one of them")
        built = {name: config.build(value, name) for name, value in settings.items()}
        goal = _goal(options, taxonomy, built.get("classes") or names, outputs)
        return plain_classifier(defaults.pop("model"), None, goal, defaults | built)
    if model is not None and (kind == _FEATURES or settings.keys() & {"head", "stages", "unknown"}):
        defaults["features"] = model.last_layer
    if parts.get("loss") and "loss" not in own and not any(x.startswith("loss") for x in options.overrides):
        rule = config.build(settings["rule"], "rule", **defaults)
        if isinstance(rule, rewards.Reward) and not leads_with_top_class(rule):
            settings["loss"] = "miss"  # The risk is for the answer that the reward gives.
    return config.build({**settings, "type": "SetClassifier"}, options.config or "settings", **defaults)


def _goal(
    options: Namespace, tree: Taxonomy | None, names: Sequence[str] | None, outputs: Outputs | None
) -> Goal:
    """What the options ask of `auto`."""
    if options.delta is not None and options.risk is None:
        raise ValueError("with --auto, --delta is for --risk; give that too, or leave --delta out")
    if options.delta == "none":
        raise ValueError("--auto always certifies its risk; leave out --delta none, or --auto")
    reward: rewards.Reward | None = None
    if options.coarse:
        _inputs.refuse_options(options, ["costs", "review_cost"], "does not go with --coarse")
        if options.risk is None or tree is None or len(tree._tree.sizes) <= len(tree) + 1:
            raise ValueError(
                "--coarse needs --risk, and a tree of the classes with groups in it; give --classes FILE, "
                "with a line such as animal/otter for each class"
            )
        reward = rewards.Node(tree)
    elif options.costs is not None:
        if names is None and outputs is None:
            raise ValueError("--costs names classes, and the model's have no names; give --classes FILE")
        names = names or [str(label) for label in range(outputs._class_count if outputs else 0)]
        reward = rewards.CostMatrix(read_costs(options.costs, names, tree))
    elif options.review_cost is not None:
        reward = rewards.TopK(1)  # A wrong answer costs 1.
    alpha = 0.1 if options.alpha is None and options.risk is None and reward is None else options.alpha
    delta = 0.05 if options.delta is None else options.delta
    unknown = None if options.unknown is None else Unknown(options.unknown)
    return Goal(alpha, options.risk, delta, reward, options.review_cost, unknown)


def _default_parts(options: Namespace, kind: Kind, own: dict[str, Any]) -> dict[str, Any]:
    lac: dict[str, Any] = {"type": "Conformal", "score": {"type": "scores.LAC"}}
    if kind.multilabel:
        lac = {"type": "multilabel.Conformal"}

    def overrides(*keys: str) -> bool:
        return any(x.startswith(keys) for x in options.overrides)

    parts: dict[str, Any] = {"rule": {**lac, "alpha": 0.1}}
    if options.risk is not None and "selector" not in own:
        parts |= {"selector": {"type": "Selector"}, "loss": "top1"}
        if kind.multilabel:
            return parts
        if options.alpha is None and not overrides("rule"):
            parts["rule"] = {"type": "rewards.TopK", "k": 1}
        elif "loss" not in own and not overrides("loss", "rule.type", "rule.average"):
            # Accepted and rejected rows get a threshold each. Those three settings may not go with that.
            parts["rule"] |= {"by": "accepted", "non_empty": True}
    return parts


def _one_predictor(table: dict[str, Any], name: str | None) -> dict[str, Any]:
    """The arguments of one classifier: the whole table, or one of its `predictors` as a recipe has them."""
    if "predictors" not in table and name is None:
        return table
    predictors = table.pop("predictors", {})
    if not (
        isinstance(predictors, dict) and predictors and all(isinstance(p, dict) for p in predictors.values())
    ):
        raise ValueError(
            "the config has no table [predictors.NAME]; add one, or give the settings at its top"
        )
    name = next(iter(predictors)) if name is None and len(predictors) == 1 else name
    if name not in predictors:
        raise ValueError(f"choose one of the config's predictors with --name: {', '.join(predictors)}")
    return {key: value for key, value in table.items() if key not in _RECIPE_KEYS} | predictors[name]
