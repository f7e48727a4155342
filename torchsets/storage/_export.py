"""Write a classifier as one ONNX file, and check that file against the classifier."""

import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from torchsets._core import checks, extras, files
from torchsets._core.checks import NEVER
from torchsets._core.modules import within_wrappers
from torchsets._core.progress import bar
from torchsets.assessment._logged import predictor_digest
from torchsets.calibration import OnlineConformal
from torchsets.classifier._classifier import SetClassifier
from torchsets.data import _forms
from torchsets.data._folders import ImageLoader, image_folder
from torchsets.data._images import read_image
from torchsets.data._kinds import Kind
from torchsets.data._logs import PREDICTOR
from torchsets.data._origin import named_origin
from torchsets.data._outputs import Outputs, outputs_from
from torchsets.data._roles import Given
from torchsets.data._shards import Unpacker
from torchsets.results._prediction import Prediction, _tensors
from torchsets.selection._losses import AnswerError
from torchsets.storage._onnx import as_onnx, fixed_rows
from torchsets.storage._predictor import _classes
from torchsets.storage._resizing import Resizing, resizing_of
from torchsets.taxonomy import Taxonomy
from torchsets.taxonomy._matching import listed

_DIFFERING, _TOLERANCE = 0.02, 0.02
"""The fraction of the rows that may get another answer, and how far a row's numbers may be off."""
_MANY_LABELS = 16
"""The logits of fewer labels may all lie between 0 and 1 by chance."""

Inputs = dict[str, Tensor]
Cases = Iterator[tuple[Inputs, Any]]
"""Some rows as the file takes them, and as the classifier does."""


def export(classifier: SetClassifier, path: files.Name, data: Any = None) -> dict[str, Any]:
    """Write one ONNX file with the preprocessing, the model and the classifier. It needs only ONNX Runtime.

    With a model that has a `preprocess`, its input `image` is uint8 RGB [B, H, W, 3] of any size. Without a
    model, its input is `logits` or `probabilities` [B, N]. Its outputs have the names of the fields of
    `Prediction`. The file is run against the classifier, and is not written if over 2% of the rows differ.

    Args:
        classifier: one that is ready to predict.
        path: the file to write. Only an earlier export is replaced.
        data: the rows for that check, without which they are made up. For a model, a folder, a list of
            photos or an `image_folder`; or a batch of the model's own input, which the file then takes as
            `input`, without any preprocessing. Without a model, `Outputs`, a table or scores [B, N].

    Returns:
        The names of the file's "inputs" and "outputs", the number of "rows" that were checked, and on how
        many of them the file "agreed".

    Examples:
        >>> ts.export(ts.SetClassifier(None, ts.rewards.TopK(1)), "top.onnx", [[0.0, 2.0]])["inputs"]
        ['logits']
    """
    c = classifier
    if not isinstance(c, SetClassifier):
        raise TypeError(f"classifier must be a SetClassifier, got {type(c).__name__}; wrap it in one")
    extras.require("onnx", "onnx", "onnxscript", "onnxruntime")
    files.writable(path, "export")
    _require_exportable(c)
    resizing = None
    if c.model is None:
        cases = _of_scores(c, data)
    elif isinstance(data, Tensor):
        cases = (({"input": x}, x) for x in data.split(fixed_rows(c.model) or 32))
    else:
        resizing, cases = _resizing(c.model), _of_photos(c.model, data)
    if (first := next(cases, None)) is None:
        raise ValueError("data has no rows to check the file on; give some, or leave it out")
    prediction, rows = c(first[1]), fixed_rows(c.model)
    outputs, device = list(_tensors(prediction)), prediction.mask.device
    example = {name: _filled(x[:1], rows or 2).to(device) for name, x in first[0].items()}
    content = as_onnx(_Graph(c, resizing), example, outputs, _metadata(c, prediction), c.model)
    checked, agreed = _check(content, c, (x for part in ([first], cases) for x in part))
    files.write_whole(path, lambda file: file.write(content))
    return {"inputs": list(example), "outputs": outputs, "rows": checked, "agreed": agreed}


def _require_exportable(c: SetClassifier) -> None:
    """What no exporter can trace is refused while tracing. These would be traced, and then be wrong."""
    c._current_pipeline().require_ready()
    form, per_row = (c._facts.form, c._facts.per_row) if c._facts else (None, None)
    if isinstance(c.rule, OnlineConformal):
        raise ValueError(
            "OnlineConformal cannot be exported, since its promise rests on a threshold that moves, and a "
            "file's is fixed; use Conformal"
        )
    if per_row:
        raise ValueError(
            f"a classifier with the values per row {per_row} cannot be exported, since the file has no input "
            "for them; wrap it in a module that takes them, and use torch.onnx.export"
        )
    if c.model is None and c.views is not None:
        raise ValueError(
            "a classifier with views cannot be exported without its model, since its thresholds are for the "
            "mean over those views; load it with its model"
        )
    if form not in (None, _forms.SIMILARITIES, _forms.TOP_CLASS):
        raise ValueError(
            f"a classifier for {_forms.title('', form)} cannot be exported, since the file takes the scores "
            "of all classes; calibrate on those"
        )


class _Graph(nn.Module):
    """What the file computes. It cannot refuse a bad row, so it rejects it, with every class in its set."""

    def __init__(self, classifier: SetClassifier, resizing: Resizing | None) -> None:
        super().__init__()
        self.classifier, self.resizing = classifier, resizing

    def forward(self, x: Tensor, features: Tensor | None = None) -> tuple[Tensor, ...]:
        c = self.classifier
        batch = c._source.run(x if self.resizing is None else self.resizing(x), NEVER)
        batch.checker, batch.features = NEVER, batch.features if features is None else features
        c._complete(batch, {})
        even = 0.5 if batch.kind.multilabel else 1 / batch.class_count
        good = self._are_valid(checks.floats("outputs", batch.values), batch.kind)
        batch.values = batch.values.where(good[:, None], even)
        if batch.features is not None:
            good = good & batch.features.isfinite().all(1)
            batch.features = batch.features.where(good[:, None], 0)
        found = _tensors(c._pipeline.predict(batch))
        good = good & ~found["uncertainty"].isnan()

        def guarded(x: Tensor) -> Tensor:
            if x.ndim == 2:
                return x.where(good[:, None], even) if x.is_floating_point() else x | ~good[:, None]
            return x.where(good, torch.finfo(x.dtype).max) if x.is_floating_point() else x & good

        return tuple(map(guarded, found.values()))

    def _are_valid(self, values: Tensor, kind: Kind) -> Tensor:
        """Which rows of `values` [B, N] are of this kind, as [B]."""
        c, classes = self.classifier, values.shape[1]
        in_range = ((values >= 0) & (values <= 1)).all(1)
        if kind.field == "probs":
            return in_range if kind.multilabel else checks.passes_for_distribution(values)
        if kind.multilabel:
            valid, look_alike = ~values.isnan().any(1), in_range & (classes >= _MANY_LABELS)
        else:
            valid = (values < torch.inf).all(1) & (values > -torch.inf).any(1)
            # Two logits often have a sum near 1.
            is_whole = (values.sum(1) - 1).abs() <= 1e-3 if classes == 2 else in_range
            look_alike = is_whole & checks.passes_for_distribution(values)
        if c._facts and c._facts.form == _forms.SIMILARITIES:
            return valid & (values.abs() <= 2).all(1)
        return valid if c.model is not None or "logits" in c.trust else valid & ~look_alike


def _resizing(model: nn.Module) -> Resizing:
    preprocess = getattr(within_wrappers(model)[-1], "preprocess", None)
    if callable(preprocess) and (found := resizing_of(preprocess)):
        return found
    raise ValueError(
        (
            "the model's preprocessing cannot be exported: the file can only scale a photo with Pillow's "
            "bilinear, bicubic or Lanczos filter, crop its centre, and normalise each channel. Calibrate "
            "with such a one, as size= (--size) gives it"
            if callable(preprocess)
            else "the model has no .preprocess, so the file cannot take photos. Set it, and calibrate again"
        )
        + "; or give ts.export a batch of the model's own input as data, and the file will take such input"
    )


def _of_photos(model: nn.Module, data: Any) -> Cases:
    preprocess: Any = within_wrappers(model)[-1].preprocess
    if data is None:
        photos = _made_up_photos()
    elif isinstance(data, str | os.PathLike | Sequence | ImageLoader):
        loader: Any = data if isinstance(data, ImageLoader) else image_folder(data, model, labels=None)
        least = named_origin(model).reduced_to
        photos = (read_image(x, least) for x in map(Unpacker(), loader.dataset.paths))
    else:
        raise TypeError(
            f"data must be a folder, a list of photos, an image_folder or a batch of the model's input, got "
            f"{type(data).__name__}. For a file that takes scores, load with stored_outputs=True"
        )
    for photo in photos:
        yield {"image": torch.from_numpy(np.array(photo))[None]}, preprocess(photo)[None]


def _made_up_photos() -> Iterator[Image.Image]:
    """Blots of colour, in many sizes."""
    random = np.random.default_rng(0)
    for width in range(60, 700, 41):
        blots = Image.fromarray(random.integers(256, size=(*random.integers(2, 40, 2), 3), dtype=np.uint8))
        yield blots.resize((width, int(width * random.uniform(0.6, 1.2))))


def _of_scores(c: SetClassifier, data: Any) -> Cases:
    kind = c._source.kind
    if isinstance(data, str | os.PathLike):
        data = outputs_from(data, Given(labelled=False, classes=c.classes, kind=kind, trust=c.trust))
    rows = c._as_outputs(_made_up_scores(c) if data is None else data)
    if not isinstance(rows, Outputs):
        scores: Any = {kind.field: rows}
        rows = Outputs(**scores, multilabel=kind.multilabel)
    # An input cannot have the name of an output.
    inputs = {"probabilities" if kind.field == "probs" else kind.field: rows._values.float()}
    try:
        c(rows._values[:1])
    except ValueError as error:
        if "features" not in str(error):
            raise
        if rows.features is None:
            raise ValueError(
                "the classifier reads the model's features, so the file takes those too; give some rows that "
                "have them as data, or export it with its model"
            ) from error
        inputs["features"] = rows.features.float()
    for start in range(0, len(rows), 256):
        yield {name: x[start : start + 256] for name, x in inputs.items()}, rows[start : start + 256]


def _made_up_scores(c: SetClassifier) -> Tensor:
    if not (classes := _classes(c)) or c._source.kind.field not in ("logits", "probs"):
        raise ValueError("the width of the file's input is unknown; give some rows to check the file on")
    noise = torch.from_numpy(np.random.default_rng(0).standard_normal((200, classes), np.float32))
    if c._facts and c._facts.form == _forms.SIMILARITIES:
        return 0.25 + 0.03 * noise
    logits, kind = noise * torch.linspace(1, 8, len(noise), device="cpu")[:, None], c._source.kind
    return logits if kind.field == "logits" else kind.probs(logits)


def _metadata(c: SetClassifier, prediction: Prediction) -> dict[str, str]:
    answers, count = c._answers(), prediction.mask.shape[1]
    tree, classes = answers.tree, prediction.classes or [str(label) for label in range(count)]
    least = named_origin(c.model).reduced_to
    of_top = "top of set" if isinstance(answers.loss, AnswerError) else "top"
    answer = "none" if not answers.exist else of_top if answers.by_top_class else "set"
    structured = {
        "classes": classes if tree is None or tree._given_names is None else tree._distinct_names,
        "tree": tree and tree.paths,
        "groups": _groups(c, tree, prediction) if tree is not None and answer == "set" else {},
        "draft": least and [least, least],
        "guarantees": [x.text for x in c.guarantees],
    }
    texts = {"answer": answer, "summary": c.summary.text, PREDICTOR: predictor_digest(c)}
    return texts | {name: json.dumps(x, ensure_ascii=False) for name, x in structured.items()}


def _groups(c: SetClassifier, taxonomy: Taxonomy, like: Prediction) -> dict[str, Any]:
    """The name of each set that is a group of the tree, under its labels, as in "[2, 7]"."""
    tree = taxonomy._tree
    masks = (tree._places >= tree.starts[:, None]) & (tree._places < (tree.starts + tree.sizes)[:, None])
    if c.allowed is not None:
        masks &= c._allowed_step.resolved(like.classes, len(taxonomy))[1]
    masks = masks[masks.sum(1) > 1]
    every = masks.any(1)
    names = c.answers(Prediction(masks, masks.float(), every.float(), every, like.classes))
    return {str(x.nonzero()[:, 0].tolist()): name for x, name in zip(masks, names, strict=True) if name}


def _filled(x: Tensor, rows: int) -> Tensor:
    """`x`, with its last row repeated until it has so many `rows`."""
    return torch.cat([x, *[x[-1:]] * (rows - len(x))])


def _check(content: bytes, c: SetClassifier, cases: Cases) -> tuple[int, int]:
    """How many rows there were, and on how many the file agreed with the classifier."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # It takes turns with torch.
    rows, differing, names = 0, 0, set()
    try:
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    except Exception as error:  # Its errors have no other class in common.
        raise ValueError(f"ONNX Runtime cannot run this classifier ({error!s:.300})") from error
    for inputs, given in bar(cases, "check", c.progress):
        expected = _tensors(c(given).cpu())
        feed = {name: _filled(x, fixed_rows(c.model) or 0).numpy(force=True) for name, x in inputs.items()}
        found = dict(zip(expected, session.run(list(expected), feed), strict=True))
        differs = {name: _differs(found[name][: len(x)], x.numpy()) for name, x in expected.items()}
        names |= {name for name, x in differs.items() if x.any()}
        rows, differing = rows + len(expected["mask"]), differing + int(np.any([*differs.values()], 0).sum())
    # Even among a few rows, one may lie right at a threshold.
    if differing > max(rows > 1, _DIFFERING * rows):
        raise ValueError(
            f"the file differs from the classifier in {listed(sorted(names))} on {differing} of {rows} rows, "
            "so the guarantees may not hold for it, and it was not written. Export the model alone, and "
            "calibrate that file (--model FILE.onnx). If you quantised it, do so statically, since a row's "
            "outputs must not depend on its batch"
        )
    return rows, rows - differing


def _differs(found: Any, expected: Any) -> Any:
    """Which rows of two outputs do, as [B]."""
    if found.dtype == bool:
        return (found != expected).reshape(len(found), -1).any(1)
    return ~np.isclose(found, expected, _TOLERANCE, _TOLERANCE).reshape(len(found), -1).all(1)
