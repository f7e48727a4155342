"""Time from logits to a Prediction, input checks included, in units of one torch.sort of the same logits."""

import argparse
from functools import partial

import torch

import torchsets as ts
from timing import seconds
from torchsets import rewards, scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device

    torch.manual_seed(0)
    logits = (3 * torch.randn(10000, 1000)).to(device)
    heldout = ts.Outputs(logits=logits, labels=torch.multinomial(logits.softmax(1), 1))
    taxonomy = ts.Taxonomy.from_blocks(torch.randint(50, (1000,)))
    rules = {
        "Conformal(LAC)": ts.Conformal(scores.LAC(), 0.1),
        "Conformal(Composite)": ts.Conformal(scores.Composite(taxonomy, 0.25), 0.1),
        "Proportional": rewards.Proportional(0.05),
        "FBeta": rewards.FBeta(1),
        "Composite": rewards.Composite(taxonomy, 0.02, 0.1),
        "Hierarchical": rewards.Hierarchical(taxonomy, 0.7, 0.3),
    }
    unit = seconds(partial(torch.sort, logits))
    print(
        f"torch {torch.__version__} on {device}: one sort of {list(logits.shape)} takes {1000 * unit:.2f} ms"
    )
    for name, rule in rules.items():
        classifier = ts.SetClassifier(None, rule).calibrate(heldout)
        print(f"{name:<22}{seconds(partial(classifier, logits)) / unit:6.2f}")


if __name__ == "__main__":
    main()
