"""`torchsets predict`. Results go to standard output, and the rest does not."""

import csv
import io
import json
import math
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from torchsets._core.markup import for_spreadsheet, printable
from torchsets._core.progress import bar
from torchsets.assessment._answers import Answers
from torchsets.classifier._allowed import ALLOWED, allowed_labels, allowed_setting
from torchsets.classifier._classifier import SetClassifier
from torchsets.cli import _inputs
from torchsets.data._loaders import together
from torchsets.data._model import model_names, synonyms_of
from torchsets.data._outputs import Outputs
from torchsets.results._prediction import Prediction
from torchsets.taxonomy._names import taxonomies_in
from torchsets.taxonomy._taxonomy import Taxonomy

_Part = tuple[Prediction, Mapping[str, Sequence[str]]]
"""Some rows, and their "id" or "path"."""


@together()
def predict(options: Namespace) -> None:
    if _inputs.are_images(options, *options.outputs):
        classifier = _inputs.predictor_for_images(options, progress=False)
        loader: Any = _inputs.images_for(options, options.outputs, classifier.model, labels=None)
        allowed = allowed_rows(options, classifier, len(model_names(classifier.model) or ()))
        batches = (piece.outputs for piece in classifier._source.read(loader, may_be_empty=True))
        parts: Iterator[_Part] = (
            part for x in batches for part in _in_parts(classifier(x, **allowed(len(x))), x)
        )
        total = len(loader.dataset)
    else:
        classifier, outputs = _inputs.predictor_for_outputs(options, options.outputs[0], labelled=False)
        allowed = allowed_rows(options, classifier, outputs._class_count)
        parts, total = _in_parts(classifier(outputs, **allowed(len(outputs))), outputs), len(outputs)
    taxonomy = _taxonomy(options, classifier)
    answers = replace(classifier._answers(), taxonomy=taxonomy)
    write = _csv_writer() if options.format == "csv" else lambda line: print(as_json(line))
    with bar((), "", not sys.stdout.isatty(), total=total, unit=" rows") as progress:
        start = 0
        for part, texts in parts:
            for line in _lines(part, texts, start, taxonomy, options.nodes, answers):
                write(line)
            sys.stdout.flush()
            start += len(part)
            progress.update(len(part))


def allowed_rows(
    options: Namespace, classifier: SetClassifier, classes: int
) -> Callable[[int], dict[str, Any]]:
    """A function from a number of rows to the arguments that pass `--allowed` for them."""
    if options.allowed is None:
        return lambda rows: {}
    names, model = classifier.classes, classifier.model
    settings = (
        allowed_setting(_inputs.allowed_in(options.allowed, names, classifier.taxonomy, synonyms_of(model))),
        classifier.allowed,
    )
    wanted, own = (x and allowed_labels(x, names, classes, synonyms_of(model)) for x in settings)
    mask = torch.isin(torch.arange(classes, device="cpu"), torch.tensor(wanted, device="cpu"))
    return lambda rows: {} if wanted == own else {ALLOWED: mask.expand(rows, -1)}


def _taxonomy(options: Namespace, classifier: SetClassifier) -> Taxonomy | None:
    if (taxonomy := _inputs.read_taxonomy(options)) is not None and classifier.classes is not None:
        taxonomy = _inputs.in_label_order(taxonomy, classifier.classes, synonyms_of(classifier.model))
    taxonomy = taxonomy or classifier.taxonomy or next(iter(taxonomies_in(classifier.rule).values()), None)
    if options.nodes and taxonomy is None:
        raise ValueError("--nodes needs the tree of the classes; give --classes FILE, here or to fit")
    return taxonomy


def _in_parts(prediction: Prediction, outputs: Outputs) -> Iterator[_Part]:
    step = max(1, 2**20 // prediction.mask.shape[1])
    for rows in (slice(start, start + step) for start in range(0, len(prediction), step)):
        yield prediction[rows], {name[:-1]: x[rows].tolist() for name, x in outputs._texts().items()}


def _lines(
    part: Prediction,
    texts: Mapping[str, Sequence[str]],
    start: int,
    taxonomy: Taxonomy | None,
    with_nodes: bool,
    answers: Answers,
) -> Iterator[dict[str, Any]]:
    names = part.classes if taxonomy is None or taxonomy._given_names is None else taxonomy._distinct_names
    nodes = taxonomy.nodes(part.mask, part.probs) if taxonomy is not None and with_nodes else None
    columns = part.sets(), part.probs.cpu().numpy(), part.uncertainty.tolist(), part.accepted.tolist()
    last: dict[str, Any] = {} if part.unknown is None else {"unknown": part.unknown.tolist()}
    last |= {"answer": answers.names(part)} if answers.exist else {}
    for row, (members, probs, uncertainty, accepted) in enumerate(zip(*columns, strict=True)):
        line = {"row": start + row, **{key: x[row] for key, x in texts.items()}}
        line |= {"classes": members, "probs": probs[members].tolist()}
        if names is not None:
            line["names"] = [names[label] for label in members]
        if nodes is not None:
            line["nodes"] = nodes[row]
        line |= {"uncertainty": uncertainty, "accepted": accepted}
        yield line | {key: x[row] for key, x in last.items()}


def as_json(figures: Mapping[str, Any]) -> str:
    """One line of JSON. It has no infinity, so null stands for that."""
    return json.dumps(
        {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in figures.items()}
    )


def _csv_writer() -> Callable[[Mapping[str, Any]], None]:
    """Lists are joined by "|", with CSV's quotes. Text that a spreadsheet would run gets an apostrophe.

    Control characters are escaped for a terminal, and kept for a file or a pipe.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    is_terminal = sys.stdout.isatty()

    def cell(value: Any) -> Any:
        text = _line(value, "|") if isinstance(value, list) else value
        text = for_spreadsheet(text) if isinstance(text, str) else text
        return printable(text) if is_terminal and isinstance(text, str) else text

    def write(line: Mapping[str, Any]) -> None:
        if line["row"] == 0:
            print(_line(line, ","))
        print(_line(map(cell, line.values()), ","))

    return write


def _line(cells: Iterable[Any], separator: str) -> str:
    # Only with its default ending does the writer quote both a carriage return and a line feed.
    csv.writer(line := io.StringIO(), delimiter=separator).writerow(cells)
    return line.getvalue().removesuffix("\r\n")
