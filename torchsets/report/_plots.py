"""The page's plots, each as an SVG in base 64."""

import base64
import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from torchsets import metrics, plots
from torchsets.assessment._evaluation import changes_probabilities
from torchsets.metrics._measures import BINS
from torchsets.report._findings import Findings, Sets, ranking

_INK = "#1c2430"
_STYLE: Any = {
    "svg.fonttype": "none",  # Text stays text, so the browser finds a font for any script.
    "svg.hashsalt": "",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8ebef",
    "text.usetex": False,
}


def comparison(findings: Sequence[Findings]) -> dict[str, str] | None:
    """A numbered point for each predictor: its answers if any predictor selects, and else its sets."""
    from scipy.sparse.csgraph import connected_components  # Slow to import.

    caption, hollow = "Each predictor by its number. Lower and further right is better.", []
    if any(found.answers.declines for found in findings):
        hollow = [number for number, found in enumerate(findings, 1) if found.outcome.answer_size]
        caption += " A hollow point answers with sets, and not with one class." * bool(hollow)
        points = [(found.outcome.answer_rate, found.outcome.error_rate) for found in findings]
        axes, percent = {"xlabel": "answered automatically", "ylabel": "wrong, of the answers"}, "xy"
    else:
        points = [(found.figures.coverage, found.figures.mean_size) for found in findings]
        axes, percent = {"xlabel": "sets that hold the truth", "ylabel": "mean set size"}, "x"
    shown = {number: (x, y) for number, (x, y) in enumerate(points, 1) if y is not None}
    if len(shown) < 2:
        return None
    with _plot(caption, percent) as (ax, plot):
        xy = np.array(list(shown.values()))
        ax.scatter(*xy.T, edgecolors="C0", c=["white" if number in hollow else "C0" for number in shown])
        ax.margins(0.1)
        # Points that lie together share one label.
        scaled = xy / np.maximum(np.ptp(xy, axis=0), 1e-9)
        count, clusters = connected_components((np.abs(scaled[:, None] - scaled) < (0.09, 0.1)).all(2))
        for own in clusters == np.arange(count)[:, None]:
            numbers = ", ".join(map(str, np.array(list(shown))[own][xy[own, 0].argsort(kind="stable")]))
            _label(ax, numbers, xy[own, 0].mean(), xy[own, 1].max(), "center")
        ax.set(**axes)
    return plot


def sizes_by_coverage(points: Sequence[Sets], alpha: Any) -> dict[str, str]:
    with _plot("The price of more coverage, in classes. Each point is an α.", "x") as (ax, plot):
        ax.plot([x.coverage for x in points], [x.size for x in points], marker="o", markersize=4)
        # Of several that give the same sets, one is labelled.
        by_place = {(x.coverage, x.size): x for x in sorted(points, key=lambda x: x.alpha == alpha)}
        for x in by_place.values():
            _label(ax, f"{x.alpha:g}" + " (now)" * (x.alpha == alpha), x.coverage, x.size)
        ax.plot(*next((x.coverage, x.size) for x in points if x.alpha == alpha), "o", color=_INK)
        ax.margins(0.12)
        ax.set(xlabel="sets that hold the truth", ylabel="mean set size", ylim=(0, None))
    return plot


def risks(found: Findings) -> dict[str, str]:
    c, rows = found.classifier, found.sample
    has_head = c.head is not None and found.summary.head_kept is not False
    with _plot("The price of more answers, in risk. The surest rows are accepted first.", "x") as (ax, plot):
        plots.risk_by_acceptance(
            ranking(found), rows.losses, label="with the head" if has_head else None, ax=ax
        )
        if has_head:
            plots.risk_by_acceptance(rows.risk, rows.losses, label="by the probabilities", ax=ax)
        if c.selector is not None and found.figures.risk is not None:
            ax.plot(found.figures.accept_rate, found.figures.risk, "o", color=_INK, clip_on=False)
            _label(ax, "now", found.figures.accept_rate, found.figures.risk)
        ax.set(xlabel="accepted")
    return plot


def reliability(found: Findings) -> dict[str, str]:
    rows, changed = found.sample, changes_probabilities(found.figures)
    caption = "Below the dashed line, it is surer than it should be. The bars are 95% intervals."
    with _plot(caption, "xy") as (ax, plot):
        plots.reliability(rows.probs, rows.true_labels, label="in use" if changed else None, ax=ax)
        if changed and rows.model_figures is not None:
            plots.draw_reliability(ax, rows.model_figures, BINS, "the model's own")
    return plot


def sizes(found: Findings) -> dict[str, str] | None:
    """Beside those at calibration, if there are no labels. None where all sets have one size."""
    fractions: Any = {"these rows": metrics.size_distribution(found.sample.mask).cpu().numpy()}
    if not found.measured:
        fractions["at calibration"] = old = np.zeros_like(fractions["these rows"])
        for size, rows in found.old.sizes:
            old[size] = rows / found.old.rows
    if np.count_nonzero(sum(fractions.values())) < 2:
        return None
    with _plot("How many classes the sets hold.", "y") as (ax, plot):
        plots.draw_sizes(ax, fractions)
    return plot


def _label(ax: Any, text: str, x: float, y: float, side: str = "right") -> None:
    ax.annotate(text, (x, y), (0, 6), textcoords="offset points", ha=side)


@contextmanager
def _plot(caption: str, percent: str) -> Iterator[tuple[Any, dict[str, str]]]:
    """An axis to draw on, and the record that has the picture afterwards. `percent` names axes."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter

    plot, svg = {"caption": caption}, io.BytesIO()
    with rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure((4.4, 2.9), layout="constrained")
        yield (ax := figure.add_subplot()), plot
        for name in percent:
            getattr(ax, f"{name}axis").set_major_formatter(FuncFormatter(lambda x, _: f"{100 * x:.4g}%"))
        figure.savefig(svg, format="svg", metadata={"Date": None})
    plot["svg"] = base64.b64encode(svg.getvalue()).decode()
