"""The certified risk, on stored outputs of a classifier.

Give one or two files. Their rows are pooled.

Each draw calibrates the top class's plug-in risk on rows that are taken from the pool with replacement, and
is measured on the pool. The manual's figures are for a ResNet-18's CIFAR-100 logits, with 20000 held-out and
10000 test rows and 65.9% accuracy, and for one file of 10000 CIFAR-10 probabilities.
"""

import argparse
import warnings

import torch

import torchsets as ts
from torchsets import rewards


def certified(files: list[ts.Outputs], delta: float | None, risk: float) -> str:
    """Calibrate on 300 draws of 5000 rows from all files pooled, and measure on that pool."""
    predictions = [ts.SetClassifier(None, rewards.TopK(1), outputs=rows.kind)(rows) for rows in files]
    s = torch.cat([prediction.uncertainty for prediction in predictions])
    losses = torch.cat([p.probs.argmax(1) != rows.labels for p, rows in zip(predictions, files, strict=True)])
    selector = ts.Selector(risk=risk, delta=delta)
    draws = torch.randint(len(s), (300, 5000), generator=torch.Generator().manual_seed(0))
    accepted = torch.stack([selector.calibrate(s[rows], losses[rows])(s) for rows in draws])
    broken = ((accepted & losses).sum(1) > risk * accepted.sum(1)).sum()
    rate = accepted.double().mean()
    return f"risk={risk}, delta={delta}: broken in {broken} of 300 draws, {rate:.2%} accepted"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("heldout")
    parser.add_argument("test", nargs="?")
    parser.add_argument("--risk", type=float, default=0.05)
    arguments = parser.parse_args()
    files = [ts.Outputs.load(path) for path in (arguments.heldout, arguments.test) if path]
    with warnings.catch_warnings(action="ignore"):
        for delta in (0.05, None):
            print(certified(files, delta, arguments.risk), flush=True)
