"""Whether a monitor counts each row of a log once, and what its memory of rows costs.

Nothing changes in these simulated streams, so every alarm is a false one.
"""

import argparse
import contextlib
import io
import json
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

import torchsets as ts
from torchsets import cli


def softmax(rows: int, classes: int = 6, scale: float = 2) -> Tensor:
    return (scale * torch.randn(rows, classes)).softmax(1)


def votes(rows: int, classes: int, trees: int) -> Tensor:
    ballots = softmax(rows, classes).multinomial(trees, replacement=True)
    return torch.nn.functional.one_hot(ballots, classes).sum(1) / trees


KINDS: dict[str, Callable[[int], Tensor]] = {
    "all digits": softmax,
    "2 digits": lambda rows: torch.stack([p := softmax(rows, 2)[:, 0].round(decimals=2), 1 - p], 1),
    "saturated": lambda rows: softmax(rows, 3, 100).double().round(decimals=6).float(),
    "10 votes, 6 classes": lambda rows: votes(rows, 6, 10),
    "3 votes, 2 classes": lambda rows: votes(rows, 2, 3),
}
# The rows of the input for each run, from 0, of a log that gains 200 rows between runs.
LOGS: dict[str, Callable[[int], Tensor]] = {
    "growing": lambda run: torch.arange(200 * run + 200),
    "newest first": lambda run: torch.arange(200 * run + 200).flip(0),
    "sliding": lambda run: torch.arange(max(0, 200 * run - 400), 200 * run + 200),
    "shuffled": lambda run: torch.randperm(200 * run + 200),
}


def labelled(probs: Tensor) -> ts.Outputs:
    return ts.Outputs(probs=probs, labels=probs.multinomial(1)[:, 0])


def calibrated(kind: str) -> ts.SetClassifier:
    rule = ts.Conformal(ts.scores.LAC(), 0.1)
    return ts.SetClassifier(None, rule, outputs="probs").calibrate(labelled(KINDS[kind](5000)))


def sounds_on_a_growing_log(folder: Path) -> bool:
    """In 100 runs of the command, on a log without ids that gains 20 rows each time."""
    predictor, log, state = (folder / name for name in ("predictor", "log.npz", "state"))
    ts.save(calibrated("all digits"), predictor)
    rows = labelled(softmax(2000))
    for end in range(20, 2001, 20):
        rows[:end].save(log)
        with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
            cli.main(["monitor", str(predictor), str(log), "--state", str(state), "--json"])
    state.unlink()
    return json.loads(printed.getvalue())["alarm"]


def counts(kind: str) -> dict[str, float]:
    """The rows counted over the true number: for logs without ids, and for 2000 inputs of new rows alone."""
    classifier, found = calibrated(kind), {}
    for name, log in LOGS.items():
        monitor, probs = ts.Monitor(classifier), KINDS[kind](2000)
        for run in range(10):
            monitor.update(ts.Outputs(probs=probs[log(run)]))
        found[name] = monitor.rows[0] / 2000
    for name, has_ids in {"new rows": False, "ids restart": True}.items():
        counted = total = 0
        for _ in range(100):
            monitor = ts.Monitor(classifier)
            for size in (2 ** (8 * torch.rand(20))).long().tolist():
                monitor.update(ts.Outputs(probs=KINDS[kind](size), ids=range(size) if has_ids else None))
                total += size
            counted += monitor.rows[0]
        found[name] = counted / total
    return found


def sounds_on_reviews(kept: float) -> bool:
    """All rejected rows get a label, and the fraction `kept` of the others, which seldom miss."""

    def rows(count: int) -> ts.Outputs:
        logits = 0.1 * torch.randn(count, 6)
        logits[range(count), torch.randint(6, (count,))] += 12 * (torch.rand(count) < 0.9)
        return labelled(logits.softmax(1))

    rule, selector = ts.Conformal(ts.scores.LAC(), 0.09), ts.Selector(accept_rate=0.9, delta=None)
    classifier = ts.SetClassifier(None, rule, outputs="probs", selector=selector, loss="top1")
    monitor, new = ts.Monitor(classifier.calibrate(rows(20000))), rows(5000)
    prediction = classifier(new)
    assert new.labels is not None
    labels = new.labels.masked_fill(prediction.accepted & (torch.rand(5000) >= kept), -1)
    with warnings.catch_warnings(action="ignore"):
        for start in range(0, 5000, 25):
            monitor.update(prediction[start : start + 25], labels[start : start + 25])
    return monitor.alarm


def cost(rows: int, has_ids: bool, folder: Path) -> dict[str, float]:
    """Of an update with a log that has grown by 1000 rows, and with 1000 new rows alone."""
    log = ts.Outputs(probs=softmax(rows + 2000), ids=range(rows + 2000) if has_ids else None)
    monitor, found = ts.Monitor(calibrated("all digits")).update(log[:rows]), {}
    for name, part in {"whole log": log[: rows + 1000], "new rows": log[rows + 1000 :]}.items():
        start = time.perf_counter()
        monitor.update(part)
        found[name] = time.perf_counter() - start
    monitor.save(folder / "cost")
    return found | {"bytes": (folder / "cost").stat().st_size / monitor.rows[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    runs = parser.parse_args().runs
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        alarms = sum(sounds_on_a_growing_log(folder) for _ in range(runs))
        print(f"False alarms on a growing log: {alarms} of {runs}", flush=True)
        for kept in (0.7, 0.3, 0):
            alarms = sum(sounds_on_reviews(kept) for _ in range(runs))
            print(f"With labels for all rejected rows and {kept:.0%} of the others: {alarms} of {runs}")
        table = {kind: counts(kind) for kind in KINDS}
        print("", ts.recipes.table(table, {x: (x, ".4f") for x in table["all digits"]}), sep="\n", end="\n\n")
        costs = {
            f"{rows} rows{', ids' * has_ids}": cost(rows, has_ids, folder)
            for has_ids in (False, True)
            for rows in (100_000, 1_000_000)
        }
    columns = {x: (f"{x}, s", ".2f") for x in ("whole log", "new rows")}
    print(ts.recipes.table(costs, columns | {"bytes": ("bytes a row", ".0f")}))


if __name__ == "__main__":
    main()
