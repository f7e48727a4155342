"""What each calibrated part promises, in the form that labelled rows can test."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchsets._core.grouping import Array, Weighting
from torchsets.assessment._verdict import Claim, worth
from torchsets.calibration import Conformal, WeightedConformal, _multilabel, _ranks
from torchsets.calibration._ranks import rank
from torchsets.calibration._split import true_scores
from torchsets.data._batch import Batch
from torchsets.metrics._sets import covered, missed_fractions
from torchsets.selection import Selector, Unknown
from torchsets.selection._certificate import rows_needed
from torchsets.selection._losses import Loss
from torchsets.taxonomy._matching import listed


def of_rule(rule: nn.Module, batch: Batch, weighting: Weighting) -> list[Claim]:
    if not isinstance(rule, Conformal | WeightedConformal | _multilabel.Conformal):
        return []
    truth = "all true labels" if batch.kind.multilabel else "the true class"
    holds = f"holds {truth} at least {_percent(1 - rule.alpha)} of the time"
    missed = 1 - covered(batch.mask, batch.true_labels).numpy(force=True)
    facts: Any = rule._facts
    claim = _by_rank("coverage", f"The set {holds}.", missed, facts.rows, rule.alpha, "coverage")
    if isinstance(rule, _multilabel.Conformal):
        if rule.control == "all":
            return [claim]
        words = f"The set misses at most {_percent(rule.alpha)} of the true labels, on average."
        failures = missed_fractions(batch.mask, batch.true_labels).numpy(force=True)
        return [replace(claim, name="labels missed", words=words, failures=failures, style="rate")]
    kept = rule.sorted_scores[0].unique()
    scores = true_scores(rule.chosen_score, batch.probs, batch.true_labels)[:, 0]
    claim = replace(claim, reused=_recur(kept[: len(kept) // 2], scores))
    if isinstance(rule, WeightedConformal):
        luck = _luck_of_weighted(rule.masses[0].diff().numpy(force=True), rule.alpha)
        if rule.estimated_from is None:
            return [replace(claim, words=f"For rows from the shifted source, the set {holds}.", luck=luck)]
        words = f"The aim, which is no guarantee: for rows from the new mix, the set {holds}."
        return [replace(claim, words=words, luck=luck, guaranteed=False)]
    if rule.average == "macro":
        return [
            _of_mean_class(
                replace(claim, words=f"In the mean class, the set {holds}."), rule, batch, weighting
            )
        ]
    luck = luck_of_ranks(rule)
    if has_pool(rule):  # Its rows are no plain sample of its classes.
        luck[:, -1] /= 2
    claim = replace(claim, limits=np.full(luck.shape[1], rule.alpha), luck=luck)
    if rule.by is None:
        return [claim]
    entries = {"accepted": batch.accepted, **batch.per_row}.get(str(rule.by), batch.true_labels)
    claim = replace(claim, groups=group_of_rows(rule, entries.numpy(force=True).ravel()))
    part = {"class": "class", "cluster": "cluster", "accepted": "side"}.get(str(rule.by), "group")
    where = "Among the accepted rows, and among the rejected" if part == "side" else f"Within each {part}"
    names = group_names(rule, batch.names)
    return [
        claim,
        replace(claim, name=f"coverage of each {part}", words=f"{where}, the set {holds}.", names=names),
    ]


def of_unknown(unknown: Unknown, batch: Batch) -> list[Claim]:
    assert batch.unknown is not None
    facts: Any = unknown._facts
    words = f"At most {_percent(unknown.alpha)} of the rows are flagged as unknown."
    flagged = batch.unknown.numpy(force=True).astype(float)
    return [_by_rank("flagged as unknown", words, flagged, facts.rows, unknown.alpha, "rate")]


def of_selector(selector: Selector, loss: Loss, batch: Batch) -> list[Claim]:
    """A `risk` without `delta` is no guarantee, but users rely on it, so it is tested too."""
    if selector.risk is None:
        return []
    accepted, losses = batch.accepted.numpy(force=True), batch.losses.numpy(force=True).astype(float)
    facts: Any = selector._facts
    records = facts.groups or [{"risk": selector.risk, "rows": facts.rows, "accept_rate": accepted.mean()}]
    risks, rows = np.array([[x["risk"], x["rows"] * x["accept_rate"]] for x in records]).T
    scale = selector.largest_loss or (
        1 if np.isin(losses, (0, 1)).all() else float(max(losses.max(), risks.max()))
    )
    limits, groups = np.minimum(risks / scale, 1), np.zeros(len(batch), int)
    if facts.groups:
        groups = record_of_each_class(selector)[batch.probs.argmax(1).numpy(force=True)]
    bound = "about" if selector.delta is None else "at most"
    if loss.failure is None:
        words = f"the accepted rows have a mean loss of {bound} {risks.max():g}"
    else:
        words = f"{bound} {_percent(risks.max())} of the accepted {loss.failure}"
    claim = Claim(
        name="risk of the accepted",
        words=f"{words[0].upper()}{words[1:]}.",
        failures=losses / scale,
        groups=np.where(accepted, groups, -1),
        limits=limits,
        luck=_luck_of_cuts(rows, limits, selector.delta),
        scale=scale,
        style="loss" if loss.failure is None else "rate",
        guaranteed=selector.delta is not None,
        reused=_recur(-selector.threshold.flatten(), -batch.uncertainty),
    )
    if not facts.groups:
        return [claim]
    part = f"each predicted {'class' if selector.by == 'class' else 'group'}"
    words = f"Within {part}, {'the risk is as set for it' if np.ptp(risks) else words}."
    each = replace(claim, name=f"risk of {part}", words=words, names=[x["name"] for x in records])
    return [replace(claim, limits=np.full_like(limits, limits.max())), each]


def luck_of_ranks(rule: Conformal) -> Array:
    """[2, G]: given its n rows, a threshold at the rank j misses at a rate of at most Beta(j, n + 1 − j)."""
    sizes = rule.counts.tolist()
    ranks = {size: rank(size, rule.alpha, rule.delta) for size in set(sizes)}
    return np.array([[ranks[size], size + 1 - ranks[size]] for size in sizes], float).T


def has_pool(rule: Conformal) -> bool:
    """Whether its last group is the one that `min_rows` forms."""
    return rule.min_rows is not None and rule.by != "cluster"


def group_of_rows(rule: Conformal, entries: Array) -> Array:
    """From what `by` goes by for each row [B]: its label, its group's id, or whether it is accepted."""
    entries = entries.astype(int)
    if rule.by == "group":
        ids = rule.group_ids.numpy(force=True)
        entries = np.where(np.isin(entries, ids), np.searchsorted(ids, entries), len(ids))
    return rule.groups.numpy(force=True)[entries]


def group_names(rule: Conformal, classes: Sequence[str] | None) -> list[str]:
    if rule.by == "accepted":
        names = ["rejected rows", "accepted rows"]
    elif rule.by == "group":
        names = [*(f"group {number}" for number in rule.group_ids.tolist()), "other groups"]
    else:
        names = list(classes or (f"class {label}" for label in range(len(rule.groups))))
    members: list[list[str]] = [[] for _ in range(len(rule.counts))]
    for name, group in zip(names, rule.groups.tolist(), strict=True):
        members[group].append(name)
    return [listed(own) for own in members]


def record_of_each_class(selector: Selector) -> Array:
    """Its place in `groups`. A class without one is never accepted, so any place will do."""
    found = np.zeros(len(selector.threshold), int)
    for place, record in enumerate(selector.groups):
        found[record["classes"]] = place
    return found


def _recur(kept: Tensor, new: Tensor) -> bool:
    """Whether most of the low values that a calibration `kept` are among the `new` ones, and not by chance.

    High values crowd together, and coarse ones recur in any rows, so neither says anything.
    """
    old, values = (x[x.isfinite()].cpu().double().numpy(force=True) for x in (kept, new))
    values = values[values <= old.max(initial=-np.inf)]
    is_fine = len(values) >= 20 and len(np.unique(values)) >= 0.95 * len(values)
    return is_fine and bool(np.isin(old, values).mean() > 0.5)


def _by_rank(name: str, words: str, failures: Array, rows: int, alpha: float, style: str) -> Claim:
    place = rank(rows, alpha)
    return Claim(
        name=name,
        words=words,
        failures=failures,
        groups=np.zeros(len(failures), int),
        limits=np.array([alpha]),
        luck=np.array([[place], [rows + 1 - place]], float),
        style=style,
    )


def _of_mean_class(claim: Claim, rule: Conformal, batch: Batch, weighting: Weighting) -> Claim:
    facts: Any = rule._facts
    omega = np.array(_ranks.importances(rule.class_weights, facts.classes, facts.allowed), float)

    def row_weights(labels: Tensor) -> Array:
        own = labels.numpy(force=True)
        return omega[own] / np.bincount(own)[own]

    weights, labels = np.zeros(len(batch)), batch.true_labels[weighting.sample]
    weights[torch.arange(len(batch), device="cpu")[weighting.sample].numpy()] = row_weights(labels)
    luck = _luck_of_weighted(row_weights(rule.sorted_labels[0]), rule.alpha)
    unseen = float(np.delete(omega, labels.numpy(force=True)).sum())
    return replace(claim, name="mean class coverage", weights=weights, luck=luck, unseen=unseen)


def _luck_of_weighted(weights: Array, alpha: float) -> Array:
    """From the weights [n] of the calibration rows, by rising score."""
    missed = weights * (weights.cumsum() - weights <= alpha * weights.sum())
    return np.array([[alpha], [1 - alpha]]) * (1 + worth(weights, missed, np.zeros(len(weights), int), 1))


def _luck_of_cuts(rows: Array, limits: Array, delta: float | None) -> Array:
    """Beta(k + 1, n − k), for the most losses k with which n accepted calibration rows would have passed.

    Without a certificate, the cut is the last of many tries on those rows, so they count half.
    """
    from scipy.stats import binom  # Slow to import.

    if delta is None:
        return np.stack([rows / 2 * limits + 1, rows / 2 * (1 - limits) + 1]) * (rows > 0)
    delta /= max(1, int((rows > 0).sum()))
    counts = np.maximum(np.ceil(rows), [rows_needed(x, delta, None) for x in limits])
    passed = np.clip(binom.ppf(delta, counts, limits) - 1, 0, counts - 1)
    return np.stack([passed + 1, counts - passed]) * (rows > 0)


def _percent(fraction: float) -> str:
    return f"{100 * fraction:.10g}%"
