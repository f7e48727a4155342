"""From the command line's files, folders and model names to what the library takes."""

import json
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from torchsets import config, storage, views
from torchsets._core import checks, files, markup
from torchsets._core.devices import named_device
from torchsets.classifier._classifier import SetClassifier
from torchsets.data import _reading
from torchsets.data._folders import image_folder
from torchsets.data._images import is_image
from torchsets.data._kinds import Kind
from torchsets.data._model import model_names, synonyms_of
from torchsets.data._outputs import Outputs, from_table, in_the_order_of
from torchsets.data._pretrained import pretrained
from torchsets.data._tables import OTHERS, Columns, is_table
from torchsets.storage._predictor import load_with_its_model
from torchsets.taxonomy import Taxonomy
from torchsets.taxonomy._matching import Synonyms, as_label, label_order, labels_of


def are_images(*paths: str) -> bool:
    return any(Path(path).is_dir() or is_image(path) for path in paths)


def check_target(target: str, kind: files.FileKind, *sources: str | None) -> None:
    file = files.writable(target)
    if file.exists() and any(source and file.samefile(source) for source in sources):
        raise ValueError(f"{target} is also an input, and would be lost; write to another file")
    files.writable(target, kind)


def refuse_options(options: Namespace, names: Sequence[str], reason: str) -> None:
    for name in names:
        if getattr(options, name, None) not in (None, False, []):
            raise ValueError(f"--{name.replace('_', '-')} {reason}; leave it out")


def say(message: str) -> None:
    print(markup.printable(message), file=sys.stderr)


def read_taxonomy(options: Namespace) -> Taxonomy | None:
    if options.classes is None:
        return None
    ranks = options.ranks and [rank.strip() for rank in options.ranks.split(",")]
    return Taxonomy.from_file(options.classes, separator=options.separator, ranks=ranks)


def allowed_in(
    path: str, names: Sequence[str] | None, taxonomy: Taxonomy | None, synonyms: Synonyms
) -> list[Any]:
    """From a file with a class on each line, or a JSON list: their own names, or else their labels."""
    text = files.read_text(path).strip()
    found = json.loads(text) if Path(path).suffix.lower() == ".json" else text.splitlines()
    items = [str(item).strip() for item in found if str(item).strip()]
    if names is None:
        if None in (numbers := [as_label(item) for item in items]):
            raise ValueError(
                f"{path} has names, but those of the classes are unknown; give --classes, or labels"
            )
        return numbers
    more = [list(own) for own in synonyms or [()] * len(names)]
    for own, parts in zip(more, taxonomy.paths if taxonomy else (), strict=False):
        own += ["/".join(parts[at:]) for at in range(len(parts) - 1)]
    labels = sorted(
        set(labels_of(items, names, path, "Spell each as the model does, or give its label", more).values())
    )
    return (
        labels
        if any(names.count(names[label]) > 1 for label in labels)
        else [names[label] for label in labels]
    )


def in_label_order(taxonomy: Taxonomy, classes: Sequence[str], synonyms: Synonyms = ()) -> Taxonomy:
    """A class file may have other words for a model's classes, and is reordered if they show how."""
    checks.same_classes(len(taxonomy), len(classes), "the model")
    if sorted(classes) == sorted(taxonomy.names):
        return config.in_order(taxonomy, classes)
    if (order := label_order(taxonomy.names, classes, synonyms)) is None:
        raise ValueError(
            f"the class file is not in the model's label order, which begins {list(classes[:3])}"
        )
    return (
        taxonomy if order == sorted(order) else taxonomy.reorder("/".join(taxonomy.paths[at]) for at in order)
    )


# Images


def model_for(options: Namespace) -> nn.Module:
    if options.model is None:
        raise ValueError("images need a model; name it, as in --model timm:resnet18.a1_in1k")
    device = named_device(options.device)
    return pretrained(options.model, checkpoint=options.checkpoint, size=options.size).to(device)


def views_for(options: Namespace) -> list[views.View] | None:
    return None if options.views in (None, 1) else views.images(options.views)


def rename_classes(model: Any, names: Sequence[str]) -> None:
    """The names that it had become synonyms."""
    own = model_names(model) or ()
    more = synonyms_of(model) or [()] * len(own)
    model.classes, model.synonyms = (
        list(names),
        [(x, *x.split(","), *y) for x, y in zip(own, more, strict=True)],
    )


def name_by(taxonomy: Taxonomy, model: Any) -> Taxonomy:
    """Give the model's classes the taxonomy's names. Returns that in label order."""
    taxonomy = in_label_order(taxonomy, model_names(model) or (), synonyms_of(model))
    rename_classes(model, taxonomy.names)
    return taxonomy


def images_for(
    options: Namespace, paths: Sequence[str], model: Any, labels: Any = "model"
) -> DataLoader[Any]:
    refuse_options(
        options,
        ["labels", "label_column", "id_column", "ignore_column", "unit_column", "scores"],
        "is not for images",
    )
    if getattr(options, "map", None):
        is_json = Path(options.map).suffix.lower() == ".json"
        labels = json.loads(files.read_text(options.map)) if is_json else config.read(options.map)
    more = {"batch_size": options.batch_size, "workers": options.workers, "skip_bad": options.skip_bad}
    return image_folder(paths, model, labels=labels, **more)


def predictor_for_images(options: Namespace, progress: bool) -> SetClassifier:
    device = named_device(options.device)
    classifier = load_with_its_model(
        options.predictor, options.model, options.checkpoint, progress, options.trust
    )
    if classifier.classes not in (None, model_names(classifier.model)):
        rename_classes(classifier.model, classifier.classes or ())
    return classifier.to(device)


# Files of outputs


def predictor_and_outputs(options: Namespace) -> tuple[SetClassifier, Outputs]:
    """For one folder, table or file of new rows, with their labels if they have any."""
    if not are_images(options.outputs):
        return predictor_for_outputs(options, options.outputs, not options.unlabelled)
    classifier = predictor_for_images(options, progress=sys.stderr.isatty())
    loader = images_for(options, [options.outputs], classifier.model, None if options.unlabelled else "model")
    return classifier, classifier.collect(loader)


def predictor_for_outputs(options: Namespace, path: str, labelled: bool) -> tuple[SetClassifier, Outputs]:
    refuse_options(options, ["model", "checkpoint", "map", "skip_bad"], "is for images")
    classifier = storage.load(options.predictor, stored_outputs=True, progress=False, trust=options.trust)
    outputs = read_outputs(options, path, Kind.named(classifier.outputs), classifier.classes, labelled)
    return classifier, outputs


def read_outputs(
    options: Namespace, path: str, kind: Kind | None, classes: Sequence[str] | None, labelled: bool = True
) -> Outputs:
    """`kind` is what the outputs should be, and `classes` are their names, where those are known."""
    unit = options.unit_column if labelled or options.command == "monitor" else None
    of_labels = {}
    if labelled and options.labels is not None:
        of_labels = _reading.read_labels(options.labels, options.label_column, unit)
    # Where the labels' own file has the units, it is the one whose columns the options name.
    label, unit = (None, None) if "units" in of_labels else (options.label_column, unit)
    if is_table(path):
        refuse_options(options, ["scores"], "is for files of arrays")
        roles = label, options.id_column, options.ignore_column
        arrays = _reading.table_arrays(path, Columns(*roles, classes or (), unit), kind, labelled)
    else:
        arrays = _arrays(options, path, kind, label, unit)
    others = arrays.pop(OTHERS, {})
    if not labelled:
        arrays.pop("labels", None)
    if "ids" in arrays and list(of_labels.get("ids", arrays["ids"])) != list(arrays["ids"]):
        raise ValueError(
            f"{options.labels} has other ids than {path}, or another order; list the same rows in both"
        )
    arrays |= of_labels
    if kind is not None:
        arrays["multilabel"] = kind.multilabel or arrays.get("multilabel", False)
    try:
        if classes and is_table(path):
            _reading.name_columns(arrays, classes)
        elif classes and "classes" not in arrays and _reading.are_names(arrays.get("labels")):
            arrays["classes"] = classes
        outputs = Outputs(**_reading.arguments_in(arrays, "the file"))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from error
    outputs.origin = outputs.origin and outputs.origin.read_from(path)
    if kind is not None and outputs.kind != kind.field:
        raise ValueError(
            f"{path} holds {outputs.kind}, but the predictor takes {kind.field}; fit one on {outputs.kind}, "
            f"or give it {kind.field}, in an array of that name"
        )
    return in_the_order_of(from_table(outputs, others), classes) if is_table(path) else outputs


def _arrays(
    options: Namespace, path: str, kind: Kind | None, label: str | None, unit: str | None
) -> dict[str, Any]:
    arrays = files.read_arrays(path)
    named = {"--scores": options.scores, "--label-column": label, "--unit-column": unit}
    for option, name in named.items():
        if name is not None and name not in arrays:
            raise ValueError(f"{path} has no array {name!r} for {option}, only {list(arrays)}")
    if label is not None:
        arrays["labels"] = arrays.pop(label)
    if unit is not None:
        arrays["units"] = arrays.pop(unit)
    others = [name for name in arrays if name not in ("labels", "units")]
    is_lone = len(others) == 1 and (len(arrays) == 1 or label or options.command == "predict")
    if (name := options.scores or (others[0] if is_lone else None)) in ("logits", "probs"):
        arrays.pop("probs" if name == "logits" else "logits", None)
    elif name is not None:
        values = checks.tensor(path, arrays.pop(name))
        arrays = {key: x for key, x in arrays.items() if key not in ("logits", "probs")}
        arrays[_reading.field_of(values, kind)] = values
    return arrays
