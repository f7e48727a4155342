"""The time and memory of fitting a stage, a head and `auto`, each in a process of its own."""

import time

import torch

import timing
import torchsets as ts
from torchsets import heads, rewards, stages

SIZES = [(5000, 100, 0), (12500, 1000, 2048), (50000, 1000, 2048)]
FITS = {
    "stages.Affine": lambda rows: ts.SetClassifier(None, rewards.TopK(1), stages=[stages.Affine()]).fit(rows),
    "stages.Stacked": lambda rows: ts.SetClassifier(None, rewards.TopK(1), stages=[stages.Stacked()]).fit(
        rows
    ),
    "heads.Stacked": lambda rows: ts.SetClassifier(
        None, rewards.TopK(1), head=heads.Stacked(), progress=False
    ).fit(rows),
    "auto(alpha=0.1)": lambda rows: ts.auto(None, rows, alpha=0.1),
}


def outputs(count: int, classes: int, width: int) -> ts.Outputs:
    """Gaussian classes, and a last layer that knows their centres only roughly."""
    torch.manual_seed(0)
    labels, centres = torch.randint(classes, (count,)), torch.randn(classes, width or 128)
    centres *= 4.5 / centres.norm(dim=1, keepdim=True)
    x = torch.randn(count, centres.shape[1]).add_(centres[labels])
    logits = x @ (centres + 0.6 * centres.std() * torch.randn_like(centres)).T
    return ts.Outputs(logits=logits, labels=labels, features=x if width else None)


def measure(name: str, size: tuple[int, int, int]) -> tuple[float, float, float]:
    """Seconds and MB to fit, and the seconds to predict one row."""
    rows, found = outputs(*size), []
    start = time.perf_counter()
    megabytes = timing.extra_megabytes(lambda: found.append(FITS[name](rows)))
    seconds, one = time.perf_counter() - start, outputs(1, *size[1:])
    return seconds, megabytes, timing.medians({"": lambda: found[0](one)}, 0.5)[""]


def main() -> None:
    print(f"{'':16}{'rows x classes + features':>27}{'seconds':>9}{'ms a row':>10}{'MB':>6}{'1 row, ms':>11}")
    for name in FITS:
        for size in SIZES:
            seconds, megabytes, one = timing.in_new_process(measure, name, size)
            shape, each = "{} x {} + {}".format(*size), 1000 * seconds / size[0]
            print(
                f"{name:16}{shape:>27}{seconds:9.1f}{each:10.2f}{megabytes:6.0f}{1000 * one:11.1f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
