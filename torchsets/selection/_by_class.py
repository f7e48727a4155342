"""A selector's threshold for each predicted class, or group of classes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsets._core import checks
from torchsets._core.draws import shuffled
from torchsets._core.errors import NothingAcceptedWarning, TooFewRowsWarning, warn
from torchsets.selection import _certificate
from torchsets.selection._cuts import NOTHING, Target
from torchsets.taxonomy._groups import By, of_classes
from torchsets.taxonomy._matching import listed
from torchsets.taxonomy._taxonomy import Taxonomy

_LINES = 100
_POOLING = 10
"""With a certificate, one row in so many decides which groups are pooled."""


@dataclass(frozen=True)
class Classes:
    """What a classifier knows of its classes: how many, their names, and which can occur."""

    count: int
    names: Sequence[str] | None = None
    allowed: Sequence[int] | None = None


def fixed_count(by: By, risk: Any) -> int | None:
    """How many classes these settings are for, if they say."""
    if isinstance(by, Taxonomy | tuple):
        return len(by)
    return len(risk) if isinstance(risk, tuple) else None


def risk_setting(risk: Any, by: By) -> float | tuple[float, ...]:
    """`Selector(risk=…)`, checked."""
    if by is None or not np.ndim(risk):
        return checks.number("risk", risk, 0)
    risks = checks.frozen(checks.per_class("risk", risk))
    if isinstance(by, Taxonomy | tuple):
        risks_of_groups(risks, int(of_classes(by, len(by)).max()) + 1)
    return risks


def checked_predicted(predicted: Any, s: Tensor, count: int | None) -> Tensor:
    if predicted is None:
        raise TypeError("a selector with by= needs each row's predicted class, as predicted=probs.argmax(1)")
    found = checks.integers("predicted", predicted, len(s)).to(s.device)
    if len(found) and not 0 <= found.min() <= found.max() < (count or checks.MAX_CLASSES):
        raise ValueError(
            f"predicted must lie in 0..{(count or checks.MAX_CLASSES) - 1}, got {int(found.min())}.."
            f"{int(found.max())}; number the classes from 0"
        )
    return found


def risks_of_groups(risk: Any, groups: int) -> list[Any]:
    if isinstance(risk, tuple) and len(risk) != groups:
        raise ValueError(
            f"risk has {len(risk)} values, but by= makes {groups} groups; give one, or one for each"
        )
    return list(risk) if isinstance(risk, tuple) else [risk] * groups


def cuts(
    target: Target, by: By, risk: Any, min_rows: int | None, classes: Classes, *columns: Tensor
) -> tuple[Tensor, list[dict[str, Any]]]:
    """θ and τ [N + 1, 2], the last for any further class; and a record of each group.

    The `columns` [n] are the uncertainties, the losses and the predicted classes. Given the last, each
    group's rows are independent draws from that group, so the groups that have rows can divide δ.
    """
    s, losses, predicted = (x.cpu() for x in columns)
    group_of = of_classes(by, classes.count)
    count = int(group_of.max()) + 1
    risks, names = risks_of_groups(risk, count), _names(by, group_of, classes.names)
    pooled = torch.zeros(count + 1, dtype=torch.bool, device="cpu")
    if min_rows is not None:
        counts = group_of[predicted].bincount(minlength=count + 1)
        if target.delta is not None:
            # The rows of a pool that their own counts had formed would not be a sample of it.
            order = shuffled(len(s), target.seed)
            spent, rest = order.tensor_split([len(s) // _POOLING])
            counts = group_of[predicted[spent]].bincount(minlength=count + 1) * (_POOLING - 1)
            s, losses, predicted = s[rest], losses[rest], predicted[rest]
        pooled = counts < min_rows
    members = pooled[:count].nonzero()[:, 0].tolist()
    risks.append(None if risk is None else min([risks[group] for group in members] or risks))
    names.append(f"the pool of {listed([names[group] for group in members])}")
    group_of = group_of.masked_fill(pooled[group_of], count)

    group_of_row = group_of[predicted]
    sizes = group_of_row.bincount(minlength=count + 1)
    rows_of, tested = (
        group_of_row.argsort(stable=True).split(sizes.tolist()),
        max(1, int(sizes.count_nonzero())),
    )
    table, records = torch.tensor(NOTHING, dtype=torch.float64, device="cpu").repeat(count + 1, 1), []
    for group in (
        group_of[slice(None) if classes.allowed is None else list(classes.allowed)].unique().tolist()
    ):
        rows = rows_of[group]
        delta = None if target.delta is None else target.delta / (tested + (not len(rows)))
        own = replace(target, risk=risks[group], delta=delta, in_group=True)
        theta, tau = own.cut(s[rows], losses[rows]) if len(rows) else NOTHING
        table[group] = table.new_tensor([theta, tau])
        accepted = float((s[rows] < theta).sum() + tau * (s[rows] == theta).sum())
        more = None
        if not accepted and own.risk is not None and delta is not None:
            more = _certificate.rows_lacking(s[rows], losses[rows], own.risk, delta, own.max_loss)
        record = {
            "name": names[group],
            "classes": (group_of == group).nonzero()[:, 0].tolist(),
            "rows": len(rows),
            "risk": own.risk,
            "threshold": theta,
        }
        records.append(record | {"accept_rate": accepted / max(1, len(rows)), "more_rows": more})
    if idle := [record["name"] for record in records if not record["accept_rate"]]:
        warn(
            f"nothing will be accepted for {len(idle)} of the {len(records)} predicted classes or groups: "
            f"{listed(idle)}. The summary says what each lacks. Give more rows, pool small ones with "
            "min_rows, or use coarser groups, such as by=taxonomy",
            TooFewRowsWarning if len(idle) < len(records) else NothingAcceptedWarning,
        )
    return table[torch.cat([group_of, torch.tensor([count], device="cpu")])], records


def in_words(records: Sequence[dict[str, Any]], with_risk: bool) -> list[str]:
    """A line for each group, up to 100 of those with the most rows."""

    def line(record: dict[str, Any]) -> str:
        start = f"  {record['name']}: {record['rows']} rows, " + (
            f"risk {record['risk']:g}, " if with_risk else ""
        )
        if record["accept_rate"]:
            theta = (
                "any uncertainty"
                if record["threshold"] == math.inf
                else f"threshold {record['threshold']:.4g}"
            )
            return f"{start}{theta}, accepts {record['accept_rate']:.1%}"
        more = record["more_rows"]
        return f"{start}accepts nothing" + (
            "" if more is None else f"; needs at least {more} more labelled rows"
        )

    shown = sorted(sorted(range(len(records)), key=lambda index: -records[index]["rows"])[:_LINES])
    rest = [f"  {len(records) - _LINES} more are in selector.groups."] * (len(records) > _LINES)
    return [*(line(records[index]) for index in shown), *rest]


def _names(by: By, group_of: Tensor, names: Sequence[str] | None) -> list[str]:
    if isinstance(by, tuple):
        return [f"group {number}" for number in sorted(set(by))]
    if isinstance(by, Taxonomy):
        blocks = dict(zip(group_of.tolist(), (path[0] for path in by.paths), strict=True))
        return [str(blocks[group]) for group in range(len(blocks))]
    return list(names) if names else [f"class {label}" for label in range(len(group_of))]
