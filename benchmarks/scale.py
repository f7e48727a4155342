"""Time and working memory of a prediction, as the rows and the classes grow."""

import argparse
from functools import partial

import torchsets as ts
import workload
from timing import extra_megabytes, in_new_process, seconds

SHAPES = [(10000, 1000), (30000, 1000), (100000, 1000), (10000, 5000), (10000, 21000)]
RULES = ["LAC", "APS", "FBeta", "Composite"]


def measure(name: str, rows: int, classes: int, device: str) -> tuple[float, float]:
    """Seconds for each logit, and the megabytes beyond the input and the result."""
    logits, labels = (x.to(device) for x in workload.rows(rows, classes))
    classifier = ts.SetClassifier(None, workload.rule(name, classes))
    classifier.calibrate(ts.Outputs(logits=logits[:1000], labels=labels[:1000]))
    memory = extra_megabytes(partial(classifier, logits), device) - 5 * logits.numel() / 1e6
    return seconds(partial(classifier, logits)) / logits.numel(), max(memory, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    print("Time for each logit, over that of the first line, and MB beyond the input and the result")
    print(f"{'rows x classes':>15}" + "".join(f"{name:>16}" for name in RULES))
    first: dict[str, float] = {}
    for rows, classes in SHAPES:
        cells = ""
        for name in RULES:
            time, memory = in_new_process(measure, name, rows, classes, device)
            cells += f"{time / first.setdefault(name, time):10.2f}{memory:6.0f}"
        print(f"{f'{rows} x {classes}':>15}{cells}", flush=True)


if __name__ == "__main__":
    main()
