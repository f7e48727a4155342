"""Peak memory of calibrate(loader) with a lone Conformal, and of reading the loader alone."""

import argparse
from collections.abc import Iterator

import torch
from torch import Tensor

import torchsets as ts
from timing import extra_megabytes, in_new_process


def loader(rows: int, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
    for _ in range(rows // batch_size):
        yield 3 * torch.randn(batch_size, 1000), torch.randint(1000, (batch_size,))


def measure(rows: int, batch_size: int, by: str | None) -> str:
    reading = extra_megabytes(lambda: sum(1 for _ in loader(20 * batch_size, batch_size)))
    classifier = ts.SetClassifier(None, ts.Conformal(ts.scores.LAC(), 0.1, by=by), progress=False)
    memory = extra_megabytes(lambda: classifier.calibrate(loader(rows, batch_size)))
    return (
        f"{classifier.summary.rows['rule']} x 1000 in batches of {batch_size}, by={by}: {memory:.0f} MB, "
        f"against {reading:.0f} MB for reading alone"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    rows = parser.parse_args().rows
    for case in [(250, None), (4000, "class")]:
        print(in_new_process(measure, rows, *case), flush=True)
