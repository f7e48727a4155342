"""One HTML page that shows what a classifier promised and what it did. It needs matplotlib and Jinja2."""

import base64
import io
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from importlib.resources import files
from typing import Any

import numpy as np

from torchsets import _extras, _files, metrics, plots
from torchsets._findings import Findings
from torchsets.calibration._split import SplitConformal
from torchsets.classifier import Data, SetClassifier

__all__ = ["write"]

_GALLERY = 12


def write(
    classifiers: SetClassifier | Mapping[str, SetClassifier],
    data: Data,
    path: str | os.PathLike[str],
    *,
    title: str = "",
    images: Any = None,
) -> None:
    """Measure a classifier, or several by name, on new rows, and write a page that needs no other file.

    `data` is `Outputs`, or a loader, which each classifier reads once. Without labels, the page shows drift.
    `images` [B, C, H, W] are those of its first rows; up to 12 are shown with their sets.
    """
    _extras.require("matplotlib", "jinja2")
    _files.writable(path)
    named = {"": classifiers} if isinstance(classifiers, SetClassifier) else classifiers
    if not (
        isinstance(named, Mapping) and named and all(isinstance(c, SetClassifier) for c in named.values())
    ):
        raise TypeError(f"classifiers must be a SetClassifier, or map names to some; got {classifiers!r:.80}")
    findings = {name: Findings(classifier, data) for name, classifier in named.items()}
    _write(findings, path, title, images)


def _write(
    findings: Mapping[str, Findings], path: str | os.PathLike[str], title: str, images: Any = None
) -> None:
    import jinja2

    sections = [
        {
            "name": name,
            "findings": found,
            "promise": found.classifier.summary.text.splitlines(),
            "worst": found.worst_classes() if found.measured else [],
            "plots": list(_plots(found, images)),
        }
        for name, found in findings.items()
    ]
    names = dict.fromkeys(line.name for found in findings.values() for line in found.lines)
    template = jinja2.Template(
        files("torchsets").joinpath("report.html").read_text("utf-8"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    with _files.replacing(path) as file:
        file.write(template.render(title=title, sections=sections, figures=names).encode(errors="replace"))


def _plots(found: Findings, images: Any) -> Iterator[dict[str, Any]]:
    c, prediction, measured = found.classifier, found.prediction, found.measured
    mask = prediction.mask
    if measured is None:
        old = np.zeros(mask.shape[1] + 1)
        for size, rows in found.old["sizes"]:
            old[size] = rows / found.old["rows"]
        shares: Any = {"at calibration": old, "these rows": metrics.size_distribution(mask).cpu().numpy()}
        yield _picture("Set sizes", lambda ax: plots._draw_sizes(ax, shares))
    else:
        labels = found.labels
        yield _picture("Set sizes", lambda ax: plots.set_sizes(mask, ax=ax))
        if isinstance(rule := c.rule, SplitConformal):
            values: Any = found.outputs._values_for(rule, mask)
            yield _picture(
                "Coverage against α, with its 95% interval",
                lambda ax: plots.coverage_by_alpha(rule, prediction.probs, labels, ax=ax, **values),
            )
        yield _picture(
            "Coverage of each class, with 95% intervals",
            lambda ax: plots.class_coverage(
                mask, labels, classes=prediction.classes, target=c.summary.coverage, ax=ax
            ),
        )

        def risks(ax: Any) -> None:
            plots.risk_by_acceptance(measured.risk, measured.losses, label="plug-in risk", ax=ax)
            if c.head is not None and c.summary.head_kept is not False:
                plots.risk_by_acceptance(prediction.uncertainty, measured.losses, label="head", ax=ax)
            if c.selector is not None and found.figures.risk is not None:
                ax.plot(found.figures.accept_rate, found.figures.risk, "ko", label="the selector")
                ax.legend(frameon=False)

        yield _picture("Risk against acceptance", risks)
    if images is not None:
        first = slice(min(_GALLERY, len(images), len(prediction)))
        truths = found.labels[first] if measured and found.labels.ndim == 1 else None
        yield _picture(
            "The first rows, with their sets",
            lambda ax: plots.images(images[first], prediction._rows(first), truths, ax=ax),
            wide=True,
        )


def _picture(caption: str, draw: Callable[[Any], object], wide: bool = False) -> dict[str, Any]:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    svg = io.BytesIO()
    # Text stays text, so the browser finds a font for any script.
    style: Any = {
        "svg.fonttype": "none",
        "svg.hashsalt": "",
        "axes.spines.top": False,
        "axes.spines.right": False,
    }
    with rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure((9.6, 3.8) if wide else (4.8, 3.2), layout="constrained")
        draw(figure.add_subplot())
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return {"caption": caption, "wide": wide, "svg": base64.b64encode(svg.getvalue()).decode()}
