"""The page, and the plots on it."""

import base64
import io
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from importlib import resources
from typing import Any

import numpy as np

from torchsets import metrics, plots
from torchsets._core import extras, files
from torchsets.calibration._split import SplitConformal
from torchsets.classifier import Data, SetClassifier
from torchsets.classifier._evaluation import changes_probabilities
from torchsets.classifier._prediction import some_rows
from torchsets.classifier._set_steps import rule_values
from torchsets.metrics._probabilities import BINS
from torchsets.plots import draw_reliability, draw_sizes
from torchsets.report._findings import Findings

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

    Example:
        >>> rows = ts.Outputs(logits=[[2.0, 0.0], [0.0, 1.0], [0.5, 0.0]], labels=[0, 1, 1])
        >>> ts.report.write(ts.SetClassifier(None, ts.rewards.TopK(1)), rows, "report.html")
    """
    extras.require("report", "matplotlib", "jinja2")
    files.writable(path)
    named = {"": classifiers} if isinstance(classifiers, SetClassifier) else classifiers
    if not (
        isinstance(named, Mapping) and named and all(isinstance(c, SetClassifier) for c in named.values())
    ):
        raise TypeError(f"classifiers must be a SetClassifier, or map names to some; got {classifiers!r:.80}")
    findings = {name: Findings(classifier, data) for name, classifier in named.items()}
    write_findings(findings, path, title, images)


def write_findings(
    findings: Mapping[str, Findings], path: str | os.PathLike[str], title: str, images: Any = None
) -> None:
    import jinja2

    sections = [
        {
            "name": name,
            "findings": found,
            "promise": found.summary.text.splitlines(),
            "worst": {"predicted classes": found.worst_answers(), "classes": found.worst_classes()}
            if found.measured
            else {},
            "plots": list(_plots(found, images)),
        }
        for name, found in findings.items()
    ]
    names = dict.fromkeys(line.name for found in findings.values() for line in found.lines)
    template = jinja2.Template(
        resources.files("torchsets.report").joinpath("page.html").read_text("utf-8"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    page = template.render(title=title, sections=sections, figures=names).encode(errors="replace")
    files.write_whole(path, lambda file: file.write(page))


def _plots(found: Findings, images: Any) -> Iterator[dict[str, Any]]:
    c, prediction, sample = found.classifier, found.prediction, found.sample
    mask = sample.mask
    if not found.measured:
        old = np.zeros(mask.shape[1] + 1)
        for size, rows in found.old.sizes:
            old[size] = rows / found.old.rows
        fractions: Any = {"at calibration": old, "these rows": metrics.size_distribution(mask).cpu().numpy()}
        yield _picture("Set sizes", lambda ax: draw_sizes(ax, fractions))
    else:
        labels = sample.true_labels
        yield _picture("Set sizes", lambda ax: plots.set_sizes(mask, ax=ax))
        if isinstance(rule := c.rule, SplitConformal):
            values: Any = rule_values(rule, sample)
            yield _picture(
                "Coverage against α, with its 95% interval",
                lambda ax: plots.coverage_by_alpha(rule, sample.probs, labels, ax=ax, **values),
            )
        yield _picture(
            "Coverage of each class, with 95% intervals",
            lambda ax: plots.class_coverage(
                mask, labels, classes=prediction.classes, target=found.summary.coverage, ax=ax
            ),
        )

        def risks(ax: Any) -> None:
            plots.risk_by_acceptance(sample.risk, sample.losses, label="plug-in risk", ax=ax)
            if c.head is not None and found.summary.head_kept is not False:
                plots.risk_by_acceptance(sample.uncertainty, sample.losses, label="head", ax=ax)
            if c.selector is not None and found.figures.risk is not None:
                ax.plot(found.figures.accept_rate, found.figures.risk, "ko", label="the selector")
                ax.legend(frameon=False)

        yield _picture("Risk against acceptance", risks)
        if (before := sample.model_figures) is not None:

            def reliabilities(ax: Any) -> None:
                if changed := changes_probabilities(found.figures):
                    draw_reliability(ax, before, BINS, "the model's own")
                plots.reliability(sample.probs, labels, label="in use" if changed else None, ax=ax)

            yield _picture("Reliability, with 95% intervals", reliabilities)
    if images is not None:
        first = slice(min(_GALLERY, len(images), len(prediction)))
        truths = found.rows.true_labels[first] if found.measured and not sample.kind.multilabel else None
        yield _picture(
            "The first rows, with their sets",
            lambda ax: plots.images(images[first], some_rows(prediction, first), truths, ax=ax),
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
