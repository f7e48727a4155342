"""Image data sets, split into training, held-out and test rows."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, Subset
from torchvision import datasets
from torchvision.transforms import v2

from processes import first_leads

DOWNLOADS = {
    "cifar10": datasets.CIFAR10,
    "cifar100": datasets.CIFAR100,
    "fashion_mnist": datasets.FashionMNIST,
}


@dataclass
class Data:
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
    """Three disjoint parts of a data set: `train`, `heldout` and `test`."""

    def __init__(self, data: Data, seed: int) -> None:
        self.data, self.seed = data, seed
        with first_leads():  # So that only one process downloads.
            pool, test = _open(data)
        self.classes: list[str] = pool.classes
        order = torch.randperm(len(pool), generator=torch.Generator().manual_seed(seed)).tolist()
        held = round(data.heldout * len(pool))
        aside = held + (round(data.test * len(pool)) if test is None else 0)
        self.heldout, self.train = Subset(pool, order[:held]), Subset(pool, order[aside:])
        self.test = Subset(pool, order[held:aside]) if test is None else Subset(test, range(len(test)))
        if min(len(self.train), len(self.heldout), len(self.test)) < 2:
            raise ValueError(f"too few images: {self}; give more, or change data.heldout and data.test")
        # Adding or removing a file deals the rows anew, and would put training images among the held-out.
        files = [Path(file).name for file, _ in getattr(pool, "samples", [])]
        self.digest = hashlib.sha256(repr((order, list(map(int, pool.targets)), files)).encode()).hexdigest()

    def loader(
        self, part: Any, mean: list[float], std: list[float], shuffle: bool = False
    ) -> DataLoader[Any]:
        size, batch_size = self.data.size, self.data.batch_size
        part.dataset.transform = v2.Compose(
            [
                v2.Resize(size, v2.InterpolationMode.BICUBIC),
                v2.CenterCrop(size),
                v2.RGB(),
                v2.ToImage(),
                v2.ToDtype(torch.float32, scale=True),
                v2.Normalize(mean, std),
            ]
        )
        # For training, each process takes its own rows. torchsets divides any other loader itself.
        sampler: Any = DistributedSampler(part, seed=self.seed) if shuffle and dist.is_initialized() else None
        # Batch norm cannot train on a last batch of one image.
        drop_last = shuffle and len(sampler or part) % batch_size == 1
        return DataLoader(
            part,
            batch_size,
            shuffle and not sampler,
            sampler,
            num_workers=self.data.workers,
            drop_last=drop_last,
        )

    def __str__(self) -> str:
        return f"{len(self.train)} to train on, {len(self.heldout)} held out, {len(self.test)} to test on"


def _open(data: Data) -> tuple[Any, Any]:
    """The images to split, and the test set if there is one."""
    if data.name != "folder":
        kind = DOWNLOADS[data.name]
        return kind(data.root, train=True, download=True), kind(data.root, train=False, download=True)
    pool = datasets.ImageFolder(data.root)
    if pool.classes in (["test", "train"], ["train", "val"], ["test", "train", "val"]):
        raise ValueError(f"{data.root} holds splits, not classes; point data.root at its train folder")
    if data.test_root is None:
        return pool, None
    test = datasets.ImageFolder(data.test_root)
    if test.classes != pool.classes:
        odd = sorted(set(test.classes) ^ set(pool.classes))
        raise ValueError(f"data.root and data.test_root must have the same class folders; only one has {odd}")
    if Path(test.root).samefile(pool.root):
        raise ValueError("data.test_root is data.root; leave it out to have test images set aside")
    return pool, test
