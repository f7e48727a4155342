"""What the scripts in `recipes/` have in common, so that each still runs when it is copied alone.

That is their command line, the splits of an image data set, the folder of a run, and the tables they print.
"""

import argparse
import hashlib
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
from safetensors import safe_open
from torch import distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, Subset

from torchsets import config, rewards
from torchsets._core.devices import named_device
from torchsets._core.draws import shuffled
from torchsets.assessment._evaluation import Evaluation
from torchsets.classifier import SetClassifier
from torchsets.data import Outputs
from torchsets.data._folders import image_folder
from torchsets.data._loaders import together
from torchsets.data._pretrained import pretrained

__all__ = ["Data", "Run", "Splits", "device", "extras", "figures", "is_first", "launch", "table"]

T = TypeVar("T")


def launch(
    recipe: Callable[[T], object],
    settings: type[T],
    description: str | None,
    *,
    in_each_process: bool = False,
    arguments: Sequence[str] | None = None,
) -> None:
    """Run a recipe with the settings from a TOML file and the overrides on the command line.

    A mistake in them ends the process with a message of one line.

    Args:
        recipe: the function to call with the settings.
        settings: their dataclass.
        description: the text for `--help`.
        in_each_process: under `torchrun`, run the recipe in every process, although only the first prints.
            By default only the first process runs it.
        arguments: the command line, by default that of the process.

    Examples:
        >>> import dataclasses, pathlib
        >>> _ = pathlib.Path("run.toml").write_text("epochs = 1")
        >>> settings = dataclasses.make_dataclass("Settings", [("epochs", int)])
        >>> ts.recipes.launch(print, settings, "Train.", arguments=["run.toml", "epochs=3"])
        Settings(epochs=3)
    """
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("config", help="a TOML file, such as those in configs/")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="replaces its value")
    given = parser.parse_args(arguments)
    try:
        with together() if in_each_process else nullcontext():
            if in_each_process or is_first():
                recipe(config.settings(settings, config.read(given.config, given.overrides)))
    except (ValueError, OSError, ImportError) as error:
        sys.exit(f"{parser.prog}: {error}")


def is_first() -> bool:
    """Whether this is the process that prints and writes files.

    Examples:
        >>> ts.recipes.is_first()
        True
    """
    return os.environ.get("RANK", "0") == "0"


def device(name: str) -> torch.device:
    """The device with this `name`, if it is available. "auto" is the accelerator, or else the CPU.

    Examples:
        >>> ts.recipes.device("cpu")
        device(type='cpu')
    """
    return named_device(name)


@contextmanager
def extras() -> Iterator[None]:
    """A block for optional imports. If one fails, the process exits and says what to install.

    Examples:
        >>> with ts.recipes.extras():
        ...     import matplotlib
    """
    try:
        yield
    except ModuleNotFoundError as error:
        sys.exit(f'{error}; in the clone of torchsets, run: pip install ".[recipes]"')


_DOWNLOADS = {"cifar10": "CIFAR10", "cifar100": "CIFAR100", "fashion_mnist": "FashionMNIST"}


@dataclass
class Data:
    """Which images a run has, and how they are divided.

    Args:
        name: a data set to download, or "folder" for your own images.
        root: where to download to. For "folder", it is the folder that has a folder for each class.
        test_root: for "folder", another such folder with the test images.
        heldout: the fraction of `root`, or of the official training set, that training never sees.
        test: the fraction of `root` that is set aside for the test, if there is no `test_root`.
        size: images are scaled and cropped to size × size pixels.
        batch_size: how many images a batch has.
        workers: how many processes load the images. With 0, the main process does.

    Examples:
        >>> ts.recipes.Data("folder", root="photos", heldout=0.5).size
        128
    """

    name: Literal["cifar10", "cifar100", "fashion_mnist", "folder"]
    root: str = "data"
    test_root: str | None = None
    heldout: float = 0.4
    test: float = 0.2
    size: int = 128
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
    """Three disjoint parts of a data set, as the attributes `train`, `heldout` and `test`.

    Args:
        data: which images there are, and how large the parts are.
        model: one from `pretrained`, whose preprocessing the images get.
        seed: decides which image goes to which part.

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
        """A loader for one `part`, such as `self.train`. Set `shuffle` for training."""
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


class Run:
    """The `folder` that the training recipe wrote.

    Each method returns two `Outputs`: those for the run's held-out images, and those for its test images.

    Examples:
        >>> for name in ("heldout.npz", "test.npz"):
        ...     ts.Outputs(logits=[[2.0, 0.0]], labels=[0]).save(name)
        >>> heldout, test = ts.recipes.Run(".").stored_outputs()
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)

    def stored_outputs(
        self, heldout: str | os.PathLike[str] | None = None, test: str | os.PathLike[str] | None = None
    ) -> tuple[Outputs, Outputs]:
        """Read the outputs that the run saved, or those in the files `heldout` and `test`."""
        paths = Path(heldout or self.folder / "heldout.npz"), Path(test or self.folder / "test.npz")
        for path in paths:
            if not path.is_file():
                raise ValueError(
                    f"{path} does not exist; run the training recipe first, or set heldout and test"
                )
        if paths[0].samefile(paths[1]):
            raise ValueError("heldout and test are one file; measure on rows that set no threshold")
        return Outputs.load(paths[0]), Outputs.load(paths[1])

    def model_outputs(
        self, device: str = "auto", views: list[Any] | None = None, layers: list[str] | None = None
    ) -> tuple[Outputs, Outputs]:
        """Run the saved model again.

        Args:
            device: where to run it, as for `device`.
            views: the views of each image to average over, if any.
            layers: the layers whose input the features are, by default the last one.
        """
        path = self.folder / "model.safetensors"
        with safe_open(path, "pt") as file:
            record = file.metadata()
        trained = json.loads(record["settings"])
        data, model = config.settings(Data, trained["data"]), trained["model"]
        network = pretrained(f"{model['library']}:{model['name']}", checkpoint=path, size=data.size)
        splits = Splits(data, network, trained["seed"])
        if splits.digest != record["splits"]:
            raise ValueError(
                f"the images in {data.root} have changed since training, so the held-out ones are unknown; "
                "use source = 'outputs', or train again"
            )
        vars(network).update(classes=splits.classes, synonyms=[])
        network.to(named_device(device))
        runner = SetClassifier(network, rewards.TopK(1), features=layers or model["layer"], views=views)
        return runner.collect(splits.loader(splits.heldout)), runner.collect(splits.loader(splits.test))


_COLUMNS = {
    "passes": ("passes", "d"),
    "top1": ("top-1", ".2%"),
    "coverage": ("coverage", ".2%"),
    "mean_size": ("set size", ".2f"),
    "matched_size": ("at equal coverage", ".2f"),
    "saving": ("smaller by", ".1%"),
    "wrong_block": ("wrong block", ".2f"),
    "accept_rate": ("accepted", ".2%"),
    "risk": ("risk", ".4f"),
    "aurc": ("AURC", ".4f"),
    "baseline_aurc": ("plug-in AURC", ".4f"),
    "head": ("head", ""),
}


def figures(evaluation: Evaluation) -> dict[str, Any]:
    """The figures of an `evaluation`, as one row for `table`.

    Without a selector, the risk and the AURC decide nothing, and so they are left out.

    Examples:
        >>> rows = ts.Outputs(logits=[[2.0, 0.0], [0.0, 1.0]], labels=[0, 0])
        >>> ts.recipes.figures(ts.SetClassifier(None, ts.rewards.TopK(1)).evaluate(rows))["coverage"]
        0.5
    """
    row = dict(evaluation)
    row["head"] = {None: None, True: "kept", False: "dropped"}[evaluation.summary.head_kept]
    if "selector" not in evaluation.summary.rows:
        row |= dict.fromkeys(["accept_rate", "risk", "aurc", "baseline_aurc"])
    return row


def table(rows: Mapping[str, Mapping[str, Any]], columns: Mapping[str, tuple[str, str]] = _COLUMNS) -> str:
    """Some rows of figures as aligned text.

    Args:
        rows: the figures of each row, under the row's name.
        columns: a heading and a format for each figure. A column without any value is left out.

    Examples:
        >>> print(ts.recipes.table({"LAC": {"coverage": 0.9, "mean_size": 2.5}}))
             coverage  set size
        LAC    90.00%      2.50
    """
    shown = {key: c for key, c in columns.items() if any(row.get(key) is not None for row in rows.values())}
    lines = [["", *(heading for heading, _ in shown.values())]]
    for name, row in rows.items():
        lines.append(
            [name, *("-" if row[k] is None else format(row[k], spec) for k, (_, spec) in shown.items())]
        )
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in lines)
