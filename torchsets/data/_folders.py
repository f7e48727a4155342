"""Photos in folders or in parquet files as a loader, with the model's own labels."""

import os
import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, Dataset, default_collate

from torchsets._core import checks
from torchsets._core.errors import warn
from torchsets._core.files import Name
from torchsets._core.modules import device_of, within_wrappers
from torchsets._parts.part import digest
from torchsets.data._cores import thread_pool
from torchsets.data._images import (
    Packed,
    UnreadableImageError,
    fault_of,
    files_in,
    is_image,
    read_image,
    will_be_reduced,
)
from torchsets.data._labels import read_labels
from torchsets.data._loaders import BatchWithPaths, datasets_in, dealt_out, from_each, require_same
from torchsets.data._model import model_names, synonyms_of
from torchsets.data._origin import Origin, Preprocess
from torchsets.data._roles import CLASS, TRUTH, Given
from torchsets.data._shards import Shard, Unpacker, holds_photos, is_parquet, place_of
from torchsets.data._tables import read_table
from torchsets.taxonomy._matching import as_label, labels_of, listed

_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_SPLITS = ("train", "val", "valid", "validation", "test", "heldout")
_SPLIT_IN_NAME = re.compile(rf"(?<![a-z])({'|'.join(_SPLITS)})(?![a-z])")


@dataclass(frozen=True)
class Entry:
    """One photo.

    Attributes:
        id: what a table of labels would call it.
        label: the name of its class, or "".
    """

    path: Path
    id: str
    label: str = ""
    unit: str = ""


def find_photos(sources: Sequence[Name], given: Given) -> list[Entry]:
    """The photos in some folders and files. Either all have labels or none has, and likewise for units.

    Labels come from the table `given.labels`; else from a parquet file's own column, a folder's metadata
    file, or the names of the folders.
    """
    photos = []
    for source in map(Path, sources):
        found = _in_folder(source, given) if source.is_dir() else _in_file(source, given)
        is_one_of_many = len(sources) > 1 and source.is_dir()
        photos += [replace(x, id=f"{source.as_posix()}/{x.id}") for x in found] if is_one_of_many else found
    if not photos:
        raise ValueError(f"there are no images in {listed(sources)}; they end in .jpg, .png or the like")
    if given.labels is not None and (given.labelled or given.unit):
        photos = _joined(photos, Path(given.labels), given, given.labelled)
    if given.unit is not None:
        remedy = "give a table of labels (--labels FILE) that has it for every photo"
        _refuse([x for x in photos if not x.unit], f"have no value in a column {given.unit!r}; {remedy}")
    if not given.labelled:
        return [replace(photo, label="") for photo in photos]
    if any(photo.label for photo in photos):
        _refuse(
            [x for x in photos if not x.label],
            "have no label, as they lie beside the class folders or a table gives none; label each, or move "
            "it out of the way",
        )
    return photos


def _in_file(file: Path, given: Given) -> list[Entry]:
    if file.stat() and is_image(file):
        return [Entry(file, file.as_posix())]
    if not is_parquet(file):
        raise ValueError(f"{file} is neither a folder nor an image such as a .jpg or .png")
    shard, is_own = Shard(file), given.labels is None
    ids = shard.column(given.id) if given.id and (is_own or given.id in shard.types) else shard.names()
    labels = shard.labels(given.label) if is_own and given.labelled else [""] * len(ids)
    units = (
        shard.column(given.unit) if given.unit and (is_own or given.unit in shard.types) else [""] * len(ids)
    )
    return list(map(Entry, shard.paths(ids), ids, labels, units))


def _in_folder(folder: Path, given: Given) -> list[Entry]:
    files = files_in(folder, lambda path: is_image(path) or is_parquet(path) or path.name in _METADATA)
    images, shards = list(filter(is_image, files)), []
    with suppress(*[ValueError] if images else []):  # Beside images, a damaged table is just another file.
        shards = list(filter(holds_photos, files))
    if images and shards:
        raise ValueError(
            f"{folder} has both image files, such as {images[0]}, and photos inside {shards[0]}; name the "
            "folders or files that you mean"
        )
    if given.labelled:
        names = [shard.relative_to(folder).as_posix().lower() for shard in shards]
        _refuse_splits({split for name in names for split in _SPLIT_IN_NAME.findall(name)[-1:]}, folder)
        _refuse_splits({_top_folder(image, folder) for image in images} - {""}, folder)
    if shards:
        return [photo for shard in shards for photo in _in_file(shard, given)]
    photos = [Entry(x, x.relative_to(folder).as_posix(), _top_folder(x, folder)) for x in images]
    if not photos or given.labels is not None or not (given.labelled or given.unit):
        return photos
    tables = [file for file in files if file.name in _METADATA]
    if (column := given.label or given.id) and not tables:
        raise ValueError(f"{folder} has no metadata.csv for the column {column!r}; give --labels FILE")
    return _with_metadata(photos, tables, given)


def _with_metadata(photos: list[Entry], tables: list[Path], given: Given) -> list[Entry]:
    """Label the photos from metadata tables. Each photo takes the nearest one in or above its folder."""
    with_labels = [x for x in tables if given.labelled and (given.label or _has_labels(x, given))]
    table_in: dict[Path, Path] = {}
    for table in with_labels or (tables if given.unit else []):
        if (other := table_in.setdefault(table.parent, table)) != table:
            raise ValueError(f"both {other} and {table} describe the photos; choose one with --labels FILE")
    if not table_in:
        return photos
    under = defaultdict(list)
    for photo in photos:
        if folder := next((x for x in photo.path.parents if x in table_in), None):
            under[folder].append(replace(photo, id=photo.path.relative_to(folder).as_posix()))
    joined = {
        photo.path: photo
        for folder, table in table_in.items()
        for photo in _joined(under[folder], table, given, bool(with_labels))
    }
    found = [joined.get(photo.path, replace(photo, label="")) for photo in photos]
    # A table that merely numbers the class folders does so in an order of its own, and their names say more.
    pairs = {(photo.label, other.label) for photo, other in zip(photos, found, strict=True)}
    folders, labels = ({pair[at] for pair in pairs} for at in (0, 1))
    is_renaming = 1 < len(pairs) == len(folders) == len(labels) and all(folders)
    if is_renaming and given.label is None and all(as_label(label) is not None for label in labels):
        return [replace(other, label=photo.label) for photo, other in zip(photos, found, strict=True)]
    return found


def _has_labels(table: Path, given: Given) -> bool:
    """Whether a metadata table has labels. It may hold only captions or the like."""
    try:
        return any(
            TRUTH.fullmatch(x.name) or CLASS.fullmatch(x.name) for x in read_table(table, given.has_role)
        )
    except ValueError as error:
        raise ValueError(f"{table} may hold the photos' labels, but {error}") from error


def _joined(photos: list[Entry], path: Path, given: Given, for_labels: bool) -> list[Entry]:
    """The photos with the units that a table gives them and, if it is read `for_labels`, the labels."""
    table = read_labels(path, given if for_labels else replace(given, label=given.unit))
    # The column of ids may be one of the parquet file, with another name in the table.
    is_packed = any(place_of(photo.path) for photo in photos[:1])
    named = [given.label if for_labels else None, None if is_packed else given.id]
    names = {name.casefold() for name in table.names}
    if lacking := [x for x in named if x and x.casefold() not in names and not x.isdecimal()]:
        raise ValueError(f"{path} has no column {lacking[0]!r}, only {listed(table.names)}")
    if table.ids is None:
        raise ValueError(
            f"{path} does not say which photo each label is for; give it a column file_name, or name the "
            "column that has the photos' names with id_column= (--id-column)"
        )
    uses = Counter(name for name, _ in {(photo.id, photo.path) for photo in photos})
    _refuse([x for x in photos if uses[x.id] > 1], "have no name of their own; give them one by --id-column")
    table = table.joined_to([photo.id for photo in photos], "the set of photos", all_used=True)
    labels = table.labels.tolist() if for_labels else [photo.label for photo in photos]
    units = [photo.unit for photo in photos] if table.units is None else table.units.tolist()
    rows = zip(photos, labels, units, strict=True)
    return [replace(photo, label="" if label == "-1" else label, unit=unit) for photo, label, unit in rows]


def _top_folder(image: Path, source: Path) -> str:
    return parts[0] if len(parts := image.relative_to(source).parts) > 1 else ""


def _refuse_splits(names: set[str], source: Path) -> None:
    if len(names) > 1 and names <= set(_SPLITS):
        raise ValueError(
            f"{listed(sorted(names))} in {source} are splits, not classes, and a model may have trained on "
            "some; name the folder or the files of one of them"
        )


def _refuse(photos: list[Entry], fault: str) -> None:
    if photos:
        raise ValueError(f"{len(photos)} images ({listed([x.path for x in photos])}) {fault}")


_T = TypeVar("_T")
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
        batch_size: how many photos a batch has.
        workers: how many threads decode. By default one for each core, up to 8. A `preprocess` that is not
            safe among threads needs 0.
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
    batch_size = checks.integer("batch_size", batch_size, 1)
    if workers is None:
        workers = min(torch.get_num_threads(), _MOST_WORKERS, len(images) - 1)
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
        x = self.input_of(Unpacker()(self.paths[index]))
        return (x,) if self.targets is None else (x, self.targets[index])

    @property
    def reduced_to(self) -> int | None:
        return self.transform.origin.reduced_to if isinstance(self.transform, Preprocess) else None

    def input_of(self, photo: Path | Packed) -> Any:
        return self.transform(read_image(photo, self.reduced_to))


def as_decoded_by(loader: object, origin: Origin) -> Origin:
    """The `origin` of a model, with the scale at which this loader decodes JPEGs, as far as that is known."""
    datasets = list(datasets_in(getattr(loader, "dataset", None)))
    if own := [x for x in datasets if isinstance(x, Images)]:
        for images in own:
            least = images.reduced_to
            if least and any(will_be_reduced(photo, least) for photo in map(Unpacker(), images.paths)):
                return replace(origin, reduced_to=least, any_reduced=True)
        least = own[0].reduced_to
        return replace(origin, reduced_to=least, any_reduced=False if least else None)
    if origin.reduced_to and datasets[0] is not None:
        from torchvision.datasets import VisionDataset  # Slow to import.

        if any(isinstance(x, VisionDataset) for x in datasets):  # It decodes before it calls its transform.
            return replace(origin, reduced_to=None)
    return origin


class ImageLoader(DataLoader[Any]):
    """Its batches know their paths. Its workers are threads, so a script needs no guard for `__main__`."""

    skip_bad = False

    def __iter__(self) -> Iterator[BatchWithPaths]:  # type: ignore[override]
        return self.map(lambda batch: batch, divided=False)

    def map(self, run: Callable[[BatchWithPaths], _T], divided: bool) -> Iterator[_T]:
        """`run` of each batch. If the work is `divided`, a process reads only the photos that it runs."""
        images: Any = self.dataset

        def results(batches: list[list[int]]) -> Iterator[tuple[list[str], list[_T]]]:
            inputs = self._inputs([images.paths[row] for rows in batches for row in rows])
            for rows in batches:
                found = list(zip(rows, inputs, strict=False))
                faults = [str(x) for _, x in found if isinstance(x, UnreadableImageError)]
                if faults and not self.skip_bad:
                    yield faults, []  # Raised below, after the batches before it.
                    continue
                good = [(row, x) for row, x in found if not isinstance(x, UnreadableImageError)]
                yield faults, [run(self._batch(*zip(*good, strict=True)))] if good else []

        batches, skipped = list(self.batch_sampler or ()), []
        if divided:
            require_same(from_each(lambda: digest([batches, images.targets, *map(_mark, images.paths)])))
        for faults, done in dealt_out(batches, results) if divided else results(batches):
            if faults and not self.skip_bad:
                raise ValueError(f"{faults[0]}; {_SKIP}")
            skipped += faults
            yield from done
        if skipped:
            warn(f"skipped {len(skipped)} of {len(images)} images: {listed(skipped, '; ')}")

    def _inputs(self, paths: list[Path]) -> Iterator[Any]:
        """The model's input for each photo, or what is wrong with it. The workers stay two batches ahead."""
        images: Any = self.dataset

        def decoded(photo: Path | Packed) -> Any:
            try:
                with torch.device("cpu"):
                    return images.input_of(photo)
            except UnreadableImageError as error:
                return UnreadableImageError(str(error))  # Without the frames that hold its pixels.

        photos = map(Unpacker(), paths)
        if not self.num_workers:
            yield from map(decoded, photos)
            return
        pool, waiting = thread_pool(self.num_workers), deque[Future[Any]]()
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


def _mark(path: Path) -> tuple[str, int]:
    """The name of a photo and the size of its file, which are the same wherever a machine keeps it."""
    file, *_ = place_of(path) or (path,)
    return path.name, file.stat().st_size if file.is_file() else 0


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
