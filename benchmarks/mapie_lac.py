"""Compare LAC thresholds and sets with MAPIE's, on two .npz files of logits and labels.

MAPIE is no dependency of torchsets: `pip install mapie` first.

The manual's figures are for a ResNet-18's CIFAR-100 logits. MAPIE rounds 1 − p to float32, so its threshold
can differ in the last digits, which changed one set for 19 calibration rows. In floating point, 150·(1 −
0.18) exceeds 123, so for 149 rows it takes the rank 26 in place of 27. It refuses 9 rows at α = 0.1, although
they are enough.
"""

import argparse
import warnings
from typing import Any

import numpy as np
import torch
from mapie import __version__
from mapie.classification import SplitConformalClassifier
from sklearn.base import BaseEstimator, ClassifierMixin

import torchsets as ts


class Stored(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A fitted classifier whose input is its probabilities."""

    def fit(self, probs: Any, labels: Any = None) -> "Stored":
        self.classes_, self.n_features_in_ = np.arange(probs.shape[1]), probs.shape[1]
        return self

    def predict_proba(self, probs: Any) -> Any:
        return probs

    def predict(self, probs: Any) -> Any:
        return probs.argmax(1)


def compare(probs: torch.Tensor, labels: torch.Tensor, new: torch.Tensor, alpha: float) -> str:
    rule = ts.Conformal(ts.scores.LAC(), alpha).calibrate(probs, labels)
    ours, true = rule(new), probs[range(len(labels)), labels]
    own_rank = int((true <= rule.threshold).sum())
    line = f"{len(labels):>6}{alpha:>7}{rule.threshold:>12.8f}{own_rank:>6}"
    peer = SplitConformalClassifier(Stored().fit(probs.numpy()), round(1 - alpha, 10), "lac", prefit=True)
    try:
        theirs = torch.from_numpy(
            peer.conformalize(probs.numpy(), labels.numpy()).predict_set(new.numpy())[1][..., 0]
        )
    except ValueError as error:
        return f"{line}  MAPIE refuses: {' '.join(str(error).split())[:70]}"
    # MAPIE's score is 1 − p, so its threshold and rank are turned round.
    inner = peer._mapie_classifier
    rank = int((inner.conformity_scores_ >= inner.quantiles_[0]).sum())
    differ, cause = ours != theirs, ""
    if rank != own_rank:
        cause = f"MAPIE rounds (n+1)(1-alpha) = {(len(labels) + 1) * (1 - alpha)!r} up"
    elif differ.any():
        distance = (new[differ] - rule.threshold).abs().max()
        cause = "MAPIE rounds 1 - p to float32" if distance < 1e-7 else "unexplained"
        cause += f": they lie within {distance:.0e} of the threshold"
    return f"{line}{1 - inner.quantiles_[0]:>12.8f}{rank:>6}{int(differ.any(1).sum()):>13}  {cause}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("heldout")
    parser.add_argument("test")
    arguments = parser.parse_args()
    heldout, test = ts.Outputs.load(arguments.heldout), ts.Outputs.load(arguments.test)
    assert heldout.logits is not None and heldout.labels is not None and test.logits is not None
    probs, new = heldout.logits.float().softmax(1), test.logits.float().softmax(1)

    warnings.simplefilter("ignore")
    print(
        f"MAPIE {__version__}, {len(new)} test rows. A rank counts from the smallest true-class probability."
    )
    print(f"{'rows':>6}{'alpha':>7}{'torchsets':>12}{'rank':>6}{'MAPIE':>12}{'rank':>6}{'sets differ':>13}")
    for rows, alpha in [
        (len(probs), 0.1),
        (len(probs), 0.01),
        (1000, 0.1),
        (999, 0.1),
        (149, 0.18),
        (19, 0.1),
        (9, 0.1),
        (8, 0.1),
    ]:
        print(compare(probs[:rows], heldout.labels[:rows], new, alpha))


if __name__ == "__main__":
    main()
