"""Time and memory of reading a table of scores, beside a bare read by each library that is installed."""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import polars as pl
import torch

import torchsets as ts
from timing import extra_megabytes, in_new_process, medians

CLEAN = "id,007,NA,label\n" + "".join(f"a{row},0.{row}5,0.{9 - row}5,NA\n" for row in range(6))
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
CASES = {
    "clean": CLEAN,
    "semicolons, decimal commas": SEMICOLONS,
    "the same, numbers alone": "".join(
        line.split(";", 1)[1].rsplit(";", 1)[0] + "\n" for line in SEMICOLONS.split()
    ),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark": "\ufeff" + CLEAN,
    "title": "Scores\n" + CLEAN,
    "title from a spreadsheet": "Scores,,,\n" + CLEAN,
    "empty rows": CLEAN.replace("a3", "\n,,,\na3"),
    "pandas index": "".join(f"{at - 1 if at else ''},{line}\n" for at, line in enumerate(CLEAN.split())),
}


def bare(library: str, path: Path, guess: bool = False) -> Any:
    """Columns by name, from one call. With `guess`, pandas looks for the separator, as DuckDB always does."""
    module, is_text = import_module(library), path.suffix == ".csv"
    read = module.read_csv if is_text else module.read_parquet
    if library == "duckdb":
        return read(str(path)).fetchnumpy()
    return read(path, sep=None, engine="python") if guess and library == "pandas" else read(path)


def reads(library: str, path: Path) -> bool:
    """Whether the column "007" comes back as its six numbers."""
    try:
        if library == "torchsets":
            rows: Any = ts.Outputs.load(path)
            column = rows.probs[:, rows.classes.index("007")].tolist()
        else:
            column = list(bare(library, path, guess=True)["007"])
    except Exception:
        return False
    return column == [0.05, 0.15, 0.25, 0.35, 0.45, 0.55]


def measure(path: Path, library: str) -> str:
    call: Callable[[], object] = (
        partial(ts.Outputs.load, path) if library == "torchsets" else partial(bare, library, path)
    )
    try:
        memory = extra_megabytes(call)
    except ImportError:  # pandas reads parquet only with pyarrow.
        return f"{'-':>18}"
    times = medians({"own": call, "polars": partial(bare, "polars", path)})
    return f"{times['own']:6.1f}{times['own'] / times['polars']:5.1f}x{memory:6.0f}"


def write(rows: int, folder: Path) -> None:
    probs, names = (3 * torch.randn(rows, 100)).softmax(1), [f"class {label}" for label in range(100)]
    labels = pl.Series("label", names)[probs.multinomial(1)[:, 0].numpy()]
    frame = pl.DataFrame(probs.numpy(), names).with_columns(labels).with_row_index("id")
    frame.write_csv(folder / "a.csv")
    frame.write_parquet(folder / "a.parquet")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    libraries = [name for name in ("torchsets", "polars", "duckdb", "pandas") if find_spec(name)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        print(f"{'read rightly':<28}" + "".join(f"{library:>11}" for library in libraries))
        for case, text in CASES.items():
            (folder / "a.csv").write_text(text, "utf-8")
            print(
                f"{case:<28}"
                + "".join(f"{'yes' if reads(x, folder / 'a.csv') else 'no':>11}" for x in libraries)
            )
        print(f"\n{'seconds, over polars, MB':<28}" + "".join(f"{library:>18}" for library in libraries))
        for rows in parser.parse_args().rows:
            in_new_process(write, rows, folder)
            for path in (folder / "a.csv", folder / "a.parquet"):
                cells = "".join(in_new_process(measure, path, library) for library in libraries)
                print(f"{f'{rows} x 100{path.suffix}':<28}{cells}", flush=True)


if __name__ == "__main__":
    main()
