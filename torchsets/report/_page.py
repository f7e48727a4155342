"""The page: which tables and plots it has for which predictors."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torchsets._core import __version__, checks, extras, files
from torchsets._core.markup import Table
from torchsets.assessment import _verdict
from torchsets.classifier._classifier import Data, SetClassifier
from torchsets.report import _findings, _plots
from torchsets.report._findings import Findings
from torchsets.report._outcome import of_100
from torchsets.report._photos import Photos

_CARDS, _LISTED = 12, 4


def write(
    classifiers: SetClassifier | Mapping[str, SetClassifier],
    data: Data,
    path: str | os.PathLike[str],
    *,
    title: str = "",
    images: Any = None,
    embed_photos: bool = False,
) -> None:
    """Measure a classifier, or several by name, on new rows, and write the findings as one HTML page.

    Args:
        data: `Outputs`, or a loader, which each classifier reads once. Without labels, the page shows drift.
        images: those of the rows, or of the first ones, to put into the page, as [B, C, H, W] or a data set;
            or False to show none. By default the page links to the rows' files, by paths relative to it.
        embed_photos: put small copies of the photos into the page, so that it can be sent alone. They come
            from the rows' files, or from the data set of a loader that does not shuffle.

    Examples:
        >>> rows = ts.Outputs(logits=[[2.0, 0.0], [0.0, 1.0], [0.5, 0.0]], labels=[0, 1, 1])
        >>> ts.report.write(ts.SetClassifier(None, ts.rewards.TopK(1)), rows, "report.html")
    """
    extras.require("report", "matplotlib", "jinja2")
    files.writable(path, "report")
    checks.flag("embed_photos", embed_photos)
    named = {"": classifiers} if isinstance(classifiers, SetClassifier) else classifiers
    if not (
        isinstance(named, Mapping) and named and all(isinstance(c, SetClassifier) for c in named.values())
    ):
        raise TypeError(f"classifiers must be a SetClassifier, or map names to some; got {classifiers!r:.80}")
    findings = {name: Findings(classifier, data) for name, classifier in named.items()}
    write_findings(findings, path, title, data, images, embed_photos)


def write_findings(
    findings: Mapping[str, Findings],
    path: files.Name,
    title: str,
    data: Data,
    images: Any,
    embed_photos: bool,
) -> None:
    import jinja2

    each = list(findings.values())
    photos = [Photos(images, data, found.paths, path, embed_photos) for found in each]
    # What depends on the probabilities alone stands once, for all predictors that have the same.
    leaders = [next(k for k, other in enumerate(each) if _are_alike(found, other)) for found in each]
    shared = [
        {
            "of": [k for k, x in enumerate(leaders) if x == leader],
            **_of_probabilities(each[leader], photos[leader]),
        }
        for leader in sorted(set(leaders))
        if each[leader].measured and not each[leader].rows.kind.multilabel
    ]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("torchsets.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("page.html").render(
        title=title,
        predictors=[_of_predictor(*pair, own) for pair, own in zip(findings.items(), photos, strict=True)],
        shared=shared,
        comparison=_compared(each),
        comparison_plot=_plots.comparison(each) if each[0].measured else None,
        noun="images" if photos[0].count else each[0].noun,
        headings=_verdict.HEADINGS,
        of_100=of_100,
        version=__version__,
    )
    files.write_whole(path, lambda file: file.write(page.encode(errors="replace")))


def _are_alike(one: Findings, other: Findings) -> bool:
    return one.rows.names == other.rows.names and torch.equal(
        one.sample.probs.cpu(), other.sample.probs.cpu()
    )


def _compared(findings: Sequence[Findings]) -> Table:
    """A column that no predictor has a figure in is left out."""
    table = [
        {
            "answered": f"{found.outcome.answer_rate:.1%}",
            "with so many classes": _shown(found.outcome.answer_size, ".2f"),
            "wrong, of those": _shown(found.outcome.error_rate, ".1%"),
            "shortlist for the rest": _shown(found.outcome.shortlist, ".2f"),
            "coverage": _shown(found.figures.get("coverage"), ".1%"),
            "mean set size": f"{found.figures.mean_size:.2f}",
        }
        for found in findings
    ]
    return [{key: x for key, x in row.items() if any(one[key] != "–" for one in table)} for row in table]


def _shown(figure: float | None, style: str) -> str:
    return "–" if figure is None else format(figure, style)


def _of_predictor(name: str, found: Findings, photos: Photos) -> dict[str, Any]:
    own: dict[str, Any] = {"name": name, "found": found, "sizes": _plots.sizes(found), "first_rows": []}
    if not found.measured or found.rows.kind.multilabel:
        own["first_rows"] = _first_rows(found, photos)
    if not found.measured:
        return own
    points, risks = list(_findings.sets_by_alpha(found)), _findings.risk_table(found)
    return own | {
        "of_shortlists": _findings.is_of_shortlists(found),
        "alphas": _findings.alpha_table(found, points),
        "alpha_plot": points and _plots.sizes_by_coverage(points, found.classifier.rule.alpha),
        "others": {heading: x for heading, x in _findings.other_settings(found).items() if x},
        "risks": risks,
        "risk_plot": risks and _plots.risks(found),
        "worst": [x for x in (_findings.by_predicted_class(found), _findings.by_true_class(found)) if x],
    }


def _first_rows(found: Findings, photos: Photos) -> list[dict[str, Any]]:
    first, cards = found.prediction[: min(_CARDS, photos.count)], []
    for row, members in enumerate(first.sets()):
        more = f"; and {len(members) - _LISTED} more" * (len(members) > _LISTED)
        names = "; ".join(map(found.name_of, members[:_LISTED])) + more
        lines = {"set" if first.accepted[row] else "abstains on": names or "no class"}
        cards.append({"photo": photos(row), "lines": lines, "row": found.row_name(row)})
    return [card for card in cards if card["photo"]]


def _of_probabilities(found: Findings, photos: Photos) -> dict[str, Any]:
    errors, probs = _findings.errors_by_confidence(found), found.rows.probs
    # Where only the first rows have images, the surest errors among those are shown too.
    rows = dict.fromkeys([*errors[:_CARDS].tolist(), *errors[errors < photos.count][:_CARDS].tolist()])
    cards = [
        {
            "photo": photos(row),
            "lines": {
                "labelled": found.name_of(int(found.rows.true_labels[row])),
                "taken for": found.name_of(int(probs[row].argmax())),
                "probability": f"{of_100(float(probs[row].max()))}%",
            },
            "row": found.row_name(row),
        }
        for row in rows
    ]
    return {
        "confusions": _findings.confusions(found),
        "reliability": _plots.reliability(found),
        "errors": cards,
        "error_count": len(errors),
        "rows": len(probs),
    }
