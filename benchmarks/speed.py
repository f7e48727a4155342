"""Time torchsets and its peers from 10000 x 1000 logits to sets, and check that the sets agree.

`make benchmark` installs the peers in an environment of their own. One that does not run is reported.
"""

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from timeit import timeit
from typing import Any

import torch
from torch import Tensor

import peers
import torchsets as ts
import workload
from timing import extra_megabytes, in_new_process, medians

CASES = {
    "LAC": ["torchcp", "mapie"],
    "APS": ["torchcp", "mapie"],
    "RAPS": ["torchcp"],
    "APS, randomized": ["torchcp"],
    "APS, by class": [],
    "APS, non_empty": [],
    "LAC, by class": [],
    "LAC, non_empty": [],
    "FBeta": ["setvaluedprediction"],
    "Composite": [],
    "Composite score": [],
}


def one_row(predict: Callable[[Tensor], object], logits: Tensor) -> str:
    """Microseconds for one row, and that over a bare softmax and comparison. Each runs 100 times a turn."""
    row = logits[:1]
    calls: dict[str, Callable[[], object]] = {
        "own": partial(predict, row),
        "bare": lambda: row.softmax(1) >= 0.01,
    }
    times = medians({name: partial(timeit, call, number=100) for name, call in calls.items()}, 1)
    return f"{1e4 * times['own']:.0f}{times['own'] / times['bare']:7.1f}x"


def top_1(device: str) -> str:
    logits, labels = (x.to(device) for x in workload.rows(10000))
    classifier = ts.SetClassifier(None, ts.rewards.TopK(1), selector=ts.Selector(risk=0.05, delta=None))
    classifier.calibrate(ts.Outputs(logits=logits, labels=labels))
    times = medians({"sort": logits.sort, "own": partial(classifier, logits)})
    memory = extra_megabytes(partial(classifier, logits), device)
    cells = f"{times['own'] / times['sort']:9.2f}{one_row(classifier, logits):>39}{memory:6.0f}"
    return f"{'top-1 with a selector':<22}{cells}"


def small_batches(device: str) -> str:
    """Our time over TorchCP's for the sets, and for the sets with the uncertainty, which TorchCP lacks."""
    warnings.simplefilter("ignore")
    logits, labels = (x.to(device) for x in workload.rows(10000))
    lines = [f"{'rows':>8}{'µs':>8}{'over TorchCP':>14}{'with the uncertainty':>22}"]
    for name, rows in [("LAC", 1), ("LAC", 32), ("LAC", 256), ("APS", 1), ("APS", 32)]:
        own: Any = peers.torchsets(name, logits, labels).predict
        calls = {"own": own, "peer": peers.torchcp(name, logits, labels).predict}
        calls["whole"] = lambda x, own=own: own(x).uncertainty
        times = medians({k: partial(timeit, partial(x, logits[:rows]), number=100) for k, x in calls.items()})
        own_ratio, whole_ratio = (times[key] / times["peer"] for key in ("own", "whole"))
        lines.append(f"{name}{rows:5}{1e4 * times['own']:8.0f}{own_ratio:14.2f}{whole_ratio:22.2f}")
    return "\n".join(lines)


def compare(name: str, device: str) -> str:
    """The lines of the table for one rule."""
    warnings.simplefilter("ignore")
    heldout, labels = (x.to(device) for x in workload.rows(10000))
    logits = workload.rows(10000, seed=1)[0].to(device)
    methods, failures = {"torchsets": peers.torchsets(name, heldout, labels)}, []
    for library in CASES[name]:
        try:
            methods[library] = getattr(peers, library)(name, heldout, labels)
        except Exception as error:
            failures.append(f"  {library} does not run: {error!r:.80}")

    calls: dict[Any, Any] = {"sort": logits.sort}
    for library, method in methods.items():
        for step in ("predict", "overhead"):
            if getattr(method, step):
                calls[library, step] = partial(getattr(method, step), logits)
        if hasattr(workload.rule(name), "calibrate"):
            calls[library, "calibrate"] = method.calibrate
    times = medians(calls)
    own = methods["torchsets"].sets(logits)  # type: ignore[misc]

    def cells(library: str, step: str) -> str:
        if (library, step) not in times:
            return " " * 16
        time = times[library, step] - (times.get((library, "overhead"), 0) if step == "predict" else 0)
        slower = "" if library == "torchsets" else f"{time / times['torchsets', step]:.1f}x"
        return f"{time / times['sort']:9.2f}{slower:>7}"

    lines = []
    for library, method in methods.items():
        memory = extra_megabytes(partial(method.predict, logits), device)
        label, differ = name, ""
        if library != "torchsets":
            label = f"  {library}"
            differ = str(int((method.sets(logits).to(own) != own).any(1).sum())) if method.sets else "-"
        timed = cells(library, "predict") + cells(library, "calibrate")
        timed += f"{one_row(method.predict, logits):>16}"
        lines.append(f"{label:<22}{timed}{memory:6.0f}{differ:>8}".rstrip())
    return "\n".join(lines + failures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    logits = workload.rows(10000, seed=1)[0].to(device)
    times = medians({"sort": logits.sort, "bare": lambda: logits.softmax(1) >= 0.01})
    print(f"torch {torch.__version__} on {device}, {'real' if workload.DATA else 'generated'} logits.")
    print(f"One sort takes {1000 * times['sort']:.2f} ms.")
    print(f"{'':<22}{'predict':>9}{'calibrate':>16}{'1 row, µs':>15}{'MB':>14}{'differ':>8}")
    print(f"{'softmax and compare':<22}{times['bare'] / times['sort']:9.2f}", flush=True)
    for name in CASES:
        print(in_new_process(compare, name, device), flush=True)
    print(in_new_process(top_1, device), in_new_process(small_batches, device), sep="\n\n")


if __name__ == "__main__":
    main()
