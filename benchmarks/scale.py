"""Time and working memory of a prediction, as the rows and the classes grow."""

import argparse
import math
from functools import partial

import torchsets as ts
import workload
from timing import extra_megabytes, in_new_process, medians

SHAPES = [(10000, 1000), (30000, 1000), (100000, 1000), (10000, 5000), (10000, 21000)]
RULES = ["LAC", "APS", "FBeta", "Composite"]


def measure(name: str, rows: int, classes: int, device: str) -> tuple[float, float]:
    """The time for each logit over that in the first shape, and the MB beyond the input and the result."""
    calls, first = {}, SHAPES[0]
    for shape in {first, (rows, classes)}:
        logits, labels = (x.to(device) for x in workload.rows(*shape))
        classifier = ts.SetClassifier(None, workload.rule(name, shape[1]))
        calls[shape] = partial(
            classifier.calibrate(ts.Outputs(logits=logits[:1000], labels=labels[:1000])), logits
        )
    # The result is a float32 and a boolean for each logit.
    memory = extra_megabytes(calls[rows, classes], device) - 5 * rows * classes / 1e6
    times = medians(calls)
    return times[rows, classes] / times[first] * math.prod(first) / (rows * classes), memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    print("Time for each logit, over that of the first line, and MB beyond the input and the result")
    print(f"{'rows x classes':>15}" + "".join(f"{name:>16}" for name in RULES))
    for rows, classes in SHAPES:
        cells = ""
        for name in RULES:
            time, memory = in_new_process(measure, name, rows, classes, device)
            cells += f"{time:10.2f}{memory:6.0f}"
        print(f"{f'{rows} x {classes}':>15}{cells}", flush=True)


if __name__ == "__main__":
    main()
