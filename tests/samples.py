"""Generated rows for the tests. All draw from the global generator, which each test seeds."""

import itertools
from dataclasses import replace

import torch

import torchsets as ts


def all_sets(n, device="cpu"):
    """Every subset of n classes, as masks [2^n, n] and as Python sets."""
    masks = list(itertools.product([False, True], repeat=n))
    return torch.tensor(masks, device=device), [{i for i in range(n) if mask[i]} for mask in masks]


def every_score(taxonomy):
    ranked = [ts.scores.APS(), ts.scores.RAPS(0.05, 1), ts.scores.SAPS(0.2)]
    return [ts.scores.LAC(), ts.scores.Composite(taxonomy, 0.25), *ranked, ts.scores.Ancestor(taxonomy)]


def draw(probs):
    return torch.multinomial(probs, 1)[:, 0]


def honest(rows, classes=6):
    """Outputs whose probabilities are right."""
    logits = 2 * torch.randn(rows, classes)
    return ts.Outputs(logits=logits, labels=draw(logits.softmax(1)))


def tagged(rows, labels=6):
    """Multi-label outputs whose probabilities are right."""
    logits = 2 * torch.randn(rows, labels) - 1
    return ts.Outputs(logits=logits, labels=torch.rand(rows, labels) < logits.sigmoid())


def telling(rows, classes=6):
    """Outputs whose first feature, and nothing in the logits, tells which rows have a random label."""
    logits, features = 4 * torch.randn(rows, classes), torch.randn(rows, 4)
    labels = torch.where(features[:, 0] > 0.5, torch.randint(classes, (rows,)), draw(logits.softmax(1)))
    return ts.Outputs(logits=logits, labels=labels, features=features)


def distorted(rows, classes=6, informed=False):
    """Overconfident outputs that favour some classes. If `informed`, the features know more than they do."""
    logits, more = 1.5 * torch.randn(rows, classes), informed * 1.5 * torch.randn(rows, classes)
    return ts.Outputs(
        logits=3 * logits + torch.linspace(-3, 3, classes),
        labels=draw((logits + more).softmax(1)),
        features=more if informed else None,
    )


def votes(rows, classes=6, trees=10, dtype=torch.float32):
    """A forest's vote fractions: full of ties and zeros."""
    ballots = torch.multinomial((2 * torch.randn(rows, classes)).softmax(1), trees, replacement=True)
    return (torch.nn.functional.one_hot(ballots, classes).sum(1).double() / trees).to(dtype)


def evidence_for(outputs):
    """Evidence and 0/1 losses for the top class."""
    probs = outputs.logits.softmax(1)
    mask = ts.rewards.TopK(1)(probs)
    evidence = ts.Evidence(outputs.logits, probs, mask, (probs * ~mask).sum(1), outputs.features)
    return evidence, (probs.argmax(1) != outputs.labels).float()


def keep_head(classifier):
    """Use the trained head even if it did not beat the plug-in risk."""
    record = getattr(classifier.head, "_record", None)
    record._facts = replace(record._facts, kept=True)


def same_state(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[key], other[key]) for key in one)


def related(tree, rows, sureness=1.0):
    """Probabilities in which classes of one group go together, and labels. Above 1, they are too sure."""
    groups = sorted({path[:k] for path in tree.paths for k in range(1, len(path) + 1)})
    under = torch.tensor([[path[: len(group)] == group for path in tree.paths] for group in groups]).float()
    logits = 4 * torch.randn(rows, len(groups)) @ under * torch.rand(rows, 1).mul(1.5).add(0.3)
    return (sureness * logits).softmax(1), draw(logits.softmax(1))
