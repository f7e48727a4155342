"""Peak memory of calibrate(loader) with a lone Conformal, beyond that of reading the loader."""

import argparse
import time
from collections.abc import Iterator

import torch
from torch import Tensor

import torchsets as ts
from timing import in_new_process, peak_megabytes


def loader(rows: int, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
    for _ in range(rows // batch_size):
        yield 3 * torch.randn(batch_size, 1000), torch.randint(1000, (batch_size,))


def measure(rows: int, batch_size: int, by: str | None) -> str:
    for _ in loader(20 * batch_size, batch_size):
        pass
    before, start = peak_megabytes(), time.perf_counter()
    classifier = ts.SetClassifier(None, ts.Conformal(ts.scores.LAC(), 0.1, by=by), progress=False)
    used = classifier.calibrate(loader(rows, batch_size)).summary.rows["rule"]
    return (
        f"{used} x 1000 in batches of {batch_size}, by={by}: {peak_megabytes() - before:.0f} MB, "
        f"{time.perf_counter() - start:.0f} s"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    rows = parser.parse_args().rows
    for case in [(250, None), (4000, "class")]:
        print(in_new_process(measure, rows, *case), flush=True)
