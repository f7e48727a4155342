"""The certified risk and the default head, on stored outputs of a classifier.

Give held-out and test files, or one file, whose halves then take turns.
"""

import argparse
import time
import warnings

import torch

import torchsets as ts
from torchsets import heads, rewards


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


def head(heldout: ts.Outputs, test: ts.Outputs, seed: int) -> str:
    selector, start = ts.Selector(accept_rate=0.8), time.perf_counter()
    classifier = ts.SetClassifier(
        None,
        rewards.TopK(1),
        selector=selector,
        head=heads.Residual(),
        outputs=test.kind,
        seed=seed,
        progress=False,
    ).fit(heldout)
    took, result = time.perf_counter() - start, classifier.evaluate(test)
    return (
        f"seed {seed}: AURC {result.aurc:.3%} against {result.baseline_aurc:.3%}, "
        f"{'kept' if result.summary.head_kept else 'dropped'}; fitted {len(heldout)} rows in {took:.0f} s"
    )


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
    for seed in range(6):
        heldout, test = files if len(files) == 2 else (files[0][seed % 2 :: 2], files[0][1 - seed % 2 :: 2])
        print(head(heldout, test, seed), flush=True)
