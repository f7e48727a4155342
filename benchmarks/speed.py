"""Time torchsets and its peers from 10000 x 1000 logits to sets, and check that the sets agree.

`make benchmark` installs the peers in an environment of their own. One that does not run is reported.
"""

import argparse
import warnings
from functools import partial
from typing import Any

import torch

import peers
import workload
from timing import extra_megabytes, in_new_process, medians

CASES = {
    "LAC": ["torchcp", "mapie"],
    "APS": ["torchcp", "mapie"],
    "RAPS": ["torchcp"],
    "FBeta": ["setvaluedprediction"],
    "Composite": [],
    "Composite score": [],
}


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
        one = medians({"": partial(method.predict, logits[:1])}, 1)[""]
        memory = extra_megabytes(partial(method.predict, logits), device)
        label, differ = name, ""
        if library != "torchsets":
            label = f"  {library}"
            differ = str(int((method.sets(logits).to(own) != own).any(1).sum())) if method.sets else "-"
        timed = cells(library, "predict") + cells(library, "calibrate")
        lines.append(f"{label:<22}{timed}{1000 * one:11.2f}{memory:6.0f}{differ:>8}".rstrip())
    return "\n".join(lines + failures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    logits = workload.rows(10000, seed=1)[0].to(device)
    times = medians({"sort": logits.sort, "bare": lambda: logits.softmax(1) >= 0.01})
    print(f"torch {torch.__version__} on {device}, {'real' if workload.DATA else 'generated'} logits.")
    print(f"One sort takes {1000 * times['sort']:.2f} ms.")
    print(f"{'':<22}{'predict':>9}{'calibrate':>16}{'1 row, ms':>18}{'MB':>6}{'differ':>8}")
    print(f"{'softmax and compare':<22}{times['bare'] / times['sort']:9.2f}", flush=True)
    for name in CASES:
        print(in_new_process(compare, name, device), flush=True)


if __name__ == "__main__":
    main()
