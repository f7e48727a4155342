"""Run the networks that learning.py and unknown.py compare on, and keep their outputs in runs/networks.

python benchmarks/networks.py --fashion /usr/share/datasets/fashion-mnist --cifar runs/cifar100

--fashion is the folder of Debian's dataset-fashion-mnist, and --cifar a run of recipes/train.py. Files that
are there already are kept.
"""

import argparse
import gzip
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from safetensors import safe_open
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import torchsets as ts

FOLDER = Path("runs/networks")
LAYERS = ["layer3", "layer4", "fc"]
VIEWS = ts.views.images(6)
Rows = tuple[ts.Outputs, ts.Outputs]


def paths(name: str) -> tuple[Path, Path]:
    return FOLDER / f"{name}_heldout.npz", FOLDER / f"{name}_test.npz"


def keep(name: str, make: Callable[[], Rows]) -> None:
    if not all(path.exists() for path in paths(name)):
        FOLDER.mkdir(parents=True, exist_ok=True)
        for outputs, path in zip(make(), paths(name), strict=True):
            outputs.save(path)
        print("Wrote", *paths(name), flush=True)


def read(folder: Path, part: str, kind: str, header: int) -> Tensor:
    (path,) = folder.glob(f"{part}-{kind}-*.gz")
    return torch.frombuffer(bytearray(gzip.decompress(path.read_bytes())[header:]), dtype=torch.uint8)


def foreign(folder: Path) -> Rows:
    """The CIFAR-100 run's backbone on 1000 training and 2000 test images of Fashion-MNIST."""
    model: Any = ts.pretrained("timm:resnet18.a1_in1k", size=128)

    def outputs(part: str, count: int) -> ts.Outputs:
        images = read(folder, part, "images", 16).view(-1, 28, 28)[:count].numpy()
        inputs = torch.stack([model.preprocess(Image.fromarray(x).convert("RGB")) for x in images])
        return ts.SetClassifier(model, ts.rewards.TopK(1), features="fc").collect(inputs.split(64))

    return outputs("train", 1000), outputs("t10k", 2000)


def fashion(folder: Path) -> Rows:
    """A small convolutional network, trained on 55000 images. The other 5000 are held out."""

    def block(before: int, after: int) -> list[nn.Module]:
        return [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)]

    pool, test = (
        TensorDataset(
            read(folder, part, "images", 16).view(-1, 1, 28, 28) / 255, read(folder, part, "labels", 8).long()
        )
        for part in ("train", "t10k")
    )
    torch.manual_seed(0)
    train, heldout = torch.utils.data.random_split(pool, [55000, 5000])
    last = [nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)]
    network, loader, epochs = (
        nn.Sequential(*block(1, 16), *block(16, 32), *last),
        DataLoader(train, 128, True),
        4,
    )
    optimizer = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.005, epochs * len(loader))
    for _ in range(epochs):
        for images, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(images), labels).backward()
            optimizer.step()
            schedule.step()
    runner = ts.SetClassifier(network, ts.rewards.TopK(1), features="11")
    return runner.collect(DataLoader(heldout, 256)), runner.collect(DataLoader(test, 256))


def second_model(run: Path) -> Rows:
    """The run's own logits, with DINOv2's features of its images at 112 pixels."""
    with safe_open(run / "model.safetensors", "pt") as file:
        trained = json.loads(file.metadata()["settings"])
    model = ts.pretrained("hf:facebook/dinov2-small", size=112)
    splits = ts.recipes.Splits(ts.recipes.Data(**trained["data"]), model, trained["seed"])

    def outputs(own: ts.Outputs, loader: DataLoader[Tensor]) -> ts.Outputs:
        runner = ts.SetClassifier(model, ts.rewards.TopK(1), features=str(model.last_layer))
        features = runner.collect(images for images, _ in loader).features
        return ts.Outputs(logits=own.logits, labels=own.labels, features=features)

    heldout, test = ts.recipes.Run(run).stored_outputs()
    return outputs(heldout, splits.loader(splits.heldout)), outputs(test, splits.loader(splits.test))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--fashion", type=Path)
    parser.add_argument("--cifar", type=Path)
    arguments = parser.parse_args()
    if arguments.fashion:
        keep("fashion", partial(fashion, arguments.fashion))
        keep("foreign", partial(foreign, arguments.fashion))
    if arguments.cifar:
        run = ts.recipes.Run(arguments.cifar)
        for number, view in enumerate(VIEWS):
            keep(f"view{number}", partial(run.model_outputs, views=[view], layers=LAYERS))
        keep("second", partial(second_model, arguments.cifar))


if __name__ == "__main__":
    main()
