"""What the checks of the data add to a fit on a folder, and how their time grows with the rows."""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

import torchsets as ts
from timing import medians
from torchsets.classifier._probe import _screening
from torchsets.data._photo_copies import photo_groups, thumbnails

CHECKS = (
    "torchsets.data._source.thumbnails",
    "torchsets.data._batch.photo_groups",
    "torchsets.SetClassifier._screened",
    "torchsets.classifier._probe._screening",
)


def pictures(count: int, side: int) -> Tensor:
    return F.interpolate(torch.rand(count, 3, 6, 6), size=side, mode="bicubic").clamp(0, 1)


def on_a_folder(name: str, size: int | None, count: int) -> str:
    """With a probe. The checks are timed within the fit, since the model varies by more than they take."""
    spent = [0.0]

    def timed(check: Any) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            start, result = time.perf_counter(), check(*arguments, **options)
            spent[0] += time.perf_counter() - start
            return result

        return call

    model = ts.pretrained(name, size=size)
    with tempfile.TemporaryDirectory() as folder:
        for number, x in enumerate((255 * pictures(count, 32)).byte().permute(0, 2, 3, 1).numpy()):
            (place := Path(folder, ("red", "green", "blue")[x.mean((0, 1)).argmax()])).mkdir(exist_ok=True)
            Image.fromarray(x).save(place / f"{number}.png")
        for target, check in zip(
            CHECKS, (thumbnails, photo_groups, ts.SetClassifier._screened, _screening), strict=True
        ):
            mock.patch(target, timed(check)).start()
        start, loader = time.perf_counter(), ts.image_folder(folder, model, labels="folders")
        probed, outputs = ts.probe(model, loader)
        ts.SetClassifier(probed, ts.Conformal(ts.scores.LAC(), 0.1)).fit(outputs)
        total = time.perf_counter() - start
        mock.patch.stopall()
    rest = total - spent[0]
    return f"{count} photos at {size or 224} px: the checks add {spent[0] / rest:.1%} to {rest:.1f} s"


def of_outputs(rows: int, times: int) -> Callable[[], object]:
    labels = torch.randint(100, (rows // times,))
    logits = torch.randn(rows // times, 100) + 3 * F.one_hot(labels, 100)
    outputs = ts.Outputs(logits=logits.repeat(times, 1), labels=labels.repeat(times))
    classifier = ts.SetClassifier(None, ts.rewards.TopK(1))
    return lambda: classifier._screened(outputs, labelled=True)


def of_photos(rows: int, one_scene: bool) -> Callable[[], object]:
    x = pictures(1, 16) + 0.01 * torch.randn(rows, 3, 16, 16) if one_scene else pictures(rows, 16)
    thumbs: Any = thumbnails(x)
    return lambda: photo_groups(thumbs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="timm:resnet18.a1_in1k")
    parser.add_argument("--images", type=int, default=600)
    given = parser.parse_args()
    torch.manual_seed(0)
    cases: dict[str, Callable[[int], Callable[[], object]]] = {
        "logits of 100 classes": lambda rows: of_outputs(rows, 1),
        "the same, each row twice": lambda rows: of_outputs(rows, 2),
        "distinct photos": lambda rows: of_photos(rows, False),
        "photos of one scene": lambda rows: of_photos(rows, True),
    }
    print(f"{'seconds':26}{'10000 rows':>12}{'100000 rows':>13}{'ratio':>7}")
    for name, case in cases.items():
        few, many = medians({rows: case(rows) for rows in (10_000, 100_000)}).values()
        print(f"{name:26}{few:12.3f}{many:13.2f}{many / few:7.1f}", flush=True)
    for size in (None, 64):
        print(on_a_folder(given.model, size, given.images), flush=True)


if __name__ == "__main__":
    main()
