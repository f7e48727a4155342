"""How many strange images `Unknown` flags at a false-alarm rate of 5%, beside max-softmax and energy.

It reads the features from benchmarks/networks.py. Each of five draws withholds 20 of CIFAR-100's classes.
Half of the other held-out rows train a probe, and half calibrate. --validation leaves the test images alone.

There are 2000 foreign images. The three signs that `Unknown` adds up were chosen on other images than the
test's.
"""

import argparse
import statistics
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

import networks
import torchsets as ts


def figures(ordinary: Tensor, strange: Tensor) -> tuple[float, float]:
    """The fraction flagged at the threshold that flags 5% of the ordinary rows, and the AUROC."""
    ranked = ordinary.sort().values
    flagged = (strange > ranked[int(0.95 * len(ranked))]).double().mean()
    return float(flagged), float(
        torch.searchsorted(ranked, strange.contiguous()).double().mean() / len(ranked)
    )


def draw(seed: int, heldout: Any, test: Any, foreign: Tensor) -> dict[str, dict[str, float]]:
    place = torch.randperm(100, generator=torch.Generator().manual_seed(seed))
    known, x, y = place[heldout.labels] < 80, heldout.features[:, -512:], place[heldout.labels]
    batches = [(x[known], y[known])]
    model, rows = ts.probe(nn.Sequential(nn.Linear(512, 2)), batches, fraction=0.5, layer="0", progress=False)
    classifier = ts.SetClassifier(model, ts.rewards.TopK(1), features="0", unknown=ts.Unknown(0.05)).fit(rows)
    by_logits = ts.SetClassifier(model, ts.rewards.TopK(1), unknown=ts.Unknown(0.05)).fit(rows)
    one, other = (c.unknown or ts.Unknown(0.05) for c in (classifier, by_logits))
    methods: dict[str, Any] = {
        "max-softmax": lambda x: -model(x).softmax(1).amax(1),
        "energy": lambda x: -model(x).logsumexp(1),
        "Unknown, logits": lambda x: other.strangeness(model(x)),
        "Unknown, features": lambda x: one.strangeness(model(x), x),
    }
    is_known, new = place[test.labels] < 80, test.features[:, -512:]
    found = {}
    for name, score in methods.items():
        values = [
            *figures(score(new[is_known]), score(new[~is_known])),
            *figures(score(new[is_known]), score(foreign)),
        ]
        found[name] = dict(
            zip(("withheld", "withheld, AUROC", "foreign", "foreign, AUROC"), values, strict=True)
        )
    for name, c in {"Unknown, logits": by_logits, "Unknown, features": classifier}.items():
        found[name]["own false alarms"] = float(c(new[is_known]).unknown.double().mean())
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--validation", action="store_true")
    validation = parser.parse_args().validation
    heldout, test = map(ts.Outputs.load, networks.paths("view0"))
    heldout, test = (heldout[:3500], heldout[3500:]) if validation else (heldout, test)
    foreign: Any = ts.Outputs.load(networks.paths("foreign")[not validation]).features
    draws = [draw(seed, heldout, test, foreign) for seed in range(5)]
    table: dict[str, Any] = defaultdict(lambda: {"own false alarms": None})
    for name, row in draws[0].items():
        table[name] |= {key: statistics.mean(one[name][key] for one in draws) for key in row}
    print(ts.recipes.table(table, {key: (key, ".1%") for key in draws[0]["Unknown, features"]}))


if __name__ == "__main__":
    main()
