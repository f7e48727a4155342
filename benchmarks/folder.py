"""From JPEG files to answers: `predict` against the makers' transform, a DataLoader and the model."""

import argparse
import os
import shutil
import tempfile
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

import torchsets as ts
from timing import medians
from torchsets import cli

SIZES = {(4000, 3000): 96, (500, 375): 128}
"""How many photos there are of a phone's size, and of ImageNet's."""


def write(folder: Path, size: tuple[int, int], count: int) -> Path:
    """Copies of one JPEG with shapes, texture and grain, which takes as many bytes as a photo does."""
    random, pixels = np.random.default_rng(0), np.full((size[1], size[0], 3), -82.0, np.float32)
    for scale, channels, weight in ((100, 3, 1), (8, 1, 0.5), (1, 1, 0.06)):
        noise = random.integers(256, size=(size[1] // scale, size[0] // scale, channels), dtype=np.uint8)
        pixels += weight * np.atleast_3d(np.asarray(Image.fromarray(noise.squeeze()).resize(size)))
    (first := folder / "bee/0.jpg").parent.mkdir(parents=True)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(first, quality=90)
    for number in range(1, count):
        shutil.copy(first, first.with_stem(str(number)))
    return first


@torch.no_grad()
def plain_loop(model: Any, folder: Path, workers: int, device: str) -> None:
    for x, _ in DataLoader(ImageFolder(folder, model.preprocess.transform), 32, num_workers=workers):
        model(x.to(device)).argmax(1).tolist()


def predict(*arguments: object) -> None:
    with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere):
        cli.main(["predict", *map(str, arguments)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="timm:resnet18.a1_in1k")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=48, help="to spend on each size, in whole turns")
    given = parser.parse_args()
    model, cores = ts.pretrained(given.model).to(given.device), torch.get_num_threads()
    print("Photos a second, and the ratio to the quicker plain loop. Loading the model is not counted.")
    for size, count in SIZES.items():
        with tempfile.TemporaryDirectory() as name:
            folder, file = Path(name, "photos"), Path(name, "predictor")
            first = write(folder, size, count)
            ts.save(ts.SetClassifier(model, ts.rewards.FBeta(1)), file)
            calls = {
                "a plain loop": partial(plain_loop, model, folder, 0, given.device),
                f"a plain loop with {cores} workers": partial(plain_loop, model, folder, cores, given.device),
                "predict": partial(predict, file, folder, "--device", given.device),
                "start": partial(predict, file, first, "--device", given.device),
            }
            calls["start"]()
            times = medians(calls, given.seconds / len(calls))
            rates = {"predict": (count - 1) / (times.pop("predict") - times.pop("start"))}
            plain = {key: count / time for key, time in times.items()}
            print(f"{size[0]} x {size[1]} pixels, {first.stat().st_size / 1e6:.2f} MB")
            for key, rate in (plain | rates).items():
                print(f"  {key:<32}{rate:6.1f}{rate / max(plain.values()):7.2f}x")


if __name__ == "__main__":
    main()
