"""A new last layer for classes that the model does not know, trained on its features."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torchsets._core import checks
from torchsets._core.errors import Trust, trust_setting
from torchsets._core.modules import device_of, evaluating, within_wrappers
from torchsets._core.progress import bar
from torchsets._parts.fingerprints import weights_digest
from torchsets._parts.part import title
from torchsets._parts.record import Order, TrainingRecord, sketches
from torchsets.classifier._allocation import deal
from torchsets.classifier._copies import Marks, mark_columns
from torchsets.classifier._screening import Identity, Screening
from torchsets.data import Outputs
from torchsets.data._batch import Batch
from torchsets.data._kinds import Kind
from torchsets.data._loaders import dataset_names, split_batch
from torchsets.data._model import View, moved, run_once
from torchsets.data._origin import origin_of
from torchsets.data._source import Source
from torchsets.stages._stage import minimise

_LOGITS = Kind("logits", False)
PENALTIES = (0.1, 0.03, 0.01, 0.003, 0.001)


class Probe(nn.Linear):
    """A last layer that remembers its training rows, so that a classifier sets no threshold on them."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__(width, classes, device="meta")
        self.weight = nn.Parameter(torch.zeros(classes, width, device="cpu"), requires_grad=False)
        self.bias = nn.Parameter(torch.zeros(classes, device="cpu"), requires_grad=False)
        self.record = TrainingRecord()


def probe(
    model: nn.Module,
    loader: Iterable[Any],
    *,
    fraction: float = 0.7,
    layer: str | None = None,
    penalties: Sequence[float] = PENALTIES,
    views: Sequence[View] | None = None,
    seed: int = 0,
    progress: bool = True,
    trust: Iterable[str] = (),
) -> tuple[nn.Module, Outputs]:
    """Return a copy of the model with a new last layer for the loader's classes, and its outputs.

    The new layer is a logistic regression on the model's features. Fit a classifier of the new model on the
    returned outputs, or on the same loader; either way it leaves out the rows that the layer was trained on.
    `save` stores the layer. The model runs once, and is not changed.

    Args:
        model: a network that ends in a linear layer.
        loader: batches of inputs and their true classes.
        fraction: the share of the rows, drawn at random, that trains the layer.
        layer: the name of the final linear layer. The default is the `last_layer` of a `pretrained` model.
        penalties: the L2 penalties to choose from. A fifth of the layer's rows is held out to choose.
        views: the views that the classifier will have.
        seed: fixes which rows train the layer.
        progress: whether to show progress bars.
        trust: as for `SetClassifier`. Unless it holds "copies", the versions of one photo count once.

    Examples:
        >>> network = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 1000))
        >>> model, rows = ts.probe(network, [(torch.randn(100, 4), torch.arange(100) % 3)], layer="1")
        >>> ts.SetClassifier(model, ts.Conformal(ts.scores.LAC(), 0.1)).fit(rows).summary.rows
        {'probe': 70, 'rule': 30}
    """
    fraction = checks.number("fraction", fraction, 0, 1, "(]")
    penalties = [checks.number("each penalty", x, 0, ends="()") for x in penalties]
    original = within_wrappers(checks.module("model", model, "pretrained(…)"))[-1]
    if (layer := layer or getattr(original, "last_layer", None)) is None or not penalties:
        raise ValueError("a probe needs penalties, and the name of the model's final linear layer as layer=")
    backbone = with_last_layer(original, layer, nn.Identity())
    found = _features(backbone, original, layer, loader, views, progress)
    assert found.logits is not None and found.origin is not None
    features, labels = found.logits.float(), checks.integers("labels", found.per_row["label"])
    names = next(iter(dataset_names(loader).values()), None)
    new = Probe(features.shape[1], len(names) if names else int(labels.max()) + 1)
    labels = checks.labels(labels, torch.empty(1, 1, device="cpu").expand(len(labels), new.out_features))
    if len(labels.unique()) < 2:
        raise ValueError("a probe needs rows of two or more classes, and these have one")

    weights = {"probe": fraction} | ({"thresholds": 1 - fraction} if fraction < 1 else {})
    trust = trust_setting(trust)
    originals = _screening(
        Batch(features, _LOGITS, labels=labels), features, found.copies, found.units, trust
    )
    rows = torch.from_numpy(originals.rows)
    units = None if originals.units is None else originals.units[rows]
    own = rows[deal(Order(labels[rows], sketches(features[rows], None)), units, weights, seed)["probe"]]
    device = device_of(original)
    new.weight.data, new.bias.data = tuned_regression(
        features[own].to(device), labels[own].to(device), new.out_features, penalties, progress
    )
    outputs = Outputs(
        logits=new(features),
        labels=labels,
        features=features,
        view_logits=None if found.view_logits is None else new(found.view_logits.float()),
        views=found.views,
        units=found.units,
        classes=names,
        paths=found.paths,
        copies=originals.groups if originals.copies else found.copies,
    )
    # A classifier may keep another version of a photo than the one that the layer was trained on.
    batch, groups = Batch.of(outputs), torch.from_numpy(originals.groups)
    rows = torch.from_numpy(_screening(batch, features, outputs.copies, found.units, trust).rows)
    order = Order(labels[rows], sketches(batch.values[rows], None, robust=True))
    new.record.note_rows(order.labels, order.sketches, torch.isin(groups[rows[order.rows]], groups[own]))
    probed = with_probe(original, layer, new, names)
    outputs.origin = origin_of(probed, weights_digest(probed), layer).decoding_as(found.origin)
    return probed, outputs


def _screening(
    batch: Batch, features: Tensor, copies: Tensor | None, units: Tensor | None, trust: Trust
) -> Screening:
    unlabelled = Batch(batch.values, _LOGITS)  # The labels need not fit the width of the features.
    marks = replace(Marks.take_from(mark_columns(unlabelled, features)), labels=batch.true_labels.numpy())
    return Screening(marks, Identity(copies), unlabelled, units, trust)


def probe_of(model: nn.Module | None) -> Probe | None:
    return None if model is None else next((x for x in model.modules() if isinstance(x, Probe)), None)


def with_probe(model: nn.Module, layer: str, new: Probe, classes: Sequence[str] | None) -> nn.Module:
    reference = next(model.parameters(), new.weight)
    probed: Any = with_last_layer(model, layer, new.to(reference.device, reference.dtype))
    probed.classes, probed.synonyms, probed.last_layer = classes and list(classes), [], layer
    return probed


def with_last_layer(model: nn.Module, layer: str, new: nn.Module) -> nn.Module:
    """Return a copy of the model in which `new` replaces the linear layer that is named `layer`."""
    old = dict(model.named_modules()).get(layer)
    if not isinstance(old, nn.Linear | nn.Identity):
        linear = [name for name, x in model.named_modules() if isinstance(x, nn.Linear)]
        raise ValueError(f"layer {layer!r} is not a linear layer of the model; the last are {linear[-3:]}")
    return copy.deepcopy(model, {id(old): new.train(old.training)})


def _features(
    backbone: nn.Module, model: nn.Module, layer: str, loader: Iterable[Any], views: Any, progress: bool
) -> Outputs:
    """The backbone's outputs, with the labels as a value per row, since they need not fit its width."""
    is_checked = False

    def unpack(batch: Any) -> tuple[Any, ...]:
        nonlocal is_checked
        x, labels, more = split_batch(batch, ("units",))
        if labels is None:
            raise ValueError("a probe needs labels; put the images in a folder for each class")
        if not is_checked:
            _require_last(backbone, model, layer, moved(x, device_of(model)))
            is_checked = True
        return x, None, more | {"label": labels}

    names = None if views is None else tuple(map(title, views))
    source = Source(model=backbone, kind=_LOGITS, names={}, views=views, view_names=names, progress=progress)
    return replace(source, unpack=unpack, per_row=("label",), names_rows=False).collect(loader)


def _require_last(backbone: nn.Module, model: nn.Module, layer: str, x: Any) -> None:
    with torch.no_grad(), evaluating(model), evaluating(backbone):
        features, logits = (run_once(one, x, "logits", None)["logits"] for one in (backbone, model))
        last = model.get_submodule(layer)
        fits = features.ndim == 2 and features.shape[1] == getattr(last, "in_features", features.shape[1])
        if not (
            fits
            and features.shape[1] > 1
            and last(features).squeeze().shape == logits.squeeze().shape  # One logit may come as [B].
            and torch.allclose(last(features).squeeze(), logits.squeeze(), 1e-2, 1e-2)
        ):
            raise ValueError(
                f"the model's outputs are not those of its layer {layer!r}, so no probe can replace it"
            )


def tuned_regression(
    x: Tensor, y: Tensor, classes: int, penalties: Sequence[float], progress: bool
) -> tuple[Tensor, Tensor]:
    """The weights and biases, on the CPU. The first fifth of the shuffled rows chooses the penalty."""
    held = max(1, len(x) // 5)

    def validation_loss(penalty: float) -> float:
        weight, bias = _regression(x[held:], y[held:], classes, penalty)
        return float(F.cross_entropy(F.linear(x[:held], weight, bias), y[:held]))

    choices = bar(penalties, "probe", progress)
    weight, bias = _regression(x, y, classes, min(choices, key=validation_loss))
    return weight.cpu(), bias.cpu()


def _regression(x: Tensor, y: Tensor, classes: int, penalty: float) -> tuple[Tensor, Tensor]:
    """Minimise cross-entropy + penalty/2·|W|² on standardised features, and fold the scaling into W and b."""
    center, scale = x.mean(0), x.var(0, correction=0).mean().sqrt().clamp(min=1e-12)
    x = (x - center) / scale
    weight, bias = x.new_zeros(classes, x.shape[1]), x.new_zeros(classes)

    def objective() -> Tensor:
        return F.cross_entropy(F.linear(x, weight, bias), y) + penalty / 2 * weight.square().sum()

    minimise([weight, bias], objective, max_iter=200)
    return weight / scale, bias - (weight / scale) @ center
