"""Image data sets, split into training, held-out and test rows."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from torch import distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, Subset

from torchsets._core.draws import shuffled
from torchsets.data._folders import image_folder
from torchsets.recipes._launch import is_first

_DOWNLOADS = {"cifar10": "CIFAR10", "cifar100": "CIFAR100", "fashion_mnist": "FashionMNIST"}


@dataclass
class Data:
    """Which images a run has, and how they are divided.

    Examples:
        >>> ts.recipes.Data("folder", root="photos", heldout=0.5).size
        128
    """

    name: Literal["cifar10", "cifar100", "fashion_mnist", "folder"]
    root: str = "data"  # Where to download to; for "folder", the folder of class folders.
    test_root: str | None = None  # For "folder". Without it, the fraction `test` of `root` is set aside.
    heldout: float = 0.4  # The fraction of `root`, or of the official training set, that training never sees.
    test: float = 0.2
    size: int = 128  # Images are scaled and cropped to size × size pixels.
    batch_size: int = 64
    workers: int = 0

    def __post_init__(self) -> None:
        if not (0 < self.heldout < 1 and 0 < self.test < 1):
            raise ValueError(f"heldout and test must lie in (0, 1), got {self.heldout} and {self.test}")
        if self.size < 1 or self.batch_size < 2:
            raise ValueError(
                f"size must be at least 1 and batch_size 2, got {self.size} and {self.batch_size}"
            )
        if self.test_root is not None and self.name != "folder":
            raise ValueError(f"test_root is for name = 'folder'; {self.name} has its own test set")


class Splits:
    """Three disjoint parts of a data set: `train`, `heldout` and `test`, for a `pretrained` model.

    Examples:
        >>> import pathlib, PIL.Image
        >>> for number in range(10):
        ...     pathlib.Path(f"photos/{number % 2}").mkdir(parents=True, exist_ok=True)
        ...     PIL.Image.new("RGB", (8, 8)).save(f"photos/{number % 2}/{number}.png")
        >>> model = ts.pretrained("torchvision:resnet18", untrained=True)
        >>> print(ts.recipes.Splits(ts.recipes.Data("folder", "photos"), model, seed=0))
        4 to train on, 4 held out, 2 to test on
    """

    def __init__(self, data: Data, model: nn.Module, seed: int) -> None:
        self._data, self._seed = data, seed
        with _first_leads():  # So that only one process downloads.
            pool, test = _open(data, model)
        self.classes: list[str] = pool.classes
        order = shuffled(len(pool), seed).tolist()
        held = round(data.heldout * len(pool))
        aside = held + (round(data.test * len(pool)) if test is None else 0)
        self.heldout, self.train = Subset(pool, order[:held]), Subset(pool, order[aside:])
        self.test = Subset(pool, order[held:aside]) if test is None else Subset(test, range(len(test)))
        if min(len(self.train), len(self.heldout), len(self.test)) < 2:
            raise ValueError(f"too few images: {self}; give more, or change data.heldout and data.test")
        # Adding or removing a file deals the rows anew, and would put training images among the held-out.
        files = [file.name for file in getattr(pool, "paths", [])]
        self.digest = hashlib.sha256(repr((order, list(map(int, pool.targets)), files)).encode()).hexdigest()

    def loader(self, part: Subset[Any], shuffle: bool = False) -> DataLoader[Any]:
        """The batches of one of the splits. `shuffle` is for training."""
        batch_size = self._data.batch_size
        # For training, each process takes its own rows. torchsets divides any other loader itself.
        sampler: Any = (
            DistributedSampler(part, seed=self._seed) if shuffle and dist.is_initialized() else None
        )
        # Batch norm cannot train on a last batch of one image.
        drop_last = shuffle and len(sampler or part) % batch_size == 1
        return DataLoader(
            part,
            batch_size,
            shuffle and not sampler,
            sampler,
            num_workers=self._data.workers,
            drop_last=drop_last,
        )

    def __str__(self) -> str:
        return f"{len(self.train)} to train on, {len(self.heldout)} held out, {len(self.test)} to test on"


def _open(data: Data, model: nn.Module) -> tuple[Any, Any]:
    """The images to split, and the test set if there is one."""
    if data.name != "folder":
        from torchvision import datasets  # Slow to import.

        kind = partial(
            getattr(datasets, _DOWNLOADS[data.name]), data.root, download=True, transform=model.preprocess
        )
        return kind(train=True), kind(train=False)
    pool: Any = image_folder(data.root, model, labels="folders").dataset
    if pool.classes is None:
        raise ValueError(f"{data.root} has no class folders; put its images in one for each class")
    if data.test_root is None:
        return pool, None
    test: Any = image_folder(data.test_root, model, labels="folders").dataset
    if test.classes != pool.classes:
        odd = sorted(set(test.classes or ()) ^ set(pool.classes))
        raise ValueError(f"data.root and data.test_root must have the same class folders; only one has {odd}")
    if Path(data.test_root).samefile(data.root):
        raise ValueError("data.test_root is data.root; leave it out to have test images set aside")
    return pool, test


@contextmanager
def _first_leads() -> Iterator[None]:
    """The other processes enter the block when the first has left it."""
    if dist.is_initialized() and not is_first():
        dist.barrier()
    yield
    if dist.is_initialized() and is_first():
        dist.barrier()
