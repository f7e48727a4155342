"""Photos in folders or in parquet files as a loader, with the model's own labels."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, Dataset, default_collate

from torchsets._core import checks
from torchsets._core.errors import warn
from torchsets._core.files import Name
from torchsets._core.modules import device_of, within_wrappers
from torchsets.data._images import Packed, UnreadableImageError, fault_of, read_image
from torchsets.data._listing import find_photos
from torchsets.data._loaders import BatchWithPaths
from torchsets.data._model import model_names, synonyms_of
from torchsets.data._roles import Given
from torchsets.data._shards import Unpacker, place_of
from torchsets.taxonomy._matching import labels_of, listed

_MOST_WORKERS = 8
_SKIP = "mend or remove it, or skip such files with skip_bad=True (--skip-bad)"


def image_folder(
    path: Name | Sequence[Name],
    model: nn.Module,
    *,
    labels: Name | Mapping[str, str | int] | None = "model",
    table: Name | None = None,
    label_column: str | None = None,
    id_column: str | None = None,
    unit_column: str | None = None,
    batch_size: int = 32,
    workers: int | None = None,
    skip_bad: bool = False,
) -> DataLoader[Any]:
    """A loader of `(x, y)` from labelled photos, or of `(x,)` from photos without labels.

    The labels are the names of the class folders, or stand in a table, or in the parquet files that hold the
    photos. Images at any depth come in the order of their paths, each through `model.preprocess`. The
    loader's `dataset` has their `paths`, and the names of the `classes`.

    Args:
        path: a folder, or a list of folders, images and parquet files.
        model: from `pretrained`, or any with `.preprocess` and `.classes`.
        labels: "model" gives each class the label that the model has for its name, synonym or id. A mapping
            does the same, but says first which class some names mean. "folders" numbers the names in their
            order, for a `probe`. None gives no labels. A file is short for `table=` with "model".
        table: a file with the name and the class of each photo. By default a folder's own `metadata.csv` or
            `metadata.jsonl`, if that has labels.
        label_column, id_column: where the table or the parquet files have the classes and the photos' names.
        unit_column: photos with the same value there belong together, as those of one patient do. Batches
            are then `(x, y, {"units": …})`.
        workers: how many threads decode. By default one for each core, up to 8.
        skip_bad: leave out images that cannot be read, and warn of how many. By default they are refused.

    Examples:
        >>> import pathlib, PIL.Image
        >>> pathlib.Path("photos/bee").mkdir(parents=True)
        >>> PIL.Image.new("RGB", (40, 30)).save("photos/bee/1.jpg")
        >>> model = ts.pretrained("torchvision:resnet18", untrained=True)
        >>> x, y = next(iter(ts.image_folder("photos", model)))
        >>> x.shape, model.classes[y]
        (torch.Size([1, 3, 224, 224]), 'bee')
    """
    preprocess = getattr(
        within_wrappers(checks.module("model", model, "pretrained(…)"))[-1], "preprocess", None
    )
    if not callable(preprocess):
        raise TypeError(
            "the model has no .preprocess; get it from torchsets.pretrained, or set model.preprocess to its "
            "function from a PIL image to a tensor, and model.classes to its class names"
        )
    if not (labels is None or isinstance(labels, Mapping) or labels in ("model", "folders")):
        if table is not None or not (isinstance(labels, str | os.PathLike) and Path(labels).is_file()):
            raise ValueError(
                'labels must be "model", "folders", a mapping, None, or a file that exists in place of '
                f"table=; got {labels!r}"
            )
        labels, table = "model", labels
    sources = [path] if isinstance(path, str | os.PathLike) else path
    given = Given(
        labels=table, label=label_column, id=id_column, unit=unit_column, labelled=labels is not None
    )
    photos = find_photos(sources, given)
    images = Images([photo.path for photo in photos], preprocess)
    if photos[0].label:
        images.classes, label_of = _classes(sorted({photo.label for photo in photos}), model, labels)
        images.targets = [label_of[photo.label] for photo in photos]
    if unit_column is not None:
        images.units = [photo.unit for photo in photos]
    files = (path for path in images.paths if place_of(path) is None)
    if not checks.flag("skip_bad", skip_bad) and (faults := list(filter(None, map(fault_of, files)))):
        raise ValueError(f"{listed(faults, '; ')}; {_SKIP}")
    batches = -(-len(images) // checks.integer("batch_size", batch_size, 1))
    if workers is None:
        workers = min(torch.get_num_threads(), _MOST_WORKERS, batches - 1)
    on_gpu = (device_of(model) or torch.device("cpu")).type == "cuda"
    loader = ImageLoader(
        images, batch_size, num_workers=checks.integer("workers", workers, 0), pin_memory=on_gpu
    )
    loader.skip_bad = skip_bad
    return loader


class Images(Dataset[tuple[Any, ...]]):
    """`(x, label)` for each of the `paths`, or `(x,)` if there are no `targets`."""

    targets: list[int] | None = None
    classes: list[str] | None = None
    units: list[str] | None = None

    def __init__(self, paths: list[Path], transform: Callable[[Image.Image], Tensor]) -> None:
        self.paths, self.transform = paths, transform

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        x = self.transform(read_image(Unpacker()(self.paths[index])))
        return (x,) if self.targets is None else (x, self.targets[index])


class ImageLoader(DataLoader[Any]):
    """Its batches know their paths. Its workers are threads, so a script needs no guard for `__main__`."""

    skip_bad = False

    def __iter__(self) -> Iterator[BatchWithPaths]:  # type: ignore[override]
        images: Any = self.dataset
        batches, skipped = list(self.batch_sampler or ()), []
        inputs = self._inputs([images.paths[row] for rows in batches for row in rows])
        for rows in batches:
            found = list(zip(rows, inputs, strict=False))
            skipped += [str(x) for _, x in found if isinstance(x, UnreadableImageError)]
            if skipped and not self.skip_bad:
                raise ValueError(f"{skipped[0]}; {_SKIP}")
            if good := [(row, x) for row, x in found if not isinstance(x, UnreadableImageError)]:
                yield self._batch(*zip(*good, strict=True))
        if skipped:
            warn(f"skipped {len(skipped)} of {len(images)} images: {listed(skipped, '; ')}")

    def _inputs(self, paths: list[Path]) -> Iterator[Any]:
        """The model's input for each photo, or what is wrong with it. The workers stay two batches ahead."""
        images: Any = self.dataset

        def decoded(photo: Path | Packed) -> Any:
            try:
                with torch.device("cpu"):
                    return images.transform(read_image(photo))
            except UnreadableImageError as error:
                return UnreadableImageError(str(error))  # Without the frames that hold its pixels.

        photos = map(Unpacker(), paths)
        if not self.num_workers:
            yield from map(decoded, photos)
            return
        pool, waiting = ThreadPoolExecutor(self.num_workers), deque[Future[Any]]()
        try:
            for photo in photos:
                waiting.append(pool.submit(decoded, photo))
                if len(waiting) > 2 * max(self.batch_size or 1, self.num_workers):
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)

    def _batch(self, rows: Sequence[int], inputs: Sequence[Any]) -> BatchWithPaths:
        images: Any = self.dataset
        x = default_collate(list(inputs))
        parts = [tree_map_only(Tensor, Tensor.pin_memory, x) if self.pin_memory else x]
        if images.targets is not None:
            parts.append(torch.tensor([images.targets[row] for row in rows], device="cpu"))
        if images.units is not None:
            parts = [*[*parts, None][:2], {"units": [images.units[row] for row in rows]}]
        batch = BatchWithPaths(parts)
        batch.paths = [str(images.paths[row]) for row in rows]
        return batch


def _classes(names: list[str], model: nn.Module, labels: Any) -> tuple[list[str], dict[str, int]]:
    """The names of all classes, and the label for each of the `names` that the photos have."""
    if labels == "folders":
        return names, {name: label for label, name in enumerate(names)}
    remedy = "For classes of your own, train a probe (--probe); to name the model's, give --classes"
    if not (classes := model_names(model)):
        raise ValueError(f"the model has no classes to match the photos' to. {remedy}, or set model.classes")
    mapping = labels if isinstance(labels, Mapping) else {}
    meant = {name: str(mapping.get(name, name)) for name in names}
    remedy += '; or say which class a name means, as in crane = "n02012849", with labels= or a --map FILE'
    found = labels_of(meant.values(), classes, "the photos' classes", remedy, synonyms_of(model))
    return list(classes), {name: found[meant[name]] for name in names}
