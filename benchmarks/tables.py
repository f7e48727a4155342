"""Reading a table of scores: time and memory beside DuckDB's call, and how often clean rows are refused.

python benchmarks/tables.py [speed | refusals] [--logits FILE.npz]

The refusals are for seven shapes of table with 20 to 1000 rows, from five kinds of drawn logits and from the
file. With a CIFAR-100 DenseNet's file, which has two pairs of equal rows, 10 tables also had rows left out as
copies.
"""

import argparse
import tempfile
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import polars as pl
import torch
from torch import Tensor

import torchsets as ts
from false_alarms import gaussian
from timing import extra_megabytes, in_new_process, medians

SIZES = ((50_000, 1000), (1_000_000, 10))
Draw = Callable[[int], tuple[Tensor, Tensor]]


def frame_of(values: Tensor, labels: Tensor) -> pl.DataFrame:
    names = ["".join(chr(97 + int(digit)) for digit in f"{label:03}") for label in range(values.shape[1])]
    return pl.DataFrame(values.numpy(), names).with_columns(pl.Series("label", names)[labels.numpy()])


def write(rows: int, classes: int, folder: Path) -> None:
    logits, labels = gaussian(rows, classes)
    frame = frame_of(logits.softmax(1), labels).with_row_index("id")
    frame.write_csv(folder / "a.csv")
    frame.write_parquet(folder / "a.parquet")


def bare(path: Path) -> Any:
    duckdb.execute("set enable_progress_bar = false")
    read: Any = duckdb.read_csv if path.suffix == ".csv" else duckdb.read_parquet
    return read(str(path)).fetchnumpy()


def memory(read: Callable[[Path], object], path: Path) -> float:
    return extra_megabytes(partial(read, path))


def speed() -> None:
    with tempfile.TemporaryDirectory() as name:
        for rows, classes in SIZES:
            in_new_process(write, rows, classes, Path(name))
            for path in (Path(name, "a.csv"), Path(name, "a.parquet")):
                own, theirs = (in_new_process(memory, read, path) for read in (ts.Outputs.load, bare))
                times = medians({"own": partial(ts.Outputs.load, path), "bare": partial(bare, path)}, 10)
                print(
                    f"{rows} x {classes}{path.suffix}: {times['own']:.1f} s, "
                    f"{times['own'] / times['bare']:.2f} times DuckDB's; {own:.0f} MB, DuckDB's and "
                    f"{(own - theirs) / (4e-6 * rows * classes):+.1f} float32 arrays",
                    flush=True,
                )


def top_class(logits: Tensor, labels: Tensor, decimals: int) -> pl.DataFrame:
    confidence, answers = logits.softmax(1).double().max(1)
    columns = {"prediction": answers, "confidence": confidence.round(decimals=decimals), "label": labels}
    return pl.DataFrame({name: x.numpy() for name, x in columns.items()})


def top_5(logits: Tensor, labels: Tensor) -> pl.DataFrame:
    scores, classes = logits.softmax(1).topk(min(5, logits.shape[1]))
    return pl.DataFrame({"classes": classes.tolist(), "scores": scores.tolist(), "label": labels.numpy()})


SHAPES: dict[str, Callable[[Tensor, Tensor], pl.DataFrame]] = {
    "logits": frame_of,
    "probabilities": lambda logits, labels: frame_of(logits.softmax(1), labels),
    "two decimals": lambda logits, labels: frame_of(logits.softmax(1).round(decimals=2), labels),
    "prob_0, prob_1": lambda logits, labels: pl.DataFrame(
        logits.softmax(1).numpy(), [f"prob_{k}" for k in range(logits.shape[1])]
    ).with_columns(label=labels.numpy()),
    "top 5": top_5,
    "confidence": partial(top_class, decimals=6),
    "confidence, two decimals": partial(top_class, decimals=2),
}


def fired(frame: pl.DataFrame) -> str | None:
    """What refuses the rows or leaves any out: the reader, or a check of the data."""
    try:
        rows = ts.Outputs.load(frame)
    except ValueError:
        return "reader"
    try:
        classifier = ts.SetClassifier(None, ts.rewards.TopK(1), outputs=rows.kind)
        return "copies" if classifier._screened(rows, True)[1].copies else None
    except ValueError:
        return "other checks"


def refusals(runs: int, real: Path | None) -> None:
    sources: dict[str, Draw] = {
        f"{count} classes": partial(gaussian, classes=count) for count in (2, 4, 10, 100)
    }
    sources["a tail of 30"] = partial(gaussian, classes=30, shares=1 / torch.arange(1.0, 31) ** 1.5)
    if real is not None:
        logits, labels = (torch.from_numpy(np.load(real)[name]) for name in ("logits", "labels"))

        def sample(rows: int) -> tuple[Tensor, Tensor]:
            chosen = torch.randperm(len(labels))[:rows]
            return logits[chosen].float(), labels[chosen].long()

        sources[real.name] = sample
    for shape, make in SHAPES.items():
        found = Counter(
            f"{cause}, {source} x {rows}"
            for source, draw in sources.items()
            for rows in (20, 100, 300, 1000)
            for _ in range(runs)
            if (cause := fired(make(*draw(rows))))
        )
        print(f"{shape}: {found.total()} of {4 * runs * len(sources)}", dict(found), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["speed", "refusals"])
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--logits", type=Path, help="real logits and labels to draw rows from")
    options = parser.parse_args()
    torch.manual_seed(0)
    if options.part != "refusals":
        speed()
    if options.part != "speed":
        refusals(options.runs, options.logits)
