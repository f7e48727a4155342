"""What `torchsets fit`, `predict` and `evaluate` do. Results go to standard output, and the rest does not."""

import copy
import json
import math
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from torchsets import config as configs
from torchsets import storage
from torchsets._core import checks, extras, files
from torchsets._core.chunks import by_class_rows
from torchsets.classifier._classifier import chain_of
from torchsets.classifier._prediction import some_rows
from torchsets.outputs._kinds import Kind
from torchsets.outputs._outputs import Outputs, arguments_in, values_of
from torchsets.report._findings import Findings
from torchsets.report._page import write_findings

_DEFAULT_RULE = {"type": "Conformal", "alpha": 0.1}
_RECIPE_KEYS = ("run", "source", "heldout", "test", "device")


def fit(
    heldout: str,
    output: str,
    labels: str | None,
    alpha: float | None,
    classes: str | None,
    config: str | None,
    name: str | None,
    overrides: list[str],
) -> None:
    _check_target(output, heldout, labels, classes, config)
    table = {} if config is None else configs.read(config)
    if config is not None and not table:
        raise ValueError(f"{config} holds no settings; leave out --config for the default rule")
    settings = _one_predictor(table, name)
    named = configs.overridden(copy.deepcopy(settings), overrides).get("outputs")
    declared = None if named is None else Kind.named(named)
    outputs = _read(heldout, labels, declared)
    kind = declared or Kind(outputs.kind, outputs.multilabel)
    lac = {"type": "multilabel.Conformal"} if kind.multilabel else {"score": {"type": "scores.LAC"}}
    settings = configs.overridden(
        {"rule": _DEFAULT_RULE | lac} | settings,
        overrides + ([] if alpha is None else [f"rule.alpha={alpha}"]),
    )
    defaults: dict[str, Any] = {"model": None, "outputs": kind.name, "progress": sys.stderr.isatty()}
    source = settings.pop("taxonomy", None)
    if (source := classes or source) is not None:
        taxonomy = configs.taxonomy(source, outputs.classes)
        checks.same_classes(values_of(outputs).shape[1], len(taxonomy), classes or "the taxonomy")
        defaults |= {"taxonomy": taxonomy, "classes": taxonomy.names}
    classifier = configs.build({**settings, "type": "SetClassifier"}, config or "settings", **defaults)
    if outputs.labels is None and any(
        step.needs_labels for step in chain_of(classifier).learners(train=True)
    ):
        raise ValueError(f"{heldout} has no labels; add an array named labels, or give --labels FILE")
    storage.save(classifier.fit(outputs), output)
    print(classifier.summary)
    rows = f"{len(outputs)} rows of {kind.name} for {values_of(outputs).shape[1]} classes"
    print(f"Wrote {output}, from {rows}", file=sys.stderr)


def predict(predictor: str, outputs: str) -> None:
    classifier = storage.load(predictor, stored_outputs=True, progress=False)
    prediction = classifier(_read(outputs, None, Kind.named(classifier.outputs), labelled=False))
    step = max(1, 2**20 // prediction.mask.shape[1])
    with tqdm(
        total=len(prediction), unit=" rows", leave=False, disable=sys.stdout.isatty() or None
    ) as progress:
        for start in range(0, len(prediction), step):
            part = some_rows(prediction, slice(start, start + step))
            columns = part.sets(), part.probs.numpy(), part.uncertainty.tolist(), part.accepted.tolist()
            for row, (members, probs, uncertainty, accepted) in enumerate(zip(*columns, strict=True), start):
                line = {"row": row, "classes": members, "probs": probs[members].tolist()}
                if part.classes is not None:
                    line["names"] = [part.classes[label] for label in members]
                print(_json(line | {"uncertainty": uncertainty, "accepted": accepted}))
            progress.update(len(part))


def evaluate(predictor: str, outputs: str, labels: str | None, as_json: bool, report: str | None) -> None:
    classifier = storage.load(predictor, stored_outputs=True, progress=False)
    if report is not None:
        _check_target(report, predictor, outputs, labels)
        extras.require("matplotlib", "jinja2")
    rows = _read(outputs, labels, Kind.named(classifier.outputs))
    findings = Findings(classifier, rows)
    if report is not None:
        write_findings({Path(predictor).name: findings}, report, Path(outputs).name)
        print(f"Wrote {report}", file=sys.stderr)
    print(_json(findings.figures) if as_json else f"{classifier.summary}\n\n{findings.as_text()}")


def _json(figures: Mapping[str, Any]) -> str:
    """JSON has no infinity, so null stands for it."""
    return json.dumps(
        {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in figures.items()}
    )


def _check_target(target: str, *sources: str | None) -> None:
    file = files.writable(target)
    if file.exists() and any(source and file.samefile(source) for source in sources):
        raise ValueError(f"{target} is also an input, and would be lost; write to another file")


def _one_predictor(table: dict[str, Any], name: str | None) -> dict[str, Any]:
    """The arguments of one classifier: the whole table, or one of its `predictors` as a recipe has them."""
    if "predictors" not in table and name is None:
        return table
    predictors = table.pop("predictors", {})
    if not (
        isinstance(predictors, dict) and predictors and all(isinstance(p, dict) for p in predictors.values())
    ):
        raise ValueError(
            "the config has no table [predictors.NAME]; add one, or give the settings at its top"
        )
    name = next(iter(predictors)) if name is None and len(predictors) == 1 else name
    if name not in predictors:
        raise ValueError(f"choose one of the config's predictors with --name: {', '.join(predictors)}")
    return {key: value for key, value in table.items() if key not in _RECIPE_KEYS} | predictors[name]


def _read(path: str, labels: str | None, kind: Kind | None, labelled: bool = True) -> Outputs:
    """`kind` is what the outputs should be, if that is known."""
    arrays = files.read_arrays(path)
    if not labelled:
        arrays.pop("labels", None)
    if len(arrays) == 1 and not arrays.keys() & {"logits", "probs", "labels"}:
        values = checks.tensor(path, *arrays.values())
        arrays = {_field(values, kind): values}
    if labels is not None:
        found = files.read_arrays(labels)
        if "labels" not in found and len(found) != 1:
            raise ValueError(f"{labels} has no array named labels, only {list(found)}")
        arrays["labels"] = found.get("labels", next(iter(found.values())))
    if kind is not None and kind.multilabel:
        arrays["multilabel"] = True
    try:
        outputs = Outputs(**arguments_in(arrays, "the file"))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from error
    if kind is not None and outputs.kind != kind.field:
        raise ValueError(
            f"{path} holds {outputs.kind}, but the predictor takes {kind.field}; fit one on {outputs.kind}, "
            f"or give it {kind.field}, in an array of that name"
        )
    return outputs


def _field(values: Any, kind: Kind | None) -> str:
    """Whether an array without a name holds "logits" or "probs".

    The majority of its rows decides, so that a damaged row is refused, and does not turn the rest to logits.
    """
    if kind is not None and (kind.multilabel or kind.field == "probs"):
        return kind.field
    if values.ndim != 2 or not values.numel():
        return "logits"
    distributions = by_class_rows(lambda rows: checks.is_distribution(rows.float()), values)
    return "probs" if 2 * distributions.sum() > len(values) else "logits"
