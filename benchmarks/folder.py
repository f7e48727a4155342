"""A folder of photos through `collect` and `torchsets predict`, against a bare loop over the same model."""

import argparse
import os
import shutil
import tempfile
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

import torchsets as ts
from timing import extra_megabytes, in_new_process, medians
from torchsets import cli


def write(folder: Path, count: int) -> None:
    """Copies of one textured JPEG of 640 x 480."""
    (folder / "bee").mkdir(parents=True)
    Image.effect_noise((160, 120), 60).resize((640, 480)).convert("RGB").save(folder / "bee/0.jpg")
    for number in range(1, count):
        shutil.copy(folder / "bee/0.jpg", folder / f"bee/{number}.jpg")


def predict(*arguments: object) -> None:
    with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere):
        cli.main(["predict", *map(str, arguments)])


def memory(*arguments: object) -> float:
    return extra_megabytes(partial(predict, *arguments))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="timm:resnet18.a1_in1k")
    parser.add_argument("--images", type=int, default=512)
    parser.add_argument("--device", default="cpu")
    given = parser.parse_args()
    model: Any = ts.pretrained(given.model).to(given.device)
    classifier = ts.SetClassifier(model, ts.rewards.FBeta(1), progress=False)
    with tempfile.TemporaryDirectory() as name:
        few, many, file = Path(name, "few"), Path(name, "many"), Path(name, "predictor")
        write(few, given.images)
        write(many, 5 * given.images)
        ts.save(classifier, file)

        @torch.no_grad()
        def bare(workers: int) -> None:
            for x, _ in DataLoader(ImageFolder(few, model.preprocess.transform), 32, num_workers=workers):
                model(x.to(given.device))

        workers = ts.image_folder(few, model).num_workers
        calls: dict[str, Any] = {
            "a bare loop": partial(bare, 0),
            f"a bare loop with {workers} workers": partial(bare, workers),
            "collect": lambda: classifier.collect(ts.image_folder(few, model, labels=None)),
            "predict": partial(predict, file, few, "--device", given.device),
            "start": partial(predict, file, few / "bee/0.jpg", "--device", given.device),
        }
        times = medians(calls, 40)
        times["predict"] -= (start := times.pop("start"))
        print(f"predict takes {start:.1f} s for one image, loading the model included. That is taken off.")
        for step, time in times.items():
            print(
                f"{step:<32}{given.images / time:6.1f} images a "
                f"second{time / min(list(times.values())[:2]):7.2f}x"
            )
        for folder, count in ((few, given.images), (many, 5 * given.images)):
            print(f"predict on {count} images: {in_new_process(memory, file, folder):.0f} MB")


if __name__ == "__main__":
    main()
