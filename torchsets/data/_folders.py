"""A folder of images as a loader, with the model's own labels."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from torchsets._core import checks
from torchsets._core.errors import warn
from torchsets._core.files import Name
from torchsets._core.modules import device_of, within_wrappers
from torchsets.data._images import UnreadableImageError, fault_of, files_in, is_image, read_image
from torchsets.data._loaders import BatchWithPaths
from torchsets.data._model import model_names, synonyms_of
from torchsets.taxonomy._matching import labels_of, listed

_MOST_WORKERS = 8
_SKIP = "mend or remove it, or skip such files with skip_bad=True (--skip-bad)"


def image_folder(
    path: Name | Sequence[Name],
    model: nn.Module,
    *,
    labels: str | Mapping[str, str | int] | None = "model",
    batch_size: int = 32,
    workers: int | None = None,
    skip_bad: bool = False,
) -> DataLoader[Any]:
    """A loader of `(x, y)` from a folder with a folder for each class, or of `(x,)` from one without.

    Images at any depth come in the order of their paths, each through `model.preprocess`. The loader's
    `dataset` has their `paths`, and the names of the `classes`.

    Args:
        path: a folder, or a list of folders and images.
        model: from `pretrained`, or any with `.preprocess` and `.classes`.
        labels: "model" gives each class folder the label that the model has for its name, synonym or id. A
            mapping does the same, but says first which class some folders mean. "folders" numbers the folders
            in their order, for a `probe`. None gives no labels.
        workers: how many processes decode. By default one for each core, up to 8.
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
        raise ValueError(f'labels must be "model", "folders", a mapping or None, got {labels!r}')
    files, folders = _find(
        [path] if isinstance(path, str | os.PathLike) else path, labelled=labels is not None
    )
    if labels is None or not any(folders):
        images = Images(files, None, None, preprocess)
    else:
        classes, label_of = _classes(folders, model, labels)
        images = Images(files, [label_of[folder] for folder in folders], classes, preprocess)
    if not checks.flag("skip_bad", skip_bad) and (faults := list(filter(None, map(fault_of, files)))):
        raise ValueError(f"{listed(faults, '; ')}; {_SKIP}")
    batches = -(-len(files) // checks.integer("batch_size", batch_size, 1))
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

    def __init__(
        self,
        paths: list[Path],
        targets: list[int] | None,
        classes: list[str] | None,
        transform: Callable[[Image.Image], Tensor],
    ) -> None:
        self.paths, self.targets, self.classes, self.transform = paths, targets, classes, transform

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        x = self.transform(read_image(self.paths[index]))
        return (x,) if self.targets is None else (x, self.targets[index])


class ImageLoader(DataLoader[Any]):
    """Its batches know their paths. A bad image comes back from a worker as a plain message."""

    skip_bad = False

    def __iter__(self) -> Iterator[BatchWithPaths]:  # type: ignore[override]
        images: Any = self.dataset
        options: Any = {"num_workers": self.num_workers, "pin_memory": self.pin_memory}
        # A generator of its own, or the loader would draw from the global one.
        reader = DataLoader(
            _Batches(images), None, sampler=self.batch_sampler, generator=torch.Generator(), **options
        )
        with torch.device("cpu"):  # For that generator, and for the workers, whatever the default device.
            batches = iter(reader)
        skipped: list[str] = []
        for tensors, paths, faults in batches:
            if faults and not self.skip_bad:
                raise ValueError(f"{faults[0]}; {_SKIP}")
            skipped += faults
            if paths:
                batch = BatchWithPaths(tensors)
                batch.paths = paths
                yield batch
        if skipped:
            warn(f"skipped {len(skipped)} of {len(images)} images: {listed(skipped, '; ')}")


class _Batches(Dataset[Any]):
    def __init__(self, images: Images) -> None:
        self.images = images

    def __getitem__(self, indices: Any) -> tuple[Any, list[str], list[str]]:
        """The tensors and the paths of those that can be read, and what is wrong with the others."""
        rows, paths, faults = [], [], []
        for index in indices:
            try:
                rows.append(self.images[index])
                paths.append(str(self.images.paths[index]))
            except UnreadableImageError as error:
                faults.append(str(error))
        return torch.utils.data.default_collate(rows) if rows else [], paths, faults


def _find(sources: Sequence[Name], labelled: bool) -> tuple[list[Path], list[str]]:
    """The images, and the class folder of each, or ""."""
    files, folders = [], []
    for source in map(Path, sources):
        if source.is_dir():
            found = files_in(source, is_image)
            folders += [
                parts[0] if len(parts := file.relative_to(source).parts) > 1 else "" for file in found
            ]
        elif source.stat() and is_image(source):
            found, folders = [source], [*folders, ""]
        else:
            raise ValueError(f"{source} is neither a folder nor an image such as a .jpg or .png")
        files += found
    if not files:
        raise ValueError(f"there are no images in {listed(sources)}; they end in .jpg, .png or the like")
    if labelled and any(folders) and not all(folders):
        raise ValueError(
            f"{folders.count('')} images, such as {files[folders.index('')]}, lie beside the class folders, "
            "and so have no label; move each into the folder of its class, or out of the way"
        )
    return files, folders


def _classes(
    folders: list[str], model: nn.Module, labels: str | Mapping[str, str | int]
) -> tuple[list[str], dict[str, int]]:
    """The names of the classes, and the label of each folder."""
    names = sorted(set(folders))
    if len(names) > 1 and set(names) <= {"train", "val", "valid", "validation", "test", "heldout"}:
        raise ValueError(f"the folders {listed(names)} are splits, not classes; name one of them")
    if labels == "folders":
        return names, {name: label for label, name in enumerate(names)}
    remedy = "For classes of your own, train a probe (--probe)"
    if not (classes := model_names(model)):
        raise ValueError(f"the model has no classes to match the folders to. {remedy}, or set model.classes")
    mapping = {} if isinstance(labels, str) else labels
    meant = {name: str(mapping.get(name, name)) for name in names}
    remedy += '; or say which class a folder means, as in crane = "n02012849", with labels= or a --map FILE'
    found = labels_of(meant.values(), classes, "the class folders", remedy, synonyms_of(model))
    return list(classes), {name: found[meant[name]] for name in names}
