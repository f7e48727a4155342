"""Whether `auto` keeps its guarantees, by simulation on a known population.

The model is overconfident and biased, and its features know more than its logits, so there is much to learn.
Each run draws its own rows, and is measured on 5000 new ones, with their true probabilities.
"""

import math
import statistics
import warnings

import torch
from torch import Tensor

import torchsets as ts

ALPHA, RISK, DELTA = 0.1, 0.2, 0.05
RUNS = {100: 1000, 300: 500, 1000: 300, 2000: 150, 5000: 40, 20000: 6}


def population(rows: int) -> tuple[ts.Outputs, Tensor]:
    logits, features = 2 * torch.randn(rows, 6), 1.5 * torch.randn(rows, 6)
    truth = (logits + features).softmax(1)
    labels = truth.multinomial(1)[:, 0]
    return ts.Outputs(logits=2 * logits + torch.linspace(-2, 2, 6), labels=labels, features=features), truth


def main() -> None:
    torch.manual_seed(0)
    warnings.simplefilter("ignore")
    print(f"alpha {ALPHA}, risk {RISK}, delta {DELTA}")
    print("  rows  runs  learned from  coverage  standard error  certificates broken")
    for count, runs in RUNS.items():
        coverages, broken = [], 0
        for seed in range(runs):
            rows, (new, truth) = population(count)[0], population(5000)
            sets = ts.auto(None, rows, alpha=ALPHA, seed=seed, progress=False)
            coverages.append(float((truth * sets(new).mask).sum(1).mean()))
            answers = ts.auto(None, rows, risk=RISK, delta=DELTA, seed=seed, progress=False)(new)
            broken += bool((truth * ~answers.mask).sum(1)[answers.accepted].mean() > RISK)
        mean, error = statistics.mean(coverages), statistics.stdev(coverages) / math.sqrt(runs)
        learned = sets.summary.rows.get("choice", 0)
        print(f"{count:6}{runs:6}{learned:14}{mean:10.2%}{error:16.2%}{broken:21}", flush=True)


if __name__ == "__main__":
    main()
