"""How often `evaluate` calls a sound predictor broken, and how often it finds one that is.

python benchmarks/verdicts.py [RUNS]

The column with noise comes from 200 more runs. In a "worst case", 5.5% of the answers are wrong whatever the
confidence.
"""

import sys
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import torchsets as ts
from torchsets import recipes, rewards, scores

CLASSES = 10
TAIL = 0.6 ** torch.arange(float(CLASSES))


def plain(rows: int, priors: Any = 1.0, sharpness: float = 5) -> ts.Outputs:
    """Probabilities that are right."""
    logits = sharpness * torch.randn(rows, CLASSES) + 2 * torch.as_tensor(priors).log()
    return ts.Outputs(logits=logits, labels=torch.multinomial(logits.softmax(1), 1)[:, 0])


def blind(rows: int) -> ts.Outputs:
    """Errors at a rate of 5.5%, whatever the confidence: the worst case for a risk of 5%."""
    logits = torch.randn(rows, CLASSES)
    return ts.Outputs(
        logits=logits, labels=torch.where(torch.rand(rows) < 0.055, logits.argmin(1), logits.argmax(1))
    )


def bursts(rows: int) -> ts.Outputs:
    """Units of 1 to 9 copies of a row."""
    units = torch.repeat_interleave(torch.randint(1, 10, (rows // 5,)))
    copies = plain(rows // 5)[units]
    return ts.Outputs(logits=copies.logits, labels=copies.labels, units=units)


def tagged(rows: int) -> ts.Outputs:
    logits = 2 * torch.randn(rows, CLASSES) - 1
    return ts.Outputs(logits=logits, labels=torch.rand(rows, CLASSES) < logits.sigmoid())


def shifted(rows: int) -> ts.Outputs:
    """Rows of `plain`, with the classes' frequencies multiplied by `TAIL`."""
    drawn: Any = plain(6 * rows)
    return drawn[torch.rand(len(drawn)) < TAIL[drawn.labels]][:rows]


def sets(**options: Any) -> ts.SetClassifier:
    return ts.SetClassifier(None, ts.Conformal(scores.LAC(), 0.1, **options))


def answers(**options: Any) -> ts.SetClassifier:
    return ts.SetClassifier(
        None, rewards.TopK(1), selector=ts.Selector(**{"risk": 0.05, "delta": None, **options})
    )


def triage() -> ts.SetClassifier:
    rule, selector = ts.Conformal(scores.LAC(), 0.1, by="accepted"), ts.Selector(risk=0.1, delta=0.05)
    return ts.SetClassifier(None, rule, selector=selector, loss="top1", unknown=ts.Unknown(0.05))


def by_reward() -> ts.SetClassifier:
    return ts.SetClassifier(None, rewards.FBeta(1), selector=ts.Selector(risk=0.15, delta=0.05, max_loss=1))


def weighted() -> ts.SetClassifier:
    return ts.SetClassifier(None, ts.WeightedConformal(scores.LAC(), 0.1, class_weights=TAIL))


def labels(control: str) -> ts.SetClassifier:
    return ts.SetClassifier(None, ts.multilabel.Conformal(0.1, control=control), outputs="multilabel")


@dataclass(frozen=True)
class Case:
    build: Callable[[], ts.SetClassifier]
    calibration_rows: int = 1000
    test_rows: int = 5000
    source: Callable[[int], ts.Outputs] = plain
    new_source: Callable[[int], ts.Outputs] | None = None

    def verdicts(self, runs: int, noise: float = 0) -> Counter[str]:
        """Each run calibrates and tests anew. A fraction `noise` of the test rows get others' labels."""
        found = Counter[str]()
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            for _ in range(runs):
                classifier = self.build().calibrate(self.source(self.calibration_rows))
                rows: Any = (self.new_source or self.source)(self.test_rows)
                count = round(noise * len(rows))
                rows.labels[:count] = rows.labels[torch.randperm(len(rows))[:count]]
                found[classifier.evaluate(rows).verdict] += 1
        return found


CASES = {
    "90% sets": Case(sets),
    "small calibration": Case(sets, 100),
    "small test": Case(sets, 1000, 100),
    "with delta 0.2": Case(partial(sets, delta=0.2), 300),
    "by class": Case(partial(sets, by="class"), 3000),
    "by class, pooled tail": Case(partial(sets, by="class", min_rows=50), source=partial(plain, priors=TAIL)),
    "mean class": Case(partial(sets, average="macro"), 3000, source=partial(plain, priors=TAIL)),
    "weighted": Case(weighted, new_source=shifted),
    "units": Case(sets, 3000, source=bursts),
    "all labels": Case(partial(labels, "all"), source=tagged),
    "share of labels": Case(partial(labels, "share"), source=tagged),
    "certified 5% risk": Case(partial(answers, delta=0.05), 3000),
    "with delta 0.5": Case(partial(answers, delta=0.5), 500),
    "certified, worst case": Case(partial(answers, delta=0.5), source=blind),
    "certified by class": Case(partial(answers, risk=0.1, delta=0.05, by="class"), 5000),
    "certified reward": Case(by_reward),
    "risk, no delta": Case(answers),
    "no delta, worst case": Case(answers, source=blind),
    "triage with unknown": Case(triage, 3000),
}


def main(runs: int = 1000) -> None:
    torch.manual_seed(0)
    table = {}
    for name, case in CASES.items():
        sound, noisy = case.verdicts(runs), case.verdicts(runs // 5, noise=0.1)
        table[name] = {"calibration": case.calibration_rows, "test": case.test_rows} | {
            **{verdict: sound[verdict] / runs for verdict in ("kept", "too few rows", "broken")},
            "found with 10% noise": noisy["broken"] / (runs // 5),
        }
    columns = {key: (key, ".1%" if isinstance(x, float) else "d") for key, x in table["90% sets"].items()}
    print(recipes.table(table, columns))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
