"""Small photos through an exported file in ONNX Runtime, against a plain PyTorch loop over the same model."""

import argparse
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from PIL import Image, ImageOps

import torchsets as ts
from folder import plain_loop, write
from timing import medians


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="timm:resnet18.a1_in1k")
    parser.add_argument("--images", type=int, default=128)
    parser.add_argument("--pixels", type=int, nargs=2, default=[500, 375], metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--seconds", type=float, default=20, help="about how long to run each way")
    given, cores = parser.parse_args(), torch.get_num_threads()
    model: Any = ts.pretrained(given.model)
    with tempfile.TemporaryDirectory() as name:
        folder, file = Path(name, "photos"), Path(name, "p.onnx")
        paths = list(write(folder, tuple(given.pixels), given.images).parent.iterdir())
        ts.export(ts.SetClassifier(model, ts.rewards.FBeta(1), progress=False), file)

        def served(threads: int) -> Any:
            """So many threads take a photo each, and divide the cores."""
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = cores // threads
            session = onnxruntime.InferenceSession(file, options)
            draft = json.loads(session.get_modelmeta().custom_metadata_map["draft"])

            def answer(path: Path) -> Any:
                with Image.open(path) as photo:
                    photo.draft(None, draft)
                    image = np.asarray(ImageOps.exif_transpose(photo).convert("RGB"))[None]
                return session.run(None, {"image": image})

            return lambda: list(ThreadPoolExecutor(threads).map(answer, paths))

        loops = {
            f"a plain loop with {x} workers": partial(plain_loop, model, folder, x, "cpu") for x in (0, cores)
        }
        files = {"the file, one photo at a time": served(1), "the file, a photo on each core": served(cores)}
        times = medians(loops | files, given.seconds)
    print(f"{given.model} on JPEGs of {given.pixels[0]} x {given.pixels[1]}, with {cores} cores:")
    best = min(times[way] for way in loops)
    for way, time in times.items():
        print(f"{way:<34}{given.images / time:6.1f} photos a second{best / time:7.2f}x")


if __name__ == "__main__":
    main()
