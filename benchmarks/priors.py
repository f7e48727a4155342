"""The coverage and size of `torchsets fit --priors-from`, beside the same fit without that option.

Each run draws a new mix of classes, held-out rows from the old mix, and unlabelled rows from the new one. It
is measured on other rows, weighted by the new mix. CIFAR needs the files in TORCHSETS_DATA.

The score is LAC. A figure with the option is the mean of 10 runs, or of 4 for 1000 classes. A long tail of
100 classes has shares in proportion to 0.955^y, and "Dirichlet" is a draw from Dirichlet(0.3).
"""

import argparse
import contextlib
import io
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import torchsets as ts
from torchsets import cli

DATA = os.environ.get("TORCHSETS_DATA")
Mix = Callable[[int, np.random.Generator], Any]
MIXES: dict[str, Mix] = {
    "even": lambda count, _: np.ones(count),
    "tail": lambda count, _: 0.955 ** (100 / count * np.arange(count)),
    "few": lambda count, rng: 1.0 * (rng.permutation(count) < min(5, count // 3)),
    "Dirichlet": lambda count, rng: rng.dirichlet(np.full(count, 0.3)),
}


@dataclass
class Population:
    """`draw` gives logits for some labels, from a model whose classes are equally common."""

    draw: Callable[[Tensor, np.random.Generator], Tensor]
    test_logits: Tensor
    test_labels: Tensor


def stored(name: str, test: str | None = None) -> Population:
    """Without a `test` file, the second half of the rows is measured on."""
    files = [ts.Outputs.load(Path(DATA or "", f"{x}.npz")) for x in (name, test) if x]
    parts: Any = files if test else (files[0][:5000], files[0][5000:])
    pool, measured = ((x.probs.log() if x.logits is None else x.logits).float() for x in parts)
    order, counts = parts[0].labels.argsort(stable=True), parts[0].labels.bincount()

    def draw(labels: Tensor, rng: np.random.Generator) -> Tensor:
        """With replacement, and a little noise, so that no two rows are copies."""
        places = (counts.cumsum(0) - counts)[labels] + torch.from_numpy(rng.integers(counts[labels].numpy()))
        logits: Tensor = pool[order[places]]
        return logits + torch.from_numpy(rng.normal(0, 0.05, logits.shape)).float()

    return Population(draw, measured, parts[1].labels)


def simulated(classes: int, separation: float) -> Population:
    """Gaussian classes, of which some are harder than others."""
    rng = np.random.default_rng(0)
    gaps = torch.from_numpy(separation * rng.uniform(0.7, 1.3, classes)).float()

    def draw(labels: Tensor, rng: np.random.Generator) -> Tensor:
        x = torch.from_numpy(rng.standard_normal((len(labels), classes), np.float32))
        x[torch.arange(len(labels)), labels] += gaps[labels]
        return gaps * (x - gaps / 2)

    labels = torch.arange(10000) % classes
    return Population(draw, draw(labels, rng), labels)


def one_run(
    source: Population, heldout: int, old_mix: str, new_mix: str, rows: int, seed: int
) -> list[float]:
    """The coverage and the mean size without the option, and with it. The model has learned the old mix."""
    rng, classes = np.random.default_rng(seed), source.test_logits.shape[1]
    old, new = (x / x.sum() for x in (MIXES[name](classes, rng) for name in (old_mix, new_mix)))
    bias = torch.from_numpy(np.log(old)).float()
    labels, hidden = (torch.from_numpy(rng.choice(classes, n, p=p)) for n, p in ((heldout, old), (rows, new)))
    ts.Outputs(logits=source.draw(labels, rng) + bias, labels=labels).save("old.npz")
    ts.Outputs(logits=source.draw(hidden, rng) + bias).save("new.npz")
    weights, figures = (torch.from_numpy(new) / source.test_labels.bincount())[source.test_labels], []
    for option in ([], ["--priors-from", "new.npz"]):
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            cli.main(["fit", "old.npz", "-o", "sets.safetensors", *option])
        mask = ts.load("sets.safetensors")(source.test_logits + bias).mask
        covered = mask.gather(1, source.test_labels[:, None])[:, 0]
        figures += [float(weights @ x.double()) for x in (covered, mask.sum(1))]
    return figures


def sources() -> Iterator[tuple[str, Population, int, str]]:
    """A name, the population, and the number and mix of the held-out rows."""
    if DATA:
        resnet = stored("cifar100_heldout", "cifar100_test")
        yield "CIFAR-100", resnet, 5000, "even"
        yield "CIFAR-100", resnet, 500, "even"
        yield "CIFAR-100", resnet, 3000, "tail"
        yield "DenseNet", stored("cifar100_densenet"), 2000, "even"
        yield "CIFAR-10", stored("cifar10_probs"), 1000, "even"
    yield "10 simulated", simulated(10, 1.3), 200, "even"
    yield "1000 simulated", simulated(1000, 3.8), 1000, "even"
    yield "1000 simulated", simulated(1000, 3.8), 1000, "tail"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10, help="for each line; a third with 1000 classes")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 10, 30, 100, 300, 1000, 5000])
    parser.add_argument("--only", default="", help="the start of a source's name")
    options = parser.parse_args()
    print(
        "source | held out | new mix | rows | plain, then with the option: coverage, below 88%, least, size"
    )
    chosen = [source for source in sources() if source[0].startswith(options.only)]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name, source, heldout, old in chosen:
            count = -(-options.runs // (3 if source.test_logits.shape[1] >= 1000 else 1))
            for place, (new, rows) in enumerate((new, rows) for new in MIXES for rows in options.rows):
                seeds = range(place * count, (place + 1) * count)
                runs = np.array([one_run(source, heldout, old, new, rows, seed) for seed in seeds]).T
                cells = [
                    f"{covered.mean():.1%} {(covered < 0.88).sum():2} {covered.min():.1%} {sizes.mean():.2f}"
                    for covered, sizes in (runs[:2], runs[2:])
                ]
                print(name, f"{heldout} {old}", new, rows, *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
