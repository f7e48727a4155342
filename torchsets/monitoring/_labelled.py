"""What labels can check: the promises in a classifier's summary."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from torchsets._core.grouping import Array
from torchsets.assessment._wealth import Family, Rows, beta_bound, slack, within_groups
from torchsets.calibration import Conformal, OnlineConformal
from torchsets.classifier import _claims
from torchsets.classifier._classifier import SetClassifier, chain_of
from torchsets.rewards import TopK
from torchsets.selection import Selector


def families(c: SetClassifier) -> Iterator[Family | str]:
    """A string names something that cannot be watched, and why."""
    rule: Any = c.rule
    summary = c.summary
    if isinstance(rule, Conformal) and summary.coverage is not None:
        if rule.by is None:
            yield _by_rank(rule, None)
        else:
            yield from (_overall(rule.alpha, int(rule.counts.sum())), _by_rank(rule, c))
    elif summary.mean_class_coverage is not None:
        yield "the mean class coverage itself; the miss rate over rows stands in for it"
        yield _overall(
            float((rule.sorted_scores[0] < rule.threshold).cpu().double().mean()), int(rule.counts.sum())
        )
    elif isinstance(rule, OnlineConformal):
        yield "the long-run coverage, which holds for any data"
    elif "rule" in summary.rows and hasattr(rule, "alpha") and "rule" not in chain_of(c).readiness.stale():
        yield _overall(rule.alpha, getattr(rule._facts, "effective_rows", summary.rows["rule"]))
    if c.selector is not None:
        if summary.risk is None:
            yield "the risk of the accepted rows, which has no certificate; give the selector a delta"
        elif c.allowed is not None and not isinstance(c.loss, str | TopK):
            yield "the risk of the accepted rows, since its reward judges the sets before allowed= acts"
        else:
            yield _risk(c.selector, c)


def _misses(rows: Rows, blocks: Array) -> Array:
    return within_groups(blocks, 0, 1, rows.missed, rows.weights)


def _overall(usual: float, count: float) -> Family:
    rate = np.array([usual])
    return Family(
        "the coverage", ["misses"], rate, lambda x: rate + slack(count, x), _misses, is_proven=False
    )


def _by_rank(rule: Conformal, c: SetClassifier | None) -> Family:
    (ranks, rest), usual = _claims.luck_of_ranks(rule), np.full(len(rule.counts), rule.alpha)
    # The rows of a pool are no plain sample of it. A second parameter of 0 makes the bound 1.
    is_pool = (np.arange(len(ranks)) == len(ranks) - 1) & _claims.has_pool(rule)
    rest = np.where(is_pool | (ranks == 0), 0, rest)
    if c is None:
        return Family("the coverage", ["misses"], usual, lambda x: beta_bound(ranks, rest, x), _misses)

    def counts(rows: Rows, blocks: Array) -> Array:
        if rule.by == "accepted":  # Labels from one side are a fair sample of that side.
            return within_groups(blocks, _claims.group_of_rows(rule, rows.accepted), len(ranks), rows.missed)
        entries = rows.per_row["group"].numpy(force=True).ravel() if rule.by == "group" else rows.labels
        groups = _claims.group_of_rows(rule, entries)
        return within_groups(blocks, groups, len(ranks), rows.missed, rows.weights)

    words = [
        f"misses among {name}" for name in _claims.group_names(rule, chain_of(c).names(len(rule.groups)))
    ]
    return Family("the coverage of each group", words, usual, lambda x: beta_bound(ranks, rest, x), counts)


def _risk(selector: Selector, c: SetClassifier) -> Family:
    scale, records = selector.largest_loss or 1, selector.groups or [{"risk": selector.risk}]
    words = ["losses among the accepted rows" + (f" of {x['name']}" if "name" in x else "") for x in records]
    group_of = None
    if selector.groups:
        group_of = _claims.record_of_each_class(selector)

    def counts(rows: Rows, blocks: Array) -> Array:
        groups = 0 if group_of is None else group_of[rows.predicted.clip(max=len(group_of) - 1)]
        return within_groups(blocks, groups, len(records), (rows.losses / scale).clip(max=1), rows.accepted)

    return Family(
        "the certified risk", words, np.array([x["risk"] for x in records]) / scale, None, counts, scale=scale
    )
