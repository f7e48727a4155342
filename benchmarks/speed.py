"""Time torchsets and its peers from 10000 x 1000 logits to sets, and check that the sets agree.

`make benchmark` installs the peers in an environment of their own. One that does not run is reported.
"""

import argparse
import warnings
from functools import partial
from typing import Any

import numpy as np
import torch

import peers
import workload
from timing import extra_megabytes, in_new_process, seconds

CASES = {
    "LAC": ["torchcp", "mapie"],
    "APS": ["torchcp", "mapie"],
    "RAPS": ["torchcp"],
    "FBeta": ["setvaluedprediction"],
    "Composite": [],
    "Composite score": [],
}


def measure(name: str, library: str, device: str) -> dict[str, Any]:
    warnings.simplefilter("ignore")
    heldout, labels = (x.to(device) for x in workload.rows(10000))
    logits = workload.rows(10000, seed=1)[0].to(device)
    method = getattr(peers, library)(name, heldout, labels)

    def net(z: torch.Tensor) -> float:
        return seconds(partial(method.predict, z)) - (
            seconds(partial(method.overhead, z)) if method.overhead else 0
        )

    return {
        "memory": extra_megabytes(partial(method.predict, logits), device),
        "predict": net(logits),
        "one": net(logits[:1]),
        "calibrate": method.calibrate
        and hasattr(workload.rule(name), "calibrate")
        and seconds(method.calibrate),
        "sets": method.sets and method.sets(logits).bool().cpu().numpy(),
    }


def line(found: dict[str, Any], own: dict[str, Any], unit: float) -> str:
    def ratios(key: str) -> str:
        if not found[key]:
            return " " * 17
        return f"{found[key] / unit:10.2f}" + (" " * 7 if found is own else f"{found[key] / own[key]:6.1f}x")

    differ = "" if found is own else "-"
    if found is not own and found["sets"] is not None:
        differ = str(np.count_nonzero((found["sets"] != own["sets"]).any(1)))
    rest = f"{1000 * found['one']:10.2f}{found['memory']:6.0f}{differ:>8}"
    return ratios("predict") + ratios("calibrate") + rest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    logits = workload.rows(10000, seed=1)[0].to(device)
    unit = seconds(partial(torch.sort, logits))
    bare = seconds(lambda: logits.softmax(1) >= 0.01) / unit
    print(f"torch {torch.__version__} on {device}, {'real' if workload.DATA else 'generated'} logits.")
    print(f"One sort takes {1000 * unit:.2f} ms, and a bare softmax and comparison {bare:.2f} sorts.")
    print(f"{'':<27}{'predict':>10}{'calibrate':>17}{'1 row, ms':>17}{'MB':>6}{'differ':>8}")
    for name, libraries in CASES.items():
        own = in_new_process(measure, name, "torchsets", device)
        print(f"{name:<27}{line(own, own, unit)}".rstrip(), flush=True)
        for library in libraries:
            try:
                text = line(in_new_process(measure, name, library, device), own, unit)
            except Exception as error:
                text = f"does not run: {error!r:.80}"
            print(f"  {library:<25}{text}", flush=True)


if __name__ == "__main__":
    main()
