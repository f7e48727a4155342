"""Plots. Each draws on the matplotlib axis `ax`, by default the current one, and returns it.

They need matplotlib. Names are drawn as typed, never as mathematics.
"""

import math
import textwrap
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from torchsets import metrics
from torchsets._core import checks, extras, intervals
from torchsets._core.errors import TooFewRowsWarning
from torchsets.calibration._split import SplitConformal
from torchsets.metrics._measures import BINS, by_confidence, checked_row_figures, class_rows
from torchsets.results._prediction import Prediction
from torchsets.taxonomy import _names

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["class_coverage", "coverage_by_alpha", "images", "reliability", "risk_by_acceptance", "set_sizes"]

_PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
_GUIDE: dict[str, Any] = {"color": "0.35", "linestyle": "--", "linewidth": 1}
_NAMED_CLASSES, _BARS, _POINTS = 25, 40, 500


def coverage_by_alpha(
    rule: SplitConformal[Any],
    probs: Any,
    labels: Any,
    *,
    alphas: Any = None,
    ax: "Axes | None" = None,
    **per_row: Any,
) -> "Axes":
    """Plot a conformal rule's coverage on new rows against α, beside the line 1 − α.

    The band is the 95% interval for those rows.

    Args:
        rule: a calibrated conformal rule.
        probs, labels: the probabilities [B, N] and the true classes [B] of the new rows.
        alphas: the values of α. The default is the rule's own, and 15 from 0.01 to 0.5.
        ax: the matplotlib axis to draw on. The default is the current one.
        per_row: any further values that the rule takes for each row, such as `group`.

    Examples:
        >>> probs, labels = torch.randn(400, 3).softmax(1), torch.randint(3, (400,))
        >>> rule = ts.Conformal(ts.scores.LAC(), 0.1).calibrate(probs[:200], labels[:200])
        >>> ts.plots.coverage_by_alpha(rule, probs[200:], labels[200:]).figure.savefig("coverage.png")
    """
    if not isinstance(rule, SplitConformal):
        raise TypeError(f"rule must be a conformal rule, such as classifier.rule; got {type(rule).__name__}")
    ax = _axis(ax)
    alphas = np.sort(np.append(np.linspace(0.01, 0.5, 15), rule.alpha) if alphas is None else alphas)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", TooFewRowsWarning)
        masks = (rule.with_alpha(alpha)(probs, **per_row) for alpha in alphas)
        fractions = np.array([float(metrics.coverage(mask, labels)) for mask in masks])
    ax.plot(alphas, 1 - alphas, **_GUIDE, label="promised")
    (line,) = ax.plot(alphas, fractions, marker=".", label="measured")
    band = intervals.of_rate((fractions * len(probs)).round(), len(probs))
    ax.fill_between(alphas, *band, color=line.get_color(), alpha=0.2, linewidth=0)
    ax.set(xlabel="α", ylabel="coverage")
    ax.legend(frameon=False)
    return ax


def set_sizes(mask: Any, *, ax: "Axes | None" = None) -> "Axes":
    """Plot on `ax` the fraction of the sets in `mask` [B, N] with each size, in up to 40 equal ranges.

    Examples:
        >>> ts.plots.set_sizes([[1, 0], [1, 0], [1, 1]]).figure.savefig("sizes.png")
    """
    draw_sizes(ax := _axis(ax), {None: metrics.size_distribution(mask).cpu().numpy()})
    return ax


def class_coverage(
    mask: Any,
    labels: Any,
    *,
    classes: Sequence[str] | None = None,
    target: float | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Plot each class's coverage with its 95% interval, from the worst to the best.

    Classes without rows are left out.

    Args:
        mask, labels: the sets [B, N] and the true classes [B].
        classes: the names of the classes, which are shown if there are at most 25.
        target: a coverage to mark with a line.
        ax: the matplotlib axis to draw on. The default is the current one.

    Examples:
        >>> ax = ts.plots.class_coverage([[1, 0], [1, 0], [1, 1]], [0, 1, 1], target=0.9)
        >>> ax.figure.savefig("classes.png")
    """
    ax, fractions = _axis(ax), metrics.class_coverage(mask, labels).cpu().numpy()
    names = _names.as_names(classes or range(len(fractions)))
    assert names is not None
    checks.same_classes(len(fractions), len(names), "the list `classes`")
    rows = class_rows(checks.mask(mask), labels).cpu().numpy()
    order = fractions.argsort(kind="stable")[: np.count_nonzero(rows)]
    fractions, rows, places = fractions[order], rows[order], np.arange(1, len(order) + 1)
    low, high = intervals.of_rate((fractions * rows).round(), rows)
    if len(order) <= _NAMED_CLASSES:
        ax.errorbar(places, fractions, [fractions - low, high - fractions], fmt="o", markersize=4)
        shown = [_clipped(names[label], 18) for label in order]
        slant: dict[str, Any] = {"rotation": 60, "ha": "right", "rotation_mode": "anchor"}
        ax.set_xticks(places, shown, **_PLAIN, **(slant if max(map(len, shown), default=0) > 2 else {}))
        ax.set(xlabel="class")
    else:
        kept = _thinned(len(order))
        (line,) = ax.plot(places[kept], fractions[kept])
        ax.fill_between(places[kept], low[kept], high[kept], color=line.get_color(), alpha=0.2, linewidth=0)
        ax.set(xlabel="classes, from the worst to the best")
    if target is not None:
        ax.axhline(target, **_GUIDE)
    ax.set(ylabel="coverage")
    return ax


def risk_by_acceptance(
    uncertainty: Any, losses: Any, *, label: str | None = None, ax: "Axes | None" = None
) -> "Axes":
    """Plot the mean loss of the most certain rows against the acceptance rate. Call it again to compare.

    Args:
        uncertainty, losses: each row's uncertainty and its loss, both [B].
        label: the curve's name in the legend.
        ax: the matplotlib axis to draw on. The default is the current one.

    Examples:
        >>> ts.plots.risk_by_acceptance([0.1, 0.2, 0.3, 0.4], [0, 0, 1, 1]).figure.savefig("risk.png")
    """
    ax = _axis(ax)
    rates, risks = (x.cpu().numpy() for x in metrics.risk_coverage(uncertainty, losses))
    kept = _thinned(len(rates))
    ax.plot(rates[kept], risks[kept], label=label)
    ax.set(xlabel="acceptance rate", ylabel="risk of the accepted", xlim=(0, 1))
    if label is not None:
        _plain_legend(ax)
    return ax


def reliability(
    probs: Any, labels: Any, *, bins: int = BINS, label: str | None = None, ax: "Axes | None" = None
) -> "Axes":
    """Plot how often the top class is right against its probability, with 95% intervals.

    Probabilities that are right lie on the diagonal. Call it again to compare.

    Args:
        probs, labels: the probabilities [B, N] and the true classes [B].
        bins: the number of equal ranges of the top probability.
        label: the curve's name in the legend.
        ax: the matplotlib axis to draw on. The default is the current one.

    Examples:
        >>> ts.plots.reliability([[0.8, 0.2], [0.3, 0.7]], [0, 0]).figure.savefig("reliability.png")
    """
    draw_reliability(
        ax := _axis(ax), checked_row_figures(probs, labels), checks.integer("bins", bins, 1), label
    )
    return ax


def images(
    images: Any, prediction: Prediction, labels: Any = None, *, columns: int = 6, ax: "Axes | None" = None
) -> "Axes":
    """Draw a grid of images, each above its set.

    Args:
        images: up to 100 images [B, C, H, W], with 1 or 3 channels. They may be normalised.
        prediction: the classifier's prediction for them.
        labels: the true classes, [B]. With them, a set that misses is red and shows the truth.
        columns: the number of images in a row.
        ax: the matplotlib axis to draw on. The default is the current one.

    Examples:
        >>> prediction = ts.SetClassifier(None, ts.rewards.TopK(1))([[2.0, 0.0], [0.0, 1.0]])
        >>> ts.plots.images(torch.rand(2, 3, 8, 8), prediction, [0, 0]).figure.savefig("images.png")
    """
    x = checks.per_row("images", images, prediction.mask).cpu().float()
    if x.ndim != 4 or x.shape[1] not in (1, 3) or not 1 <= len(x) <= 100:
        raise ValueError(
            f"images must have shape [B, C, H, W], with B in 1..100 and C 1 or 3; got {list(x.shape)}"
        )
    truths = [None] * len(x) if labels is None else checks.labels(labels, prediction.mask).tolist()
    names = prediction.classes or tuple(map(str, range(prediction.mask.shape[1])))
    ax, columns = _axis(ax), min(checks.integer("columns", columns, 1), len(x))
    rows = math.ceil(len(x) / columns)
    ax.set_axis_off()
    for index, (image, members, truth) in enumerate(zip(x, prediction.sets(), truths, strict=True)):
        row, column = divmod(index, columns)
        left, bottom = (column + 0.05) / columns, 1 - (row + 0.64) / rows
        panel = ax.inset_axes((left, bottom, 0.9 / columns, 0.62 / rows))
        image = (image - image.min()) / (image.max() - image.min()).clamp(min=torch.finfo().tiny)
        panel.imshow(image.expand(3, -1, -1).permute(1, 2, 0).numpy())
        panel.set_axis_off()
        missed = truth is not None and truth not in members
        listed = ", ".join(_clipped(names[label], 16) for label in members[:3]) or "no class"
        lines = textwrap.wrap(listed + (f" +{len(members) - 3}" if len(members) > 3 else ""), 20)
        lines += ["(abstains)"] * (not prediction.accepted[index])
        lines += [f"truth: {_clipped(names[truth], 14)}"] if truth is not None and missed else []
        style: dict[str, Any] = {"ha": "center", "va": "top", "color": "C3" if missed else "black"}
        panel.text(0.5, -0.04, "\n".join(lines), transform=panel.transAxes, fontsize=8, **style, **_PLAIN)
    return ax


def draw_sizes(ax: "Axes", fractions: dict[str | None, Any]) -> None:
    """Bars side by side, for each named list of the fractions of the sizes 0…N."""
    from matplotlib.ticker import MaxNLocator

    count = 1 + max(np.flatnonzero(each)[-1] for each in fractions.values())
    width = math.ceil(count / _BARS)
    starts, part = np.arange(0, count, width), 0.9 * width / len(fractions)
    for index, (label, each) in enumerate(fractions.items()):
        heights = np.add.reduceat(each[:count], starts)
        ax.bar(starts - 0.5 + 0.05 * width + index * part, heights, part, align="edge", label=label)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="set size", ylabel="fraction of the rows")
    if len(fractions) > 1:
        ax.legend(frameon=False)


def draw_reliability(ax: "Axes", figures: torch.Tensor, bins: int, label: str | None) -> None:
    """Draw the plot of `reliability` from the `row_figures` of some probabilities."""
    rows, confidence, accuracy = (x.cpu().numpy() for x in by_confidence(figures, bins))
    rows, confidence, accuracy = rows[rows > 0], confidence[rows > 0], accuracy[rows > 0]
    low, high = intervals.of_rate((accuracy * rows).round(), rows)
    ax.plot([0, 1], [0, 1], **_GUIDE)
    (line,) = ax.plot(confidence, accuracy, marker=".", label=label)
    ax.vlines(confidence, low, high, color=line.get_color(), alpha=0.35)
    ax.set(xlabel="probability of the top class", ylabel="how often it is right")
    if label is not None:
        _plain_legend(ax)


def _plain_legend(ax: "Axes") -> None:
    for text in ax.legend(frameon=False).get_texts():
        text.set(**_PLAIN)


def _axis(ax: "Axes | None") -> "Axes":
    if ax is not None:
        return ax
    extras.require("report", "matplotlib")
    from matplotlib import pyplot

    return pyplot.gca()


def _thinned(count: int) -> Any:
    """Enough of the indices 0…count−1 to draw a curve, with both ends."""
    return np.unique(np.linspace(0, count - 1, _POINTS).round().astype(int))


def _clipped(name: str, width: int) -> str:
    name = "".join(letter if letter.isprintable() else " " for letter in name)
    return name if len(name) <= width else name[: width - 1] + "…"
