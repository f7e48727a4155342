"""Quantise a model to int8, calibrate it as it is, and export it. Compare it with the model in float32.

python recipes/quantize.py configs/quantize.toml data.root=photos
"""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import torchsets as ts
from torchsets import recipes, scores

with recipes.extras():
    import onnxruntime
    from onnxruntime import quantization

COLUMNS = {
    "speed": ("photos a second", ".0f"),
    "megabytes": ("MB", ".1f"),
    "coverage": ("coverage", ".2%"),
    "mean_size": ("set size", ".2f"),
    "agreement": ("the file agrees", ".1%"),
}


@dataclass
class Settings:
    model: str  # From timm or torchvision. It gets a new last layer for the folder's classes.
    output: str
    data: recipes.Data
    alpha: float = 0.1
    range_photos: int = 200  # How many training photos set the range of each activation.
    check_photos: int = 200  # On how many test photos each file is checked and timed.
    seed: int = 0


class Ranges(quantization.CalibrationDataReader):  # type: ignore[misc]
    """The inputs from which ONNX Runtime learns the range of each activation."""

    def __init__(self, photos: Any, count: int) -> None:
        self.inputs = ({"x": photos[row][0][None].numpy()} for row in range(min(count, len(photos))))

    def get_next(self) -> dict[str, Any] | None:
        return next(self.inputs, None)


def photos_a_second(file: Path, paths: list[Path]) -> float:
    """One at a time on one core, as a service would answer them. They are decoded beforehand."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(file, options)
    seconds = 0.0
    for path in paths:
        with Image.open(path) as photo:
            pixels = np.asarray(photo.convert("RGB"))[None]
        start = time.thread_time()
        session.run(None, {"image": pixels})
        seconds += time.thread_time() - start
    return len(paths) / seconds


def main(settings: Settings) -> None:
    data, folder = settings.data, Path(settings.output)
    ts.Conformal(scores.LAC(), settings.alpha)  # Refuse a bad alpha before the model runs.
    if data.name != "folder" or not settings.model.startswith(("timm:", "torchvision:")):
        raise ValueError('data.name must be "folder", and model must begin with timm: or torchvision:')
    folder.mkdir(parents=True, exist_ok=True)
    backbone: Any = ts.pretrained(settings.model, size=data.size)
    splits = recipes.Splits(data, backbone, settings.seed)
    network, _ = ts.probe(backbone, splits.loader(splits.train), fraction=1)

    files = {name: folder / f"model_{name}.onnx" for name in ("float32", "int8")}
    example, batch = torch.zeros(2, 3, data.size, data.size), ({0: "batch"},)
    options: Any = {"dynamic_shapes": batch, "input_names": ["x"], "external_data": False, "verbose": False}
    torch.onnx.export(network, (example,), files["float32"], **options)
    # The ranges come from the training photos, so that the held-out ones are new to the int8 model too.
    quantization.quantize_static(
        files["float32"],
        files["int8"],
        Ranges(splits.train, settings.range_photos),
        activation_type=quantization.QuantType.QUInt8,
        per_channel=True,
        reduce_range=True,  # Without it, sums overflow on processors that lack VNNI.
    )

    rows = {}
    for name, file in files.items():
        model = ts.pretrained(file, **backbone.preprocess.origin.preprocessing)  # With the mean and the std.
        vars(model)["classes"] = splits.classes
        own = recipes.Splits(data, model, settings.seed)
        classifier = ts.SetClassifier(model, ts.Conformal(scores.LAC(), settings.alpha))
        evaluation = classifier.calibrate(own.loader(own.heldout)).evaluate(own.loader(own.test))
        ts.save(classifier, folder / f"{name}.safetensors")
        photos: Any = own.test.dataset
        paths = [photos.paths[row] for row in own.test.indices[: settings.check_photos]]
        checked = ts.export(classifier, exported := folder / f"{name}.onnx", paths)
        rows[name] = dict(evaluation) | {
            "speed": photos_a_second(exported, paths),
            "megabytes": exported.stat().st_size / 1e6,
            "agreement": checked["agreed"] / checked["rows"],
        }
    print(f"LAC at alpha={settings.alpha}: {splits}.\n\n{recipes.table(rows, COLUMNS)}")
    print(f"\nThe file to deploy: {exported}")


if __name__ == "__main__":
    recipes.launch(main, Settings, __doc__)
