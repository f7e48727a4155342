"""The tables that the recipes print."""

from collections.abc import Mapping
from typing import Any

from torchsets.assessment._evaluation import Evaluation

_COLUMNS = {
    "passes": ("passes", "d"),
    "top1": ("top-1", ".2%"),
    "coverage": ("coverage", ".2%"),
    "mean_size": ("set size", ".2f"),
    "matched_size": ("at equal coverage", ".2f"),
    "saving": ("smaller by", ".1%"),
    "wrong_block": ("wrong block", ".2f"),
    "accept_rate": ("accepted", ".2%"),
    "risk": ("risk", ".4f"),
    "aurc": ("AURC", ".4f"),
    "baseline_aurc": ("plug-in AURC", ".4f"),
    "head": ("head", ""),
}


def figures(evaluation: Evaluation) -> dict[str, Any]:
    """One row of the table. Without a selector, the risk and the AURC decide nothing and are left out.

    Examples:
        >>> rows = ts.Outputs(logits=[[2.0, 0.0], [0.0, 1.0]], labels=[0, 0])
        >>> ts.recipes.figures(ts.SetClassifier(None, ts.rewards.TopK(1)).evaluate(rows))["coverage"]
        0.5
    """
    row = dict(evaluation)
    row["head"] = {None: None, True: "kept", False: "dropped"}[evaluation.summary.head_kept]
    if "selector" not in evaluation.summary.rows:
        row |= dict.fromkeys(["accept_rate", "risk", "aurc", "baseline_aurc"])
    return row


def table(rows: Mapping[str, Mapping[str, Any]], columns: Mapping[str, tuple[str, str]] = _COLUMNS) -> str:
    """Named rows as text. `columns` has a heading and a format for each key; one with no values is left out.

    Examples:
        >>> print(ts.recipes.table({"LAC": {"coverage": 0.9, "mean_size": 2.5}}))
             coverage  set size
        LAC    90.00%      2.50
    """
    shown = {key: c for key, c in columns.items() if any(row.get(key) is not None for row in rows.values())}
    lines = [["", *(heading for heading, _ in shown.values())]]
    for name, row in rows.items():
        lines.append(
            [name, *("-" if row[k] is None else format(row[k], spec) for k, (_, spec) in shown.items())]
        )
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in lines)
