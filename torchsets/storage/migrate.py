"""Upgrade what earlier releases stored. No other module knows how an older file differs from a new one.

Every layer may call this one, since a `state_dict` is loaded by the module that it belongs to. So it imports
nothing from the package.
"""

from typing import Any


def state_record(record: dict[str, Any]) -> dict[str, Any]:
    """The JSON of a fitted part's `_extra_state`."""
    facts = record["facts"]
    # A selector named only two digests of the steps before it.
    basis = zip(("rule.threshold", "head.training"), facts.pop("basis", ()), strict=False)
    if digests := {key: digest for key, digest in basis if digest}:
        facts.setdefault("state", digests)
    # A classifier pooled its features along fixed axes, until it noted that it finds their channels.
    if "names" in facts and "weights" in facts:
        facts.setdefault("fixed_axes", not facts.pop("finds_channels", False))
    return record


def predictor_record(record: dict[str, Any]) -> dict[str, Any]:
    """The description in a predictor's file. Later arguments of `SetClassifier` had their defaults."""
    later: dict[str, Any] = {"allowed": None, "taxonomy": None, "stages": None, "unknown": None, "trust": []}
    later |= {"review_cost": None, "shortlist": None}
    return record | {"arguments": later | record["arguments"], "model": record.get("model", {})}


def selector_settings(selector: Any, record: dict[str, Any]) -> None:
    """`Selector(risk=…)` had no certificate by default. One that is built so takes a state without one."""
    if selector._has_default_delta and record["settings"]["delta"] is None:
        vars(selector)["delta"] = None


def loaded_predictor(classifier: Any, had_same_model: bool) -> None:
    """A threshold that was out of date could be saved, and still answered. It does so now by `trust`."""
    words = {stale.word for stale in classifier._pipeline.stale().values()}
    if tolerated := words & ({"threshold", "model"} if had_same_model else {"threshold"}):
        classifier.trust += tuple(tolerated)
