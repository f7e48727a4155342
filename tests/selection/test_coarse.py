"""The class, else a group, else nothing: against loops over the nodes, and its certificates by simulation."""

import itertools
import math

import pytest
import torch

import torchsets as ts
from samples import related
from torchsets import rewards
from torchsets._core.errors import NothingAcceptedWarning
from torchsets.selection._coarse import PRICES

BLOCKS = ts.Taxonomy.from_paths(f"g{k // 3}/c{k}" for k in range(12))
DEEP = ts.Taxonomy.from_paths("/".join(x) + "".join(x) for x in itertools.product("ab", repeat=5))
UNEVEN = ts.Taxonomy.from_paths(["a/b/c/p", "q", "a/b/r", "a/b/c/s", "a/t", "d/e/u", "d/e/v"])


def slow_answer(tree, row, price, risk):
    """The classes of the answer, or None."""
    groups = {path[:k] for path in tree.paths for k in range(1, len(path) + 1)}
    nodes = {tuple(i for i, x in enumerate(tree.paths) if x[: len(group)] == group) for group in groups}

    def worth(node):
        mass, g = sum(row[i] for i in node) / sum(row), 1 - math.log(len(node)) / math.log(len(tree))
        return g * mass - price * (1 - mass) + min(price * risk, 1)

    best = max((node for node in nodes if len(node) < len(tree)), key=worth)
    return best if worth(best) > 0 else None


@pytest.mark.parametrize("tree", [BLOCKS, DEEP, UNEVEN])
def test_answers_and_their_counts_against_loops(tree):
    rule = ts.Coarse(rewards.Node(tree), 0.08).calibrate(*related(tree, 2000))
    probs, labels = related(tree, 60)
    expected = [slow_answer(tree, row, float(rule.threshold), 0.08) for row in probs.tolist()]
    assert [tuple(x.nonzero()[:, 0].tolist()) for x in rule(probs)] == [
        x or tuple(range(len(tree))) for x in expected
    ]
    for price in PRICES[40::50]:
        answers = [slow_answer(tree, row, price, 0.08) for row in probs.tolist()]
        given = [(x, y) for x, y in zip(answers, labels.tolist(), strict=True) if x]
        single = [(x, y) for x, y in given if len(x) == 1]
        counts = [
            f(own) for own in (given, single) for f in (len, lambda own: sum(y not in x for x, y in own))
        ]
        assert rule._totals(probs, labels, [price])[:4, 0].tolist() == counts


@pytest.mark.filterwarnings("ignore:no answers in the tree")
@pytest.mark.parametrize(("tree", "sureness", "rows"), [(BLOCKS, 3, 300), (DEEP, 1, 600), (DEEP, 2, 600)])
def test_both_certificates_hold_at_once(tree, sureness, rows):
    """The pool is the population, so its rates at every price are the true ones."""
    probs, labels = related(tree, 12000, sureness)
    rule = ts.Coarse(rewards.Node(tree), 0.1, delta=0.2)
    answers, wrong, of_class, wrong_class, _ = rule._totals(probs, labels)
    is_bad = (wrong > 0.1 * answers) | (wrong_class > 0.1 * of_class)
    places = []
    for own in torch.randint(len(probs), (80, rows)):
        price = rule.calibrate(probs[own], labels[own])._facts.price
        places += [] if price is None else [PRICES.index(price)]
    assert is_bad[places].sum() <= 20 and is_bad[-1]  # A fifth of 80, and room for chance.
    assert len(places) > 60 and (answers[places] / len(probs)).mean() > 0.4
    if tree is DEEP:  # A test of all answers alone would pass prices at which the class answers fail.
        assert ((wrong <= 0.1 * answers) & (wrong_class > 0.1 * of_class)).any()


def test_too_few_rows_answer_nothing():
    probs, labels = related(BLOCKS, 40)
    with pytest.warns(NothingAcceptedWarning, match="it takes 59 rows"):
        classifier = ts.SetClassifier(None, ts.Coarse(rewards.Node(BLOCKS), 0.05), outputs="probs")
        classifier.calibrate(ts.Outputs(probs=probs, labels=labels))
    assert not classifier(probs).accepted.any() and classifier.rule(probs).all() and not classifier.guarantees


def test_a_label_that_is_ruled_out_counts_as_an_error():
    probs, labels = related(BLOCKS, 6000)
    rule = ts.Coarse(rewards.Node(BLOCKS), 0.2)
    classifier = ts.SetClassifier(None, rule, outputs="probs", allowed=range(1, 12))
    found = classifier.calibrate(ts.Outputs(probs=probs[:3000], labels=labels[:3000]))(probs[3000:])
    assert not found.mask[:, 0].any() and "g0" in classifier.answers(found)
    assert 0.12 < (~found.mask[range(3000), labels[3000:]])[found.accepted].float().mean() < 0.21


def test_bad_settings():
    with pytest.raises(TypeError, match="must be a rewards.Node"):
        ts.Coarse(rewards.TopK(1), 0.1)
    with pytest.raises(ValueError, match="must not rise"):
        ts.Coarse(rewards.Node(BLOCKS, lambda m: m), 0.1)
    with pytest.raises(ValueError, match="would void its certificate"):
        ts.SetClassifier(None, ts.Coarse(rewards.Node(BLOCKS), 0.1), selector=ts.Selector(accept_rate=0.5))


def test_the_default_g():
    mask = torch.tensor([[1] + [0] * 11, [1] * 3 + [0] * 9, [1] * 12]).bool()
    expected = [1, 1 - math.log(3) / math.log(12), 0]
    assert rewards.Node(BLOCKS).reward(mask, [0, 0, 0]).tolist() == pytest.approx(expected)
