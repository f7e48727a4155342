"""From the command line's files, folders and model names to what the library takes."""

import json
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from torchsets import config, views
from torchsets._core import checks, files, markup
from torchsets._core.devices import named_device
from torchsets._core.errors import Trust
from torchsets.classifier._classifier import SetClassifier
from torchsets.data._cores import arrange_weights
from torchsets.data._folders import image_folder
from torchsets.data._images import is_image
from torchsets.data._kinds import Kind
from torchsets.data._model import model_names, require_logits, synonyms_of
from torchsets.data._origin import named_origin
from torchsets.data._outputs import Outputs, outputs_from
from torchsets.data._pretrained import pretrained
from torchsets.data._roles import Given
from torchsets.data._shards import holds_photos
from torchsets.storage._predictor import load, load_with_its_model
from torchsets.taxonomy import Taxonomy
from torchsets.taxonomy._matching import Synonyms, as_label, label_order, labels_of, listed


def are_images(options: Namespace, *paths: str) -> bool:
    """Whether the inputs are photos. A parquet file with photos is a table if an option for one is given."""
    if any(Path(path).is_dir() or is_image(path) for path in paths):
        return True
    # Without a model or further files, the reader of tables is the one to say that a file is damaged.
    with suppress(*[ValueError] if options.model is None and len(paths) == 1 else []):
        if not (options.scores or options.ignore_column) and any(map(holds_photos, paths)):
            return True
    if len(paths) > 1:
        raise ValueError(
            "give one file of outputs, or any number of images, folders and parquet files of photos; "
            f"got {listed(paths)}"
        )
    return False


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
    """The names, or else the labels, of the classes that a file lists on its lines or in JSON."""
    text = files.read_text(path).strip()
    try:
        found = json.loads(text) if Path(path).suffix.lower() == ".json" else text.split("\n")
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON ({error}); mend it there") from error
    if not isinstance(found, list):
        raise ValueError(f'{path} must hold a list of the classes that can occur, such as ["owl", "crow"]')
    items = [str(item).strip() for item in found if str(item).strip()]
    if len(items) > 2 and {as_label(item) for item in items} <= {0, 1}:
        raise ValueError(f"{path} has only 0 and 1, as a mask does; list each class that can occur once")
    if odd := [x for x in items if "," in x and as_label(x) is not None and x not in (names or ())]:
        raise ValueError(f"{path}: {odd[0]!r} may be one label or two; put each on a line of its own")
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
    if any(names.count(names[label]) > 1 for label in labels):
        return labels
    return [names[label] for label in labels]


def in_label_order(taxonomy: Taxonomy, classes: Sequence[str], synonyms: Synonyms = ()) -> Taxonomy:
    """The taxonomy in the order of the model's `classes`, for which it may have other words."""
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
        raise ValueError(
            "images need a model; name it, as in --model timm:resnet18.a1_in1k. For a table that has scores "
            "beside its photos, give --ignore-column with the column of the photos"
        )
    device = named_device(options.device)
    given = {name: getattr(options, name) for name in ("checkpoint", "size", "mean", "std", "whole_jpegs")}
    model = pretrained(options.model, **given)
    if not getattr(options, "probe", False):
        require_logits(model)
    if options.command == "collect":  # The summary that fit prints has them.
        for note in named_origin(model).notes():
            say(note)
    arrange_weights(model.to(device))
    return model


def views_for(options: Namespace) -> list[views.View] | None:
    return None if options.views in (None, 1) else views.images(options.views)


def rename_classes(model: Any, names: Sequence[str]) -> None:
    """Give the model's classes new `names`. Those that they had become synonyms."""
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
        options, ["ignore_column", "scores", "prediction_column", "label_order"], "is not for images"
    )
    if labels is not None and getattr(options, "map", None):
        is_json = Path(options.map).suffix.lower() == ".json"
        labels = json.loads(files.read_text(options.map)) if is_json else config.read(options.map)
    more = {"batch_size": options.batch_size, "workers": options.workers, "skip_bad": options.skip_bad}
    if labels is not None or options.command in ("monitor", "collect"):
        more |= {"table": options.labels, "unit_column": options.unit_column}
    columns = {"label_column": options.label_column, "id_column": options.id_column}
    return image_folder(paths, model, labels=labels, **columns, **more)


def predictor_for_images(options: Namespace, progress: bool) -> SetClassifier:
    device = named_device(options.device)
    classifier = load_with_its_model(
        options.predictor, options.model, options.checkpoint, progress, options.trust
    )
    if classifier.classes not in (None, model_names(classifier.model)):
        rename_classes(classifier.model, classifier.classes or ())
    arrange_weights(classifier.to(device).model)
    return classifier


# Files of outputs


def predictor_and_outputs(options: Namespace) -> tuple[SetClassifier, Outputs]:
    """The predictor, and the outputs for a folder, table or file of new rows, with any labels they have."""
    paths = [options.outputs, *options.more]
    if not are_images(options, *paths):
        return predictor_for_outputs(options, options.outputs, not options.unlabelled)
    classifier = predictor_for_images(options, progress=sys.stderr.isatty())
    loader = images_for(options, paths, classifier.model, None if options.unlabelled else "model")
    return classifier, classifier.collect(loader)


def predictor_for_outputs(options: Namespace, path: str, labelled: bool) -> tuple[SetClassifier, Outputs]:
    refuse_options(options, ["model", "checkpoint", "map", "skip_bad"], "is for images")
    classifier = load(options.predictor, stored_outputs=True, progress=False, trust=options.trust)
    kind, trust = Kind.named(classifier.outputs), classifier.trust
    return classifier, read_outputs(options, path, kind, classifier.classes, labelled, trust)


def read_outputs(
    options: Namespace,
    path: str,
    kind: Kind | None,
    classes: Sequence[str] | None,
    labelled: bool,
    trust: Trust,
) -> Outputs:
    """`kind` is what the outputs should be, and `classes` are their names, where those are known."""
    given = Given(
        label=options.label_column,
        id=options.id_column,
        unit=options.unit_column if labelled or options.command == "monitor" else None,
        prediction=options.prediction_column,
        scores=options.scores,
        ignore=options.ignore_column,
        labels=options.labels if labelled else None,
        labelled=labelled,
        some_labelled=options.command == "monitor",
        label_order=options.label_order if labelled else None,
        classes=classes,
        kind=kind,
        trust=trust,
    )
    return outputs_from(path, given)
